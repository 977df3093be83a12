"""Each algorithm's real learner on a device: on the stand-in everywhere, and on a GPU where there is one."""

import pickle
import warnings
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
import torch
from ray import cloudpickle
from typer.testing import CliRunner

import runsleuth
from commands import DEBUGGER, ROOT, built, config_of, rows_in, tensor, toy, train, write_experiment
from replay_envs import named
from runsleuth.adjoint import AdjointStats, clip_rows
from runsleuth.algorithms.run_state import capture, restore, result_row, weights_of
from runsleuth.cli.app import app
from runsleuth.learners.base import BaseLearner
from runsleuth.runs.checkpoint import checkpoints_in, load_checkpoint, save_checkpoint
from slate_logs import sorting_logs
from stand_in_device import DEVICE, OnDevice, stand_in_device

BOX = (toy("Shapes"), {"observations": "vector", "actions": "bounded"})
EVERY_TERM = {"entropy_coeff": 0.01, "grad_clip": 0.5, "vf_clip_range": 0.2, "standardize_advantages": "minibatch"}
NORMALIZED = {"normalize_observations": True, "normalize_rewards": True}
LEARNERS = {
    "fused, masked": (DEBUGGER, {}, {"training": EVERY_TERM | {"log_barrier_coeff": 0.01}}),
    "fused, box": (*BOX, {"training": EVERY_TERM | NORMALIZED}),
    "fused, choices": (toy("Shapes"), {"observations": "vector", "actions": "choices"}, {}),
    "recurrent": (*BOX, {"training": EVERY_TERM, "model": {"hidden": [16], "memory": "gru", "memory_size": 8}}),
    "stock ppo": (toy("Spoiled"), {"what": "reward", "value": 0, "every": 10**9, "stock": True}, {}),
    "appo": (toy("Ledger"), {}, {"algorithm": "appo"}),
    "reinforce": (toy("Lock"), {}, {"algorithm": "reinforce"}),
    "sac": (*BOX, {"algorithm": "sac", "training": {"grad_clip": 0.5}}),
    "dqn": (toy("Masked"), {}, {"algorithm": "dqn", "model": {"hidden": [16], "dueling": True}}),
    "seq2slate": (None, None, {"algorithm": "seq2slate", "logs": "logs.parquet"}),
}
# A GPU draws its own random numbers, so these cannot be compared with a CPU's run.
ON_TENSORS = {
    "tensors": (tensor("Counting"), {"spread": 2}, {"training": EVERY_TERM | NORMALIZED}),
    "tensors, next step": (tensor("Counting"), {"mode": "NextStep", "spoils": "reward"}, {}),
    "tensors, masked": (tensor("Cue"), {"masked": True}, {}),
    "tensors, recurrent": (tensor("Cue"), {"delay": 1}, {"model": {"hidden": [16], "memory": "gru"}}),
}
REGULATOR = f"{ROOT / 'tests' / 'linear_envs.py'}:Regulator"
# The rate is constant, since RLlib's schedules move a tensor between devices in place, which the stand-in cannot do.
ON_SHAC = {"shac": (REGULATOR, {"length": 3, "bound": 1}, {"algorithm": "shac", "training": {"lr": 1e-2}})}
FALLING = [[0, 1e-2], [500, 1e-3]]
REPLAYED = {name: LEARNERS[name] for name in ("fused, masked", "fused, box", "fused, choices", "sac", "dqn")} | {
    "schedules": (*BOX, {"training": {"lr": FALLING, "entropy_coeff": FALLING, "clip_param": FALLING}}),
    "tensors": ON_TENSORS["tensors"],
    "uneven rows": ("CartPole-v1", {}, {"training": {"minibatch_size": 20, "num_epochs": 2}}),
    "dqn, images": (toy("Shapes"), {"observations": "cockpit", "actions": "choice"}, {"algorithm": "dqn"}),
    "sac, images": (toy("Shapes"), {"observations": "screen", "actions": "bounded"}, {"algorithm": "sac"}),
}


class StandIn:
    device = DEVICE
    gpus = 0
    in_use = staticmethod(stand_in_device)

    @staticmethod
    def waits_in(work):
        before = OnDevice.waits
        work()
        return OnDevice.waits - before


class Gpu:
    device = torch.device("cuda")
    gpus = 1

    @staticmethod
    @contextmanager
    def in_use():
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            yield

    @staticmethod
    def waits_in(work):
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                work()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return sum("synchroniz" in str(warning.message) for warning in caught)


pytestmark = pytest.mark.usefixtures("cluster")  # APPO starts one otherwise.
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(params=[StandIn, pytest.param(Gpu, marks=needs_gpu)])
def place(request):
    return request.param


