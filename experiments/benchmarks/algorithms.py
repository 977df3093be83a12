"""Every algorithm that plays the debugger env, and the baselines, on `test`, over three seeds.

    python experiments/benchmarks/algorithms.py runs/agents

It trains the shipped experiments into that folder, keeping any run that is already there.
"""

import sys
from pathlib import Path

from agents import SEEDS, best_checklist, played, trained
from measuring import print_table, run_command, spread
from runsleuth.agents.evaluation import mean_scores
from runsleuth.analysis import load
from training import EXPERIMENTS

SCORES = {"episode_return": "return", "diagnosis_accuracy": "accuracy", "recovery_rate": "recovered"}


def run_of(folder: Path, algorithm: str, seed: int) -> Path:
    if algorithm == "ppo":
        return trained(folder, 5, seed)
    if not (run := folder / f"{algorithm}-seed-{seed}").exists():
        run_command("train", EXPERIMENTS / f"{algorithm}.yaml", "--set", f"seed={seed}", "--out", run)
    return run


if __name__ == "__main__":
    runs = {name: [run_of(Path(sys.argv[1]), name, seed) for seed in SEEDS] for name in ("reinforce", "appo", "ppo")}
    rows = []
    for name, own in runs.items():
        scores = [mean_scores(played(run, "test", 5)) for run in own]
        cells = [spread((one[score] for one in scores), ".3f") for score in SCORES]
        rows.append([f"`{name}`", f"{load(*own).env_steps.max() / 1e6:.2g} million", *cells])
    for name, agent in (best_checklist(5), *((name, name) for name in ("rules", "random", "oracle"))):
        scores = mean_scores(played(agent, "test", 5))
        rows.append([name, "", *(f"{scores[score]:.3f}" for score in SCORES)])
    print_table(["agent", "env steps", *SCORES.values()], rows)
