"""A teacher for `TrainingDebugger-v1`, which reads the answers and still gathers the evidence for them.

The oracle names faults that it has not looked at, and a student that copies it learns to guess. The tutor inspects
what would show a fault, and cures the last fault with a restart. It can go on from any state.
It chooses at random among equally good actions, so a student learns to take the one that is most often good.
"""

import numpy as np
from numpy.typing import NDArray

from runsleuth.debugger.bank.banks import ABSENT, StateBank
from runsleuth.debugger.catalog import CODE_BUG, CODE_FIX_PREFIX
from runsleuth.debugger.env.layout import Kind
from runsleuth.debugger.env.repair_sessions import RepairSessions
from runsleuth.debugger.env.views import CODE_SECTION, INSPECTED_SECTIONS

# The ranks of actions, from the lowest.
NAME_ANY, CURE, INSPECT_REST, UNLOCK_CODE_FIX, INSPECT_FAULT, NAME_SHOWN, RESTART = range(1, 8)
# The faults that each inspection shows best. The curves and the optimizer, which are always visible, show the others.
SHOWN_BY = {
    "gradients": ("vanishing_gradients", "unstable_operation"),
    "data": (
        "data_leakage",
        "overfitting",
        "unnormalized_inputs",
        "label_mismatch",
        "class_imbalance",
        "preprocessing_mismatch",
        "wrong_label_shift",
        "padding_in_loss",
    ),
    "modes": ("batchnorm_eval_mode", "rows_mixed", "missing_causal_mask"),
    "weights": ("bad_initialization", "frozen_parameters"),
    "code": (
        "missing_zero_grad",
        "detached_graph",
        "missing_step",
        "wrong_optimizer_params",
        "softmax_before_cross_entropy",
        "loss_broadcasting",
        "wrong_loss_input",
    ),
}


def _needed_sections(bank: StateBank) -> NDArray[np.bool_]:
    """Return [cases, causes, inspections]: whether a case has the cause, and that inspection shows it."""
    faults = np.where(np.array(bank.causes) == CODE_BUG, bank.bug[:, None], bank.causes)
    shows = np.stack([np.isin(faults, SHOWN_BY[section]) for section in INSPECTED_SECTIONS], axis=2)
    needed: NDArray[np.bool_] = shows & (bank.repairs != ABSENT)[:, :, None]
    return needed


def _fixes_to_try(bank: StateBank) -> NDArray[np.bool_]:
    """Return [cases, fixes]. A lone fault gets one cure: its code fix, or else its cause's most usual one."""
    fixes = np.array(bank.fixes)
    is_code_fix = np.char.startswith(fixes, CODE_FIX_PREFIX)
    is_right_code_fix = np.char.add(CODE_FIX_PREFIX, bank.bug)[:, None] == fixes
    to_try = np.zeros_like(bank.recovered)
    for cause in range(len(bank.causes)):
        alone = (bank.fault_count == 1) & (bank.repairs[:, cause] != ABSENT)
        cures = bank.recovered[alone] & (is_right_code_fix[alone] | ~is_code_fix)
        counts = (cures & ~is_code_fix)[bank.split[alone] == "train"].sum(axis=0)
        merits = cures * np.where(is_code_fix, len(bank), 1 + counts)
        to_try[alone, merits.argmax(axis=1)] = cures.any(axis=1)
    return to_try


class Tutor:
    """Acts for every slot of `sessions`, whose true cases it reads."""

    def __init__(self, sessions: RepairSessions) -> None:
        self._sessions = sessions
        bank = sessions.bank
        self._right = bank.right_diagnoses()
        self._needed = _needed_sections(bank)
        self._to_try = _fixes_to_try(bank)
        self._is_code_fix = np.char.startswith(np.array(bank.fixes), CODE_FIX_PREFIX)
        self._rng = np.random.default_rng(0)

    def act(self, observation: object) -> int:
        """Return the action for the first slot."""
        return int(self.act_batch(observation)[0])

    def act_batch(self, observations: object) -> NDArray[np.int64]:
        """Return each slot's legal action of the highest rank, [slots]."""
        sessions = self._sessions
        views, cases, actions = sessions.views, sessions.case, sessions.layout.actions
        faults = sessions.bank.fault_count[cases, None]
        is_last = faults <= 1
        unseen = self._needed[cases] & ~views.noted[:, None]  # [slots, causes, inspections]
        is_shown = self._right[cases] & ~unseen.any(axis=2)
        to_try = self._to_try[cases] & ~views.tried
        needs_code = (to_try & self._is_code_fix).any(axis=1) & (views.left["restarts"] > 0)

        ranks = np.zeros(sessions.mask.shape, np.float32)
        inspections = ranks[:, actions[Kind.INSPECT]]
        ranks[:, actions[Kind.DIAGNOSE]] = np.where(is_shown & ~is_last, NAME_SHOWN, NAME_ANY * self._right[cases])
        ranks[:, actions[Kind.FIX]] = CURE * to_try
        inspections[~views.noted & is_last] = INSPECT_REST
        inspections[needs_code & ~views.inspected[:, CODE_SECTION], CODE_SECTION] = UNLOCK_CODE_FIX
        inspections[unseen.any(axis=1)] = INSPECT_FAULT
        ranks[:, actions[Kind.RESTART]] = RESTART
        ties = self._rng.random(ranks.shape, np.float32) / 2
        chosen: NDArray[np.int64] = np.where(sessions.mask, ranks + ties, -1).argmax(axis=1)
        return chosen
