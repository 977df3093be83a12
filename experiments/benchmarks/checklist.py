"""The strongest agent for v0 that we could build without reinforcement learning.

It makes a fixed set of inspections and asks a gradient-boosted classifier for the fault. It then tries fixes in
order of their chance to work, while a try is worth its cost. A second classifier reads each restart's curves,
and Bayes' rule carries the result into the next fix and the diagnosis.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.ensemble import HistGradientBoostingClassifier

from runsleuth.debugger.bank.banks import Bank
from runsleuth.debugger.catalog import CODE_FIX_PREFIX, DIAGNOSIS_PREFIX, HEALTHY, INSPECTIONS, RESTART
from runsleuth.debugger.env.layout import Kind, Layout
from runsleuth.debugger.env.settings import RewardWeights
from runsleuth.debugger.evidence.features import ALWAYS_VISIBLE

Array = NDArray[Any]
WEIGHTS = RewardWeights()
DOUBT = 0.01  # mixed into the classifier's beliefs, which are overconfident. Chosen on validation.


def _boosted() -> HistGradientBoostingClassifier:
    return HistGradientBoostingClassifier(
        max_depth=4, max_features=0.3, l2_regularization=1.0, early_stopping=False, random_state=0
    )


class RestartJudge:
    """The chance that a restart recovered a broken run, from its curves."""

    def __init__(self, bank: Bank) -> None:
        rows = (bank.split == "train") & (bank.cause != bank.causes.index(HEALTHY))
        fixes = np.broadcast_to(np.arange(len(bank.fixes))[:, None], (*bank.recovered.shape, 1))
        inputs = np.concatenate([bank.restart_features, fixes], axis=2, dtype=np.float32)
        model = _boosted().fit(inputs[rows].reshape(-1, inputs.shape[2]), bank.recovered[rows].ravel())
        # Asked once for every restart in the bank, only because one row at a time is slow.
        inputs = inputs.reshape(-1, inputs.shape[2])
        self._answers = dict(zip(map(bytes, inputs), model.predict_proba(inputs)[:, 1], strict=True))

    def __call__(self, curves: Array, fix: int) -> float:
        return float(self._answers[bytes(np.append(curves, np.float32(fix)))])


class Checklist:
    def __init__(self, bank: Bank, looks: Sequence[str], judge: RestartJudge) -> None:
        self._bank, self._layout, self._looks, self._judge = bank, Layout(bank), looks, judge
        sections = (*ALWAYS_VISIBLE, *(INSPECTIONS[look] for look in looks))
        self._visible = np.flatnonzero([name.partition("/")[0] in sections for name in bank.feature_names])
        train = bank.split == "train"
        names = np.char.add(np.array(bank.causes)[bank.cause], bank.bug)
        _, first, faults = np.unique(names, return_index=True, return_inverse=True)
        self._causes = bank.cause[first]
        self._is_own_fix = np.char.add(CODE_FIX_PREFIX, bank.bug[first])[:, None] == np.array(bank.fixes)
        self._cure_rates = np.array(
            [bank.recovered[train & (faults == fault)].mean(axis=0) for fault in range(len(first))]
        )
        inputs = bank.features[:, self._visible]
        beliefs = _boosted().fit(inputs[train], faults[train]).predict_proba(inputs)
        self._priors = dict(zip(map(bytes, inputs), (1 - DOUBT) * beliefs + DOUBT / len(first), strict=True))
        self._belief = np.ones(len(first))

    def act(self, observation: dict[str, Array]) -> int:
        return self._layout.action_names.index(self._choose(observation["observations"], observation["action_mask"]))

    def _choose(self, values: Array, mask: Array) -> str:
        seen = {name: values[span] for name, span in self._layout.sections.items()}
        if (looked := int(seen["inspected"].sum())) < len(self._looks):
            return self._looks[looked]
        if seen["pending"].any():
            return RESTART
        recovered = 0.0
        if seen["last_restart"].any():
            fix = int(seen["last_restart"].argmax())
            recovered, rates = self._judge(seen["restart"], fix), self._cure_rates[:, fix].clip(0.01, 0.99)
            self._belief = self._belief * (recovered * rates + (1 - recovered) * (1 - rates))
        else:
            self._belief = self._priors[bytes(values[self._visible])]
        self._belief = self._belief / self._belief.sum()

        is_code_fix = np.char.startswith(self._bank.fixes, CODE_FIX_PREFIX)
        fine = WEIGHTS.wrong_code_fix * is_code_fix * (1 - self._belief @ self._is_own_fix)
        # A cure earns its reward, and about as much again by settling the diagnosis.
        gains = 2 * WEIGHTS.convergence * (self._belief @ self._cure_rates) + 2 * WEIGHTS.step + fine
        gains[(mask[self._layout.actions[Kind.FIX]] == 0) | (seen["tried"] > 0)] = -1
        if recovered < 0.5 and gains.max() > 0:
            return self._bank.fixes[gains.argmax()]
        return DIAGNOSIS_PREFIX + self._bank.causes[np.bincount(self._causes, self._belief).argmax()]
