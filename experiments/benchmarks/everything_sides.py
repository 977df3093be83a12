"""The sides of everything.py's rows: runsleuth, its peers, and the inputs that they need.

A side takes a folder that holds the row's experiment, and the input's size. It yields a running count of its work,
first when it is ready to be timed. Libraries are imported inside the functions, so that each side meets only its own.
"""

import json
import math
import os
import subprocess
import sys
import uuid
from collections.abc import Callable, Generator
from contextlib import chdir, closing, nullcontext
from functools import partial
from itertools import count, pairwise
from pathlib import Path
from typing import Any

import numpy as np

import plain_scripts
from measuring import ROOT

HERE = Path(__file__).resolve().parent
CORES = len(os.sched_getaffinity(0))
EXPERIMENT, LOGS = "experiment.yaml", "logs.parquet"
LOGGED_ROWS, CANDIDATES, RUN_ITERATIONS = 50_000, 8, 200

Work = Generator[int, None, None]
Side = Callable[[Path, int], Work]

_called: set[object] = set()


def after(prepare: Callable[[Path, int], None], side: Side) -> Side:
    def prepared(folder: Path, size: int) -> Work:
        prepare(folder, size)
        yield from side(folder, size)

    return prepared


def process(*arguments: str) -> Side:
    """Run Python afresh each time. An argument may hold `{size}`, or `{out}` for a new name."""

    def side(folder: Path, size: int) -> Work:
        for runs in count():
            yield runs
            filled = [argument.format(size=size, out=f"out-{runs}") for argument in arguments]
            ended = subprocess.run([sys.executable, *filled], cwd=folder, capture_output=True, text=True)
            if ended.returncode:
                raise RuntimeError(f"{' '.join(filled)} failed:\n{ended.stderr}")

    return side


command = partial(process, "-m", "runsleuth")


def script(name: str) -> Side:
    return process(plain_scripts.__file__, name, "{size}")


def call(function: Callable[[int], object]) -> Side:
    """Call a function of the size, in a process that has called it before."""

    def side(folder: Path, size: int) -> Work:
        if function not in _called:
            _called.add(function)
            with chdir(folder):
                function(1)
        for calls in count():
            yield calls
            with chdir(folder):
                function(size)

    return side


def train_call(steps: int) -> None:
    import runsleuth

    runsleuth.train(EXPERIMENT, out=uuid.uuid4().hex, overrides={"stop.env_steps": steps})


def sweep_call(trials: int) -> None:
    import runsleuth

    runsleuth.sweep(EXPERIMENT, out=uuid.uuid4().hex, overrides={"sweep.samples": trials})


def evaluate_call(episodes: int) -> None:
    import runsleuth

    runsleuth.evaluate("run", episodes=episodes)


def diagnose_call(_: int) -> None:
    import runsleuth

    runsleuth.diagnose("runs")


def load_call(_: int) -> None:
    from runsleuth.analysis import load

    load("runs")


def _write_logs(folder: Path, **columns: np.ndarray) -> None:
    import pandas as pd

    pd.DataFrame({name: values.tolist() for name, values in columns.items()}).to_parquet(folder / LOGS)


def write_steps(folder: Path, _: int) -> None:
    seen = np.random.default_rng(0).uniform(-1, 1, (LOGGED_ROWS, 6))
    _write_logs(folder, observation=seen, action=seen[:, :3].argmax(axis=1))


def write_slates(folder: Path, _: int) -> None:
    rng = np.random.default_rng(0)
    candidates, order = rng.random((LOGGED_ROWS, CANDIDATES, 4)), rng.random((LOGGED_ROWS, CANDIDATES)).argsort()
    outcomes = {"reward": order[:, 0] / CANDIDATES, "probability": np.full(LOGGED_ROWS, 1 / math.factorial(CANDIDATES))}
    _write_logs(folder, state=candidates.mean(axis=1), candidates=candidates, order=order, **outcomes)


def write_runs(folder: Path, runs: int) -> None:
    """Repeat one real run's results, as five seeds of each of several settings."""
    sample = ROOT / "tests" / "fixtures" / "run-format-1"
    rows = [json.loads(line) for line in (sample / "results.jsonl").read_text().splitlines()] * RUN_ITERATIONS
    totals = [{"iteration": done, "env_steps": 2048 * done, "seconds": done} for done in range(1, RUN_ITERATIONS + 1)]
    lines = "".join(json.dumps(row | total) + "\n" for row, total in zip(rows, totals, strict=False))
    record = json.loads((sample / "run.json").read_text())
    for number in range(runs):
        setting, record["experiment"]["seed"] = divmod(number, 5)
        record["experiment"]["training"]["lr"] = (setting + 1) / 1e4
        (run := folder / "runs" / str(number)).mkdir(parents=True)
        (run / "run.json").write_text(json.dumps(record))
        (run / "results.jsonl").write_text(lines)


