"""Stepping envs in their own vector form, in turn, or side by side."""

import os
import signal
import subprocess
import sys
from contextlib import closing, suppress
from dataclasses import replace

import numpy as np
import psutil
import pytest
import torch
from ray.rllib.callbacks.callbacks import RLlibCallback

from commands import ROOT, built, config_of, rows_in, toy, train, wait_for, write_experiment
from runsleuth.envs.copies import EnvFactory
from runsleuth.envs.subprocess_vector import SubprocessVectorEnv
from runsleuth.envs.timing import StepTime, time_slow_step
from runsleuth.errors import InputError, WorkError
from runsleuth.experiment import first_steps
from runsleuth.experiment.loader import load_experiment
from runsleuth.experiment.preflight import preflight
from runsleuth.experiment.workers import Resources, resolve_workers
from runsleuth.runners import base
from runsleuth.runs.checkpoint import checkpoints_in, load_checkpoint
from runsleuth.runs.folder import RunFolder

LIGHT = ROOT / "tests" / "light_envs.py"
TWO_ENVS = {"envs_per_runner": 2}
PHASES = [{"name": "low", "env": {"wage": 1}, "promote_at": 0}, {"name": "high", "env": {"wage": 5}}]


class EpisodeHook(RLlibCallback):
    def on_episode_end(self, *, env, env_index, **kwargs):
        print(env.envs[env_index])


def write(folder, name, config=None, vectorization="async", **keys):
    env = {"id": f"{LIGHT}:{name}", "config": config, "vectorization": vectorization}
    return write_experiment(folder, None, **{"env": env, "workers": TWO_ENVS, "evaluation": {"episodes": 2}} | keys)


def stored_choice(run):
    return RunFolder(run).record()["experiment"]["env"]["vectorization"]


def assert_no_process_is_left(folder):
    def is_alive(pid):
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE

    others = set(map(int, (folder / "pids").read_text().split())) - {os.getpid()}
    wait_for(lambda: not any(map(is_alive, others)), 30)


@pytest.mark.parametrize(
    "algorithm", ["ppo", pytest.param("reinforce", marks=pytest.mark.slow), pytest.param("dqn", marks=pytest.mark.slow)]
)
def test_sync_and_async_train_alike_and_a_resume_may_change_between_them(tmp_path, algorithm):
    path = write(tmp_path, "Chores", {"bonus": 1}, algorithm=algorithm, curriculum={"phases": PHASES, "window": 1})
    for first, then in (("sync", "async"), ("async", "sync")):
        train(path, tmp_path / first, f"env.vectorization={first}")
        train(path, tmp_path / first, f"env.vectorization={then}", "stop.iterations=3", resume=True)
        assert stored_choice(tmp_path / first) == then
    ours, theirs = ([row | {"seconds": 0} for row in rows_in(tmp_path / run)] for run in ("sync", "async"))
    assert ours == theirs
    assert ours[-1]["reward_components/wage"] >= 10
    ours, theirs = (load_checkpoint(checkpoints_in(tmp_path / run)[-1]).weights for run in ("sync", "async"))
    np.testing.assert_equal(ours, theirs)


def test_dense_networks_round_alike_whether_or_not_the_envs_step_in_groups(tmp_path, monkeypatch):
    monkeypatch.setattr(base, "local_cpus", lambda: 2)

    def fragment(vectorization):
        keys = {"env": {"id": "Pendulum-v1", "vectorization": vectorization}, "model": {"hidden": [128, 128]}}
        with built(config_of(write_experiment(tmp_path, None, workers={"envs_per_runner": 17}, **keys))) as algorithm:
            assert vectorization == "sync" or len(algorithm.env_runner.env.unwrapped.groups) == 2
            return algorithm.env_runner.sample(num_timesteps=200).columns

    np.testing.assert_equal(fragment("pooled"), fragment("sync"))


@pytest.mark.parametrize(
    ("name", "config"), [("Masked", {}), ("Shapes", {"observations": "record", "actions": "bounded"})]
)
def test_envs_that_step_in_groups_give_the_fragments_of_envs_that_step_in_turn(tmp_path, monkeypatch, name, config):
    monkeypatch.setattr(base, "local_cpus", lambda: 2)

    def fragments(vectorization):
        env = {"id": toy(name), "config": config, "vectorization": vectorization}
        keys = {"env": env, "workers": {"envs_per_runner": 9}, "model": {"memory": "gru", "memory_size": 3}}
        with built(config_of(write_experiment(tmp_path, None, **keys))) as algorithm:
            runner = algorithm.env_runner
            assert vectorization == "sync" or runner.env.unwrapped.groups == [slice(0, 4), slice(4, 9)]
            return [runner.sample(num_timesteps=rows).columns for rows in (50, 1, 70)]

    in_turn = fragments("sync")
    torch.testing.assert_close([fragments("async"), fragments("pooled")], [in_turn, in_turn], atol=1e-5, rtol=0)


