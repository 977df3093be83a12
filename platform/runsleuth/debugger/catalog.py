"""The names of the debugger env's causes, code bugs, fixes, inspections and splits.

The shipped banks and the shipped agent number their actions in the order of these names, so that order is frozen.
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

# `TrainingDebugger-v1` has these as well, after those of v0.
V1_CAUSES = ("bad_initialization", "class_imbalance", "preprocessing_mismatch")
V1_CODE_BUGS = (
    "wrong_loss_input",
    "rows_mixed",
    "missing_causal_mask",
    "wrong_label_shift",
    "padding_in_loss",
    "frozen_parameters",
    "unstable_operation",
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
V1_FIXES = (
    "patch_data_loader:match_preprocessing",
    "balance_classes",
    "reinitialize_weights",
    *(CODE_FIX_PREFIX + bug for bug in V1_CODE_BUGS),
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
NOTES_PREFIX = "noted_"  # In v1, the prefix of the features that keep an inspection's latest result.

FEATURES, ANSWERS = "features", "answers"  # the keys of v1's `observations` under `show_answers`

SPLITS = ("train", "validation", "test", "unseen")
MAX_DIFFICULTY = 5
MAX_FAULTS = 3  # in a case of v1

# The agent sees what is left of a budget in units of its default, so a number means the same under any settings.
BUDGET_UNITS = {"inspections": 5, "restarts": 3, "steps": 20}

ENV_ID = "runsleuth.env:TrainingDebugger-v0"
V1_ENV_ID = "runsleuth.env:TrainingDebugger-v1"
LLM_PREFIX = "llm:"  # the prefix of an agent that is a language model
BASELINE_NAMES = ("random", "rules", "oracle")


@dataclass(frozen=True, eq=False)
class Names:
    """The names that determine the env's actions and observations. Every bank has its own."""

    causes: tuple[str, ...]
    fixes: tuple[str, ...]
    feature_names: tuple[str, ...]  # of a run's evidence, each as `section/feature`
    restart_feature_names: tuple[str, ...]