def train_run(folder: Path, _: int) -> None:
    import runsleuth

    runsleuth.train(folder / EXPERIMENT, out=folder / "run")


def save_sb3(folder: Path, _: int) -> None:
    plain_scripts.untrained(width=_experiment(folder).model.hidden[0]).save(folder / plain_scripts.SAVED)


def _experiment(folder: Path) -> Any:
    from runsleuth.experiment.loader import load_experiment

    return load_experiment(folder / EXPERIMENT)


def _iterate(config: Any, needs_ray: bool) -> Work:
    from runsleuth.cluster.session import ray_session

    with ray_session() if needs_ray else nullcontext():
        algorithm = config.build_algo()
        try:
            while not algorithm.train().get("learners"):  # APPO's first iterations return before its first update.
                pass
            while True:
                yield int(algorithm.train()["num_env_steps_sampled_lifetime"])
        finally:
            algorithm.stop()


def runsleuth(folder: Path, _: int) -> Work:
    from runsleuth.experiment import build_config

    config = build_config(folder / EXPERIMENT)
    return _iterate(config, config.algo_class.needs_ray(config))


def stock_appo(folder: Path, _: int) -> Work:
    """Without its circular buffer it learns from each batch once, as ours does."""
    from ray.rllib.algorithms.appo import APPOConfig

    experiment = _experiment(folder)
    training = experiment.training.model_dump()
    config = APPOConfig().environment(experiment.env.id, disable_env_checking=True).debugging(log_sys_usage=False)
    config.env_runners(num_env_runners=1, num_envs_per_env_runner=experiment.workers.envs_per_runner)
    config.env_runners(rollout_fragment_length=training.pop("rollout_fragment_length"))
    config.training(timeout_s_sampler_manager=0.01)  # At 0 the driver spins on a core.
    config.training(**training, use_circular_buffer=False).reporting(min_time_s_per_iteration=0)
    config.rl_module(model_config={"fcnet_hiddens": experiment.model.hidden, "vf_share_layers": False})
    return _iterate(config, needs_ray=True)


def _learn(experiment: Any, envs: Any) -> Work:
    """Train Stable-Baselines3 with fused Adam, and with no logging or checks of arguments."""
    import torch

    sys.path.append(str(HERE.parent / "zoo"))
    import sb3_port

    torch.distributions.Distribution.set_default_validate_args(False)
    with closing(envs):
        model = sb3_port.untrained(experiment.model_copy(update={"seed": None}), envs)  # SuperSuit takes no seed.
        for part in model.policy.modules():
            if hasattr(part, "optimizer"):
                part.optimizer.param_groups[0]["fused"] = True
        agents = envs.num_envs // experiment.workers.envs_per_runner
        while True:  # One step stands for a whole batch or round, since it cuts none short.
            yield model.learn(1, reset_num_timesteps=False).num_timesteps // agents


def sb3(folder: Path, _: int) -> Work:
    from stable_baselines3.common.vec_env import DummyVecEnv

    experiment = _experiment(folder)
    envs = range(experiment.workers.envs_per_runner)
    return _learn(experiment, DummyVecEnv([partial(experiment.env.make, index) for index in envs]))


def sb3_in_subprocesses(folder: Path, envs: int) -> Work:
    from stable_baselines3.common.vec_env import SubprocVecEnv

    experiment = _experiment(folder)
    return _learn(experiment, SubprocVecEnv([experiment.env.make] * envs, start_method="fork"))


def sb3_on_vector(folder: Path, envs: int) -> Work:
    from stable_baselines3.common.vec_env import VecEnv

    from own_env_classes import Pucks

    pucks = Pucks(envs)

    class Adapter(VecEnv):
        def reset(self) -> np.ndarray:
            return pucks.reset()[0]

        def step(self, actions: np.ndarray) -> Any:
            seen, rewards, _, truncated, info = pucks.step(actions)
            infos: list[dict[str, Any]] = [{}] * envs
            for index in np.flatnonzero(truncated):
                infos[index] = {"TimeLimit.truncated": True, "terminal_observation": info["final_obs"][index]}
            return seen, rewards, truncated, infos

        def get_attr(self, *_: Any, **__: Any) -> list[None]:
            return [None] * envs

        step_async = step_wait = close = set_attr = env_method = env_is_wrapped = get_attr

    return _learn(_experiment(folder), Adapter(envs, pucks.single_observation_space, pucks.single_action_space))


def supersuit(folder: Path, envs: int, processes: int = 0) -> Work:
    from mpe2 import simple_reference_v3
    from supersuit import concat_vec_envs_v1, pettingzoo_env_to_vec_env_v1

    one = pettingzoo_env_to_vec_env_v1(simple_reference_v3.parallel_env())
    return _learn(_experiment(folder), concat_vec_envs_v1(one, envs, processes, "stable_baselines3"))


