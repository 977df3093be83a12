"""The hand-written updates of SAC and DQN, beside autograd's of the same losses on plain torch layers."""

import copy

import numpy as np
import pytest
import torch
from torch.distributions import Normal, TanhTransform, TransformedDistribution
from torch.nn.functional import huber_loss, linear

from commands import running
from replay_envs import named
from runsleuth.adjoint import AdjointStats, clip_rows, clip_sample_adjoints
from runsleuth.algorithms.sac.twin_critics import TwinCritics
from runsleuth.models import backprop
from runsleuth.models.backprop import Backprop
from runsleuth.models.dense import Dense
from runsleuth.models.kernels import NumpyKernels, TorchKernels
from runsleuth.runners.transport import as_training_data

ROWS = 16
UPDATES = 3
LR = 0.01
TAU = 0.25
ENCODER = {"encoder": named("Projection")}


def trained_beside_a_copy(folder, algorithm, env, model, clip, **training):
    """Return the module before and after a few updates, the batches of those, and the clip's statistics."""
    training |= {"lr": LR, "tau": TAU, "target_network_update_freq": 2, "batch_size": ROWS, "n_step": 2}
    training |= {"learning_starts": 10**5, "steps_per_round": 64, "rounds_per_iteration": 1}
    keys = {"algorithm": algorithm, "model": model, "training": training, "adjoint_clip": clip}
    with running(folder, named(env), **keys) as live:
        live.train()
        [reply] = live.learner_group.foreach_learner(lambda learner: learner.network)
        network = reply.get()
        with torch.no_grad():
            for weight in network.target.parameters():  # A target that equals its network would hide a mix-up.
                weight.add_(0.1 * torch.randn_like(weight))
        before = copy.deepcopy(network)
        table = live.buffer.sample(UPDATES * ROWS, 2, 0.9, np.random.default_rng(0))
        torch.manual_seed(0)
        live.learner_group.update(training_data=as_training_data([table]), timesteps={}, updates_before=0)
        [clip_metrics] = live.ask_learners(lambda learner: learner.adjoint_stats.metrics())
    columns = {name: torch.tensor(column).split(ROWS) for name, column in table.items()}
    batches = [{name: parts[index] for name, parts in columns.items()} for index in range(UPDATES)]
    return before, network, batches, clip_metrics


def descend(optimizer, loss, grad_clip):
    weights = optimizer.param_groups[0]["params"]
    optimizer.zero_grad()
    loss.backward(inputs=weights)
    if grad_clip:
        torch.nn.utils.clip_grad_norm_(weights, grad_clip)
    optimizer.step()


@torch.no_grad()
def move_target(module):
    online = dict(module.named_parameters())
    for name, weight in module.target.named_parameters():
        weight.copy_((1 - TAU) * weight + TAU * online[name])


def assert_same_weights(ours, expected, start):
    for name, weight in expected.state_dict().items():
        assert not torch.equal(weight, start[name]), name
        torch.testing.assert_close(ours.state_dict()[name], weight, atol=2e-4, rtol=0, msg=name)


def twin_values(twins, features, actions):
    both = []
    for twin in range(2):
        values = torch.cat([features, actions], dim=1)
        for depth, (weight, bias) in enumerate(zip(twins.weights, twins.biases, strict=True)):
            values = getattr(torch, twins.activation)(values) if depth else values
            values = linear(values, weight[twin], bias[twin])
        both.append(values[:, 0])
    return both


@pytest.mark.parametrize("activation", ["tanh", "relu"])
@pytest.mark.parametrize("hidden", [[], [9, 7]])
@pytest.mark.parametrize("has_twins", [False, True])
@pytest.mark.parametrize("kernels", [NumpyKernels, TorchKernels])
def test_the_gradients_are_autograds_and_further_rows_add_none(activation, hidden, has_twins, kernels, monkeypatch):
    monkeypatch.setattr(backprop, "kernels_for", lambda *_: kernels())
    torch.manual_seed(0)
    widths = [3, *hidden]
    network = TwinCritics(widths, activation, orthogonal=False) if has_twins else Dense([*widths, 2], activation, 1)
    weights = list(network.parameters())
    for weight in weights:
        weight.grad = torch.full_like(weight, torch.nan)
    inputs = torch.randn(ROWS if has_twins else ROWS + 5, 3, requires_grad=True)
    passes = network.backprop(ROWS) if has_twins else Backprop.of(network, ROWS, further_rows=5)
    outputs = torch.stack(twin_values(network, *inputs.split(2, dim=1)))[..., None] if has_twins else network(inputs)
    adjoint = torch.randn_like(outputs[..., :ROWS, :])
    of_inputs, *of_weights = torch.autograd.grad(outputs[..., :ROWS, :], [inputs, *weights], adjoint)
    with torch.no_grad():
        found = [*passes.forward(inputs), passes.backward(adjoint, to_inputs=True), *(each.grad for each in weights)]
    torch.testing.assert_close(found, [outputs, of_inputs[:ROWS], *of_weights], atol=1e-5, rtol=0)


