"""A fix that hooks apply trains the same weights as the same change made in the script."""

import pytest
import torch
from torch import nn

from runsleuth.debugger.catalog import CLIP_FIX
from runsleuth.debugger.diagnose.checks.trial_fixes import HOOK_FIXES
from runsleuth.debugger.diagnose.session import FIXES_BY_HOOKS

# For each fix, these are the options of a script that needs it, and of that script once it is edited.
SCRIPTS = {
    "modify_config:lr_div_10": ({"lr": 0.1}, {}),
    "modify_config:lr_div_100": ({"lr": 1.0}, {}),
    "modify_config:lr_times_10": ({"lr": 1e-3}, {}),
    "modify_config:lr_times_100": ({"lr": 1e-4}, {}),
    "modify_config:remove_scheduler": ({"decay": 0.1}, {}),
    "patch_data_loader:normalize_inputs": ({"input_scale": 30}, {}),
    CLIP_FIX: ({}, {"clip": True}),
    "fix_model_mode": ({"training_mode": False}, {}),
    "fix_code:missing_zero_grad": ({"zero_grad": False}, {}),
    "fix_code:missing_step": ({"step": False}, {}),
}

pytestmark = pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")


def trained_weights(lr=0.01, decay=1.0, input_scale=1, clip=False, training_mode=True, zero_grad=True, step=True):
    torch.manual_seed(0)
    inputs = torch.randn(32, 4)
    inputs = (inputs - inputs.mean(0)) / inputs.std(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.BatchNorm1d(8), nn.Linear(8, 1)).train(training_mode)
    optimizer = torch.optim.SGD(model.parameters(), lr)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, decay)
    for _ in range(3):
        nn.functional.mse_loss(model(inputs * input_scale), 5 * inputs[:, :1]).backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        if step:
            optimizer.step()
        scheduler.step()
        if zero_grad:
            optimizer.zero_grad()
    return nn.utils.parameters_to_vector(model.parameters())


@pytest.mark.parametrize("fix", HOOK_FIXES)
def test_a_fix_does_what_editing_the_script_would_and_only_inside_its_block(fix):
    broken, edited = SCRIPTS[fix]
    with HOOK_FIXES[fix]():
        fixed = trained_weights(**broken)
    torch.testing.assert_close(fixed, trained_weights(**edited))
    assert not torch.allclose(fixed, trained_weights(**broken), atol=1e-3)


def test_the_agent_is_offered_exactly_the_fixes_that_hooks_can_apply():
    assert HOOK_FIXES.keys() == FIXES_BY_HOOKS
