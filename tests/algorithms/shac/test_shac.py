"""SHAC on a linear system with a quadratic cost, whose gradients and best policy are known."""

import copy
import math
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
import torch

from commands import ROOT, built, config_of, tensor, train, write_experiment
from linear_envs import advance, fixed_starts, least_cost
from runsleuth.algorithms.run_state import capture, restore, result_row, weights_of
from runsleuth.algorithms.shac import gradient_check, loss
from runsleuth.algorithms.shac.learner import AUTO_DEVIATIONS, Window
from runsleuth.errors import InputError, WorkError
from runsleuth.models.statistics import Moments
from runsleuth.runs.checkpoint import checkpoints_in, load_checkpoint

REGULATOR = f"{ROOT / 'tests' / 'linear_envs.py'}:Regulator"
ENVS, HORIZON, GAMMA = 4, 8, 0.9
RAW = {"normalize_observations": False, "normalize_rewards": False, "grad_clip": None}


@pytest.fixture(autouse=True)
def _no_gradient_check(monkeypatch):
    """It has its own tests, and would take most of the time of these."""
    monkeypatch.setattr(gradient_check, "check_gradients", lambda *_: None)


def experiment(folder, settings=None, **keys):
    training = {"horizon": HORIZON, "gamma": GAMMA} | keys.pop("training", {})
    defaults = {"workers": {"envs_per_runner": ENVS}, "evaluation": {"episodes": 2}}
    defaults["model"] = {"hidden": [16], "activation": "tanh"}
    return write_experiment(folder, REGULATOR, settings, algorithm="shac", training=training, **defaults | keys)


@contextmanager
def learner_of(folder, settings=None, **keys):
    """Yield a learner whose policy depends on its observations, and whose target critic is not 0."""
    with built(config_of(experiment(folder, settings, **keys))) as algorithm:
        [learner] = algorithm.ask_learners(lambda learner: learner)
        generator = torch.Generator().manual_seed(0)
        for network in (learner.network.policy, learner.network.target["critic"]):
            network[-1].weight.data.normal_(0, 0.2, generator=generator)
        yield learner


def policy_gradient(learner):
    learner.learn({})
    return torch.cat([weight.grad.flatten() for weight in learner.get_optimizer().param_groups[0]["params"]])


def statistics(learner):
    return {name: float(value) for name, value in learner.learn({})["__all_modules__"].items() if "adjoint" in name}


def plain_cost(module, noise, length, mode, bootstraps):
    """Play the window again, in float64 and with a plain loop."""
    cost, steps, states = 0, 0, fixed_starts(ENVS).double()
    for step_noise in noise:
        if steps == length:
            steps, states = 0, fixed_starts(ENVS).double()
            if mode == "NextStep":
                continue
        states, rewards = advance(states, module.policy(states) + module.log_std.exp() * step_noise)
        cost, steps = cost - GAMMA**steps * rewards.sum(), steps + 1
        is_cut = bootstraps if steps == length else step_noise.equal(noise[-1])
        cost = cost - is_cut * GAMMA**steps * module.target["critic"](states).sum()
    return cost.item() / (ENVS * len(noise))


def finite_differences(module, cost):
    module = copy.deepcopy(module).double()
    slopes = []
    for weight in (module.log_std, *module.policy.parameters()):
        for entry in weight.data.view(-1):
            entry += 1e-6
            above = cost(module)
            entry -= 2e-6
            slopes.append((above - cost(module)) / 2e-6)
            entry += 1e-6
    return torch.tensor(slopes)


@pytest.mark.parametrize(
    ("length", "mode", "terminates", "training"),
    [
        (5, "SameStep", False, {}),
        (5, "SameStep", True, {}),
        (5, "NextStep", False, {}),
        (HORIZON, "SameStep", False, {"critic_updates": 0}),
    ],
    ids=["truncated", "terminated", "next step", "plain backpropagation through time"],
)
def test_the_gradient_of_a_window_equals_finite_differences(tmp_path, length, mode, terminates, training):
    settings = {"length": length, "mode": mode, "terminates": terminates}
    keys = {"training": RAW | training, "adjoint_clip": 0, "model": {"hidden": [3], "activation": "tanh"}}
    with learner_of(tmp_path, settings, **keys) as learner:
        learner.sample()
        cost = partial(plain_cost, noise=learner._window.noise, length=length, mode=mode)
        bootstraps = not terminates and not training
        expected = finite_differences(learner.network, partial(cost, bootstraps=bootstraps))
        wrong = finite_differences(learner.network, partial(cost, bootstraps=not bootstraps))
        gradient = policy_gradient(learner)
    torch.testing.assert_close(gradient, expected, rtol=1e-4, atol=1e-5)
    assert not torch.allclose(gradient, wrong, rtol=1e-3, atol=1e-4)