def target_features(module, observations):
    return module.encode(observations, module.target["encoder"] if module.encoder else None)


def torch_sample(module, features, noise):
    means, log_std = module.policy(module.for_policy(features)).chunk(2, dim=1)
    squashed = TransformedDistribution(Normal(means, log_std.exp()), TanhTransform(cache_size=1))
    actions = squashed.transforms[0](means + log_std.exp() * noise)
    return actions, squashed.log_prob(actions).sum(dim=1)


@pytest.mark.parametrize(
    ("model", "clip", "grad_clip"),
    [
        ({"hidden": [8, 8]}, 0, None),
        ({"hidden": [8], "activation": "tanh", "initial_temperature": 0.2}, 0.02, 0.1),
        ({"hidden": [], **ENCODER}, 0.02, None),
        ({"hidden": [8], **ENCODER}, 0, 0.1),
    ],
)
def test_sac_takes_autograds_steps(tmp_path, model, clip, grad_clip):
    module, ours, batches, metrics = trained_beside_a_copy(tmp_path, "sac", "Drift", model, clip, grad_clip=grad_clip)
    start = copy.deepcopy(module.state_dict())
    encoder = list(module.encoder.parameters()) if module.encoder else []
    groups = [module.policy.parameters(), [*module.critics.parameters(), *encoder], [module.log_temperature]]
    of_actor, of_critics, of_temperature = (torch.optim.Adam(weights, LR) for weights in groups)
    stats = AdjointStats()
    torch.manual_seed(0)
    draws = torch.randn(UPDATES, 2, ROWS, module.action_width)
    for count, (batch, (noise, next_noise)) in enumerate(zip(batches, draws, strict=True), start=1):
        temperature = module.log_temperature.detach().exp()
        with torch.no_grad():
            later = batch["next_observation_floats"]
            actions, log_p = torch_sample(module, module.encode(later), next_noise)
            values = torch.minimum(*twin_values(module.target["critics"], target_features(module, later), actions))
            targets = batch["returns"] + batch["discounts"] * (values - temperature * log_p)
        features = module.encode(batch["observation_floats"])
        both = twin_values(module.critics, features, batch["actions"])
        descend(of_critics, sum(0.5 * (values - targets).square().mean() for values in both), grad_clip)

        actions, log_p = torch_sample(module, features.detach(), noise)
        both = twin_values(module.critics, features.detach(), clip_sample_adjoints(actions, clip, stats))
        descend(of_actor, (temperature * log_p - torch.minimum(*both)).mean(), grad_clip)
        descend(of_temperature, -module.log_temperature * (log_p.detach().mean() - 2), grad_clip)
        if count % 2 == 0:
            move_target(module)
    assert (stats.metrics()["action_adjoint_clipped_fraction"] > 0.5) == bool(clip)
    assert metrics == pytest.approx(stats.metrics(), rel=1e-2)
    assert_same_weights(ours, module, start)


def torch_q_values(networks, features):
    outputs = torch.nn.Sequential(*networks.policy)(features)
    if not hasattr(networks, "state_value"):
        return outputs
    state_values = networks.state_value(torch.nn.Sequential(*list(networks.policy)[:-1])(features))
    return state_values + outputs - outputs.mean(dim=1, keepdim=True)


@pytest.mark.parametrize(
    ("model", "clip"),
    [
        ({"hidden": [8, 8]}, 0),
        ({"hidden": [8, 8], "activation": "tanh", "dueling": True}, 0.5),
        ({"hidden": [], "dueling": True, **ENCODER}, 0),
        ({"hidden": [8], **ENCODER}, 0.5),
    ],
)
def test_dqn_takes_autograds_steps_and_its_clip_is_the_huber_loss(tmp_path, model, clip):
    module, ours, batches, metrics = trained_beside_a_copy(tmp_path, "dqn", "Doors", model, clip)
    start = copy.deepcopy(module.state_dict())
    optimizer = torch.optim.Adam([weight for weight in module.parameters() if weight.requires_grad], LR)
    stats = AdjointStats()
    for count, batch in enumerate(batches, start=1):
        with torch.no_grad():
            later = batch["next_observation_floats"]
            online = torch_q_values(module, module.encode(later))
            best = online.masked_fill(~batch["next_action_mask"], -torch.inf).argmax(dim=1)
            assert not torch.equal(best, online.argmax(dim=1))
            values = torch_q_values(module.target, target_features(module, later))[range(ROWS), best]
            targets = batch["returns"] + batch["discounts"] * values
        values = torch_q_values(module, module.encode(batch["observation_floats"]))[range(ROWS), batch["actions"]]
        descend(optimizer, huber_loss(values, targets, delta=clip or 1e9), None)
        clip_rows((values - targets).detach()[:, None], clip, stats)
        if count % 2 == 0:
            move_target(module)
    assert metrics == pytest.approx(stats.metrics(), rel=1e-2)
    assert_same_weights(ours, module, start)
