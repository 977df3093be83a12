"""Starts or joins Ray for one run, and trains it to its end."""

from contextlib import ExitStack
from typing import cast

import torch

from runsleuth.agents.evaluation import Scores
from runsleuth.algorithms.fault_tolerance import FaultTolerantAlgorithm
from runsleuth.cluster.ray_private import local_cpus, loopback_only
from runsleuth.cluster.session import joins_cluster, ray_session, user_is_connected
from runsleuth.experiment.env_survey import facts_for_resume
from runsleuth.experiment.rllib_config import algorithm_config
from runsleuth.experiment.workers import (
    asks_ray_for_gpus,
    resolve_workers,
    why_gpus_are_idle,
    worker_bundles,
)
from runsleuth.launch.interrupts import StopRequest, terminating_as_interrupt
from runsleuth.launch.readiness import (
    await_resources,
    check_added_gpus,
    check_nodes,
    counted_resources,
    explaining_wait,
    joined_cluster,
)
from runsleuth.launch.run_record import record_start, recording_failure
from runsleuth.launch.trainer import Row, RunContext, Training
from runsleuth.launch.watchers import RunWatcher
from runsleuth.learners.threads import user_has_set_threads
from runsleuth.runs.folder import RunFolder
from runsleuth.runs.resume_point import resume_point
from runsleuth.runs.storage import Location, Mirror
from runsleuth.schema.data_source import EnvFacts
from runsleuth.schema.experiment import Experiment


def _train_to_the_end(
    training: Training, stop: StopRequest, location: Location, watcher: RunWatcher
) -> dict[str, Scores]:
    """Train until `stop`, and return the final scores.

    After one Ctrl-C or SIGTERM, the iteration gets a few seconds to finish and a checkpoint is saved. A second one
    stops at once.
    """
    with stop.listening():
        try:
            while training.share_done < 1 and not stop.is_set():
                watcher.iterated(training.step(), training.share_done)
            if training.share_done == 1:
                return training.finish()
        except KeyboardInterrupt:
            if stop.was_repeated:  # It may have come in the middle of an update.
                raise
        training.save()
        raise KeyboardInterrupt(f"Iteration {training.row['iteration']} is saved in {location}. --resume goes on.")


def _limit_threads(busy_runners: int) -> None:
    """Limit torch's threads to the cores that a container allows and runners leave free. One that waits stalls all."""
    if not user_has_set_threads():
        torch.set_num_threads(max(min(local_cpus() - busy_runners, torch.get_num_threads()), 1))


def launch(experiment: Experiment, facts: EnvFacts, mirror: Mirror, address: str | None, watcher: RunWatcher) -> Row:
    """Train a validated experiment in a locked run folder, from its last checkpoint if it has one."""
    run = RunFolder(mirror.path, mirror.push)
    joins = joins_cluster(address)
    checkpoint = resume_point(run, watcher.say)
    with ExitStack() as stack:
        if not user_is_connected():
            stack.enter_context(joined_cluster(address, [experiment]) if joins else loopback_only())
        asked = experiment.workers
        resources = counted_resources(joins, watcher.say, with_gpus=asks_ray_for_gpus(asked))
        experiment = resolve_workers(experiment, facts, resources)
        trained_facts = facts_for_resume(facts, checkpoint.policy) if checkpoint else facts
        config = algorithm_config(experiment, trained_facts, resources)
        if cast(type[FaultTolerantAlgorithm], config.algo_class).needs_ray(config):
            stack.enter_context(ray_session(address, experiment.ray_runtime_env()))
        stack.enter_context(terminating_as_interrupt())
        if joins:
            await_resources(worker_bundles(experiment, resources), watcher.say)
            check_added_gpus(worker_bundles(experiment, resources), resources)
        has_remote_workers = experiment.workers.env_runners or experiment.workers.learners
        if has_remote_workers and (joins or experiment.ray_runtime_env()):
            check_nodes(experiment, None, watcher.say)
        _limit_threads(experiment.workers.env_runners if experiment.overlaps and not joins else 0)

        stack.enter_context(recording_failure(run))
        iteration = checkpoint.progress["iteration"] if checkpoint else 0
        record_start(run, experiment, iteration, facts.outputs, env=facts.provenance)
        watcher.started(experiment, facts, mirror.location)
        for notice in filter(None, (facts.policies_summary, why_gpus_are_idle(asked, experiment.workers, resources))):
            watcher.say(notice)
        stop = StopRequest()
        with explaining_wait("Waiting for the workers to start", watcher.say):
            training = Training(experiment, facts, run, checkpoint, RunContext(resources, watcher.say, stop.is_set))
        stack.callback(training.close)
        if checkpoint:
            reached = ', which has reached "stop". Raise that to train on' if training.share_done == 1 else ""
            watcher.say(f"Resuming after iteration {iteration}{reached}.")
        scores = _train_to_the_end(training, stop, mirror.location, watcher)
    return {
        "run": mirror.location.text,
        "iterations": training.row["iteration"],
        "env_steps": training.row["env_steps"],
        "seconds": training.row["seconds"],
        "split": facts.split,
        "phase": training.row.get("phase"),
        "evaluation": scores,
    }