def test_value_targets_are_td_lambda_returns():
    rewards, next_values = torch.tensor([[1.0, 2, 4, 8, 16], [10, 20, 30, math.nan, 50]])[..., None]
    truncated, terminated = (torch.arange(5)[:, None] == step for step in (1, 3))
    steps = loss.Steps(rewards, next_values, torch.ones_like(truncated), terminated, terminated | truncated)
    expected = [1 + 0.5 * (0.75 * 10 + 0.25 * 12), 2 + 0.5 * 20, 4 + 0.5 * (0.75 * 30 + 0.25 * 8), 8, 16 + 0.5 * 50]
    assert loss.value_targets(steps, gamma=0.5, lambda_=0.25)[:, 0].tolist() == expected


@pytest.mark.slow
def test_it_comes_within_two_percent_of_the_least_cost(tmp_path):
    training = {"lr": [[0, 1e-2], [20_000, 1e-4]], "horizon": 16, "windows_per_iteration": 8}  # to settle sooner
    path = write_experiment(tmp_path, REGULATOR, {"random": True}, algorithm="shac", model={}, training=training)
    starts = 2 * torch.rand(1000, 2, generator=torch.Generator().manual_seed(0)) - 1

    @torch.no_grad()
    def excess_cost(learner):
        cost, states = 0, starts
        for _ in range(20):
            states, rewards = advance(states, learner.network.run(states, None).inputs[:, :1])
            cost -= rewards.mean().item()
        return cost / least_cost(starts, 20) - 1

    with built(config_of(path)) as algorithm:
        assert algorithm.ask_learners(excess_cost)[0] > 1
        while result_row(algorithm.train())["env_steps"] < 20_000:
            pass
        assert 0 <= algorithm.ask_learners(excess_cost)[0] < 0.02


@pytest.mark.parametrize("limit", ["auto", 1.5, 0])
def test_each_row_is_clipped_on_its_way_to_the_weights_alone(tmp_path, limit):
    with learner_of(tmp_path, training=RAW | {"horizon": 3}, adjoint_clip=limit) as learner:
        learner.sample()
        window = learner._window = learner._window._replace(rewards=3 * learner._window.rewards)
        row = statistics(learner)
        bias_gradient = learner.network.policy[-1].bias.grad
    in_force = AUTO_DEVIATIONS * window.rewards.std(correction=0).item() if limit == "auto" else limit
    norms = window.adjoints.abs()
    assert learner.adjoint_limit == pytest.approx(in_force)
    assert row["action_adjoint_preclip_max_norm"] == pytest.approx(norms.max().item())
    assert row["action_adjoint_preclip_mean_norm"] == pytest.approx(norms.mean().item())
    bound = in_force or math.inf
    assert row["action_adjoint_clipped_fraction"] == pytest.approx((norms > bound).float().mean().item())
    assert limit == 0 or 0 < row["action_adjoint_clipped_fraction"] < 1
    assert bias_gradient.item() == pytest.approx(window.adjoints.clamp(-bound, bound).mean().item(), rel=1e-5)


@pytest.mark.parametrize(("mean", "pull"), [(5, 1), (-5, 0)], ids=["back", "further out"])
def test_an_action_beyond_its_bound_is_pulled_back_and_never_further_out(tmp_path, mean, pull):
    """Every start moves to the right, so the best push is to the left, and harder than the bound allows."""
    with learner_of(tmp_path, {"bound": 0.1}, training={"horizon": 3, "critic_updates": 0}) as learner:
        learner.network.policy[-1].bias.data.fill_(mean)
        learner.sample()
        assert learner._window.adjoints[0, -1].sign().item() == pull


@pytest.mark.parametrize(("spoils", "limit"), [("state", "auto"), ("reward", 1), ("gradient", 0)])
def test_a_nan_costs_only_its_own_env(tmp_path, spoils, limit):
    windows = []
    for settings in ({}, {"spoils": spoils}):
        with learner_of(tmp_path, settings | {"length": 5}, training={"horizon": 7}, adjoint_clip=limit) as learner:
            learner.sample()
            windows.append(learner._window)
            row = statistics(learner)
            assert all(np.isfinite(weights).all() for weights in learner.network.get_state().values())
    clean, spoilt = windows
    assert spoilt.adjoints[:, 1:].equal(clean.adjoints[:, 1:])
    assert spoilt.next_values[:, 1:].equal(clean.next_values[:, 1:])
    assert spoilt.kept[:, 1:].all()
    assert spoilt.adjoints[5:].equal(clean.adjoints[5:])  # its next episode
    assert 3 <= round(row["action_adjoint_nonfinite_fraction"] * ENVS * 7) <= 5


