"""The training loop of one run: it trains, evaluates and checkpoints an algorithm, and writes the run's folder."""

import sys
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from runsleuth.agents.baselines import BaselineError
from runsleuth.agents.evaluation import Scores
from runsleuth.agents.live import live_module
from runsleuth.algorithms import run_state
from runsleuth.envs import watchdog
from runsleuth.envs.adapter import OFFERED_MASK, completed
from runsleuth.envs.critic_only import policy_interface
from runsleuth.envs.hangs import EnvHungError
from runsleuth.envs.masks import MaskError
from runsleuth.envs.rewards import NOTABLE_SHARE, SUMMANDS, UNATTRIBUTED
from runsleuth.errors import InputError, WorkError
from runsleuth.experiment.env_survey import facts_for_resume
from runsleuth.experiment.preflight import source_of
from runsleuth.experiment.reported_names import ReportedNames
from runsleuth.experiment.rllib_config import algorithm_config
from runsleuth.experiment.workers import Resources, env_index_count
from runsleuth.launch.deadline import Deadline, OutOfTimeError
from runsleuth.launch.env_changes import record_outputs
from runsleuth.launch.lr_schedule_end import early_end_note
from runsleuth.launch.resume_rules import share_done
from runsleuth.launch.run_record import recording_failure
from runsleuth.launch.targets import WINDOW, reached_target
from runsleuth.launch.tensorboard_events import EventFile
from runsleuth.launch.trackers.tracking import Tracking
from runsleuth.launch.warm_start import WarmStart, warm_start
from runsleuth.models.architecture import stored_image_keys
from runsleuth.runners.base import derived_seed, runner_options
from runsleuth.runs.checkpoint import COUNTS, Checkpoint, checkpoints_in, save_checkpoint
from runsleuth.runs.folder import EVENTS_FOLDER, REPLAY_FOLDER, RunFolder
from runsleuth.runs.ranking import best_rows, candidate_rows, kept_rankings
from runsleuth.runs.scores import COMPONENTS
from runsleuth.schema.data_source import AGENT, EnvFacts
from runsleuth.schema.experiment import Experiment

Row = dict[str, Any]
PUBLISH_SECONDS = 30  # between uploads of the results to S3, where no checkpoint comes sooner
PAUSE_AFTER_FAILED_UPLOAD_SECONDS = 180  # Its retries hold training up for about a minute.


@dataclass(frozen=True)
class RunContext:
    """What the caller, a command or a sweep, provides to a run."""

    resources: Resources
    say: Callable[[str], None]
    stop_requested: Callable[[], bool]
    first_env_index: int = 0