def rsl_rl(folder: Path, envs: int) -> Work:
    from rsl_rl_ppo import rsl_rl_loop
    from workload import Regime, Setup

    experiment = _experiment(folder)
    training = experiment.training
    sizes = training.train_batch_size_per_learner, training.minibatch_size, training.num_epochs
    setup = Setup("rsl_rl", envs, threads=1, regime=Regime(*sizes, tuple(experiment.model.hidden)))
    return (steps for steps, _ in rsl_rl_loop(setup, experiment.env.id, seed=0))


def _plain_policy(experiment: Any) -> tuple[Any, Callable[[Any], None]]:
    """Return a tanh network for Discrete actions, and a function that takes a step of fused Adam down a loss."""
    import torch
    from torch import nn

    env = experiment.env.make()
    widths = pairwise([*env.observation_space.shape, *experiment.model.hidden, env.action_space.n])
    policy = nn.Sequential(*(layer for sizes in widths for layer in (nn.Linear(*sizes), nn.Tanh())))[:-1]
    optimizer = torch.optim.Adam(policy.parameters(), fused=True)

    def descend(loss: Any) -> None:
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return policy, descend


def plain_reinforce(folder: Path, envs: int) -> Work:
    """The textbook loop, with no metrics, checks or row clip."""
    import gymnasium
    import torch

    experiment = _experiment(folder)
    policy, descend = _plain_policy(experiment)
    vector, steps = gymnasium.make_vec(experiment.env.id, envs, "sync"), 0
    while True:
        seen, live, rows = vector.reset()[0], np.ones(envs, bool), []
        while live.any():
            with torch.no_grad():
                actions = torch.multinomial(policy(torch.from_numpy(seen)).softmax(1), 1)[:, 0].numpy()
            later, rewards, terminated, truncated, _ = vector.step(actions)
            rows.append((seen, actions, rewards * live, live))
            seen, live = later, live & ~terminated & ~truncated
        seen, actions, returns, live = map(np.array, zip(*rows, strict=True))
        for time in reversed(range(len(returns) - 1)):
            returns[time] += experiment.training.gamma * returns[time + 1]
        seen, actions, returns = (torch.from_numpy(column[live]) for column in (seen, actions, returns))
        surprises = torch.nn.functional.cross_entropy(policy(seen), actions, reduction="none")
        descend(surprises @ ((returns - returns.mean()) / returns.std()).float())
        steps += len(seen)
        yield steps


def plain_cloning(folder: Path, batch: int) -> Work:
    """The textbook loop, with all the logs in memory, and no metrics or row clip."""
    import pandas as pd
    import torch

    policy, descend = _plain_policy(_experiment(folder))
    logs = pd.read_parquet(folder / LOGS)
    seen, actions = torch.tensor(np.stack(logs["observation"])).float(), torch.tensor(logs["action"])
    for rows_so_far in count(batch, batch):
        rows = torch.randint(len(seen), (batch,))
        descend(torch.nn.functional.cross_entropy(policy(seen[rows]), actions[rows]))
        yield rows_so_far


def tune_analysis(folder: Path, runs: int) -> Work:
    """Tune gets the same lines in its own format, without the dozens of fields that it would add."""
    import pandas as pd
    from ray import tune
    from ray.train._internal.storage import StorageContext
    from ray.tune.experiment import Trial

    from runsleuth.cluster.session import ray_session

    states = []
    with ray_session():  # Its trials ask Ray for their folders.
        tune.register_trainable("sample", tune.Trainable)
        for run in (folder / "runs").iterdir():
            experiment = json.loads((run / "run.json").read_text())["experiment"]
            trial = Trial("sample", config=experiment, storage=StorageContext(str(folder), "tune"), stub=True)
            trial.placement_group_factory = tune.PlacementGroupFactory([{"CPU": 1}])
            trial.init_local_path()
            Path(trial.path).mkdir(parents=True)
            Path(trial.path, "result.json").hardlink_to(run / "results.jsonl")
            states.append(trial.get_json_state())
    state = {"trial_data": states, "runner_data": {}, "stats": {}}
    (folder / "tune" / "experiment_state-2026-01-01_00-00-00.json").write_text(json.dumps(state))
    for loads in count():
        frame = pd.concat(tune.ExperimentAnalysis(str(folder / "tune")).trial_dataframes.values())
        assert len(frame) == runs * RUN_ITERATIONS
        yield loads


def _acting(act: Callable[[np.ndarray], object]) -> Work:
    observation = np.zeros(2, np.float32)
    for actions in count():
        act(observation)
        yield actions


def export_acting(folder: Path, _: int) -> Work:
    from measuring import run_command
    from runsleuth import load_policy

    run_command("export", folder / "run", "--out", folder / "policy")
    return _acting(load_policy(folder / "policy").act)


def sb3_acting(folder: Path, _: int) -> Work:
    with chdir(folder):
        return _acting(partial(plain_scripts.saved().predict, deterministic=True))