def experiment(folder, learner, gpus=0, **training):
    env_id, settings, keys = (LEARNERS | REPLAYED | ON_TENSORS | ON_SHAC)[learner]
    if env_id is None:
        sorting_logs(200).to_parquet(folder / "logs.parquet")
    keys = keys | {"training": keys.get("training", {}) | training, "evaluation": {"episodes": 2}, "adjoint_clip": 1}
    workers = {"gpus_per_learner": gpus} | ({"envs_per_runner": 8} if learner in ON_TENSORS else {})
    return write_experiment(folder, env_id, settings, workers=workers, **keys)


def config_on(place, folder, learner, **training):
    return config_of(experiment(folder, learner, **training)).learners(num_gpus_per_learner=place.gpus)


def test_the_stand_in_is_as_strict_as_a_gpu():
    with stand_in_device():
        values = torch.arange(3.0, device=DEVICE)
        assert StandIn.waits_in(lambda: (values * torch.tensor(2.0)).exp().sum()) == 0
        for read in (values.tolist, values.cpu, lambda: bool(values[0]), lambda: values[values > 0]):
            assert StandIn.waits_in(read) == 1
        assert (values + values).tolist() == [0, 2, 4]
        with pytest.raises(RuntimeError, match="same device"):
            values + torch.ones(3)
        with pytest.raises(RuntimeError, match="same device"):
            torch.zeros(()).add_(values.sum())
        with pytest.raises(TypeError, match="numpy"):
            values.numpy()


def test_statistics_follow_the_rows_to_their_device(place):
    rows = torch.tensor([[3.0, 4.0], [0.6, 0.8]])
    stats = AdjointStats()
    with place.in_use():
        clip_rows(rows, 2, stats)
        on_device = (rows * 2).to(place.device)
        clip_rows(on_device, 3, stats)
        assert place.waits_in(lambda: clip_rows(on_device, 1, stats)) == 0
        assert list(stats.metrics().values()) == pytest.approx([5, 10, 4 / 6, 0])


@pytest.mark.parametrize("learner", LEARNERS)
def test_the_update_is_that_of_the_cpu(place, learner, tmp_path):
    # A GPU shuffles in its own way, so each epoch is one minibatch. The epsilon keeps Adam from enlarging round-off.
    is_ppo = "algorithm" not in LEARNERS[learner][2]
    training = {"minibatch_size": 128, "num_epochs": 2, "adam_epsilon": 1e-4} if is_ppo else {}
    with built(config_on(StandIn, tmp_path, learner, **training)) as algorithm:
        first = weights_of(algorithm)
        algorithm.train()
        expected = weights_of(algorithm)
    with place.in_use(), built(config_on(place, tmp_path, learner, **training)) as algorithm:
        [device] = algorithm.learner_group.foreach_learner(lambda learner: next(learner.network.parameters()).device)
        assert device.get().type == place.device.type
        algorithm.train()
        found = weights_of(algorithm)
    assert max(np.abs(expected[name] - first[name]).max() for name in first) > 1e-4
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-4)


# RLlib's own loss does wait, on the stock path and under APPO. REINFORCE and Seq2Slate take one step an update.
@pytest.mark.parametrize("learner", ["fused, masked", "fused, box", "recurrent"])
def test_the_host_waits_no_more_for_more_minibatches(place, learner, tmp_path):
    def waits(**training):
        with place.in_use(), built(config_on(place, tmp_path, learner, **training)) as algorithm:
            algorithm.train()
            return place.waits_in(algorithm.train)

    assert waits(minibatch_size=64, num_epochs=2) == waits(minibatch_size=128) > 0
    assert waits(minibatch_size=64, target_kl=9) == waits(minibatch_size=128, target_kl=9)


@pytest.mark.parametrize("learner", ["sac", "dqn"])
def test_the_host_waits_no_more_for_more_updates_from_a_buffer(place, learner, tmp_path):
    def waits(**training):
        with place.in_use(), built(config_on(place, tmp_path, learner, **training)) as algorithm:
            algorithm.train()
            return place.waits_in(algorithm.train)

    assert waits(updates_per_step=1 / 32) == waits(updates_per_step=3 / 32) > 0


@pytest.mark.parametrize("learner", ON_TENSORS)
def test_the_host_waits_no_more_for_more_steps_of_a_tensor_env(place, learner, tmp_path):
    def waits(steps):
        config = config_on(place, tmp_path, learner, train_batch_size_per_learner=8 * steps, minibatch_size=16)
        with place.in_use(), built(config) as algorithm:
            algorithm.train()
            [device] = algorithm.ask_learners(lambda learner: learner._batch["obs"].device)
            assert device.type == place.device.type
            return place.waits_in(algorithm.train)

    assert waits(steps=4) == waits(steps=12) > 0


def test_the_host_waits_no_more_for_a_longer_window_or_more_steps_of_shacs_critic(place, tmp_path):
    def waits(count):
        config = config_on(place, tmp_path, "shac", horizon=count, critic_updates=count)
        with place.in_use(), built(config.learners(learner_config_dict={"adjoint_clip": "auto"})) as algorithm:
            algorithm.train()
            [device] = algorithm.ask_learners(lambda learner: learner._window.adjoints.device)
            assert device.type == place.device.type
            return place.waits_in(algorithm.train)

    assert waits(3) == waits(6) > 0


