"""`curriculum.tasks` against the alternatives to it. docs/benchmarks.md has the commands.

    python experiments/benchmarks/curricula.py STUDY RESULTS.jsonl [--seeds 0 1 2 3 4] [--ways tasks alone ...]

A way is `alone`, `phases` or a name in `RULES`. `+useless` after a rule mixes in trivial and impossible tasks.
Each run is added to the file, and none that is there is repeated. The table covers all the file's runs of the study.
"""

import argparse
import json
import math
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import numpy as np

from measuring import print_table
from runsleuth.agents.evaluation import Episode, play
from runsleuth.callbacks.phases import Phase
from runsleuth.callbacks.tasks import TaskCurriculum
from runsleuth.envs.tasks import TaskMix
from runsleuth.experiment.env_evaluator import make_evaluation_env
from training import EXPERIMENTS, iterations

WAYS = ["tasks", "alone", "phases", "even", "tasks+useless", "even+useless"]
EPISODES = 20  # of the greedy policy on the hard task, in each evaluation
Task = dict[str, Any]


@dataclass(frozen=True)
class Study:
    file: str
    tasks: list[Task]  # from the easiest to the hard one
    useless: list[Task]  # trivial and impossible ones
    target: float  # for the mean return, which is at most 1
    most_steps: int
    evaluate_every: int


STUDIES = {
    "door_key": Study(
        "curriculum/door_key.yaml",
        tasks=[{"size": size, "has_key": True, "at_goal": False} for size in (5, 6, 7, 8)],
        useless=[{"size": size, "has_key": easy, "at_goal": easy} for size in (5, 8) for easy in (True, False)],
        target=0.8,
        most_steps=500_000,
        evaluate_every=8,
    ),
    "swing_up": Study(
        "curriculum/swing_up.yaml",
        tasks=[{"angle": angle, "motor": 1, "luck": 0} for angle in (0.4, 0.8, 1.4, 2.2, 3.14)],
        useless=[{"angle": angle, "motor": 1, "luck": 0} for angle in (0, 0.02, 0.04, 0.06, 0.08)]
        + [{"angle": 3.14, "motor": 0, "luck": luck} for luck in (0, 0, 0, 0.3, 0.5)],
        target=0.9,
        most_steps=1_000_000,
        evaluate_every=5,
    ),
}


def _means(sums: np.ndarray) -> np.ndarray:
    return sums[1] / np.maximum(sums[0], 1e-9)


class EvenSteps(TaskCurriculum):
    """Gives every task as many steps."""

    def progress(self) -> np.ndarray:
        return np.ones(len(self._tasks))


class Even(TaskCurriculum):
    """Draws every task equally often."""

    def current_phase(self) -> Phase:
        return replace(super().current_phase(), mix=TaskMix.of(self._tasks, [1] * len(self._tasks)))


class AbsoluteProgress(TaskCurriculum):
    """Matiisen et al. (2017)."""

    def progress(self) -> np.ndarray:
        return abs(_means(self._sums["fast"]) - _means(self._sums["slow"]))


class Learnability(TaskCurriculum):
    """Rutherford et al. (2024): p (1 - p), which is the variance of success."""

    def progress(self) -> np.ndarray:
        counts, _, squares = self._sums["fast"]
        return np.maximum(squares / np.maximum(counts, 1e-9) - _means(self._sums["fast"]) ** 2, 0)


class Kanitscheider(TaskCurriculum):
    """Kanitscheider et al. (2021), on scores that are scaled to [0, 1] over the tasks."""

    def progress(self) -> np.ndarray:
        means = np.array([_means(self._sums["fast"]), _means(self._sums["slow"])])
        scaled = (means - means.min()) / (np.ptp(means) or 1)
        fast, slow = 0.9 * scaled / (scaled + 0.1 * (1 - 2 * scaled))  # This magnifies changes near 0.
        gaps = abs(fast - slow)
        return 1 / (1 + np.exp(-(gaps - gaps.mean()) / (gaps.std() or 1)))


RULES = {
    "tasks": TaskCurriculum,
    "even": Even,
    "even_steps": EvenSteps,
    "absolute_progress": AbsoluteProgress,
    "learnability": Learnability,
    "kanitscheider": Kanitscheider,
}


def curriculum_of(study: Study, way: str) -> dict[str, Any] | None:
    if way == "alone":
        return None
    if way == "phases":
        phases = [{"name": str(index), "env": task, "promote_at": 0.8} for index, task in enumerate(study.tasks)]
        return {"metric": "success_rate", "phases": phases}
    return {"tasks": study.tasks + (study.useless if way.endswith("+useless") else [])}


def reaches(target: float, episodes: Iterator[Episode]) -> bool:
    """Stop playing as soon as the mean return can no longer reach the target."""
    slack = EPISODES * (1 - target) + 1e-9
    for episode in episodes:
        slack -= 1 - episode.scores["episode_return"]
        if slack < 0:
            return False
    return True


def steps_to_target(study: Study, way: str, seed: int) -> float:
    changes = [f"seed={seed}", "curriculum=null", f"curriculum={json.dumps(curriculum_of(study, way))}"]
    rule = RULES.get(way.removesuffix("+useless"))
    with (
        patch("runsleuth.callbacks.curriculum.TaskCurriculum", rule),
        closing(iterations(EXPERIMENTS / study.file, changes)) as run,
    ):
        for experiment, row, policy in run:
            if row["env_steps"] > study.most_steps:
                break
            is_due = row["iteration"] % study.evaluate_every == 0
            if is_due and reaches(study.target, play(policy(), make_evaluation_env(experiment), EPISODES)):
                return row["env_steps"]
    return math.inf


def shown(study: str, value: float) -> str:
    return f"{value / 1000:,.0f}" if math.isfinite(value) else f"over {STUDIES[study].most_steps / 1000:,.0f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("results", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    parser.add_argument("--ways", nargs="+")
    asked = parser.parse_args()
    asked.results.touch()
    name, study = asked.study, STUDIES[asked.study]
    lines = map(json.loads, asked.results.read_text().splitlines())
    results = {(way, seed): value for of_study, way, seed, value in lines if of_study == name}
    for way, seed in product(asked.ways or WAYS, asked.seeds):
        if (way, seed) not in results:
            results[way, seed] = steps_to_target(study, way, seed)
            with asked.results.open("a") as file:
                print(json.dumps([name, way, seed, results[way, seed]]), file=file)
    table = []
    for way in dict.fromkeys(way for way, _ in results):
        values = [value for (of_way, _), value in sorted(results.items()) if of_way == way]
        table.append([way, shown(name, median(values)), ", ".join(shown(name, value) for value in values)])
    print_table([name, "median, in thousand steps", "each seed"], table)
