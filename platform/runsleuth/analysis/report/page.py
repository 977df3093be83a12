"""Puts the report together, and writes it and its figures."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd

from runsleuth.analysis.comparing import counted_rows, probability_of_improvement
from runsleuth.analysis.frames import frame_of
from runsleuth.analysis.ranking import leaderboard, metric_of, standing_name
from runsleuth.analysis.report import diagnoses, learning
from runsleuth.analysis.report.charts import Chart
from runsleuth.analysis.trials import Trial, by_env, opened
from runsleuth.errors import InputError
from runsleuth.files import make_writable_folder, user_path, warn_of_damage, write_whole
from runsleuth.runs.claiming import folder_name

MARK = '<meta name="generator" content="runsleuth">'
LEADERBOARD_ROWS = 100


def _standings(trials: Sequence[Trial], frame: pd.DataFrame) -> dict[str, Any]:
    metric = metric_of(trials, frame)
    board = leaderboard(trials, frame, metric)
    if not (ranked := board.dropna(subset="iqm")["setting"].tolist()):
        return {"sections": {}}
    names = {trial.name: standing_name(trial) for trial in trials}
    apart = frame.assign(setting=frame["trial"].map(names)).drop(columns="cloned_from")
    apart = apart[counted_rows(apart, metric)]
    seeds = set(apart["trial"])
    board = board.head(LEADERBOARD_ROWS)
    chances = probability_of_improvement(apart[apart["setting"].isin(ranked[: learning.SHOWN_ROWS])], "setting", metric)
    board["beaten"] = board["setting"].map(chances[chances["first"] == ranked[0]].set_index("second")["probability"])

    over_time = list(learning.over_time(apart, ranked, metric))
    best_trials = [trial for trial in trials if names[trial.name] == ranked[0] and trial.name in seeds]
    episodes, replays = diagnoses.stored_diagnoses(best_trials)
    sections = {
        "Learning": over_time,
        "Settings": [
            learning.ranking(board.drop(columns="beaten"), metric),
            *learning.swept(trials, frame, metric),
            learning.throughput(apart, ranked),
        ],
        "Diagnoses": [] if episodes.empty else list(diagnoses.accuracy_charts(episodes)),
    }
    return {
        "metric": metric,
        "best": ranked[0],
        "settings": len(set(names.values())),
        "board": board.astype(object).where(board.notna(), None).to_dict("records"),
        "method": learning.method(board.dropna(subset="iqm")["seeds"], "Ranges"),
        "sections": {title: own for title, own in sections.items() if own},
        "replays": replays,
    }


def _subjects(envs: Sequence[str]) -> list[str]:
    """Return each env's heading: the last part of its path, where that tells it from the others."""
    short = [env.rpartition("/")[2] for env in envs]
    return [name if short.count(name) == 1 else env for name, env in zip(short, envs, strict=True)]


def _study(trials: Sequence[Trial], subject: str, subjects: list[str]) -> dict[str, Any]:
    study: dict[str, Any] = _standings(trials, frame_of(trials)) | {"subject": subject if len(subjects) > 1 else None}
    if len(subjects) > 1:
        prefix = f"{subjects.index(subject) + 1}-{folder_name(subject.rpartition('/')[2].rpartition(':')[2])}"
        study["sections"] = {
            title: [replace(chart, name=f"{prefix}-{chart.name}") for chart in own]
            for title, own in study["sections"].items()
        }
    return study


def _check_target(out: Path) -> None:
    if out.is_dir():
        raise InputError(f"{out} is a folder. Give --out a file's name, such as {out / 'report.html'}")
    if out.exists() and out.stat().st_size and MARK.encode() not in out.read_bytes()[:1000]:
        raise InputError(f"{out} is not an earlier report, and is never overwritten. Choose another --out.")


def write_report(folders: Sequence[str], out: str, figures: str | None) -> dict[str, Any]:
    page, gallery = user_path(out), None if figures is None else user_path(figures)
    _check_target(page)
    damage: list[str] = []
    with opened(folders, episodes=True, warn=damage.append) as trials:
        for warning in damage:
            warn_of_damage(warning)
        groups = by_env(trials)
        subjects = _subjects(list(groups))
        studies = [_study(group, subject, subjects) for group, subject in zip(groups.values(), subjects, strict=True)]
    for folder in filter(None, (page.parent, gallery)):
        make_writable_folder(folder)
    charts: list[Chart] = [chart for study in studies for own in study["sections"].values() for chart in own]
    pictures = {chart.name: chart.svg() for chart in charts}
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__, ""), autoescape=True, trim_blocks=True)
    text = templates.get_template("page.html").render(
        title=", ".join(list(dict.fromkeys(str(trial.config.get("name")) for trial in trials))[:5]),
        statuses=Counter(trial.status for trial in trials),
        failed=[trial for trial in trials if trial.status == "failed"],
        damage=damage,
        pictures=pictures,
        studies=studies,
    )
    write_whole(page, text.encode(errors="replace"))
    for chart in charts if gallery else ():
        assert gallery
        write_whole(gallery / f"{chart.name}.svg", pictures[chart.name].encode())
        write_whole(gallery / f"{chart.name}.csv", chart.csv().encode(errors="replace"))
    return {"report": str(page), "trials": len(trials), "charts": list(pictures), "figures": gallery and str(gallery)}