@pytest.mark.slow
def test_an_env_that_stays_on_the_device_is_checked_trained_and_evaluated_there(place, tmp_path):
    only_there = f"env.config.only_on={place.device.type}"
    with place.in_use():
        train(experiment(tmp_path, "shac", gpus=place.gpus), tmp_path / "run", only_there)
        there = runsleuth.evaluate(tmp_path / "run", episodes=2)
    on_cpu = runsleuth.evaluate(tmp_path / "run", episodes=2, overrides={"env.config.only_on": "cpu"})
    assert there["episode_return"] == pytest.approx(on_cpu["episode_return"])


@needs_gpu
def test_training_leaves_the_callers_random_stream_on_the_gpu_alone(tmp_path):
    torch.manual_seed(5)
    expected = torch.rand(3, device="cuda")
    torch.manual_seed(5)
    runsleuth.train(experiment(tmp_path, "tensors", gpus=1), out=tmp_path / "run")
    assert torch.equal(torch.rand(3, device="cuda"), expected)


@pytest.mark.slow
@pytest.mark.parametrize("learner", [*LEARNERS, "tensors", "shac"])
def test_a_run_on_the_device_resumes_on_a_cpu_and_back_and_is_exported(place, learner, tmp_path):
    run = tmp_path / "run"
    on_device = f"workers.gpus_per_learner={place.gpus}"
    path = experiment(tmp_path, learner)
    with place.in_use():
        train(path, run, on_device, "stop.iterations=1")
    train(path, run, "workers.gpus_per_learner=0", "stop.iterations=2", resume=True)
    with place.in_use():
        train(path, run, on_device, "stop.iterations=3", resume=True)
    assert [row["iteration"] for row in rows_in(run)] == [1, 2, 3]
    assert CliRunner().invoke(app, ["export", str(run), "--out", str(tmp_path / "policy")]).exit_code == 0
    env_id, _, _ = (LEARNERS | ON_TENSORS | ON_SHAC)[learner]
    env = {"env.id": env_id} if env_id else None
    exported, live = (runsleuth.evaluate(agent, episodes=2, overrides=env) for agent in (tmp_path / "policy", run))
    assert exported["episode_return"] == live["episode_return"]


@needs_gpu
@pytest.mark.parametrize("learner", REPLAYED)
def test_replayed_graphs_train_as_plain_steps_do(learner, tmp_path, monkeypatch):
    def trained():
        with Gpu.in_use(), built(config_on(Gpu, tmp_path, learner)) as algorithm:
            rows = [result_row(algorithm.train()) for _ in range(4)]
            return weights_of(algorithm), {
                name: value for name, value in rows[-1].items() if "adjoint" in name or "loss" in name
            }

    replays = []
    replay = torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    weights, metrics = trained()
    assert replays
    replays.clear()
    monkeypatch.setattr(BaseLearner, "cuda_graphs", None)
    plain_weights, plain_metrics = trained()
    assert not replays
    torch.testing.assert_close(weights, plain_weights)
    assert metrics == pytest.approx(plain_metrics, rel=1e-4)


@needs_gpu
def test_capturing_anew_for_each_update_takes_no_more_memory(tmp_path):
    with built(config_on(Gpu, tmp_path, "schedules", lr=[[0, 1e-3], [10**6, 0]])) as algorithm:
        reserved = []
        for _ in range(60):
            algorithm.train()
            reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] <= reserved[10]


@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
@pytest.mark.parametrize("through", ["a run's checkpoint", "RLlib's state"])
def test_restored_moments_stay_with_their_entries_of_a_channels_last_weight(place, algorithm, through, tmp_path):
    def conv_state(learner):
        weight = learner.network.encoder.network[0].weight
        return weight, learner.get_optimizer().state[weight]["exp_avg"]

    path = write_experiment(tmp_path, named("Counter"), algorithm=algorithm, model={"encoder": named("Normalized")})
    with place.in_use(), built(config_of(path).learners(num_gpus_per_learner=place.gpus)) as live:
        live.train()
        [(_, before)] = live.ask_learners(conv_state)
        before = before.cpu().clone()
        if through == "RLlib's state":
            live.set_state(pickle.loads(cloudpickle.dumps(live.get_state())))
        else:
            save_checkpoint(
                tmp_path,
                replace(
                    capture(live, {}),
                    progress={
                        "iteration": 1,
                        "env_steps": 128,
                        "seconds": 1,
                        "curriculum": None,
                        "algorithm": live.extra_state(),
                    },
                ),
            )
            restore(live, load_checkpoint(checkpoints_in(tmp_path)[-1]))
        [(weight, after)] = live.ask_learners(conv_state)
        assert not weight.is_contiguous()
        assert after.stride() == weight.stride()
        assert torch.equal(after.cpu(), before)
        live.train()
