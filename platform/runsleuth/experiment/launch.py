"""Trains one experiment into a run folder."""

from contextlib import ExitStack
from typing import Protocol

import torch

from runsleuth.cluster import joins_cluster, ray_session
from runsleuth.experiment.interrupts import StopRequest, terminating_as_interrupt
from runsleuth.experiment.judging import Scores
from runsleuth.experiment.preflight import EnvFacts
from runsleuth.experiment.readiness import await_resources, check_nodes, explaining_wait, joined_cluster
from runsleuth.experiment.recording import record_start, recording_failure
from runsleuth.experiment.schema import Experiment
from runsleuth.experiment.training import Row, Surroundings, Training
from runsleuth.experiment.workers import available_resources, resolve_workers, worker_bundles
from runsleuth.ray_private import loopback_only
from runsleuth.runs.folder import RunFolder
from runsleuth.runs.location import Location, Mirror
from runsleuth.runs.resume_point import resume_point


class Watcher(Protocol):
    def say(self, text: str) -> None: ...
    def started(self, experiment: Experiment, facts: EnvFacts, folder: Location) -> None: ...
    def iterated(self, row: Row, share_done: float) -> None: ...


def _train_to_the_end(training: Training, stop: StopRequest, location: Location, watcher: Watcher) -> dict[str, Scores]:
    """A first Ctrl-C or SIGTERM gives the work under way a few seconds, and saves. A second stops at once."""
    with stop.listening():
        try:
            while training.share_done < 1 and not stop.is_made():
                watcher.iterated(training.step(), training.share_done)
            if training.share_done == 1:
                return training.finish()
        except KeyboardInterrupt:
            if stop.was_repeated:  # It may have come in the middle of an update.
                raise
        training.save()
        raise KeyboardInterrupt(f"Iteration {training.row['iteration']} is saved in {location}. --resume goes on.")


def train(experiment: Experiment, facts: EnvFacts, mirror: Mirror, address: str | None, watcher: Watcher) -> Row:
    """Goes on from the folder's last checkpoint, if any. Returns the last counts and the final scores."""
    run, joins = RunFolder(mirror.path, mirror.push), joins_cluster(address)
    checkpoint = resume_point(run, watcher.say)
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
        stop = StopRequest()
        with explaining_wait("Waiting for the workers to start", watcher.say):
            training = Training(experiment, facts, run, checkpoint, Surroundings(resources, watcher.say, stop.is_made))
        stack.callback(training.close)
        if checkpoint:
            reached = ', which has reached "stop". Raise that to train on' * (training.share_done == 1)
            watcher.say(f"Resuming after iteration {iteration}{reached}.")
        scores = _train_to_the_end(training, stop, mirror.location, watcher)
    row = training.row
    counts = {"iterations": row["iteration"], "env_steps": row["env_steps"], "seconds": row["seconds"]}
    return {
        "run": mirror.location.text,
        **counts,
        "split": training.judge.split,
        "phase": row.get("phase"),
        "evaluation": scores,
    }
