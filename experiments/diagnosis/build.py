"""Makes the agent and the head that `runsleuth diagnose` ships with.

    python experiments/diagnosis/build.py runs/diagnosis

It widens the shipped bank by really running its cases again, in ways that scripts are met: cut short, with evidence
missing, and longer at a lower learning rate. A variant keeps its case's split. Steps that are done are not repeated.
"""

import copy
import math
import multiprocessing
import shutil
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.optimize import minimize_scalar

from few_restarts import UNMEASURED
from runsleuth.agents.envs import DEBUGGER
from runsleuth.agents.exported import write_policy
from runsleuth.cases.faults import FAULTS
from runsleuth.cases.recipe import Mismatch, Recipe, Schedule
from runsleuth.cases.training import Skill, train
from runsleuth.cases.verdict import is_broken, is_sound
from runsleuth.cases.workloads import missing_evidence
from runsleuth.catalog import CAUSES, CODE_BUG, CODE_BUGS, HEALTHY
from runsleuth.diagnose.head import SHIPPED, Head, cause_of
from runsleuth.env.bank import BANK_FILE, Bank, load_bank, write_bank
from runsleuth.env.case import Case
from runsleuth.experiment.contest import evaluate_named, open_trained
from runsleuth.probe import Probe

NEEDS = {fault.bug or fault.cause: set(fault.needs) for fault in FAULTS}
SHOWS_LATE = ("overfitting", "scheduler_misconfigured")  # a run cut short may not have them yet
FAULT_NAMES = [*(cause for cause in CAUSES if cause != CODE_BUG), *CODE_BUGS]
MEMBERS, HIDDEN, UPDATES = 8, 96, 1500


class _CutShort(Exception):
    pass


class _StoppingProbe(Probe):
    def __init__(self, steps: float) -> None:
        super().__init__()
        self._limit = steps

    def before_backward(self, loss: torch.Tensor) -> None:
        if self._steps >= self._limit:
            raise _CutShort
        super().before_backward(loss)


def _recipe(case: Case) -> Recipe:
    values = case["recipe"]
    parts = {"schedule": Schedule, "mismatch": Mismatch}
    return Recipe(**values | {name: kind(**values[name]) for name, kind in parts.items() if values[name]})


def _as_seen(curves: Any, share: float, hidden: list[str]) -> Any:
    """A fix's stored curves, as far as the variant's rerun would have shown them."""
    cut = {
        name: curves[name][: math.ceil(share * len(curves[name]))] for name in ("train_loss", "val_loss", "val_error")
    }
    cut |= {"val_loss": [], "val_error": []} if "val_loss" in hidden else {}
    return curves | cut | {"steps": round(share * curves["steps"])}


def variant(index: int) -> Case | None:
    """Even cases are cut short or lose their validation, and keep their fixes' outcomes. Odd ones are stretched."""
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    case, rng = copy.deepcopy(load_bank().case(index)), np.random.default_rng(index)
    recipe, share, stretched = _recipe(case), 1.0, index // len(CAUSES) % 2 == 1
    if "val_loss" not in (needs := NEEDS.get(case["bug"] or case["cause"], set())) and rng.random() < 0.5:
        recipe = replace(recipe, validation="metric" if "val_rows" in needs or rng.random() < 0.3 else "none")
    if stretched:
        factor = math.exp(rng.uniform(math.log(2), math.log(7)))
        slower = 1 if case["cause"] == "lr_too_high" else factor ** rng.uniform(0.5, 1.3)
        recipe = replace(recipe, steps=round(recipe.steps * factor), lr=recipe.lr / slower)
    elif case["cause"] not in SHOWS_LATE:
        share = rng.uniform(0.35, 1)
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None), _StoppingProbe(share * recipe.steps) as probe:
        try:
            judge = train(recipe)
        except _CutShort:
            judge = None
    if stretched:
        skill, twin = judge(), Skill(case["twin_skill"], case["twin_skill"])
        if not (is_sound(skill, twin) if case["cause"] == HEALTHY else is_broken(skill, twin)):
            return None
    for outcome in case["outcomes"].values():
        outcome["curves"] = outcome["curves"] and _as_seen(outcome["curves"], share, missing_evidence(recipe))
        if stretched:
            outcome.update(curves=None, recovered=False)
    evidence = probe.evidence()
    evidence["code"]["calls"] = []
    return case | {
        "evidence": evidence,
        "missing": missing_evidence(recipe) + [UNMEASURED] * stretched,
        "steps": evidence["curves"]["steps"],
    }


