import math

import pytest
import torch
from torch import nn

import runsleuth
from commands import ROOT
from runsleuth.debugger.diagnose.diagnosis import conclude
from runsleuth.debugger.probe.script import ScriptProbe


class Net(nn.Module):
    def __init__(self, cut):
        super().__init__()
        self.body = nn.Linear(8, 32)
        self.drop = nn.Dropout(0.1)
        self.head = nn.Linear(32, 2)
        self.side = nn.Linear(32, 1)
        self.cut = cut

    def forward(self, inputs):
        hidden = self.drop(self.body(inputs).relu())
        self.side(hidden[:, :32])  # computed and ignored, as a pooler is
        return self.head(hidden.detach() if self.cut else hidden)


def watched(steps=120, cut=False, nonfinite=False, shuffle=True, step_every=1, evaluate=True):
    torch.manual_seed(0)
    inputs = torch.randn(740, 8)
    model = Net(cut)
    labels = (inputs[:, 0] * inputs[:, 1] > 0).long()
    inputs[5, 0] = math.nan if nonfinite else 0
    with runsleuth.watch() as watch:
        optimizer = torch.optim.Adam(model.parameters(), 1e-2)
        for step in range(steps):
            rows = torch.randint(640, (32,)) if shuffle else torch.arange(32) + step % 20 * 32
            optimizer.zero_grad()
            nn.functional.cross_entropy(model.train()(inputs[rows]), labels[rows]).backward()
            if step % step_every == 0:
                optimizer.step()
            if step % 20 == 19:
                with torch.no_grad():
                    (model.train(not evaluate)(inputs[640:]).argmax(1) == labels[640:]).sum()
    return watch.diagnose()


def test_an_ignored_side_layer_is_no_bug_and_counting_right_answers_gives_a_validation_curve():
    diagnosis = watched()
    assert diagnosis.cause == "healthy"
    assert [finding.message for finding in diagnosis.findings] == [
        "no gradient reaches side, which the loss does not use"
    ]
    assert diagnosis.curves["val_loss"][0] > diagnosis.curves["val_loss"][-1] > 0


def test_a_cut_graph_is_named_with_its_layer_and_its_line():
    diagnosis = watched(cut=True)
    assert (diagnosis.cause, diagnosis.detail, diagnosis.findings[0].file) == ("code_bug", "detached_graph", __file__)
    assert "no gradient reaches body" in str(diagnosis)
    assert diagnosis.findings[0].source().startswith("return self.head(hidden.detach()")


def test_a_cause_that_only_the_agent_knows_is_quoted_and_not_confirmed():
    model = nn.Linear(8, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with ScriptProbe() as probe:
        for _ in range(30):
            optimizer.zero_grad()
            model(torch.randn(16, 8)).square().mean().backward()
            optimizer.step()
    diagnosis = conclude(probe.observed(), "dead_units", finished=True)
    assert diagnosis.cause is None
    assert str(diagnosis).startswith('The agent names the cause "dead_units"')


@pytest.mark.parametrize(
    ("options", "fact"),
    [
        ({"nonfinite": True}, "inputs held NaN or infinity"),
        ({"shuffle": False}, "never shuffled"),
        ({"step_every": 4}, "75% of the gradients are cleared"),
        ({"evaluate": False}, "in training mode during validation"),
    ],
)
def test_what_the_probe_sees_directly_is_a_finding(options, fact):
    assert any(fact in finding.message for finding in watched(**options).findings)


def test_thin_evidence_gives_no_cause():
    assert watched(steps=5).cause is None


def test_a_gans_flat_loss_is_given_no_cause():
    with runsleuth.watch() as watch:
        exec((ROOT / "experiments" / "diagnosis" / "scripts" / "gan.py").read_text().replace("600", "40"), {})
    assert (watch.diagnose().cause, watch.diagnose().findings) == (None, [])
