"""This module plays many debugging sessions at once on the cases of a bank.

It draws the cases, looks up how restarts turn out, and pays the rewards. `AgentViews` decides what the agent sees and
may do. The single env and the vector env both wrap this, so they cannot disagree.
"""

from dataclasses import astuple, dataclass, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runsleuth.debugger.bank.storage import Bank
from runsleuth.debugger.catalog import CLIP_FIX, CODE_FIX_PREFIX, HEALTHY
from runsleuth.debugger.env.settings import RewardWeights, Settings
from runsleuth.debugger.env.views import INSPECTED_SECTIONS, AgentViews, Effects, Flags, Indices
from runsleuth.debugger.evidence.scales import LIMIT
from runsleuth.errors import InputError, suggest

GRADIENTS_SECTION = INSPECTED_SECTIONS.index("gradients")
WEIGHT_NAMES = [field.name for field in fields(RewardWeights)]
SPLITMIX_INCREMENT = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class Step:
    """This is the result of one step. Every array has an entry for each slot."""

    components: dict[str, NDArray[np.float64]]
    reward: NDArray[np.float64]  # the sum of the components, capped to [-1, 1]
    terminated: Flags
    truncated: Flags
    success: Flags


def _splitmix(state: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Return SplitMix64's output for each state. It gives every slot a random stream without a generator object.

    Steele, Lea and Flood (2014), "Fast Splittable Pseudorandom Number Generators".
    """
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))


class Sessions:
    """This holds `count` sessions, each on a case of the bank. A session's slot is its row in every array.

    Attributes:
        views: what the agent sees and may do.
        pool: the bank's indices of the cases that the settings allow.
        case: the bank's index of each slot's case.
        recovered: whether a restart has recovered each slot's run.
        streams: the state of each slot's random stream.
    """

    def __init__(self, bank: Bank, settings: Settings, count: int) -> None:
        self.bank = bank
        self.views = AgentViews(bank, count)
        self.layout = self.views.layout
        self.configure(settings)

        self.streams = np.zeros(count, np.uint64)
        self.case = np.zeros(count, np.int64)
        self.recovered = np.zeros(count, bool)
        self._weights = np.zeros((len(WEIGHT_NAMES), count))  # a session keeps the weights that it began with

        fixes = np.array(bank.fixes)
        is_code_fix = np.char.startswith(fixes, CODE_FIX_PREFIX)
        right_code_fix = np.char.add(CODE_FIX_PREFIX, bank.bug)
        self._is_wrong_code_fix = is_code_fix & (right_code_fix[:, None] != fixes)  # [cases, fixes]
        self._is_healthy = bank.cause == bank.causes.index(HEALTHY)
        self._clip_action = self.layout.action_names.index(CLIP_FIX)

    @property
    def mask(self) -> Flags:
        """Return which actions were legal in each slot at the last `observe`."""
        return self.views.mask

    @property
    def pending(self) -> Indices:
        """Return the fix that each slot's next restart will try."""
        return self.views.pending

    @property
    def left(self) -> dict[str, NDArray[np.int64]]:
        """Return, for each budget, how much of it each slot has left."""
        return self.views.left

    def configure(self, settings: Settings) -> None:
        """Change the settings, for each session from its next reset on."""
        causes = self.bank.causes
        cause_weights = settings.cause_weights or {}
        for cause in cause_weights:
            if cause not in causes:
                raise InputError(f'unknown cause "{cause}" in cause_weights. {suggest(str(cause), causes)}')
        self.pool = self.bank.select(settings.split, settings.max_difficulty)
        repeats_by_cause = np.array([cause_weights.get(cause, 1) for cause in causes])
        self._weighted_pool = self.pool.repeat(repeats_by_cause[self.bank.cause[self.pool]])
        self.settings = settings
        self._next_weights = np.array(astuple(settings.reward_weights), np.float64)[:, None]

    def seed(self, slot: int, rng: np.random.Generator) -> None:
        """Start a slot's random stream from one draw of `rng`."""
        self.streams[slot] = rng.integers(1 << 64, dtype=np.uint64)

    def reset(self, slots: Indices, cases: Indices | None = None) -> None:
        """Start a new session in each of `slots`, on the given cases of the bank or on random ones."""
        if cases is None:
            cases = self._draw(slots, self._weighted_pool)
        evidence = self.bank.features[cases]
        if self.settings.evidence_noise:
            evidence = self._blur(slots, evidence)
        self.views.reset(slots, evidence, self.settings)
        self.case[slots] = cases
        self.recovered[slots] = False
        self._weights[:, slots] = self._next_weights

    def observe(self) -> dict[str, NDArray[Any]]:
        """Return a copy of every slot's observation. Call it after each reset and step, as it updates the mask."""
        return self.views.observe()

    def step(self, actions: Indices, playing: Flags) -> Step:
        """Play an action in every slot. A slot that is not `playing` ignores its action and earns nothing."""
        saw_normal_gradients = self.views.inspected[:, GRADIENTS_SECTION] & self.bank.gradients_normal[self.case]
        effects = self.views.step(actions, playing)
        newly_recovered = self._settle_restarts(effects.restarting_slots, effects.restarted_fixes)
        named_the_cause = effects.diagnosed & (effects.argument == self.bank.cause[self.case])
        clipped_needlessly = effects.legal & (actions == self._clip_action) & saw_normal_gradients

        weight = dict(zip(WEIGHT_NAMES, self._weights, strict=True))
        diagnosis_weight = np.where(named_the_cause, weight["diagnosis"], weight["wrong_diagnosis"])
        components = {
            "step": np.where(playing, weight["step"], 0.0),
            "invalid_action": np.where(playing & ~effects.legal, weight["invalid_action"], 0.0),
            "investigation": _paid_to(effects.inspecting_slots, weight["investigation"]),
            "context_gated": np.where(clipped_needlessly, weight["context_gated"], 0.0),
            "wrong_code_fix": _paid_to(self._slots_with_wrong_code_fix(effects), weight["wrong_code_fix"]),
            "diagnosis": np.where(effects.diagnosed, diagnosis_weight, 0.0),
            "convergence": _paid_to(newly_recovered, weight["convergence"]),
        }
        return Step(
            components=components,
            reward=np.array(list(components.values())).sum(axis=0).clip(-1, 1),
            terminated=effects.diagnosed,
            truncated=playing & ~effects.diagnosed & (self.views.left["steps"] == 0),
            success=named_the_cause & (self.recovered | self._is_healthy[self.case]),
        )

    def _draw(self, slots: Indices, cases: Indices) -> Indices:
        """Draw one of `cases` for each slot, from that slot's random stream."""
        self.streams[slots] += SPLITMIX_INCREMENT
        positions = _splitmix(self.streams[slots]) % np.uint64(len(cases))
        return np.take(cases, positions.astype(np.int64))

    def _blur(self, slots: Indices, evidence: NDArray[np.float32]) -> NDArray[np.float32]:
        """Add a multiple of the difference between two random cases, so the noise varies as real runs do.

        Without it an agent knows every training case by heart, and never learns to check a guess with a restart.
        """
        first = self.bank.features[self._draw(slots, self.pool)]
        second = self.bank.features[self._draw(slots, self.pool)]
        noise = np.float32(self.settings.evidence_noise) * (first - second)
        return (evidence + noise).clip(-LIMIT, LIMIT)

    def _settle_restarts(self, slots: Indices, fixes: Indices) -> Indices:
        """Show each restart's measured curves, and return the slots whose run has recovered for the first time."""
        cases = self.case[slots]
        self.views.show_restart(slots, self.bank.restart_features[cases, fixes])
        newly_recovered = slots[self.bank.recovered[cases, fixes] & ~self.recovered[slots]]
        self.recovered[newly_recovered] = True
        return newly_recovered

    def _slots_with_wrong_code_fix(self, effects: Effects) -> Indices:
        slots = effects.fixing_slots
        is_wrong: Flags = self._is_wrong_code_fix[self.case[slots], effects.argument[slots]]
        return slots[is_wrong]


def _paid_to(slots: Indices, weights: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return a reward component that is the slot's weight in `slots`, and zero elsewhere."""
    component = np.zeros(len(weights))
    component[slots] = weights[slots]
    return component