class Training:
    """A run in progress, from `checkpoint` or from scratch. Results after the checkpoint are moved to `dropped/`."""

    def __init__(
        self,
        experiment: Experiment,
        facts: EnvFacts,
        run: RunFolder,
        checkpoint: Checkpoint | None,
        run_context: RunContext,
    ) -> None:
        self._experiment = experiment
        self._run = run
        self._say = run_context.say
        if checkpoint:
            if OFFERED_MASK in facts.interface and not checkpoint.policy["masked"]:
                self._say("This run began without the env's action mask, and goes on so. A new run would use it.")
            facts = facts_for_resume(facts, checkpoint.policy)
        self._description = experiment.model.model_dump(exclude={"hidden"}) | experiment.model.implied | facts.interface
        warm = None if checkpoint else warm_start(experiment, facts)
        earlier = checkpoint or warm
        if earlier and experiment.env:
            self._description["action"] = completed(earlier.policy, facts.interface)["action"]
        start = {name: checkpoint.progress[name] if checkpoint else 0 for name in COUNTS}
        rows = run.keep_results_until(start["iteration"])
        self.row: Row = rows[-1] if rows else start
        self._saved = start["iteration"] if checkpoint else None
        self._resumed_after = start["iteration"]
        self._evaluated: int | None = None
        self._opens_one_at_a_time = False  # whether the training envs must close before the evaluation env opens
        self._no_upload_before = 0.0
        self._assumes_summands = experiment.assumes_summands
        stored = {int(folder.name) for folder in checkpoints_in(run.path)}
        record = run.record()
        base = record.get("evaluation_base")
        self._rankings = kept_rankings(record)
        candidates = [row for row in candidate_rows(record, rows) if row["iteration"] in stored]
        self._best = best_rows(self._rankings, candidates)
        self._earlier_rows = deque((row for row in rows[:-1] if row.get("episodes")), WINDOW)
        self._names = ReportedNames(experiment, set(facts.info_keys), {column for row in rows for column in row})

        evaluation_index = run_context.first_env_index + env_index_count(experiment) - 1
        self.evaluator = source_of(experiment).evaluator(experiment, base, evaluation_index)
        with ExitStack() as stack:
            self._tracking = Tracking(experiment, run, rows, self._say)
            stack.callback(self._tracking.close)
            stack.callback(self.evaluator.close)
            self.algorithm = self._build_algorithm(facts, run_context, earlier)
            stack.callback(self.algorithm.stop)
            if note := self.algorithm.opening_note():
                self._say(note)
            if checkpoint:
                self.algorithm.load_experience(
                    run.path / REPLAY_FOLDER, self._say, checkpoint.progress.get("algorithm")
                )
                run_state.restore(self.algorithm, checkpoint)
            elif warm:
                self._say(warm.note)
                run_state.restore(self.algorithm, warm.checkpoint_over(run_state.weights_of(self.algorithm)))
                self.save()  # From here on, a resume needs no source.
            self._events = EventFile(run.path / EVENTS_FOLDER, start["env_steps"])
            stack.callback(self._events.close)
            self.close = stack.pop_all().close
        self._deadline = Deadline(experiment.stop.seconds, start["seconds"], run_context.stop_requested, self._say)
        self._published = time.monotonic()

    def _build_algorithm(self, facts: EnvFacts, run_context: RunContext, earlier: Checkpoint | WarmStart | None) -> Any:
        config = algorithm_config(self._experiment, facts, run_context.resources)
        options = runner_options(config)
        options["first_env_index"] = run_context.first_env_index
        options["actions"] = self._description.get("action")
        if earlier and self._experiment.env:
            observation = policy_interface(facts.interface)["observation"]
            config.rl_module(model_config=stored_image_keys(observation, earlier.weights))
        if self.row["iteration"]:  # The run's own seed would replay its first episodes.
            config.debugging(seed=derived_seed(self._experiment.seed, self.row["iteration"]))
        return config.build_algo()

    def _reached_target(self) -> str | None:
        return reached_target(self._experiment, [*self._earlier_rows, self.row])

    @property
    def share_done(self) -> float:
        """How far the run has come, from 0 to 1."""
        return 1 if self._reached_target() else min(share_done(self._experiment, self.row), 1)

    def step(self, milestones: int = 1) -> Row:
        """Train one iteration and store it. It is evaluated if it ends one of `milestones` equal parts of the run."""
        milestones_before = int(self.share_done * milestones)
        iteration = self.row["iteration"] + 1
        trained = self._train(iteration)
        if self.row.get("episodes"):
            self._earlier_rows.append(self.row)
        self.row = trained | {"iteration": iteration, "seconds": self._deadline.seconds}
        self._run.append(self.row)
        self._explain_unattributed()
        at_milestone = int(self.share_done * milestones) > milestones_before
        if at_milestone or iteration % self._experiment.evaluation.every_iterations == 0:
            self._evaluate()
        elif iteration % self._experiment.checkpoint.every_iterations == 0:
            self.save()
        elif time.monotonic() > self._published + PUBLISH_SECONDS:
            self._publish()
        self._events.add(self.row)
        self._tracking.add(self.row)
        self._names.check_row(self.row)
        return self.row

    def _explain_unattributed(self) -> None:
        """Say once what the weights do, if the components turn out not to add up to the reward."""
        rest = self.row.get(COMPONENTS + UNATTRIBUTED, 0)
        if self._assumes_summands and abs(rest) > NOTABLE_SHARE * max(abs(self.row.get("episode_return", 0)), 1):
            self._assumes_summands = False
            self._say(f"The components do not add up: {rest:+.3g} of an episode's return is {UNATTRIBUTED}. {SUMMANDS}")

    def _train(self, iteration: int) -> Row:
        """Train one iteration and return its metrics. If `stop.seconds` cuts it off, the row has no new steps."""
        try:
            with self._deadline.enforced(f"iteration {iteration}", self._abort):
                return run_state.result_row(self.algorithm.train())
        except EnvHungError:
            self.save()
            raise
        except OutOfTimeError as error:
            if iteration == 1:
                self.save()
                raise WorkError(f"{error}, so nothing was trained. Raise it, or see why the env is so slow.") from error
            self._say(f"{error}.")
            return {name: self.row[name] for name in ("env_steps", "phase") if name in self.row} | {"episodes": 0}

    def _evaluate(self) -> None:
        """Add the policy's scores to the last row. Its weights are saved first, since the env may crash."""
        self.save()
        is_last = self.share_done == 1
        run_state.notify(self.algorithm, "on_evaluate_start", metrics_logger=self.algorithm.metrics)
        if is_last or self._opens_one_at_a_time:
            with suppress(OutOfTimeError), self._deadline.enforced("the envs to close", self._abort):
                self.algorithm.close_envs()
        try:
            with self._deadline.enforced("the evaluation", self._abort):
                self._open_evaluator()
                self.evaluator.play_agent(live_module(self.algorithm), self._description)
        except OutOfTimeError as error:
            self.evaluator.close()
            self._say(f"{error}, so it has no score.")
            self.row["seconds"] = self._deadline.seconds
        except EnvHungError as error:
            self.evaluator.close()
            if is_last:
                raise WorkError(f"in the last evaluation, {error}. The weights are saved.") from error
            self._say(f"In the evaluation, {error}. Training goes on without these scores.")
            return
        scores = self.evaluator.scores().get(AGENT, {})
        run_state.notify(
            self.algorithm, "on_evaluate_end", metrics_logger=self.algorithm.metrics, evaluation_metrics=scores
        )
        self.row |= {f"eval/{name}": value for name, value in scores.items()}
        self._run.replace_last(self.row)
        self._evaluated = self.row["iteration"]
        self._best = best_rows(self._rankings, [*self._best.values(), self.row])
        self._publish()

    def _open_evaluator(self) -> None:
        """Open the evaluation env. If it cannot open twice, as when it holds a port, close the training envs first."""
        try:
            self.evaluator.open()
        except InputError as refusal:
            if self._opens_one_at_a_time or self.share_done == 1:
                raise
            self.algorithm.close_envs()
            self.evaluator.open()
            self._opens_one_at_a_time = True
            self._say(
                f"The env does not open twice at once ({refusal}). So training's envs are closed for each "
                "evaluation, which cuts their episodes short. A constructor that takes env_index can avoid that."
            )

    def checkpoint(self) -> Checkpoint:
        """Return the algorithm's present state, with the counts of the last row."""
        captured = run_state.capture(self.algorithm, self._description)
        return replace(captured, progress=captured.progress | {name: self.row[name] for name in COUNTS})

    def save(self) -> None:
        """Store a checkpoint of the last row, unless there is one."""
        if self._saved == self.row["iteration"]:
            return
        if self._saved in (None, self._resumed_after):
            record_outputs(self._run)
        self._run.sync_results()  # A checkpoint must never be ahead of the rows.
        save_checkpoint(self._run.path, self.checkpoint(), also_keep=[row["iteration"] for row in self._best.values()])
        self._saved = self.row["iteration"]
        self.algorithm.save_experience(self._run.path / REPLAY_FOLDER, self._say)  # last, since it may not fit
        self._publish()

    def _publish(self) -> None:
        """Upload the folder, if it is kept on S3. A failure does not end the run: the next upload catches up."""
        if time.monotonic() < self._no_upload_before:
            return
        try:
            self._run.publish()
        except WorkError as error:
            self._say(f"{error}. Training goes on, and the upload is tried again later.")
            self._no_upload_before = time.monotonic() + PAUSE_AFTER_FAILED_UPLOAD_SECONDS
        self._published = time.monotonic()

    def finish(self) -> dict[str, Scores]:
        """Play the baselines, and mark the run as finished. Return the last scores, by agent."""
        if self._evaluated != self.row["iteration"]:  # It was resumed at its end.
            self._evaluate()
            self._tracking.add(self.row)
            self._names.check_row(self.row)
        if self.evaluator.scores():
            try:
                with self._deadline.enforced("the baselines' evaluation", self._abort):
                    self.evaluator.play_baselines()
            except (BaselineError, EnvHungError, MaskError, OutOfTimeError) as error:
                self._say(f"Not all baselines were scored: {error}.")
        reached = self._reached_target()
        ending = f"The run ends, since {reached}." if reached else early_end_note(self._experiment, self.row)
        for note in filter(None, (self.algorithm.closing_warning(), ending)):
            self._say(note)
        self.evaluator.store(self._run.path)
        self._run.update(status="finished")
        return self.evaluator.scores()

    def _abort(self, reason: BaseException) -> NoReturn:
        """Save and end the process, from the watchdog's thread, since the main one is stuck in native code."""
        interrupted = isinstance(reason, KeyboardInterrupt)
        advice = (
            f"The env is stuck in code that cannot be interrupted. Iteration {self.row['iteration']} is saved, and "
            "--resume goes on. With workers.env_runners above 0, such a runner is restarted instead."
        )
        try:
            print(
                f"Interrupted. {advice}" if interrupted else f"error: {reason}. {advice}", file=sys.stderr, flush=True
            )
            with recording_failure(self._run):
                self.save()
                raise reason if interrupted else WorkError(f"{reason}. {advice}")
        finally:
            with suppress(Exception):  # Nothing may keep the process from ending.
                self._tracking.close()
            sys.stdout.flush()
            watchdog.exit_with_children(130 if interrupted else 1)
