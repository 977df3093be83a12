"""The agents of `TrainingDebugger-v1`, and what each part of `experiments/several_faults.yaml` adds.

    python experiments/benchmarks/several_faults.py runs/several-faults [--agents PPO checklist] [--seeds 0 1]
    python experiments/benchmarks/several_faults.py runs/parts --agents PPO "no teacher" --splits validation --steps 2e6

Each agent's episodes are kept in the folder, and none that is there is played again. The tables cover all of them.
"""

import argparse
from contextlib import closing
from itertools import product
from pathlib import Path

import pandas as pd
import torch

from branching_checklist import BranchingChecklist
from runsleuth.agents.baselines import make_baseline
from runsleuth.agents.evaluation import play
from runsleuth.agents.standings import mean_with_interval
from runsleuth.debugger.catalog import V1_ENV_ID
from runsleuth.envs.offer import Agent
from runsleuth.envs.resolver import make_env
from runsleuth.experiment.loader import load_experiment
from training import EXPERIMENTS, iterations

EXPERIMENT = EXPERIMENTS / "several_faults.yaml"
PPO = "PPO"
CHECKLIST = "checklist"
BASELINES = ("rules", "oracle", "random")
CHANGES = {
    PPO: [],
    "no teacher": ["teacher=null"],
    "no answers for the critic": ["env.config.show_answers=false", "model.critic_only=[]"],
    "no extra cases": ["env.config.extra_cases=false"],
}
# Each column of shares is a query of the episodes.
COLUMNS = {
    "all": "faults >= 0",
    "healthy": "faults == 0",
    "3 faults": "faults == 3",
    "2 or 3 inspections": "inspections <= 3",
    "no restart": "restarts == 0",
}


def trained(changes: list[str], steps: float | None) -> Agent:
    """Train the experiment. `steps` shortens it, and its schedules in proportion."""
    if steps:
        whole = load_experiment(EXPERIMENT)
        share = steps / whole.stop.env_steps
        schedules = {"training.lr": whole.training.lr, "teacher.weight": whole.teacher.weight}
        shortened = [f"{key}={[[round(share * at), value] for at, value in old]}" for key, old in schedules.items()]
        changes = [f"stop.env_steps={steps}", *shortened, *changes]
    with closing(iterations(EXPERIMENT, changes)) as run:
        return next(policy() for experiment, row, policy in run if row["env_steps"] >= experiment.stop.env_steps)


def episodes_of(name: str, seed: int, splits: list[str], steps: float | None) -> pd.DataFrame:
    """Make an agent, and play each case of the splits once. The env has none of training's aids."""
    if name == CHECKLIST:
        agent = BranchingChecklist(seed=seed)
    elif name in CHANGES:
        agent = trained([f"seed={seed}", *CHANGES[name]], steps)
    rows = []
    for split in splits:
        env = make_env(V1_ENV_ID, {"split": split})
        if name in BASELINES:
            agent = make_baseline(name, env)
        elif name in CHANGES:
            agent.check_fits(env)
        rows += [episode.scores | episode.facts | {"split": split} for episode in play(agent, env)]
    return pd.DataFrame(rows).assign(agent=name, seed=seed).astype({"solved": float})


def with_margin(values: pd.Series, workloads: pd.Series, digits: int = 1) -> str:
    """Write a mean, with half the width of its 95% interval over the workloads."""
    estimate = mean_with_interval(values.to_numpy(float), workloads.tolist())
    return f"{estimate['mean']:.{digits}f} ± {estimate['high'] - estimate['mean']:.{digits}f}"


def print_tables(episodes: pd.DataFrame) -> None:
    episodes = episodes.assign(solved=100 * episodes.solved)
    print(f"| split | agent | {' | '.join(COLUMNS)} | return | each seed |\n" + "|---" * (4 + len(COLUMNS)) + "|")
    for (split, agent), played in episodes.groupby(["split", "agent"]):
        shares = [with_margin(part.solved, part.workload) for part in map(played.query, COLUMNS.values())]
        seeds = ", ".join(f"{share:.1f}" for share in played.groupby("seed").solved.mean())
        print(f"| `{split}` | {agent} | {' | '.join(shares)} | {played.episode_return.mean():.3f} | {seeds} |")
    print("\nPPO minus each rival, paired by case, in points solved and in return:")
    for split, played in episodes.groupby("split"):
        by_case = played.pivot_table(["solved", "episode_return"], index=["workload", "case"], columns="agent")
        workloads = by_case.index.get_level_values("workload")
        for rival in sorted(set(played.agent) - {PPO}) if PPO in set(played.agent) else ():
            lead = by_case.xs(PPO, axis=1, level="agent") - by_case.xs(rival, axis=1, level="agent")
            solved, earned = with_margin(lead.solved, workloads), with_margin(lead.episode_return, workloads, 3)
            print(f"  {split}, {rival}: {solved}, {earned}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--agents", nargs="+", choices=[*CHANGES, CHECKLIST, *BASELINES])
    parser.add_argument("--seeds", nargs="+", type=int, default=range(5))
    parser.add_argument("--splits", nargs="+", default=["validation", "test", "unseen"])
    parser.add_argument("--steps", type=float)
    options = parser.parse_args()

    torch.set_num_threads(1)
    options.folder.mkdir(parents=True, exist_ok=True)
    for name, seed in product(options.agents or [PPO, CHECKLIST, *BASELINES], options.seeds):
        file = options.folder / f"{name}-{0 if name in BASELINES else seed}.parquet"
        if not file.exists():
            episodes_of(name, seed, options.splits, options.steps).to_parquet(file)
    print_tables(pd.concat(map(pd.read_parquet, options.folder.glob("*.parquet")), ignore_index=True))


if __name__ == "__main__":
    main()
