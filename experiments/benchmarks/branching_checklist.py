"""An agent for `TrainingDebugger-v1` that branches on what it has seen, without reinforcement learning.

    runsleuth evaluate ./experiments/benchmarks/branching_checklist.py:BranchingChecklist \\
        --set env.id=runsleuth.env:TrainingDebugger-v1

Two supervised models read the env's observation. One gives the chance that each cause is present. The other predicts
how much each test would tell: an inspection, or a restart with a cause's likeliest cure. The checklist names a cause
that is nearly certain, makes the most telling test while one is worth making, and else names the likeliest answer.
Both learn from the labels of `train`, with the extra cases, and see no reward.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from torch.nn import functional

from runsleuth.debugger.bank.banks import ABSENT, StateBank
from runsleuth.debugger.bank.storage import load_state_bank
from runsleuth.debugger.catalog import CODE_BUG, HEALTHY
from runsleuth.debugger.env.layout import Kind
from runsleuth.debugger.env.repair_sessions import RepairSessions
from runsleuth.debugger.env.settings import RepairSettings

Array = NDArray[Any]
SLOTS = 2048  # sessions that are played at once to make the training rows


@dataclass(frozen=True)
class Choices:
    """These did best on `validation`. Thresholds that change with the budget left did no better."""

    evidence_noise: float = 0.2
    members: int = 3  # networks whose beliefs are averaged
    width: int = 256
    steps: int = 250  # of each session, for the training rows
    epochs: int = 2
    weight_decay: float = 1.0
    sure: float = 0.9  # A cause with this chance is named at once.
    least_gain: float = 0.02  # in nats, for a test to be made


class Ensemble(nn.ModuleList):
    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        return torch.stack([member(rows) for member in self]).mean(dim=0)


def likeliest_cures(bank: StateBank) -> list[int]:
    """Return the fix that most often cures each cause alone. A code bug has no one fix, and its signs need no test."""
    alone = (bank.split == "train") & (bank.fault_count == 1)
    cures = []
    for index, cause in enumerate(bank.causes):
        if cause not in (HEALTHY, CODE_BUG):
            cures.append(int(bank.recovered[alone & (bank.repairs[:, index] != ABSENT)].sum(axis=0).argmax()))
    return sorted(set(cures))


class BranchingChecklist:
    """This agent trains when it is made, which takes about two minutes."""

    def __init__(self, choices: Choices = Choices(), seed: int = 0) -> None:
        self.choices = choices
        self._rng = np.random.default_rng(seed)
        torch.manual_seed(seed)
        self._bank = load_state_bank(extra_cases=True)
        self._right = self._bank.right_diagnoses()
        sessions = RepairSessions(self._bank, RepairSettings(evidence_noise=choices.evidence_noise), SLOTS)
        self._layout = sessions.layout
        actions = self._layout.actions
        inspections = range(actions[Kind.INSPECT].start, actions[Kind.INSPECT].stop)
        self._cures = likeliest_cures(self._bank)
        self._tests = np.array([*inspections, *(actions[Kind.FIX].start + cure for cure in self._cures)])
        self._restart = actions[Kind.RESTART].start
        self._first_diagnosis = actions[Kind.DIAGNOSE].start

        before, tests, after, labels = self._explore(sessions)
        self._beliefs = self._fit_beliefs(torch.cat([before, after]), torch.cat([labels, labels]))
        with torch.no_grad():
            gains = self._surprise(before, labels) - self._surprise(after, labels)
        self._gains = self._fit_gains(before, tests, gains)

    def act(self, observation: dict[str, Array]) -> int:
        return int(self.act_on_rows(observation["observations"][None], observation["action_mask"][None])[0])

    @torch.no_grad()
    def act_on_rows(self, observations: Array, masks: Array) -> Array:
        """Return an action for each row of observations."""
        rows = torch.from_numpy(observations)
        chances = self._beliefs(rows).sigmoid().numpy()
        gains = np.where(self._open_tests(observations, masks), self._gains(rows).numpy(), -np.inf)
        is_sure_of_a_fault = (
            np.delete(chances, self._bank.causes.index(HEALTHY), axis=1).max(axis=1) > self.choices.sure
        )
        goes_on_testing = ~is_sure_of_a_fault & (gains.max(axis=1) > self.choices.least_gain)
        actions = np.where(
            goes_on_testing, self._tests[gains.argmax(axis=1)], self._first_diagnosis + chances.argmax(1)
        )
        return np.where(masks[:, self._restart], self._restart, actions)

    def _open_tests(self, observations: Array, masks: Array) -> Array:
        """Return the tests that are legal, and have not been made in this round."""
        sections = self._layout.sections
        made = [observations[:, sections["inspected"]], observations[:, sections["tried"]][:, self._cures]]
        return (masks[:, self._tests] > 0) & (np.hstack(made) == 0)

    def _explore(self, sessions: RepairSessions) -> list[torch.Tensor]:
        """Make random tests and right diagnoses. Return the observations around each test, the test and the labels."""
        slots = np.arange(SLOTS)
        sessions.streams[:] = self._rng.integers(1 << 64, size=SLOTS, dtype=np.uint64)
        sessions.reset(slots)
        odds = np.where(self._tests < self._layout.actions[Kind.FIX].start, 1.0, 0.2)
        parts = []
        for _ in range(self.choices.steps):
            seen = sessions.observe()
            right = self._right[sessions.case]
            draws = self._open_tests(seen["observations"], seen["action_mask"]) * odds
            draws = draws / self._rng.exponential(size=draws.shape)
            is_testing = draws.any(axis=1) & (self._rng.random(SLOTS) < 0.65)
            tests = draws.argmax(axis=1)
            diagnoses = self._first_diagnosis + (right * self._rng.random(right.shape)).argmax(axis=1)
            step = sessions.step(np.where(is_testing, self._tests[tests], diagnoses), np.ones(SLOTS, bool))
            has_pending_fix = sessions.observe()["action_mask"][:, self._restart] > 0
            sessions.step(np.full(SLOTS, self._restart), playing=has_pending_fix)
            # A row at which no test was made still teaches the beliefs, and counts as a test that tells nothing.
            after = np.where(is_testing[:, None], sessions.observe()["observations"], seen["observations"])
            parts.append([seen["observations"], np.where(is_testing, tests, -1), after, right.astype(np.float32)])
            sessions.reset(slots[step.terminated])
        return [torch.from_numpy(np.concatenate(column)) for column in zip(*parts, strict=True)]

    def _surprise(self, rows: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return functional.binary_cross_entropy_with_logits(self._beliefs(rows), labels, reduction="none").sum(dim=1)

    def _fit_beliefs(self, rows: torch.Tensor, labels: torch.Tensor) -> nn.Module:
        def loss(outputs: torch.Tensor, batch: torch.Tensor) -> torch.Tensor:
            return functional.binary_cross_entropy_with_logits(outputs, labels[batch])

        return Ensemble([self._fit(rows, labels.shape[1], loss) for _ in range(self.choices.members)])

    def _fit_gains(self, rows: torch.Tensor, tests: torch.Tensor, gains: torch.Tensor) -> nn.Module:
        made = tests >= 0
        tests = tests[made, None]
        gains = gains[made, None]

        def loss(outputs: torch.Tensor, batch: torch.Tensor) -> torch.Tensor:
            return functional.mse_loss(outputs.gather(1, tests[batch]), gains[batch])

        return self._fit(rows[made], len(self._tests), loss)

    def _fit(self, rows: torch.Tensor, outputs: int, loss: Any) -> nn.Module:
        width = self.choices.width
        layers = [nn.Linear(rows.shape[1], width), nn.ReLU(), nn.Linear(width, width // 2), nn.ReLU()]
        network = nn.Sequential(*layers, nn.Linear(width // 2, outputs))
        batches = [batch for _ in range(self.choices.epochs) for batch in torch.randperm(len(rows)).split(512)]
        optimizer = torch.optim.AdamW(network.parameters(), weight_decay=self.choices.weight_decay, fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=5e-3, total_steps=len(batches))
        for batch in batches:
            optimizer.zero_grad()
            loss(network(rows[batch]), batch).backward()
            optimizer.step()
            schedule.step()
        return network.eval()