@pytest.mark.slow
@pytest.mark.usefixtures("cluster")
def test_the_stock_runner_samples_the_same_episodes_with_all_of_info_that_can_be_sent(tmp_path):
    seen = []

    class Reader(RLlibCallback):
        def on_episode_end(self, *, episode, **kwargs):
            seen[-1].append((episode.get_return(), episode.get_infos(-1)["metrics"]["time"]))

    for vectorization in ("sync", "async"):
        seen.append([])
        config = config_of(write(tmp_path, "Chores", {"bonus": 1}, vectorization, algorithm="appo"))
        with built(config.callbacks([Reader])) as algorithm:
            algorithm.env_runner.sample(num_timesteps=40)
    assert len(seen[0]) > 10
    assert seen[0] == seen[1]


@pytest.mark.slow
@pytest.mark.usefixtures("cluster")
def test_a_remote_runner_replaces_an_env_that_dies_and_leaves_no_process(tmp_path):
    workers = TWO_ENVS | {"env_runners": 1}
    path = write(tmp_path, "Mishap", {"folder": str(tmp_path), "how": "dies"}, workers=workers)
    assert train(path, tmp_path / "run")["env_steps"] >= 256
    assert (tmp_path / "happened").exists()
    assert_no_process_is_left(tmp_path)


@pytest.mark.parametrize(
    ("config", "keys", "expected"),
    [
        ({}, {}, "sync"),
        ({"wait": 0.003}, {}, "async"),
        ({"wait": 0.05, "slow_steps": 3}, {}, "sync"),
        ({"wait": 0.003}, {"workers": {"envs_per_runner": 1}}, "sync"),
        ({"wait": 0.003, "home": os.getpid()}, {}, "sync"),
        ({"wait": 0.003}, {"callbacks": [f"{__file__}:EpisodeHook"]}, "sync"),
    ],
)
def test_auto_steps_side_by_side_only_where_that_pays_and_works(tmp_path, config, keys, expected):
    name = "Homebound" if "home" in config else "Chores"
    experiment = load_experiment(write(tmp_path, name, config, "auto", **{"workers": {"envs_per_runner": 4}} | keys))
    resolved = resolve_workers(experiment, preflight(experiment), Resources(cpus=1, gpus=0, can_grow=False))
    assert resolved.env.vectorization == expected


@pytest.mark.parametrize(("wait", "vectorization", "envs"), [(0.02, "auto", 32), (0.02, "sync", 16), (0, "async", 16)])
def test_an_env_that_waits_side_by_side_gets_more_copies(tmp_path, wait, vectorization, envs):
    keys = {"workers": {"envs_per_runner": "auto"}, "training": {"train_batch_size_per_learner": 4096}}
    experiment = load_experiment(write(tmp_path, "Chores", {"wait": wait}, vectorization, **keys))
    resolved = resolve_workers(experiment, preflight(experiment), Resources(cpus=1, gpus=0, can_grow=False))
    assert resolved.workers.envs_per_runner == envs


@pytest.mark.parametrize(
    ("wall", "cpu", "cores", "expected"),
    [(4e-4, 4e-4, 2, "pooled"), (4e-4, 4e-4, 1, "sync"), (0.01, 0.01, 2, "async"), (1e-3, 0, 2, "async")],
)
def test_quick_envs_that_compute_share_a_process_for_each_core(tmp_path, wall, cpu, cores, expected):
    experiment = load_experiment(write(tmp_path, "Chores", {}, "auto", workers={"envs_per_runner": 16}))
    facts = replace(preflight(experiment), slow_step=StepTime(wall, cpu), process_bytes=1)
    resolved = resolve_workers(experiment, facts, Resources(cpus=cores, gpus=0, can_grow=False))
    assert resolved.env.vectorization == expected


@pytest.mark.parametrize(
    ("name", "wall", "expected"), [("Chores", 4e-4, "pooled"), ("Dice", 4e-4, "sync"), ("Dice", 6e-4, "async")]
)
def test_an_env_that_draws_from_a_shared_stream_is_not_pooled(tmp_path, monkeypatch, name, wall, expected):
    monkeypatch.setattr(first_steps, "time_slow_step", lambda *_: StepTime(wall, wall))
    experiment = load_experiment(write(tmp_path, name, {}, "auto", workers={"envs_per_runner": 16}))
    resolved = resolve_workers(experiment, preflight(experiment), Resources(cpus=8, gpus=0, can_grow=False))
    assert resolved.env.vectorization == expected


def test_computing_needs_cores_and_waiting_does_not():
    assert StepTime(wall=0.005, cpu=0.005).speedup(envs=16, cores=1) < 1
    assert StepTime(wall=0.005, cpu=0.005).speedup(envs=16, cores=4) == pytest.approx(80 / 21.6)
    assert StepTime(wall=0.005, cpu=0).speedup(envs=16, cores=1) == pytest.approx(80 / 6.6)


def test_steps_that_a_busy_machine_delays_do_not_make_an_env_slow():
    walls = iter([0.02, 0.004, 0.0001, 0.01, 0.03, 0.0001])
    assert time_slow_step(lambda: StepTime(next(walls), cpu=0.0001)) is None


