"""Resolves each `auto` in `workers` from the available CPUs, GPUs and memory. It never changes the batch size."""

import math
from dataclasses import dataclass

import ray

from runsleuth.algorithms import memory
from runsleuth.algorithms.registry import algorithm_of
from runsleuth.algorithms.spec import BatchSpec
from runsleuth.cluster.gpus import Gpus, cluster_gpus, local_gpus
from runsleuth.cluster.ray_private import autoscales, local_cpus, local_memory
from runsleuth.envs.resolver import training_env_count
from runsleuth.errors import InputError
from runsleuth.experiment.gpu_request import LARGEST_SHARED_FRACTION, check_gpus_are_not_shared
from runsleuth.experiment.vectorization import choose_vectorization
from runsleuth.schema.data_source import EnvFacts
from runsleuth.schema.env import Vectorization
from runsleuth.schema.experiment import Experiment, Workers
from runsleuth.schema.fields import AUTO

LEARNER_CPUS = 4  # up to this many cores, the learner puts them to better use than a remote runner would
Bundle = dict[str, float]  # what one process asks of Ray


@dataclass(frozen=True)
class Resources:
    """The machines on which an experiment will run."""

    cpus: float
    gpus: float  # that Ray may give to learners, and that torch can use
    can_grow: bool  # a cluster that we joined may scale up, and this machine will not
    for_trial: bool = False  # the algorithm runs in a worker of Ray's, beside other trials
    cluster_memory: float = 0  # the bytes of all the nodes of a cluster that we joined
    gpu_fault: str | None = None  # why torch cannot use the other GPUs
    trials: int = 1  # in the sweep
    adds_nodes: bool = False  # an autoscaler rents nodes for the trials that wait


def available_resources(joined: bool = False, *, with_gpus: bool = True) -> Resources:
    """Return the resources of the cluster that we have joined, or else this machine's.

    Counting the GPUs starts CUDA's driver, and takes seconds on a cluster. Without `with_gpus`, none are counted.
    """
    count_gpus = cluster_gpus if joined else local_gpus
    gpus = count_gpus() if with_gpus else Gpus(0)
    if not joined:
        return Resources(local_cpus(), gpus.usable, can_grow=False, gpu_fault=gpus.fault)
    total = ray.cluster_resources()
    cluster_memory = total.get("memory", 0) + total.get("object_store_memory", 0)
    return Resources(
        total.get("CPU", 0), gpus.usable, can_grow=True, cluster_memory=cluster_memory, gpu_fault=gpus.fault
    )


def env_index_count(experiment: Experiment) -> int:
    """Count the env indices that a run may use. The last is its evaluation's."""
    return training_env_count(experiment.workers.env_runners, experiment.workers.envs_per_runner) + 1


def asks_ray_for_gpus(workers: Workers) -> bool:
    """Tell whether a single run may have remote learners on GPUs."""
    return bool(workers.learners and workers.gpus_per_learner)


def _ray_places_learners(workers: Workers, resources: Resources) -> bool:
    return bool(workers.learners) or resources.for_trial


def _gpus_for_learners(workers: Workers, resources: Resources) -> Gpus:
    """Return the GPUs that the learners could have. A local learner has this machine's, not the cluster's."""
    if _ray_places_learners(workers, resources):
        return Gpus(resources.gpus, resources.gpu_fault)
    return local_gpus()


