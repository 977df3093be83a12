"""This module names the causes, code bugs, fixes, inspections and splits of `TrainingDebugger-v0`.

The shipped bank and the shipped agent number their actions in the order of `CAUSES` and `FIXES`, so both are frozen.
A bank that you build carries its own names, which come from the faults and fixes that it was built with.
"""

from dataclasses import dataclass

HEALTHY = "healthy"
CODE_BUG = "code_bug"

CAUSES = (
    "lr_too_high",
    "lr_too_low",
    "vanishing_gradients",
    "data_leakage",
    "overfitting",
    "batchnorm_eval_mode",
    "scheduler_misconfigured",
    "unnormalized_inputs",
    "label_mismatch",
    CODE_BUG,
    HEALTHY,
)

CODE_BUGS = (
    "missing_zero_grad",
    "detached_graph",
    "missing_step",
    "wrong_optimizer_params",
    "softmax_before_cross_entropy",
    "loss_broadcasting",
)

CLIP_FIX = "add_callback"  # adds gradient clipping
CODE_FIX_PREFIX = "fix_code:"

FIXES = (
    "modify_config:lr_div_10",
    "modify_config:lr_div_100",
    "modify_config:lr_times_10",
    "modify_config:lr_times_100",
    "modify_config:remove_scheduler",
    "modify_config:regularize",
    "modify_config:swap_activation",
    "patch_data_loader:dedupe_split",
    "patch_data_loader:normalize_inputs",
    "patch_data_loader:realign_labels",
    "patch_data_loader:add_data",
    CLIP_FIX,
    "fix_model_mode",
    "replace_optimizer",
    *(CODE_FIX_PREFIX + bug for bug in CODE_BUGS),
)

# Each inspection, and the section of the evidence that it reveals.
INSPECTIONS = {
    "inspect_gradients": "gradients",
    "inspect_data_batch": "data",
    "inspect_model_modes": "modes",
    "inspect_model_weights": "weights",
    "inspect_code": "code",
}

RESTART = "restart_run"
DIAGNOSIS_PREFIX = "mark_diagnosed:"

SPLITS = ("train", "validation", "test", "unseen")
MAX_DIFFICULTY = 5

# The agent sees what is left of a budget in units of its default, so a number means the same under any settings.
BUDGET_UNITS = {"inspections": 5, "restarts": 3, "steps": 20}

ENV_ID = "runsleuth.env:TrainingDebugger-v0"
BASELINE_NAMES = ("random", "rules", "oracle")


@dataclass(frozen=True, eq=False)
class Names:
    """These names determine the env's actions and observations. Every bank carries a set of them."""

    causes: tuple[str, ...]
    fixes: tuple[str, ...]
    feature_names: tuple[str, ...]  # of a run's evidence, each as `section/feature`
    restart_feature_names: tuple[str, ...]