@pytest.mark.parametrize(("algorithm", "expected"), [("ppo", "native"), ("reinforce", "sync")])
def test_auto_takes_the_native_form_where_the_runner_can(tmp_path, algorithm, expected):
    train(write_experiment(tmp_path, "CartPole-v1", algorithm=algorithm, stop={"iterations": 1}), tmp_path / "run")
    assert stored_choice(tmp_path / "run") == expected


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["env.vectorization=native"], "has no vector form"),
        (["env={id: CartPole-v1, vectorization: native}", "callbacks=[own_parts:CountsEpisodes]"], "steps single envs"),
        (["env={id: CartPole-v1, vectorization: native, wrappers: 'light_envs:Scaled'}"], "go around single envs"),
        ([f"env.id={LIGHT}:Homebound", f"env.config={{home: {os.getpid()}, wait: 0}}"], "cannot be async.*licence"),
        ([f"env.id={LIGHT}:OnePort", f"env.config.name=port-{os.getpid()}"], "copy number 2.*env_index"),
    ],
)
def test_what_cannot_be_honoured_is_refused(tmp_path, overrides, message):
    with pytest.raises(InputError, match=message):
        train(write(tmp_path, "Chores"), tmp_path / "run", *overrides)


@pytest.mark.parametrize("processes", [None, 2])
def test_copies_draw_from_different_global_streams_which_the_seed_decides(processes):
    draws = []
    for seed in (1, 1, 2):
        with closing(SubprocessVectorEnv(EnvFactory(f"{LIGHT}:Dice", {}), range(3), seed, processes=processes)) as envs:
            draws.append(envs.reset()[0])
    assert len(np.unique(draws[1:])) == 18
    np.testing.assert_array_equal(draws[0], draws[1])


@pytest.mark.parametrize(("how", "message"), [("exits", r"sys\.exit\(0\) at light_envs\.py"), ("raises", "'lever'")])
def test_a_failure_in_an_envs_process_ends_the_run(tmp_path, how, message):
    with pytest.raises(WorkError, match=message):
        train(write(tmp_path, "Mishap", {"folder": str(tmp_path), "how": how}), tmp_path / "run")
    assert f"in {how}" in (tmp_path / "run" / "error.txt").read_text()
    assert_no_process_is_left(tmp_path)


@pytest.mark.slow
def test_a_hung_process_is_located_and_replaced(tmp_path, capfd):
    workers = TWO_ENVS | {"hang_seconds": 2}
    train(write(tmp_path, "Mishap", {"folder": str(tmp_path), "how": "sleeps"}, workers=workers), tmp_path / "run")
    assert "(workers.hang_seconds), at light_envs.py:" in capfd.readouterr().err
    assert_no_process_is_left(tmp_path)


UNGUARDED_SCRIPT = """
import sys
import gymnasium
from light_envs import Mishap
from runsleuth.envs.copies import EnvFactory
from runsleuth.envs.subprocess_vector import SubprocessVectorEnv

class Mine(Mishap): ...
class Plain(gymnasium.Wrapper): ...

print("started", flush=True)
gymnasium.register("Mine-v0", Mine)
config = {"folder": sys.argv[1], "how": "holds_the_lock"}
factory = EnvFactory("Mine-v0", config, [{"id": "__main__:Plain", "config": {}}])
envs = SubprocessVectorEnv(factory, range(2), seed=0)
envs.reset()
while True:
    envs.step([0, 0])
"""


def test_a_script_is_not_run_again_and_its_stuck_envs_end_when_it_is_killed(tmp_path):
    (tmp_path / "script.py").write_text(f"import sys; sys.path.append({str(LIGHT.parent)!r})" + UNGUARDED_SCRIPT)
    with subprocess.Popen([sys.executable, tmp_path / "script.py", tmp_path], stdout=subprocess.PIPE) as script:
        try:
            wait_for(lambda: (tmp_path / "happened").exists() or script.poll() is not None)
        finally:
            script.kill()
        assert script.communicate(timeout=60)[0] == b"started\n"
    assert script.returncode == -signal.SIGKILL
    assert_no_process_is_left(tmp_path)


def test_ctrl_c_with_a_stuck_process_leaves_a_checkpoint_and_no_process(tmp_path):
    config = {"folder": str(tmp_path), "how": "holds_the_lock"}
    keys = {"workers": {"envs_per_runner": 4}, "evaluation": {"env": {"how": None}}}
    arguments = ["-m", "runsleuth", "train", write(tmp_path, "Mishap", config, **keys), "--out", tmp_path / "run"]
    with subprocess.Popen([sys.executable, *arguments], stderr=subprocess.PIPE, text=True, process_group=0) as process:
        try:
            wait_for((tmp_path / "happened").exists)
            os.killpg(process.pid, signal.SIGINT)
            _, errors = process.communicate(timeout=120)
        finally:
            process.kill()
    assert process.returncode == 130, errors
    assert "Traceback" not in errors
    assert [int(folder.name) for folder in checkpoints_in(tmp_path / "run")] == [1]
    assert_no_process_is_left(tmp_path)
