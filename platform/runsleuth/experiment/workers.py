"""Resolves `auto` for the machines at hand. It never changes the batch size."""

import math
from dataclasses import dataclass

import ray
import torch

from runsleuth.errors import InputError
from runsleuth.experiment import memory
from runsleuth.experiment.fields import AUTO
from runsleuth.experiment.memory_need import least_need
from runsleuth.experiment.preflight import EnvFacts
from runsleuth.experiment.schema import Experiment, Workers
from runsleuth.ray_private import local_cpus

LEARNER_CPUS = 4  # up to this many cores, the learner puts them to better use than a remote runner would
MIN_STEPS_FOR_RUNNER = 512  # a smaller share of the batch costs more to send than to sample
MIN_PROBLEMS_FOR_RUNNER = 32
MIN_STEPS_FOR_ENV = 32  # in a fragment, so that advantages look some way ahead
MAX_NATIVE_ENVS, MAX_LOOPED_ENVS = 256, 16
Bundle = dict[str, float]  # what one process asks of Ray


@dataclass(frozen=True)
class Resources:
    cpus: float
    gpus: float
    can_grow: bool  # a cluster that we joined may scale up, and this machine will not
    for_trial: bool = False  # the algorithm runs in a worker of Ray's, beside other trials
    node_memory: tuple[float, ...] = ()  # the bytes of each node of a cluster that we joined


def available_resources(joined: bool = False) -> Resources:
    """Those of the cluster that we have joined, or else this machine's."""
    if not joined:
        return Resources(local_cpus(), torch.cuda.device_count(), can_grow=False)
    total = ray.cluster_resources()
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    node_memory = tuple(node.get("memory", 0) + node.get("object_store_memory", 0) for node in nodes)
    return Resources(total.get("CPU", 0), total.get("GPU", 0), can_grow=True, node_memory=node_memory)


def _gpus(workers: Workers, resources: Resources) -> float:
    # With no remote learner the learning happens in this process, whatever the cluster has elsewhere.
    present = resources.gpus if workers.learners or resources.for_trial else torch.cuda.device_count()
    learners = max(workers.learners, 1)
    if workers.gpus_per_learner == AUTO:
        return int(present >= learners)
    needed = workers.gpus_per_learner * learners
    if needed > present and not ((workers.learners or resources.for_trial) and resources.can_grow):
        raise InputError(
            f"workers.gpus_per_learner asks for {needed:g} GPU in all, and this machine has {present:g}. Use auto or 0."
        )
    return float(workers.gpus_per_learner) if workers.gpus_per_learner % 1 else int(workers.gpus_per_learner)


def _sampling(experiment: Experiment, facts: EnvFacts) -> tuple[int, int, int, int]:
    """The size of a batch, the least of it that is worth a runner and an env, and the most envs for a runner."""
    training, native = experiment.training, facts.natively_vectorised and not facts.stock_reason
    most = MAX_NATIVE_ENVS if native else MAX_LOOPED_ENVS
    if experiment.algorithm == "seq2slate":
        return 1, 2, 1, 1
    if experiment.algorithm == "reinforce":  # whose batch counts problems
        return training.batch_size, MIN_PROBLEMS_FOR_RUNNER, 1, most
    batch = training.train_batch_size_per_learner * max(experiment.workers.learners, 1)
    if experiment.algorithm == "appo":
        return batch, training.rollout_fragment_length, training.rollout_fragment_length, MAX_LOOPED_ENVS
    return batch, MIN_STEPS_FOR_RUNNER, MIN_STEPS_FOR_ENV, most


def _check_memory(experiment: Experiment, facts: EnvFacts, resources: Resources) -> None:
    layout = memory.lay_out(least_need(experiment, facts), experiment.workers)
    if resources.node_memory:
        memory.check_cluster(layout, resources.node_memory, driver_is_here=not resources.for_trial)
    else:
        memory.check_this_machine(layout)


def resolve_workers(experiment: Experiment, facts: EnvFacts, resources: Resources) -> Experiment:
    """Return the experiment with no `auto` left. Raise `InputError` if it cannot run on these resources."""
    workers, (batch, for_runner, for_env, most_envs) = experiment.workers, _sampling(experiment, facts)
    runners, envs = workers.env_runners, workers.envs_per_runner
    if runners == AUTO:
        spare = (
            0 if resources.for_trial else int(resources.cpus) - LEARNER_CPUS - workers.learners
        )  # more trials instead
        runners = max(min(spare, batch // for_runner), int(experiment.overlaps))
    sharing = 1 if experiment.algorithm == "appo" else max(runners, 1)  # its batch is from whichever runners are ready
    if envs == AUTO:
        envs = min(max(batch // sharing // for_env, 1), most_envs)
    if sharing * envs > batch:
        raise InputError(
            f"workers asks for {sharing * envs} envs, and a batch of {batch} is too small to share among them"
        )
    if experiment.algorithm == "appo" and batch % (envs * for_env):
        raise InputError(
            f"appo's batch of {batch} must be a multiple of a runner's sample: workers.envs_per_runner ({envs}) "
            f"times training.rollout_fragment_length ({for_env})"
        )
    resolved = workers.model_copy(
        update={"env_runners": runners, "envs_per_runner": envs, "gpus_per_learner": _gpus(workers, resources)}
    )
    experiment = experiment.model_copy(update={"workers": resolved})
    _check_memory(experiment, facts, resources)
    return experiment


def cpus_each(experiment: Experiment, resources: Resources) -> float:
    """On one machine, more workers than cores share the cores instead of waiting for ever."""
    actors = experiment.workers.env_runners + experiment.workers.learners + resources.for_trial
    return 1 if resources.can_grow or actors <= resources.cpus else math.floor(100 * resources.cpus / actors) / 100


def worker_bundles(experiment: Experiment, resources: Resources) -> list[Bundle]:
    """The runners' and then the learners', in the order in which RLlib takes them from a placement group."""
    workers, cpu = experiment.workers, {"CPU": cpus_each(experiment, resources)}
    learner = {"GPU": workers.gpus_per_learner} if workers.gpus_per_learner else cpu
    return [*[cpu] * workers.env_runners, *[learner] * workers.learners]


def trial_bundles(experiment: Experiment, resources: Resources) -> list[Bundle]:
    gpus = 0 if experiment.workers.learners else experiment.workers.gpus_per_learner
    own = {"CPU": cpus_each(experiment, resources)} | ({"GPU": gpus} if gpus else {})
    return [own, *worker_bundles(experiment, resources)]