def widen(folder: Path) -> None:
    bank = load_bank()
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        variants = [case for case in pool.map(variant, range(len(bank)), chunksize=22) if case]
    originals = [bank.case(index) for index in range(len(bank))]
    folder.mkdir(parents=True, exist_ok=True)
    write_bank(folder, originals + variants, bank.causes, bank.seed)


def fit_head(bank: Bank) -> Head:
    torch.manual_seed(0)
    labels = np.array(
        [FAULT_NAMES.index(bug or bank.causes[cause]) for bug, cause in zip(bank.bug, bank.cause, strict=True)]
    )
    rows, truth = (torch.tensor(column[bank.split == "train"]) for column in (bank.features, labels))
    shapes = {
        "first": (rows.shape[1], HIDDEN),
        "first_bias": (1, HIDDEN),
        "second": (HIDDEN, len(FAULT_NAMES)),
        "second_bias": (1, len(FAULT_NAMES)),
    }
    weights = {name: (0.1 * torch.randn(MEMBERS, *shape)).requires_grad_() for name, shape in shapes.items()}
    optimizer = torch.optim.AdamW(weights.values(), 3e-3, weight_decay=0.1)
    for _ in range(UPDATES):
        chosen, first, second = torch.randint(len(rows), (3, MEMBERS, 64))
        blurred = rows[chosen] + 0.25 * (rows[first] - rows[second])  # as the env's evidence_noise does
        logits = (blurred @ weights["first"] + weights["first_bias"]).relu() @ weights["second"] + weights[
            "second_bias"
        ]
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), truth[chosen].flatten()).backward()
        optimizer.step()
    head = Head(
        list(bank.feature_names), FAULT_NAMES, 1.0, {name: own.detach().numpy() for name, own in weights.items()}
    )
    held_out = bank.split == "validation"

    def surprise(temperature: float) -> float:
        chances = replace(head, temperature=temperature).chances(bank.features[held_out])
        return -np.log(chances[np.arange(held_out.sum()), labels[held_out]] + 1e-12).mean()

    return replace(head, temperature=float(minimize_scalar(surprise, bounds=(0.2, 5)).x))


def calibration_error(head: Head, bank: Bank, split: str) -> tuple[float, float]:
    """The head's accuracy on causes, and the mean gap between confidence and accuracy over ten bins."""
    by_fault, chosen = head.chances(bank.features[bank.split == split]), bank.cause[bank.split == split]
    chances = by_fault @ np.array([[cause_of(fault) == cause for cause in bank.causes] for fault in FAULT_NAMES])
    confidence, right = chances.max(axis=1), chances.argmax(axis=1) == chosen
    return right.mean(), np.abs(np.bincount((confidence * 10).astype(int).clip(max=9), confidence - right)).sum() / len(
        right
    )


if __name__ == "__main__":
    folder = Path(sys.argv[1]).resolve()
    if not (folder / "bank" / BANK_FILE).exists():
        widen(folder / "bank")
    SHIPPED.mkdir(exist_ok=True)
    head = fit_head(wide := load_bank(folder / "bank"))
    head.save(SHIPPED)
    settings = [f"--set=env.config.bank={folder / 'bank'}", "--resume"]
    command = ["runsleuth", "train", Path(__file__).with_name("agent.yaml"), "--out", folder / "run", *settings]
    subprocess.run([sys.executable, "-m", *command], check=True)
    shutil.rmtree(SHIPPED / "policy", ignore_errors=True)
    (SHIPPED / "policy").mkdir()
    trained = open_trained(str(folder / "run"))
    source = {
        "experiment": {
            "name": "diagnose",
            "env": {"id": DEBUGGER, "config": {}},
            "evaluation": {},
            "stop": {"iterations": 1},
        }
    }
    write_policy(
        SHIPPED / "policy", trained.description, trained.weights, source | {"env_steps": trained.source["env_steps"]}
    )
    for split in ("test", "unseen"):
        agents = {
            name: evaluate_named(name, split, None, 0, [f"bank={folder / 'bank'}", "restarts=0"])
            for name in (str(SHIPPED / "policy"), "rules")
        }
        accuracy, error = calibration_error(head, wide, split)
        print(
            split,
            *(f"{Path(name).name} {own['diagnosis_accuracy']:.3f}" for name, own in agents.items()),
            f"head {accuracy:.3f}, calibration error {error:.3f}",
            sep="; ",
        )
