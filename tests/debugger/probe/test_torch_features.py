"""The probe changes nothing for scripts that transform, trace, script or checkpoint their models."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.func import functional_call, grad, hessian, jacrev, stack_module_state, vmap
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import runsleuth
from runsleuth.debugger.probe import Probe
from runsleuth.debugger.probe.model.layers import LayerMonitor
from runsleuth.debugger.probe.script import ScriptProbe

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "error::torch.jit.TracerWarning")


def network():
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))


class WithLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.network = network()
        self.criterion = nn.CrossEntropyLoss()

    def forward(self, inputs, labels):
        return self.criterion(self.network(inputs), labels)


def per_sample_gradients(model, inputs, labels):
    def loss(weights, row, label):
        return functional.cross_entropy(functional_call(model, weights, (row[None],)), label[None])

    return vmap(grad(loss), in_dims=(None, 0, 0))(dict(model.named_parameters()), inputs, labels)["0.weight"]


def ensemble(model, inputs, labels):
    weights, _ = stack_module_state([network() for _ in range(3)])
    shell = copy.deepcopy(model).to("meta")
    outputs = vmap(lambda member: functional_call(shell, member, (inputs,)))(weights)
    functional.cross_entropy(outputs.mean(0), labels).backward()
    return weights["0.weight"].grad


def meta_shell(model, inputs, labels):
    shell = copy.deepcopy(model).to("meta")
    loss = functional.cross_entropy(functional_call(shell, dict(model.named_parameters()), (inputs,)), labels)
    loss.backward()
    return loss


def dry_run_on_meta(model, inputs, labels):
    with torch.device("meta"):
        shell = network()
        optimizer = torch.optim.SGD(shell.parameters(), 0.1)
        for _ in range(2):
            outputs = shell(torch.empty(5, 6))
            functional.cross_entropy(outputs, torch.zeros(5, dtype=torch.long)).backward()
            optimizer.step()
    return torch.tensor(outputs.shape)


def scripted_function(model, inputs, labels):
    def losses(outputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        right = torch.eq(outputs.argmax(1), labels).sum() + (labels == 1).sum() + labels.eq(2).sum()
        return functional.cross_entropy(outputs, labels) + functional.mse_loss(outputs, outputs * 2) + right

    return torch.jit.script(losses)(model(inputs), labels)


def scripted_module(model, inputs, labels):
    loss = torch.jit.script(WithLoss())(inputs, labels)
    loss.backward()
    return loss


def traced_function(model, inputs, labels):
    traced = torch.jit.trace(lambda outputs, labels: functional.cross_entropy(outputs, labels), (inputs, labels))
    return traced(inputs * 2, labels)


def selective_checkpoint(model, inputs, labels):
    def contexts():
        return create_selective_checkpoint_contexts(lambda *_, **__: CheckpointPolicy.MUST_SAVE)

    def block(rows):
        return model(rows).view(-1).sin()

    checkpoint(block, inputs, use_reentrant=False, context_fn=contexts).sum().backward()
    return model[0].weight.grad


def counted_flops(model, inputs, labels):
    with FlopCounterMode(display=False) as counter:
        model(inputs).sum().backward()
    return torch.tensor(counter.get_total_flops())


def with_a_lazy_layer_that_never_runs(model, inputs, labels):
    whole = WithLoss()
    whole.spare = nn.LazyLinear(3)
    loss = whole(inputs, labels)
    loss.backward()
    return loss


USES = {
    "vmap": lambda model, inputs, _: vmap(model)(inputs),
    "jacrev": lambda model, inputs, _: jacrev(model)(inputs[0]),
    "hessian": lambda model, inputs, _: hessian(lambda row: functional.mse_loss(model(row), row[:3]))(inputs[0]),
    "traced_module": lambda _, inputs, labels: torch.jit.trace(WithLoss(), (inputs, labels))(inputs * 2, labels),
    "fx": lambda _, inputs, labels: torch.fx.symbolic_trace(WithLoss())(inputs, labels),
    "export": lambda _, inputs, labels: torch.export.export(WithLoss(), (inputs, labels)).module()(inputs, labels),
    "pickled_function": lambda _, inputs, __: pickle.loads(pickle.dumps(torch.eq))(inputs, inputs),
} | {
    use.__name__: use
    for use in (
        per_sample_gradients,
        ensemble,
        meta_shell,
        dry_run_on_meta,
        scripted_function,
        scripted_module,
        traced_function,
        selective_checkpoint,
        counted_flops,
        with_a_lazy_layer_that_never_runs,
    )
}


def train_around(use):
    torch.manual_seed(0)
    model = network()
    inputs = torch.randn(16, 6)
    labels = torch.arange(16) % 3
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    results = []
    for _ in range(2):
        results.append(use(model, inputs, labels).detach().clone())
        optimizer.zero_grad()
        functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    return results


@pytest.mark.parametrize("name", USES)
def test_a_feature_of_torch_gives_the_same_numbers_under_the_probe(name):
    with Probe() as probe:  # which, unlike a script's, raises its own errors
        probed = train_around(USES[name])
    torch.testing.assert_close(probed, train_around(USES[name]), rtol=0, atol=0)
    assert probe.evidence()["code"]["counts"]["step"] == 2


class Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.reentrant = reentrant
        self.stem = nn.Linear(6, 32)
        self.blocks = nn.ModuleList(
            nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(32, 32), nn.GELU()))) for _ in range(3)
        )

    def forward(self, inputs):
        hidden = self.stem(inputs)
        for block in self.blocks:
            hidden = checkpoint(block, hidden, use_reentrant=self.reentrant)
        return hidden


def activations_kept_on_step_1(reentrant):
    model = Checkpointed(reentrant)
    storages = []
    for layer in model.modules():
        if isinstance(layer, nn.Linear | nn.GELU):
            layer.register_forward_hook(lambda _, __, output: storages.append(StorageWeakRef(output.untyped_storage())))
    outputs = model(torch.randn(16, 6))
    kept = sum(not storage.expired() for storage in storages)
    outputs.sum().backward()
    return kept


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_keeps_only_the_blocks_borders_and_its_layers_count_as_reached(reentrant):
    with ScriptProbe() as probe:
        kept = activations_kept_on_step_1(reentrant)
    assert kept == activations_kept_on_step_1(reentrant) == 4  # of 25
    observed = probe.observed()
    code = observed["evidence"]["code"]
    assert (code["unreached"], code["activations"]) == ([], {"gelu": 12})


def test_a_recomputed_block_is_not_taken_for_the_next_batch():
    layers = [nn.Linear(6, 6), nn.Linear(6, 6)]
    inputs = torch.randn(16, 6)
    with Probe() as probe:
        for _ in range(3):
            checkpoint(layers[1], layers[0](inputs), use_reentrant=False).sum().backward()
    assert probe.evidence()["data"]["distinct_rows"] == 16


def test_an_error_in_the_probe_spares_a_users_training_but_stops_a_banks(monkeypatch):
    def use(model, inputs, labels):
        return model(inputs)

    plain = train_around(use)
    monkeypatch.setattr(LayerMonitor, "sample", lambda *_: 1 / 0)
    with runsleuth.watch() as watch:
        torch.testing.assert_close(train_around(use), plain, rtol=0, atol=0)
    diagnosis = watch.diagnose()
    assert (diagnosis.steps, diagnosis.cause) == (2, None)
    assert "probe failed, so there is no verdict: ZeroDivisionError" in diagnosis.summary
    with pytest.raises(ZeroDivisionError), Probe():
        train_around(use)


def test_a_model_with_dropout_is_still_scripted_and_traced():
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5)).eval()
    inputs = torch.randn(2, 4)
    with ScriptProbe() as probe:
        assert torch.jit.script(model)(inputs).equal(model(inputs))
        assert torch.fx.symbolic_trace(model)(inputs).equal(model(inputs))
    assert probe.failure is None