def trained(folder, settings, **keys):
    """Return the weights after 6 windows, without those that are in the reward's units."""
    keys["training"] = {"windows_per_iteration": 6} | keys.get("training", {})
    with built(config_of(experiment(folder, {"length": 11, "random": True} | settings, **keys))) as algorithm:
        algorithm.train()
        weights = weights_of(algorithm)
    return {name: value for name, value in weights.items() if name.startswith(("policy.", "critic.", "log_std"))}


@pytest.mark.parametrize(("terminates", "limit"), [(False, "auto"), (True, 0)])
def test_the_scale_of_the_rewards_changes_nothing(tmp_path, terminates, limit):
    plain, *scaled = (
        trained(tmp_path, {"scale": scale, "terminates": terminates}, adjoint_clip=limit)
        for scale in (1, 2.0**-60, 2.0**60)  # Powers of two leave every rounding as it was.
    )
    assert plain["critic.2.weight"].any()
    for weights in scaled:
        torch.testing.assert_close(weights, plain, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("settings", "training"),
    [({}, {}), ({"mode": "NextStep"}, {"gamma": 1}), ({}, {"critic_updates": 0}), ({"scale": 0}, {})],
    ids=["same step", "next step, no discount", "no critic", "nothing but the constant"],
)
def test_a_constant_in_the_rewards_changes_nothing_if_no_episode_terminates(tmp_path, settings, training):
    plain, raised = (
        trained(tmp_path, settings | {"constants": constants}, training=training)
        for constants in ([4096, -4096], [4096])  # Both lose the same digits.
    )
    torch.testing.assert_close(raised, plain, atol=1e-5, rtol=0)