def _trials_at_once(workers: Workers, resources: Resources) -> int:
    """Count the trials that could run side by side if they learned on CPUs."""
    if resources.adds_nodes:
        return resources.trials
    cores_for_trial = 1 + workers.env_runners + workers.learners
    with_room = max(int(resources.cpus // cores_for_trial), 1)
    return min(with_room, resources.trials)


def _auto_gpus(workers: Workers, resources: Resources) -> int:
    """Give each learner a GPU, unless there are too few, or trials would have to take turns at them."""
    learners_at_once = max(workers.learners, 1) * _trials_at_once(workers, resources)
    return int(_gpus_for_learners(workers, resources).usable >= learners_at_once)


def why_gpus_are_idle(asked: Workers, resolved: Workers, resources: Resources) -> str | None:
    """Return a line for the user if `auto` has chosen the CPU although there is a GPU."""
    if asked.gpus_per_learner != AUTO or resolved.gpus_per_learner:
        return None
    gpus = _gpus_for_learners(resolved, resources)
    if gpus.fault:
        return f"Learning is on the CPU: {gpus.fault}."
    if not gpus.usable:
        return None
    if gpus.usable < resolved.learners:
        return f"Learning is on the CPU: {resolved.learners} learners cannot share {gpus.usable:g} GPU."
    remedy = "1" if resolved.learners > 1 else "1, or to a share such as 0.25"
    return (
        f"Learning is on the CPU, so that the trials need not take turns at {gpus.usable:g} GPU. "
        f"To learn on a GPU, set workers.gpus_per_learner to {remedy}."
    )


def unusable_gpu_error(fault: str) -> InputError:
    """Return the refusal of an experiment that asks for a GPU that torch cannot use."""
    return InputError(f"workers.gpus_per_learner asks for a GPU, but {fault}. Mend that, or use auto or 0.")


def gpus_held(share: float) -> float:
    """Return how much of a GPU a request occupies. It is the whole GPU if two such requests do not fit on one."""
    return math.ceil(share) if share > LARGEST_SHARED_FRACTION else share


def _gpus_per_learner(workers: Workers, resources: Resources) -> float:
    """Return each learner's GPUs. `workers.env_runners` must be resolved already."""
    if workers.gpus_per_learner == AUTO:
        return _auto_gpus(workers, resources)
    if not workers.gpus_per_learner:
        return 0
    check_gpus_are_not_shared(workers)
    share: float = min(workers.gpus_per_learner, 1)  # `check_gpu_request` lets only a resumed run ask for more.
    needed = gpus_held(share) * max(workers.learners, 1)
    gpus = _gpus_for_learners(workers, resources)
    if needed <= gpus.usable:
        return share
    if gpus.fault:
        raise unusable_gpu_error(gpus.fault)
    if resources.can_grow and _ray_places_learners(workers, resources):
        return share
    raise InputError(
        f"workers.gpus_per_learner asks for {needed:g} GPU in all, and torch sees {gpus.usable:g} on this machine. "
        "Use auto or 0."
    )


def _runner_count(experiment: Experiment, batch: BatchSpec, resources: Resources) -> int:
    workers = experiment.workers
    if batch.sampled_by_learners:
        if workers.env_runners not in (AUTO, 0):
            raise InputError(
                f"workers.env_runners must be 0: under {experiment.algorithm}, each learner steps its own copies of a "
                "tensor env. Raise workers.envs_per_runner or workers.learners."
            )
        return 0
    if workers.env_runners != AUTO:
        return int(workers.env_runners)
    # In a sweep, spare cores are better spent on more trials.
    spare_cpus = 0 if resources.for_trial else int(resources.cpus) - LEARNER_CPUS - workers.learners
    worthwhile = min(spare_cpus, batch.size // batch.least_for_runner)
    return max(worthwhile, 1 if experiment.overlaps else 0)


def _envs_per_runner(experiment: Experiment, batch: BatchSpec, runners: int) -> int:
    samplers = experiment.workers.learners if batch.sampled_by_learners else runners
    sharing_runners = 1 if batch.fragment_length else max(samplers, 1)
    envs = experiment.workers.envs_per_runner
    if envs == AUTO:
        envs = min(max(batch.size // sharing_runners // batch.least_for_env, 1), batch.most_envs)
    if sharing_runners * envs > batch.size:
        raise InputError(
            f"workers asks for {sharing_runners * envs} envs, "
            f"and a batch of {batch.size} is too small to share among them. Raise {batch.key}."
        )
    if batch.fragment_length and batch.size % (envs * batch.fragment_length):
        raise InputError(
            f"{experiment.algorithm}'s batch of {batch.size} must be a multiple of a runner's sample: "
            f"workers.envs_per_runner ({envs}) times training.rollout_fragment_length ({batch.fragment_length})"
        )
    return int(envs)


def _memory_shortage(experiment: Experiment, facts: EnvFacts, resources: Resources) -> InputError | None:
    algorithm = algorithm_of(experiment)
    sizes = memory.process_sizes(experiment, facts) | algorithm.sizes(experiment, facts)
    if experiment.env:
        batch = algorithm.batch(experiment, facts)
        sizes[batch.key] = batch.size * memory.step_bytes(facts)
    shortage = memory.shortage(sizes, local_memory() + resources.cluster_memory)
    return None if shortage and resources.cluster_memory and autoscales() else shortage


def _cores_for_runner(experiment: Experiment, resources: Resources) -> float:
    """Count the cores that one runner's envs may use. In a sweep or on a cluster, it has only the one it reserves."""
    runners = experiment.workers.env_runners
    if resources.for_trial or (runners and resources.can_grow):
        return 1
    cores = local_cpus() if resources.can_grow else resources.cpus
    return float(max(cores / max(runners, 1), 1))


def _with_vectorization(experiment: Experiment, vectorization: Vectorization) -> Experiment:
    return experiment.model_copy(update={"env": experiment.env.model_copy(update={"vectorization": vectorization})})


def _resolve_vectorization(experiment: Experiment, facts: EnvFacts, resources: Resources) -> Experiment:
    chosen = choose_vectorization(experiment, facts, _cores_for_runner(experiment, resources))
    resolved = _with_vectorization(experiment, chosen)
    if chosen == "async" and experiment.env.vectorization == AUTO and _memory_shortage(resolved, facts, resources):
        return _with_vectorization(experiment, "sync")
    return resolved


def resolve_workers(
    experiment: Experiment, facts: EnvFacts, resources: Resources, *, to_train: bool = True
) -> Experiment:
    """Return the experiment with its `auto` values chosen. Raise `InputError` if these resources cannot run it.

    Unless it is `to_train` here, `env.vectorization` may stay `auto`. That choice refuses nothing, and imports RLlib.
    """
    algorithm = algorithm_of(experiment)
    batch = algorithm.batch(experiment, facts)
    runners = _runner_count(experiment, batch, resources)
    sampling = {"env_runners": runners, "envs_per_runner": _envs_per_runner(experiment, batch, runners)}
    resolved = experiment.workers.model_copy(update=sampling)
    resolved = resolved.model_copy(update={"gpus_per_learner": _gpus_per_learner(resolved, resources)})
    limit = algorithm.auto_clip(facts) if experiment.adjoint_clip == AUTO else experiment.adjoint_clip
    experiment = experiment.model_copy(update={"workers": resolved, "adjoint_clip": limit})
    if experiment.env and (to_train or experiment.env.vectorization != AUTO):
        experiment = _resolve_vectorization(experiment, facts, resources)
    shortage = _memory_shortage(experiment, facts, resources)
    if shortage:
        raise shortage
    return experiment


def cpus_per_worker(experiment: Experiment, resources: Resources) -> float:
    """Return each worker's cores. On one machine, more workers than cores share them instead of waiting for ever."""
    actors = experiment.workers.env_runners + experiment.workers.learners
    if resources.for_trial:
        actors += 1
    if resources.can_grow or actors <= resources.cpus:
        return 1
    return float(math.floor(100 * resources.cpus / actors) / 100)


def worker_bundles(experiment: Experiment, resources: Resources) -> list[Bundle]:
    """Return what the runners and then the learners ask for. RLlib takes them from a placement group in this order."""
    workers = experiment.workers
    runner = {"CPU": cpus_per_worker(experiment, resources)}
    learner = {"GPU": workers.gpus_per_learner} if workers.gpus_per_learner else runner
    return [runner for _ in range(workers.env_runners)] + [learner for _ in range(workers.learners)]


def trial_bundles(experiment: Experiment, resources: Resources) -> list[Bundle]:
    """Return what a trial's own process asks for, and then its workers."""
    trial = {"CPU": cpus_per_worker(experiment, resources)}
    if experiment.workers.gpus_per_learner and not experiment.workers.learners:
        trial["GPU"] = experiment.workers.gpus_per_learner
    return [trial, *worker_bundles(experiment, resources)]
