"""Ways for tests to run runsleuth: as a command, or as a live algorithm."""

import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import ray
import yaml

from runsleuth.cluster.ray_private import loopback_only
from runsleuth.experiment.loader import load_experiment
from runsleuth.experiment.preflight import preflight
from runsleuth.experiment.rllib_config import algorithm_config
from runsleuth.experiment.workers import Resources, resolve_workers
from runsleuth.launch import run as single_run
from runsleuth.launch.sweep import study
from runsleuth.runs.checkpoint import checkpoints_in, load_checkpoint
from runsleuth.runs.folder import RunFolder

ROOT = Path(__file__).parents[1]
DEBUGGER = "runsleuth.env:TrainingDebugger-v0"
DEBUGGER_V1 = "runsleuth.env:TrainingDebugger-v1"
SMALL_ROUNDS = {
    "learning_starts": 32,
    "batch_size": 16,
    "steps_per_round": 32,
    "rounds_per_iteration": 4,
    "updates_per_step": 0.125,
}
SMALL_BATCHES = {
    "ppo": {"train_batch_size_per_learner": 128, "minibatch_size": 64, "num_epochs": 1},
    "appo": {"train_batch_size_per_learner": 128},
    "sac": SMALL_ROUNDS,
    "dqn": SMALL_ROUNDS,
    "reinforce": {},
    "shac": {"horizon": 8, "windows_per_iteration": 1},
    "bc": {"batch_size": 64, "updates_per_iteration": 4},
    "seq2slate": {"batch_size": 64},
}


def toy(name):
    return f"{Path(__file__).with_name('toy_envs.py')}:{name}"


def tensor(name):
    return f"{Path(__file__).with_name('tensor_envs.py')}:{name}"


def runsleuth(*arguments, **options):
    command = [sys.executable, "-m", "runsleuth", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, **options)


def write_experiment(folder, env_id, config=None, **keys):
    training = SMALL_BATCHES[keys.get("algorithm", "ppo")] | keys.pop("training", {})
    workers = {"env_runners": 0, "gpus_per_learner": 0} | keys.pop("workers", {})
    defaults = {"model": {"hidden": [16]}, "workers": workers, "stop": {"iterations": 2}}
    path = folder / "trial.yaml"
    path.write_text(
        yaml.safe_dump({"env": env_id and {"id": env_id, "config": config}, "training": training} | defaults | keys)
    )
    return path


def config_of(path):
    """As `build_config`, for a machine with one core, so that any number of workers fits on any machine."""
    experiment, resources = load_experiment(path), Resources(cpus=1, gpus=0, can_grow=False)
    facts = preflight(experiment)
    return algorithm_config(resolve_workers(experiment, facts, resources), facts, resources)


@contextmanager
def built(config):
    with loopback_only():
        had_cluster = ray.is_initialized()
        assert had_cluster or not (config.num_env_runners or config.num_learners), "use the cluster fixture"
        algorithm = config.build_algo()
        try:
            yield algorithm
        finally:
            algorithm.stop()
        assert ray.is_initialized() == had_cluster, "RLlib started a cluster: use the cluster fixture"


def running(folder, env_id, config=None, **keys):
    return built(config_of(write_experiment(folder, env_id, config, **keys)))


class Listener:
    """Stands where the console would, and keeps what it is told."""

    def __init__(self):
        self.said, self.fates = [], {}

    def say(self, text):
        self.said.append(text)

    def ended(self, trial, status, error):
        self.fates[trial] = status

    def started(self, *_):
        pass

    iterated = advanced = started


def train(path, out, *overrides, resume=False, address=None):
    """`runsleuth train`, in this process."""
    options = {"out": str(out), "overrides": overrides, "resume": resume, "address": address}
    return single_run.train(path and str(path), Listener(), **options)


def sweep(path, out, *overrides, resume=False):
    """`runsleuth sweep`, in this process. Returns its result, and the fates of the trials that it ran."""
    listener = Listener()
    return study.sweep(str(path), listener, out=str(out), overrides=overrides, resume=resume), listener.fates


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return value


def latest_checkpoint(run):
    return load_checkpoint(checkpoints_in(run.path)[-1]) if checkpoints_in(run.path) else None


def rows_in(run):
    return RunFolder(run).results()
