"""How a sweep came out: its leaderboard, its failures, and the winner as an experiment file."""

from collections import Counter
from typing import Any

from runsleuth.analysis.frames import frame_of
from runsleuth.analysis.ranking import leaderboard
from runsleuth.analysis.trials import opened
from runsleuth.errors import WorkError
from runsleuth.experiment.document import dump
from runsleuth.experiment.loading import varied
from runsleuth.experiment.recording import without_none
from runsleuth.experiment.schema import Experiment
from runsleuth.files import write_whole
from runsleuth.runs.location import Mirror
from runsleuth.runs.sweeps import WINNER_FILE

CLONE_NOTE = "# These are the last values of a PBT clone, which trained under others before.\n"


def conclude(experiment: Experiment, mirror: Mirror) -> dict[str, Any]:
    with opened([mirror.location.text]) as trials:
        frame = frame_of(trials)
    by_name = {trial.name: trial for trial in trials}
    failures = {trial.name: trial.record.get("error") for trial in trials if trial.record["status"] == "failed"}
    statuses = Counter(trial.record["status"] for trial in trials)
    if not statuses["finished"]:
        first = "".join(f" {name}: {error}" for name, error in list(failures.items())[:1])
        raise WorkError(f"no trial finished.{first}")
    board = leaderboard(trials, frame, experiment.metric)
    best = by_name[board["example"].iloc[0]]
    winner = varied(experiment, best.record["values"] | {"sweep": None})
    text = CLONE_NOTE * bool(best.cloned_from) + dump(without_none(winner.stored()))
    write_whole(mirror.path / WINNER_FILE, text.encode())
    mirror.push()
    rows = board.drop(columns="example").to_dict("records")
    return {
        "sweep": mirror.location.text,
        "metric": experiment.metric,
        "trials": dict(statuses),
        "leaderboard": [
            {**row, "values": by_name[name].record["values"]} for row, name in zip(rows, board["example"], strict=True)
        ],
        "failures": failures,
        "winner": (mirror.location / WINNER_FILE).text,
    }
