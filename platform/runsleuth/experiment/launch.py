"""Trains one experiment into a run folder."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Protocol

import torch

from runsleuth.cluster import joins_cluster, ray_session
from runsleuth.experiment.preflight import EnvFacts
from runsleuth.experiment.readiness import await_resources, check_nodes, explaining_wait, joined_cluster
from runsleuth.experiment.recording import record_start, recording_failure
from runsleuth.experiment.schema import Experiment
from runsleuth.experiment.training import Row, Training, latest_checkpoint
from runsleuth.experiment.workers import available_resources, resolve_workers, worker_bundles
from runsleuth.ray_private import loopback_only
from runsleuth.runs.folder import RunFolder
from runsleuth.runs.location import Location, Mirror


class Watcher(Protocol):
    def say(self, text: str) -> None: ...
    def started(self, experiment: Experiment, facts: EnvFacts, folder: Location) -> None: ...
    def iterated(self, row: Row, share_done: float) -> None: ...


@contextmanager
def handling_signals(handler: Callable[[], None], *numbers: int) -> Iterator[None]:
    mine = numbers if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, lambda *_: handler()) for number in mine}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)


def terminating_as_interrupt() -> ExitStack:
    """SIGTERM does whatever Ctrl-C would."""
    stack = ExitStack()
    stack.enter_context(handling_signals(lambda: signal.raise_signal(signal.SIGINT), signal.SIGTERM))
    return stack


def _iterate(training: Training, location: Location, watcher: Watcher) -> None:
    """A first Ctrl-C or SIGTERM lets the iteration end and be saved. A second stops at once."""
    stopping = threading.Event()

    def request() -> None:
        if stopping.is_set():
            raise KeyboardInterrupt
        stopping.set()

    with handling_signals(request, signal.SIGINT, signal.SIGTERM):
        while training.share_done < 1:
            if stopping.is_set():
                training.save()
                raise KeyboardInterrupt(
                    f"Iteration {training.row['iteration']} is saved in {location}. --resume goes on."
                )
            watcher.iterated(training.step(), training.share_done)


def train(experiment: Experiment, facts: EnvFacts, mirror: Mirror, address: str | None, watcher: Watcher) -> Row:
    """Goes on from the folder's last checkpoint, if any. Returns the last counts and the final scores."""
    run, joins = RunFolder(mirror.path, mirror.push), joins_cluster(address)
    checkpoint = latest_checkpoint(run)
    with ExitStack() as stack:
        stack.enter_context(joined_cluster(address, [experiment]) if joins else loopback_only())
        resources = available_resources(joins)
        experiment = resolve_workers(experiment, facts, resources)
        workers = experiment.workers
        # RLlib asks Ray which GPU is its own, and APPO passes even local samples through Ray's object store.
        if workers.env_runners or workers.learners or workers.gpus_per_learner or experiment.algorithm == "appo":
            stack.enter_context(ray_session(address, experiment.ray_runtime_env()))
        stack.enter_context(terminating_as_interrupt())
        if joins:
            await_resources(worker_bundles(experiment, resources), watcher.say)
        if workers.env_runners and (joins or experiment.ray_runtime_env()):
            check_nodes(experiment, None, watcher.say)
        if experiment.overlaps and not joins:
            # The runners work while the learner does, and threads that wait for a busy core stall all the others.
            spare = int(resources.cpus) - workers.env_runners
            torch.set_num_threads(max(min(spare, torch.get_num_threads()), 1))

        stack.enter_context(recording_failure(run))
        iteration = checkpoint.progress["iteration"] if checkpoint else 0
        record_start(run, experiment, iteration, env=facts.provenance)
        watcher.started(experiment, facts, mirror.location)
        with explaining_wait("Waiting for the workers to start", watcher.say):
            training = Training(experiment, facts, resources, run, checkpoint)
        stack.callback(training.close)
        if checkpoint:
            reached = ', which has reached "stop". Raise that to train on' * (training.share_done == 1)
            watcher.say(f"Resuming after iteration {iteration}{reached}.")
        _iterate(training, mirror.location, watcher)
        scores, row = training.finish(), training.row
    counts = {"iterations": row["iteration"], "env_steps": row["env_steps"], "seconds": row["seconds"]}
    return {
        "run": mirror.location.text,
        **counts,
        "split": training.judge.split,
        "phase": row.get("phase"),
        "evaluation": scores,
    }
