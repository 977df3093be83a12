"""Puts the report together, and writes it and its figures."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd

from runsleuth.analysis.comparing import UNCOUNTED, probability_of_improvement
from runsleuth.analysis.frames import frame_of
from runsleuth.analysis.ranking import leaderboard, metric_of, standing_name
from runsleuth.analysis.report import diagnoses, learning
from runsleuth.analysis.report.charts import Chart
from runsleuth.analysis.trials import Trial, opened
from runsleuth.errors import InputError
from runsleuth.files import make_writable_folder, user_path, write_whole
from runsleuth.runs.claiming import folder_name

MARK = '<meta name="generator" content="runsleuth">'
LEADERBOARD_ROWS = 100


def _standings(trials: Sequence[Trial], frame: pd.DataFrame) -> dict[str, Any]:
    metric = metric_of(trials, frame)
    board = leaderboard(trials, frame, metric)
    if not (ranked := board.dropna(subset="iqm")["setting"].tolist()):
        return {"sections": {}}
    names = {trial.name: standing_name(trial) for trial in trials}
    counted = frame[~frame["status"].isin(UNCOUNTED)]
    apart = counted.assign(setting=counted["trial"].map(names)).drop(columns="cloned_from")
    board = board.head(LEADERBOARD_ROWS)
    chances = probability_of_improvement(apart[apart["setting"].isin(ranked[: learning.SHOWN_ROWS])], "setting", metric)
    board["beaten"] = board["setting"].map(chances[chances["first"] == ranked[0]].set_index("second")["probability"])

    over_time = list(learning.over_time(apart, ranked, metric))
    episodes, replays = diagnoses.stored_diagnoses([trial for trial in trials if names[trial.name] == ranked[0]])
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


def _study(trials: Sequence[Trial], subject: str, subjects: list[str]) -> dict[str, Any]:
    study: dict[str, Any] = _standings(trials, frame_of(trials)) | {"subject": subject if len(subjects) > 1 else None}
    if len(subjects) > 1:
        prefix = f"{subjects.index(subject) + 1}-{folder_name(subject.rpartition(':')[2])}"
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
    with opened(folders, episodes=True) as trials:
        subjects = list(dict.fromkeys(trial.subject for trial in trials))
        studies = [_study([trial for trial in trials if trial.subject == own], own, subjects) for own in subjects]
    for folder in filter(None, (page.parent, gallery)):
        make_writable_folder(folder)
    charts: list[Chart] = [chart for study in studies for own in study["sections"].values() for chart in own]
    pictures = {chart.name: chart.svg() for chart in charts}
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__, ""), autoescape=True, trim_blocks=True)
    text = templates.get_template("page.html").render(
        title=", ".join(list(dict.fromkeys(str(trial.config.get("name")) for trial in trials))[:5]),
        statuses=Counter(trial.record.get("status") for trial in trials),
        failed=[trial for trial in trials if trial.record.get("status") == "failed"],
        pictures=pictures,
        studies=studies,
    )
    write_whole(page, text.encode(errors="replace"))
    for chart in charts if gallery else ():
        assert gallery
        write_whole(gallery / f"{chart.name}.svg", pictures[chart.name].encode())
        write_whole(gallery / f"{chart.name}.csv", chart.csv().encode(errors="replace"))
    return {"report": str(page), "trials": len(trials), "charts": list(pictures), "figures": gallery and str(gallery)}
