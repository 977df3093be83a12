"""Resolves `auto` for the machines at hand. It never changes the batch size."""

from dataclasses import dataclass

import ray
import torch

from runsleuth.errors import InputError
from runsleuth.experiment.preflight import EnvFacts
from runsleuth.experiment.schema import AUTO, Experiment, Workers
from runsleuth.ray_private import local_cpus

LEARNER_CPUS = 4  # up to this many cores, the learner puts them to better use than a remote runner would
MIN_STEPS_FOR_RUNNER = 512  # a smaller share of the batch costs more to send than to sample
MIN_STEPS_FOR_ENV = 32  # in a fragment, so that advantages look some way ahead
MAX_NATIVE_ENVS, MAX_LOOPED_ENVS = 256, 16


@dataclass(frozen=True)
class Resources:
    cpus: float
    gpus: float
    can_grow: bool  # a cluster that we joined may scale up, and this machine will not


def available_resources() -> Resources:
    if not ray.is_initialized():
        return Resources(local_cpus(), torch.cuda.device_count(), can_grow=False)
    total = ray.cluster_resources()
    return Resources(total.get("CPU", 0), total.get("GPU", 0), can_grow=True)


def _gpus(workers: Workers, resources: Resources) -> float:
    # With no remote learner the learning happens in this process, whatever the cluster has elsewhere.
    present = resources.gpus if workers.learners else torch.cuda.device_count()
    learners = max(workers.learners, 1)
    if workers.gpus_per_learner == AUTO:
        return int(present >= learners)
    needed = workers.gpus_per_learner * learners
    if needed > present and not (workers.learners and resources.can_grow):
        raise InputError(
            f"workers.gpus_per_learner asks for {needed:g} GPU in all, and this machine has {present:g}. Use auto or 0."
        )
    return float(workers.gpus_per_learner) if workers.gpus_per_learner % 1 else int(workers.gpus_per_learner)


def resolve_workers(experiment: Experiment, facts: EnvFacts, resources: Resources) -> Experiment:
    workers = experiment.workers
    batch = experiment.training.train_batch_size_per_learner * max(workers.learners, 1)
    runners, envs = workers.env_runners, workers.envs_per_runner
    if runners == AUTO:
        runners = min(int(resources.cpus) - LEARNER_CPUS - workers.learners, batch // MIN_STEPS_FOR_RUNNER)
        runners = max(runners, int(experiment.training.overlap_sampling))
    if envs == AUTO:
        most = MAX_NATIVE_ENVS if facts.natively_vectorised and not facts.stock_reason else MAX_LOOPED_ENVS
        envs = min(max(batch // max(runners, 1) // MIN_STEPS_FOR_ENV, 1), most)
    if max(runners, 1) * envs > batch:
        raise InputError(f"workers asks for {max(runners, 1) * envs} envs, and a batch has only {batch} steps to share")
    resolved = Workers(
        env_runners=runners, envs_per_runner=envs, learners=workers.learners, gpus_per_learner=_gpus(workers, resources)
    )
    return experiment.model_copy(update={"workers": resolved})
