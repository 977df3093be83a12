"""One run in progress: a live algorithm, and the folder that must outlive it."""

import math
import time
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np

from runsleuth.experiment.events import EventFile
from runsleuth.experiment.judging import Scores, judge_for
from runsleuth.experiment.preflight import EnvFacts
from runsleuth.experiment.rllib_config import algorithm_config
from runsleuth.experiment.schema import Experiment
from runsleuth.experiment.workers import Resources
from runsleuth.rllib import state
from runsleuth.runs.checkpoint import Checkpoint, checkpoints_in, load_checkpoint, save_checkpoint
from runsleuth.runs.folder import EVENTS_FOLDER, RunFolder

Row = dict[str, Any]
COUNTS = ("iteration", "env_steps", "seconds")
PUBLISH_SECONDS = 30  # between uploads of the results to S3, where no checkpoint comes sooner


def latest_checkpoint(run: RunFolder) -> Checkpoint | None:
    checkpoints = checkpoints_in(run.path)
    return load_checkpoint(checkpoints[-1]) if checkpoints else None


class Training:
    """Starts from `checkpoint`, or from nothing. Rows that came after the checkpoint are dropped, and run again."""

    def __init__(
        self,
        experiment: Experiment,
        facts: EnvFacts,
        resources: Resources,
        run: RunFolder,
        checkpoint: Checkpoint | None,
    ) -> None:
        self._experiment, self._run = experiment, run
        self._description = facts.interface | experiment.model.model_dump(exclude={"hidden"})
        self._start = {name: checkpoint.progress[name] if checkpoint else 0 for name in COUNTS}
        rows = run.keep_results_until(self._start["iteration"])
        self.row: Row = rows[-1] if rows else dict(self._start)
        self._saved = self._start["iteration"]
        stored = {int(folder.name) for folder in checkpoints_in(run.path)}
        self._best = max(
            ((self._merit(row), row["iteration"]) for row in rows if row["iteration"] in stored), default=None
        )

        config = algorithm_config(experiment, facts, resources)
        if checkpoint:  # the run's own seed would replay its first episodes
            config.debugging(seed=int(np.random.SeedSequence([experiment.seed, self._saved]).generate_state(1)[0] >> 1))
        with ExitStack() as stack:
            self.algorithm: Any = config.build_algo()
            stack.callback(self.algorithm.stop)
            if checkpoint:
                state.restore(self.algorithm, checkpoint)
            self.judge = judge_for(experiment, run.record().get("evaluation_base"))
            stack.callback(self.judge.close)
            self._events = EventFile(run.path / EVENTS_FOLDER, self._start["env_steps"])
            stack.callback(self._events.close)
            self.close = stack.pop_all().close
        self._began = self._published = time.monotonic()

    def _merit(self, row: Row) -> float:
        score = row.get(self._experiment.metric)
        return score if score is not None and math.isfinite(score) else -math.inf

    def _share(self, row: Row) -> float:
        return min(self._experiment.stop.share_done(row["env_steps"], row["iteration"], row["seconds"]), 1)

    @property
    def share_done(self) -> float:
        return self._share(self.row)

    def step(self, milestones: int = 1) -> Row:
        """Train one iteration and store it. It is evaluated if it ends one of `milestones` equal parts of the run."""
        experiment, row = self._experiment, state.result_row(self.algorithm.train())
        row["iteration"] = self.row["iteration"] + 1
        row["seconds"] = self._start["seconds"] + time.monotonic() - self._began
        at_milestone = int(self._share(row) * milestones) > int(self.share_done * milestones)
        if at_milestone or row["iteration"] % experiment.evaluation.every_iterations == 0:
            scores = self.judge.score(self._description, state.weights_of(self.algorithm))
            row |= {f"eval/{name}": value for name, value in scores.items()}
        self._run.append(row)
        self._events.add(row)
        self.row = row
        if best := self._merit(row) > -math.inf and (self._best is None or self._merit(row) >= self._best[0]):
            self._best = (self._merit(row), row["iteration"])
        if best or at_milestone or row["iteration"] % experiment.checkpoint.every_iterations == 0:
            self.save()
        elif time.monotonic() > self._published + PUBLISH_SECONDS:
            self._publish()
        return row

    def checkpoint(self) -> Checkpoint:
        captured = state.capture(self.algorithm, self._description)
        return replace(captured, progress=captured.progress | {name: self.row[name] for name in COUNTS})

    def save(self) -> None:
        if self._saved != self.row["iteration"]:
            self._run.sync_results()  # a checkpoint must never be ahead of the rows
            save_checkpoint(self._run.path, self.checkpoint(), also_keep=self._best[1] if self._best else None)
            self._saved = self.row["iteration"]
            self._publish()

    def _publish(self) -> None:
        self._run.publish()
        self._published = time.monotonic()

    def finish(self) -> dict[str, Scores]:
        scores = self.judge.compare(self._description, state.weights_of(self.algorithm), self._run.path)
        self._run.update(status="finished")
        return scores
