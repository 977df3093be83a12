"""A trial as Tune sees it. Its own run folder holds its state, so a retried or resumed trial goes on from there."""

import json
import sys
import time
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ray import tune

from runsleuth.errors import InputError, WorkError
from runsleuth.experiment.loading import accepted_settings
from runsleuth.experiment.preflight import preflight
from runsleuth.experiment.recording import record_start, recording_failure
from runsleuth.experiment.schema import Experiment
from runsleuth.experiment.space import trial_experiment
from runsleuth.experiment.training import Surroundings, Training
from runsleuth.experiment.workers import Resources, resolve_workers
from runsleuth.ray_private import SharedFlag
from runsleuth.runs.checkpoint import COUNTS, Checkpoint, checkpoints_in, load_checkpoint, save_checkpoint
from runsleuth.runs.claiming import claimed
from runsleuth.runs.folder import RunFolder
from runsleuth.runs.location import Location
from runsleuth.runs.resume_point import resume_point

MILESTONES = 5  # a scheduler compares trials after each fifth of their run
REPORT_SECONDS = 2  # so that progress shows, and an interruption is heard
SCORE, PERCENT = "score", "percent"  # what the schedulers read. Only a result at a milestone has a score.
OWNER_FILE = "owner.json"


@dataclass(frozen=True)
class SweepContext:
    experiment: Experiment
    location: Location
    resources: Resources
    seeds: dict[str, int]  # by trial
    first_env_indices: dict[str, int] = field(default_factory=dict)  # by trial
    stopping: SharedFlag = field(default_factory=SharedFlag)  # set at Ctrl-C, for the trials that are stuck in a step


def resolved_trial(context: SweepContext, name: str, values: dict[str, Any]) -> tuple[Experiment, Any]:
    """The trial's experiment with no `auto` left, and the facts of its env."""
    experiment = trial_experiment(context.experiment, context.seeds[name], values)
    facts = preflight(
        experiment, evaluation_base(context.experiment, experiment), context.first_env_indices.get(name, 0)
    )
    return resolve_workers(experiment, facts, context.resources), facts


def evaluation_base(experiment: Experiment, trial: Experiment) -> dict[str, Any]:
    """Return the settings on which a trial is judged: the file's, whatever the sweep changes in the trial's env.

    A trial of another env has its own, except where that env takes a setting of the file's.
    """
    if not experiment.env:
        return {}
    if trial.env.id == experiment.env.id:
        return experiment.env.config
    return trial.env.config | accepted_settings(trial.env.id, experiment.env.config)


class Trial(tune.Trainable):
    """`config["plan"]["values"]` are its swept settings. PBT replaces a config whole, so the name comes from Tune."""

    context: SweepContext

    def setup(self, config: dict[str, Any], context: SweepContext | None = None) -> None:
        assert context
        self.context, self._stack = context, ExitStack()
        self._training: Training | None = None
        self._donation: tuple[str, Checkpoint] | None = None

    def _begin(self, run: RunFolder) -> Training:
        context, checkpoint = self.context, resume_point(run, self._say)
        iteration = checkpoint.progress["iteration"] if checkpoint else 0
        clones = run.record().get("clones", [])
        experiment, facts = resolved_trial(context, self.trial_name, self.config["plan"]["values"])
        donor, donated = self._donation or (None, None)
        clone = donated and {"of": donor, "of_iteration": donated.progress["iteration"]}
        # After a crash Tune offers the same donation again, when the trial may have long gone on from it.
        taken = clone and any(clone.items() <= done.items() and done["after"] < iteration for done in clones)
        if donated and clone and not taken:
            # It takes the donor's weights, optimizer and phase. Its counts stay its own, so its rows stay in order.
            counts = {name: checkpoint.progress[name] if checkpoint else 0 for name in COUNTS}
            checkpoint, clones = (
                replace(donated, progress=donated.progress | counts),
                [*clones, clone | {"after": iteration}],
            )
        sweep = {
            "values": self.config["plan"]["values"],
            "clones": clones,
            "evaluation_base": evaluation_base(context.experiment, experiment),
        }
        record_start(run, experiment, iteration, env=facts.provenance, **sweep)
        first_env_index = context.first_env_indices[self.trial_name]
        surroundings = Surroundings(context.resources, self._say, context.stopping.is_set, first_env_index)
        return Training(experiment, facts, run, checkpoint, surroundings)

    def _say(self, text: str) -> None:
        """Ray passes a worker's stderr on to the driver."""
        print(f"{self.trial_name}: {text}", file=sys.stderr, flush=True)

    def _advance(self, training: Training) -> dict[str, Any]:
        assert self.context.experiment.sweep
        metric, deadline = self.context.experiment.metric, time.monotonic() + REPORT_SECONDS
        milestones = 1 if self.context.experiment.sweep.scheduler == "none" else MILESTONES
        before = passed = int(training.share_done * milestones)
        while training.share_done < 1 and passed == before and time.monotonic() < deadline:
            training.step(milestones)
            passed = int(training.share_done * milestones)
        result = {
            "share_done": training.share_done,
            PERCENT: 100 * passed // milestones,
            "done": training.share_done == 1,
        }
        if passed > before and not training.judge.scores():
            raise WorkError("no episode of its evaluation ended, so it has no score. Its weights are saved.")
        if passed > before and metric not in training.row:
            offered = ", ".join(name for name in training.row if name.startswith("eval/"))
            raise InputError(f'the evaluation gives no "{metric}", only {offered}')
        if result["done"]:
            training.finish()
        return result | ({SCORE: training.row[metric]} if passed > before else {})

    def step(self) -> dict[str, Any]:
        """A failure ends this trial alone. It comes back as a result, since Tune would print a traceback and retry."""
        try:
            if self._training is None:
                mirror = self._stack.enter_context(claimed(self.context.location / self.trial_name, "run", resume=True))
                self._run = RunFolder(mirror.path, mirror.push)
            with recording_failure(self._run):
                if self._training is None:
                    self._training = self._begin(self._run)
                    self._stack.callback(self._training.close)
                return self._advance(self._training)
        except (InputError, WorkError) as error:
            self._release()
            return {"error": str(error), PERCENT: 0, "done": True}
        except KeyboardInterrupt:
            if not self.context.stopping.is_set():
                raise
            self.cleanup()
            return {PERCENT: 0}

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        """For PBT alone, which pauses trials and hands one's state to another."""
        if self._training:
            self._training.save()
            save_checkpoint(Path(checkpoint_dir), self._training.checkpoint())
        Path(checkpoint_dir, OWNER_FILE).write_text(json.dumps(self.trial_name))

    def load_checkpoint(self, checkpoint: Any) -> None:
        owner, stored = json.loads(Path(checkpoint, OWNER_FILE).read_text()), checkpoints_in(Path(checkpoint))
        self._donation = (owner, load_checkpoint(stored[-1])) if owner != self.trial_name and stored else None

    def _release(self) -> None:
        self._stack.close()
        self._training = self._donation = None

    def cleanup(self) -> None:
        try:
            if self._training:
                self._training.save()
        finally:
            self._release()

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        """Lets the next trial have this process, which has already imported Ray and torch."""
        self.cleanup()
        return True
