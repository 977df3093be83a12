"""Where each action and each feature sits, for a given bank."""

from enum import IntEnum

import numpy as np
from gymnasium import spaces

from runsleuth.catalog import DIAGNOSIS_PREFIX, INSPECTIONS, RESTART
from runsleuth.env.bank import Bank
from runsleuth.evidence.scales import LIMIT

# What is left is shown in units of its default, so a number means the same under any settings.
BUDGET_UNITS = {"inspections": 5, "restarts": 3, "steps": 20}


class Kind(IntEnum):
    INSPECT = 0
    FIX = 1
    RESTART = 2
    DIAGNOSE = 3


class Layout:
    def __init__(self, bank: Bank) -> None:
        groups = {
            Kind.INSPECT: list(INSPECTIONS),
            Kind.FIX: list(bank.fixes),
            Kind.RESTART: [RESTART],
            Kind.DIAGNOSE: [DIAGNOSIS_PREFIX + cause for cause in bank.causes],
        }
        self.action_names = tuple(name for names in groups.values() for name in names)
        self.kind = np.array([kind for kind, names in groups.items() for _ in names])
        self.argument = np.concatenate([np.arange(len(names)) for names in groups.values()])  # index within its kind
        self.actions = {kind: _span(self.kind == kind) for kind in Kind}

        # The bank's features come first, so one slice serves both the bank and the observation.
        self.feature_names = (
            *bank.feature_names,
            *(f"restart/{name}" for name in bank.restart_feature_names),
            *(f"inspected/{section}" for section in INSPECTIONS.values()),
            *(f"{section}/{fix}" for section in ("pending", "last_restart", "tried") for fix in bank.fixes),
            "can_restart/now",  # the mask says so too, but a network does not read the mask
            *(f"left/{budget}" for budget in BUDGET_UNITS),
        )
        sections = np.array([name.partition("/")[0] for name in self.feature_names])
        self.sections = {str(section): _span(sections == section) for section in sections}

    def observation_space(self) -> spaces.Dict:
        return spaces.Dict(
            action_mask=spaces.Box(0, 1, (len(self.action_names),), np.int8),
            observations=spaces.Box(-LIMIT, LIMIT, (len(self.feature_names),), np.float32),
        )

    def action_space(self) -> spaces.Discrete[np.int64]:
        return spaces.Discrete(len(self.action_names))


def _span(chosen: np.ndarray) -> slice:
    indices = np.flatnonzero(chosen)
    return slice(int(indices[0]), int(indices[-1]) + 1)
