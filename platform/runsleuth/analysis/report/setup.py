"""Says what the runs on one env have in common: the env, the fixed settings, the versions and the evaluation."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from runsleuth.analysis.labels import short_text
from runsleuth.analysis.trial import Trial

SHOWN_ELSEWHERE = ("name", "env.id", "env.wrappers", "logs")
# These change no result, and may hold addresses or variables that do not belong on a page that is passed around.
PRIVATE = ("runtime_env", "trackers")
MOST_VARIANTS = 4  # of the wrappers


@dataclass(frozen=True)
class Setup:
    """Holds the texts that describe some runs."""

    facts: dict[str, str]  # by heading
    fixed: dict[str, str]  # by dotted key


def _distinct(texts: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(texts))


def _wrappers(trials: Sequence[Trial]) -> str:
    """Name the wrappers, or each set of them if the runs differ."""
    lists = _distinct(short_text("env.wrappers", trial.comparable.get("env.wrappers", [])) for trial in trials)
    variants = [text.removeprefix("[").removesuffix("]") or "none" for text in lists]
    if len(variants) == 1:
        return variants[0]
    if len(variants) > MOST_VARIANTS:
        return f"{len(variants)} different sets, by setting"
    return "by setting: " + "; or ".join(variants)


def _versions(trials: Sequence[Trial]) -> str:
    recorded = [trial.record.get("versions", {}) for trial in trials]
    texts = []
    for package in _distinct(package for versions in recorded for package in versions):
        used = sorted({versions[package] for versions in recorded if package in versions})
        texts.append(f"{package} {' and '.join(used)}")
    return ", ".join(texts) or "not recorded"


def _evaluation_size(frame: pd.DataFrame, unit: str) -> str:
    """Say how large the evaluations really were, which the experiment may have left to the env."""
    counts = frame["eval/episodes"].dropna() if "eval/episodes" in frame else pd.Series()
    if counts.empty:
        return "none recorded"
    fewest = int(counts.min())
    most = int(counts.max())
    return f"{most:,} {unit} each" if fewest == most else f"{fewest:,} to {most:,} {unit} each"


def _fixed(trials: Sequence[Trial]) -> dict[str, str]:
    """Return the settings that all the runs have had from start to end, less those that are unset."""
    changed = set()
    for trial in trials:
        for earlier in trial.earlier:
            changed |= {key for key, old in earlier.values.items() if old != trial.config.get(key)}
    fixed = {}
    for key, value in trials[0].comparable.items():
        is_shown = key not in SHOWN_ELSEWHERE and not key.startswith((*PRIVATE, "sweep")) and value not in (None, [])
        if is_shown and key not in changed and all(trial.comparable.get(key) == value for trial in trials):
            fixed[key] = short_text(key, value)
    return fixed


def setup_of(trials: Sequence[Trial], frame: pd.DataFrame) -> Setup:
    """Describe the trials of one env, or of one file of logs."""
    if not trials[0].config.get("env.id"):
        facts = {"Logs": trials[0].env, "Evaluations": _evaluation_size(frame, "rows")}
    else:
        facts = {
            "Env": trials[0].env,
            "Wrappers": _wrappers(trials),
            "Evaluations": _evaluation_size(frame, "episodes"),
        }
        if logs := _distinct(Path(trial.config["logs"]).name for trial in trials if trial.config.get("logs")):
            facts["Logs"] = ", ".join(logs)
    return Setup(facts=facts | {"Versions": _versions(trials)}, fixed=_fixed(trials))
