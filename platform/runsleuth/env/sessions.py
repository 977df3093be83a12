"""The rules of the env, for many debugging sessions at once. Both envs are thin covers over this."""

from dataclasses import astuple, dataclass, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runsleuth.catalog import CLIP_FIX, CODE_FIX_PREFIX, HEALTHY, INSPECTIONS
from runsleuth.env.bank import Bank
from runsleuth.env.layout import BUDGET_UNITS, Kind, Layout
from runsleuth.env.settings import RewardWeights, Settings
from runsleuth.errors import InputError, suggest
from runsleuth.evidence.features import ALWAYS_VISIBLE
from runsleuth.evidence.scales import LIMIT

Indices = NDArray[np.int64]
Flags = NDArray[np.bool_]

NO_FIX = -1
SECTIONS = list(INSPECTIONS.values())
GRADIENTS, CODE = SECTIONS.index("gradients"), SECTIONS.index("code")
WEIGHTS = [field.name for field in fields(RewardWeights)]


@dataclass(frozen=True)
class Step:
    components: dict[str, NDArray[np.float64]]
    reward: NDArray[np.float64]
    terminated: Flags
    truncated: Flags
    success: Flags


def _mix(state: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's output function: a random stream for each slot, with no generator object for each."""
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))


class Sessions:
    def __init__(self, bank: Bank, settings: Settings, count: int) -> None:
        self.bank = bank
        self.layout = Layout(bank)
        self.configure(settings)
        fixes = np.array(bank.fixes)
        self._is_code_fix = np.char.startswith(fixes, CODE_FIX_PREFIX)
        self._wrong_code_fix = self._is_code_fix & (np.char.add(CODE_FIX_PREFIX, bank.bug)[:, None] != fixes)
        self._clip_action = self.layout.action_names.index(CLIP_FIX)
        self._healthy = bank.cause == bank.causes.index(HEALTHY)
        self._slots = np.arange(count)

        self.streams = np.zeros(count, np.uint64)
        self.case = np.zeros(count, np.int64)
        self.inspected = np.zeros((count, len(SECTIONS)), bool)
        self.pending = np.full(count, NO_FIX)
        self.recovered = np.zeros(count, bool)
        self.left = {budget: np.zeros(count, np.int64) for budget in BUDGET_UNITS}
        self._weights = np.zeros((len(WEIGHTS), count))
        self._evidence = np.zeros((count, len(bank.feature_names)), np.float32)
        self._observations = np.zeros((count, len(self.layout.feature_names)), np.float32)
        self._view = {name: self._observations[:, span] for name, span in self.layout.sections.items()}
        self.mask = np.ones((count, len(self.layout.action_names)), bool)

    def configure(self, settings: Settings) -> None:
        """Takes effect for each session at its next reset."""
        causes, weights = self.bank.causes, settings.cause_weights or {}
        if unknown := [str(cause) for cause in weights if cause not in causes]:
            raise InputError(f'unknown cause "{unknown[0]}" in cause_weights. {suggest(unknown[0], causes)}')
        self.pool = self.bank.select(settings.split, settings.max_difficulty)
        self._draws = self.pool.repeat(
            np.array([weights.get(cause, 1) for cause in causes])[self.bank.cause[self.pool]]
        )
        self.settings = settings
        self._next_weights = np.array(astuple(settings.reward_weights), np.float64)[:, None]

    def seed(self, slot: int, rng: np.random.Generator) -> None:
        self.streams[slot] = rng.integers(1 << 64, dtype=np.uint64)

    def _draw(self, slots: Indices, cases: Indices) -> Indices:
        self.streams[slots] += np.uint64(0x9E3779B97F4A7C15)
        return np.take(cases, (_mix(self.streams[slots]) % np.uint64(len(cases))).astype(np.int64))

    def reset(self, slots: Indices, cases: Indices | None = None) -> None:
        cases = self._draw(slots, self._draws) if cases is None else cases
        evidence = self.bank.features[cases]
        if self.settings.evidence_noise:
            # An agent that knows every training case by heart never learns to check a guess with a restart.
            # The difference of two other cases blurs the evidence along the lines on which real runs vary.
            first, second = (self.bank.features[self._draw(slots, self.pool)] for _ in range(2))
            evidence = (evidence + np.float32(self.settings.evidence_noise) * (first - second)).clip(-LIMIT, LIMIT)
        self._evidence[slots] = evidence
        self.case[slots] = cases
        self.inspected[slots] = False
        self.pending[slots] = NO_FIX
        self.recovered[slots] = False
        self.left["inspections"][slots] = self.settings.inspections
        self.left["restarts"][slots] = self.settings.restarts
        self.left["steps"][slots] = self.settings.max_steps
        self._weights[:, slots] = self._next_weights
        self._observations[slots] = 0
        for section in ALWAYS_VISIBLE:
            self._reveal(section, slots)

    def observe(self) -> dict[str, NDArray[Any]]:
        """Call after every reset and step: it also brings the mask up to date."""
        actions, can_restart = self.layout.actions, (self.left["restarts"] > 0)[:, None]
        self.mask[:, actions[Kind.INSPECT]] = self.inspected | (self.left["inspections"] > 0)[:, None]
        self.mask[:, actions[Kind.FIX]] = can_restart & (self.inspected[:, CODE, None] | ~self._is_code_fix)
        self.mask[:, actions[Kind.RESTART]] = (self.pending != NO_FIX)[:, None]
        self._view["can_restart"][:] = self.mask[:, actions[Kind.RESTART]]
        for column, (budget, unit) in enumerate(BUDGET_UNITS.items()):
            self._view["left"][:, column] = np.minimum(self.left[budget] / unit, LIMIT)
        return {"action_mask": self.mask.astype(np.int8), "observations": self._observations.copy()}

    def step(self, actions: Indices, playing: Flags) -> Step:
        """Slots that are not `playing` ignore their action and earn nothing."""
        legal = self.mask[self._slots, actions] & playing
        kind, argument = np.where(legal, self.layout.kind[actions], -1), self.layout.argument[actions]
        diagnosed = kind == Kind.DIAGNOSE
        right = diagnosed & (argument == self.bank.cause[self.case])
        known_normal = self.inspected[:, GRADIENTS] & self.bank.gradients_normal[self.case]

        self.left["steps"] -= playing
        first_look = self._inspect(np.flatnonzero(kind == Kind.INSPECT), argument)
        wrong_code_fix = self._choose_fix(np.flatnonzero(kind == Kind.FIX), argument)
        converged = self._restart(np.flatnonzero(kind == Kind.RESTART))

        weight = dict(zip(WEIGHTS, self._weights, strict=True))
        components = {
            "step": weight["step"] * playing,
            "invalid_action": weight["invalid_action"] * (playing & ~legal),
            "investigation": weight["investigation"] * first_look,
            "context_gated": weight["context_gated"] * (legal & (actions == self._clip_action) & known_normal),
            "wrong_code_fix": weight["wrong_code_fix"] * wrong_code_fix,
            "diagnosis": np.where(right, weight["diagnosis"], weight["wrong_diagnosis"]) * diagnosed,
            "convergence": weight["convergence"] * converged,
        }
        values = np.array(list(components.values())) + 0.0  # adding zero turns -0.0 into 0.0
        return Step(
            components=dict(zip(components, values, strict=True)),
            reward=values.sum(axis=0).clip(-1, 1),
            terminated=diagnosed,
            truncated=playing & ~diagnosed & (self.left["steps"] == 0),
            success=right & (self.recovered | self._healthy[self.case]),
        )

    def _reveal(self, section: str, slots: Indices) -> None:
        self._view[section][slots] = self._evidence[slots, self.layout.sections[section]]

    def _flags(self, slots: Indices) -> Flags:
        flags = np.zeros(len(self._slots), bool)
        flags[slots] = True
        return flags

    def _inspect(self, slots: Indices, argument: Indices) -> Flags:
        slots = slots[~self.inspected[slots, argument[slots]]]
        looked_at = argument[slots]
        self.inspected[slots, looked_at] = True
        self._view["inspected"][slots, looked_at] = 1
        self.left["inspections"][slots] -= 1
        for index in np.flatnonzero(np.bincount(looked_at)):
            self._reveal(SECTIONS[index], slots[looked_at == index])
        return self._flags(slots)

    def _choose_fix(self, slots: Indices, argument: Indices) -> Flags:
        fixes = argument[slots]
        self.pending[slots] = fixes
        self._view["pending"][slots] = 0
        self._view["pending"][slots, fixes] = 1
        return self._flags(slots[self._wrong_code_fix[self.case[slots], fixes]])

    def _restart(self, slots: Indices) -> Flags:
        cases, fixes = self.case[slots], self.pending[slots]
        self._view["restart"][slots] = self.bank.restart_features[cases, fixes]
        self._view["last_restart"][slots] = self._view["pending"][slots]
        self._view["tried"][slots, fixes] = 1
        self._view["pending"][slots] = 0
        self.pending[slots] = NO_FIX
        self.left["restarts"][slots] -= 1
        first_recovery = slots[self.bank.recovered[cases, fixes] & ~self.recovered[slots]]
        self.recovered[first_recovery] = True
        return self._flags(first_recovery)
