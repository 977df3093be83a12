from contextlib import ExitStack

import numpy as np
import pytest
from ray.rllib.algorithms.appo.torch.default_appo_torch_rl_module import DefaultAPPOTorchRLModule
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

from commands import config_of, toy, write_experiment
from runsleuth.algorithms.appo.runner import TrajectoryRunner
from runsleuth.errors import InputError
from runsleuth.runners.stock_runner import StockEnvRunner
from vector_envs import vector_env


def appo(folder, env_id, settings=None, **keys):
    return config_of(write_experiment(folder, env_id, settings, algorithm="appo", **keys))


@pytest.mark.parametrize(
    ("env_id", "settings"),
    [
        (toy("Ledger"), {}),
        (toy("Ledger"), {"length": 50, "truncate": True}),
        (toy("Spoiled"), {"what": "observation", "value": "nan", "every": 11}),
        (toy("Masked"), {}),
        (vector_env("Clock"), {"mode": "SameStep"}),
    ],
)
def test_on_the_policys_own_samples_vtrace_gives_the_bootstrapped_returns(tmp_path, env_id, settings):
    envs = 1 if "Masked" in env_id else 4  # Where envs fall out of step, GAE also sees rows that are then left over.
    config = appo(tmp_path, env_id, settings, training={"gamma": 0.9}, workers={"envs_per_runner": envs})
    with ExitStack() as stack:
        runner = TrajectoryRunner(config=config)
        stack.callback(runner.stop)
        uncut = config.copy().env_runners(rollout_fragment_length=256)  # RLlib also bootstraps after so many rows.
        learners = uncut.build_learner_group(spaces=runner.get_spaces())
        stack.callback(learners.shutdown)
        learners.set_weights({"default_policy": runner.module.get_state()})
        fragments = [runner.sample(), runner.sample()]
        [reply] = learners.update(episodes=fragments, timesteps={}, async_update=True)  # It answers all the same.
    results = reply["default_policy"]
    advantages = np.concatenate([fragment.columns["advantages"] for fragment in fragments])  # GAE's, at a lambda of 1
    assert results["policy_loss"].peek() == pytest.approx(-advantages.mean(), rel=1e-4)
    assert results["vf_loss"].peek() == pytest.approx(np.mean(advantages**2) / 2, rel=1e-4)


@pytest.mark.parametrize(
    ("change", "runner"),
    [
        (lambda config: config.training(use_kl_loss=True, tau=0.5, num_epochs=2), TrajectoryRunner),
        (lambda config: config.callbacks(on_episode_end=print), StockEnvRunner),
        (lambda config: config.env_runners(env_to_module_connector=print), StockEnvRunner),
        (lambda config: config.learners(learner_connector=print), StockEnvRunner),
        (lambda config: config.learners(num_aggregator_actors_per_learner=1), StockEnvRunner),
        (lambda config: config.rl_module(rl_module_spec=RLModuleSpec(DefaultAPPOTorchRLModule)), StockEnvRunner),
    ],
)
def test_only_what_needs_episodes_brings_in_rllibs_own_runner(tmp_path, change, runner):
    config = change(appo(tmp_path, toy("Ledger")))
    config.validate()
    assert config.env_runner_cls is runner


@pytest.mark.parametrize(("batch", "learners", "envs"), [(128, 2, 4), (12288, 0, 192)])
def test_every_learners_batch_is_a_whole_number_of_samples(tmp_path, batch, learners, envs):
    """RLlib deals out whole samples, and skips the update if a learner gets none."""
    training = {"train_batch_size_per_learner": batch}
    config = appo(tmp_path, "CartPole-v1", training=training, workers={"learners": learners})
    assert config.num_envs_per_env_runner == envs
    with pytest.raises(InputError, match="must be a multiple of a runner's sample"):
        appo(tmp_path, "CartPole-v1", training=training, workers={"learners": 2, "envs_per_runner": batch // 16})
