"""Trains one experiment into a run folder."""

import os
import platform
import signal
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any, Protocol

import torch
from tensorboardX import SummaryWriter

from runsleuth.agents.baselines import baselines_for, make_baseline
from runsleuth.agents.envs import Env
from runsleuth.agents.evaluation import Agent, evaluate, evaluation_settings
from runsleuth.agents.policy import Policy
from runsleuth.cluster import ray_session
from runsleuth.errors import InputError, WorkError, one_line
from runsleuth.experiment.document import dump
from runsleuth.experiment.preflight import EnvFacts, make_evaluation_env
from runsleuth.experiment.rllib_config import algorithm_config
from runsleuth.experiment.schema import Experiment
from runsleuth.experiment.workers import available_resources, resolve_workers
from runsleuth.ray_private import loopback_only
from runsleuth.rllib import state
from runsleuth.runs.checkpoint import Checkpoint, save_checkpoint
from runsleuth.runs.folder import ERROR_FILE, EVENTS_FOLDER, RunFolder

RECORDED_PACKAGES = ("runsleuth", "ray", "torch", "gymnasium", "numpy")
Row = dict[str, Any]


class Watcher(Protocol):
    def started(self, experiment: Experiment, facts: EnvFacts, folder: Path) -> None: ...
    def iterated(self, row: Row, share_done: float) -> None: ...


@contextmanager
def _stop_requests() -> Iterator[threading.Event]:
    """A first Ctrl-C or SIGTERM lets the iteration end and be saved. A second stops at once."""
    requested = threading.Event()

    def request(*_: object) -> None:
        if requested.is_set():
            raise KeyboardInterrupt
        requested.set()

    signals = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    handlers = {number: signal.signal(number, request) for number in signals}
    try:
        yield requested
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


class _Training:
    def __init__(self, experiment: Experiment, facts: EnvFacts, run: RunFolder, algorithm: Any, env: Env) -> None:
        self._experiment, self._run, self._algorithm, self._env = experiment, run, algorithm, env
        self._description = facts.interface | {"activation": experiment.model.activation}
        self._best: tuple[float, Path] | None = None

    def score(self, agent: Agent) -> dict[str, float]:
        return evaluate(agent, self._env, self._experiment.evaluation.episodes)

    def _save(self, row: Row) -> None:
        progress = {name: row[name] for name in ("iteration", "env_steps", "seconds")}
        progress["curriculum"] = state.curriculum_of(self._algorithm)
        weights, optimizer = state.weights_of(self._algorithm), state.optimizer_of(self._algorithm)
        score = row.get("eval/episode_return")
        best = score is not None and (self._best is None or score >= self._best[0])
        keep = self._best[1] if self._best and not best else None
        folder = save_checkpoint(self._run.path, Checkpoint(weights, optimizer, self._description, progress), keep)
        if best:
            self._best = (row["eval/episode_return"], folder)

    def rows(self, stopping: threading.Event) -> Iterator[tuple[Row, float]]:
        """Each iteration's row, once it is stored, and the share of the run that is done."""
        experiment, start, done = self._experiment, time.monotonic(), 0.0
        while done < 1:
            row: Row = state.result_row(self._algorithm.train()) | {"seconds": time.monotonic() - start}
            done = min(experiment.stop.share_done(row["env_steps"], row["iteration"], row["seconds"]), 1)
            if done == 1 or row["iteration"] % experiment.evaluation.every_iterations == 0:
                scores = self.score(Policy(self._description, state.weights_of(self._algorithm)))
                row |= {f"eval/{name}": value for name, value in scores.items()}
            self._run.append(row)
            interrupted = stopping.is_set() and done < 1
            if interrupted or done == 1 or row["iteration"] % experiment.checkpoint.every_iterations == 0:
                self._save(row)
            yield row, done
            if interrupted:
                raise KeyboardInterrupt(f"Iteration {row['iteration']} is saved in {self._run.path}.")


def _record(experiment: Experiment, facts: EnvFacts) -> dict[str, Any]:
    return {
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "versions": {"python": platform.python_version()}
        | {name: metadata.version(name) for name in RECORDED_PACKAGES},
        "env": facts.provenance,
        "experiment": experiment.model_dump(),
    }


@contextmanager
def _recording_outcome(run: RunFolder) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        run.set_status("interrupted")
        raise
    except Exception as error:
        (run.path / ERROR_FILE).write_text(traceback.format_exc(), encoding="utf-8")
        run.set_status("failed")
        if isinstance(error, InputError | WorkError):
            raise
        cause: BaseException = error
        while not str(cause) and cause.__cause__:  # RLlib wraps an env's error in an empty one
            cause = cause.__cause__
        raise WorkError(
            f"training failed: {one_line(cause):.500}. The traceback is in {run.path / ERROR_FILE}"
        ) from error
    run.set_status("finished")


def train(experiment: Experiment, facts: EnvFacts, folder: Path, address: str | None, watcher: Watcher) -> Row:
    """Train, then return the last iteration's counts and the scores of the agent and its baselines."""
    address = address or os.environ.get("RAY_ADDRESS")
    joins = address not in (None, "local")
    runtime_env = {key: value for key, value in experiment.runtime_env.items() if value} or None
    with ExitStack() as stack:
        stack.enter_context(ray_session(address, runtime_env) if joins else loopback_only())
        resources = available_resources()
        experiment = resolve_workers(experiment, facts, resources)
        config = algorithm_config(experiment, facts, resources)
        workers = experiment.workers
        if workers.env_runners or workers.learners or workers.gpus_per_learner:  # RLlib asks Ray which GPU is its own
            stack.enter_context(ray_session(address, runtime_env))
        if experiment.training.overlap_sampling and not joins:
            # The runners work while the learner does, and threads that wait for a busy core stall all the others.
            spare = int(resources.cpus) - workers.env_runners
            torch.set_num_threads(max(min(spare, torch.get_num_threads()), 1))

        run = RunFolder(folder)
        run.create(_record(experiment, facts), dump(experiment.model_dump(exclude_none=True)))
        watcher.started(experiment, facts, folder)
        stack.enter_context(_recording_outcome(run))
        algorithm = config.build_algo()
        stack.callback(algorithm.stop)
        env = stack.enter_context(make_evaluation_env(experiment))
        events = stack.enter_context(SummaryWriter(str(folder / EVENTS_FOLDER)))
        training = _Training(experiment, facts, run, algorithm, env)
        for row, done in training.rows(stack.enter_context(_stop_requests())):
            for name, value in row.items():
                if isinstance(value, int | float):
                    events.add_scalar(name, value, row["env_steps"])
            watcher.iterated(row, done)

        scores = {
            "agent": {name.removeprefix("eval/"): value for name, value in row.items() if name.startswith("eval/")}
        }
        scores |= {name: training.score(make_baseline(name, env)) for name in baselines_for(env)}
    counts = {"iterations": row["iteration"], "env_steps": row["env_steps"], "seconds": row["seconds"]}
    split = evaluation_settings(experiment.env.id, {}, experiment.evaluation.env).get("split")
    return {"run": str(folder), **counts, "split": split, "phase": row.get("phase"), "evaluation": scores}