def test_a_constant_is_a_bonus_for_survival_if_episodes_terminate(tmp_path):
    settings = {"scale": 0, "constants": [100], "length": 2, "terminates": True}
    with built(config_of(experiment(tmp_path, settings, training={"lambda_": 1, "tau": 1e-9}))) as algorithm:
        algorithm.train()
        [targets] = algorithm.ask_learners(lambda learner: learner._value_targets())
    torch.testing.assert_close(targets[0::2] - targets[1::2], torch.full((HORIZON // 2, ENVS), GAMMA * 100))


@pytest.mark.parametrize("gamma", [0.9, 1])
def test_centring_lowers_every_value_by_one_baseline(gamma):
    rewards, values, draws = torch.rand(3, 12, 5, generator=torch.Generator().manual_seed(0))
    steps = loss.Steps(rewards, values, draws >= 0, draws < 0.2, draws < 0.4)
    baseline = 3 / (1 - gamma * 0.75)
    centered = steps._replace(rewards=loss.centered_rewards(steps, gamma, torch.tensor([3, 0.25]).double()))
    expected = loss.value_targets(steps._replace(next_values=values + baseline), gamma, 0.7) - baseline
    torch.testing.assert_close(loss.value_targets(centered, gamma, 0.7), expected)


def test_a_new_unit_moves_no_value(tmp_path):
    with learner_of(tmp_path) as learner:
        module, observations = learner.network, fixed_starts(ENVS)[None]
        before = module.target_values(observations)
        module.rescale_values(Moments.of(torch.tensor([1.0, 7.0])))
    assert module.value_unit == 3
    torch.testing.assert_close(module.target_values(observations), before)


def test_weights_that_overflow_within_an_iteration_are_not_blamed_on_the_env(tmp_path):
    with built(config_of(experiment(tmp_path, training={"windows_per_iteration": 2}))) as algorithm:
        algorithm.ask_learners(lambda learner: learner.network.log_std.data.fill_(math.nan))
        with pytest.raises(WorkError, match="made the weights non-finite"):
            algorithm.train()


def test_auto_waits_for_a_sparse_reward_and_remembers_it(tmp_path):
    with learner_of(tmp_path, {"scale": 0}) as learner:
        limits = []
        for scale in (0, 1, 0):
            learner.env_runner.env.unwrapped.env.scale = scale
            learner.sample()
            assert policy_gradient(learner).isfinite().all()
            limits.append(learner.adjoint_limit)
    assert limits[0] == 0
    assert limits[1] / 2 < limits[2] < limits[1]


@pytest.mark.parametrize(("length", "learns"), [(100, False), (HORIZON + 1, True)])
def test_a_window_with_no_gradient_changes_nothing_and_a_run_of_them_is_named(tmp_path, length, learns):
    training = {"critic_updates": 0, "windows_per_iteration": 2}
    with built(config_of(experiment(tmp_path, {"pays_late": True, "length": length}, training=training))) as algorithm:
        first = weights_of(algorithm)["policy.2.weight"]
        algorithm.train()
        assert np.array_equal(first, weights_of(algorithm)["policy.2.weight"]) != learns
        assert ("training.horizon" in (algorithm.closing_warning() or "")) != learns


def test_the_default_learning_rate_falls_with_the_windows_and_a_written_one_is_kept(tmp_path):
    assert config_of(experiment(tmp_path)).lr == [[0, 1.5e-2], [150 * 32, 5e-3], [1500 * 32, 1e-3]]
    assert config_of(experiment(tmp_path, training={"lr": 0})).lr == 0


def learn_from(window, learner):
    learner._window = window
    learner.learn({})


def test_a_restored_run_makes_the_next_update_of_the_original(tmp_path):
    config = config_of(experiment(tmp_path, {"length": HORIZON}, training={"critic_windows": 1}))
    with built(config) as original, built(config) as restored:
        original.train()
        checkpoint = capture(original, policy={})
        checkpoint.progress.update(env_steps=32, iteration=1)
        restore(restored, checkpoint)
        original.train()
        [window] = original.ask_learners(lambda learner: learner._window)
        restored.ask_learners(partial(learn_from, window))
        torch.testing.assert_close(weights_of(restored), weights_of(original))
    assert np.allclose(checkpoint.weights["target.critic.2.weight"], 0.3 * checkpoint.weights["critic.2.weight"])


@pytest.mark.slow
@pytest.mark.usefixtures("cluster")
def test_two_learners_make_the_update_of_one_that_has_both_windows(tmp_path):
    def on(learners, envs):
        workers = {"learners": learners, "envs_per_runner": envs}
        path = experiment(tmp_path, {"random": True}, workers=workers)
        return built(config_of(path))

    with on(learners=2, envs=ENVS) as two:
        first = weights_of(two)
        assert result_row(two.train())["env_steps"] == 2 * ENVS * HORIZON
        windows = two.ask_learners(lambda learner: learner._window)
        states = two.ask_learners(lambda learner: learner.network.state_dict())
    assert not windows[0].noise.equal(windows[1].noise)
    with on(learners=0, envs=2 * ENVS) as one:
        one.learner_group.set_weights({"default_policy": first})
        both = Window(*(torch.cat(parts, dim=1) for parts in zip(*windows, strict=True)))
        one.ask_learners(partial(learn_from, both))
        [expected] = one.ask_learners(lambda learner: learner.network.state_dict())
    for state in states:
        torch.testing.assert_close(state, expected, atol=1e-5, rtol=1e-4)


def test_ppo_and_shac_start_from_each_other(tmp_path):
    def weights(run, checkpoint):
        return load_checkpoint(checkpoints_in(tmp_path / run)[checkpoint]).weights

    def ppo(**keys):
        return write_experiment(
            tmp_path, REGULATOR, init_from=str(tmp_path / "shac"), evaluation={"episodes": 1}, **keys
        )

    train(experiment(tmp_path), tmp_path / "shac")
    with pytest.raises(InputError, match=r"normalize_observations was true"):
        train(ppo(), tmp_path / "refused")
    train(ppo(training={"normalize_observations": True, "normalize_rewards": True}), tmp_path / "ppo")
    for source in ("ppo", "shac"):
        train(experiment(tmp_path, init_from=str(tmp_path / source)), tmp_path / f"from {source}")

    policy = ("policy.", "log_std", "observation_moments.")
    for source, run, carried, fresh in (
        ("shac", "ppo", policy, ["return_moments.count", "value.2.bias"]),
        ("ppo", "from ppo", policy, ["value_moments.count", "critic.2.weight", "target.critic.2.weight"]),
        ("shac", "from shac", (*policy, "critic.", "target.critic.", "value_"), ["target.step_moments.count"]),
    ):
        first, last = weights(run, 0), weights(source, -1)
        assert not any(first[name].any() for name in fresh)
        for name in (name for name in first if name.startswith(carried)):
            np.testing.assert_array_equal(first[name], last[name.removeprefix("target.")])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("env.id=Pendulum-v1", "is not a vector env that returns tensors"),
        (f"env.id={tensor('Counting')}", r"has no detach_state\(\)"),
        ("training={critic_updates: 0, tau: 0.1}", "tau, which has no effect"),
        ("model.memory=gru", "cannot train a network with memory"),
        ("model={module: 'a:B'}", "has a module, which shac cannot train"),
        ("workers.env_runners=1", "each learner steps its own copies"),
    ],
)
def test_what_it_cannot_train_is_refused(tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        train(experiment(tmp_path, {}), tmp_path / "run", change)
