"""Behaviour cloning on LunarLander, PPO from its result, PPO with a teacher, and the memory that logs take.

    python experiments/benchmarks/cloning.py FOLDER [discrete] [continuous] [memory] [--seeds 0 1 2]

It needs the extra box2d. Runs that are finished in FOLDER are not repeated. The discrete expert is the zoo's PPO, and
the continuous one is Gymnasium's own controller. Every other run has the default settings.
"""

import argparse
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import gymnasium
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from gymnasium.envs.box2d.lunar_lander import heuristic

import runsleuth
from measuring import alone, print_table, run_command, spread
from runsleuth.agents.trained import open_trained
from runsleuth.runs.folder import RunFolder
from training import EXPERIMENTS

LOGGED_STEPS, CLONING_STEPS, PPO_STEPS = 10_000, 500_000, 160_000
EPISODES, EVALUATION_SEED = 50, 10**6  # The logs' episodes have other seeds.
ENV_ID = "LunarLander-v3"


class Controller:
    def act(self, observation: np.ndarray) -> np.ndarray:
        return np.float32(heuristic(SimpleNamespace(unwrapped=SimpleNamespace(continuous=True)), observation))


def trained(experiment: Any, out: Path) -> Path:
    if not (RunFolder(out).exists() and RunFolder(out).record()["status"] == "finished"):
        runsleuth.train(experiment, out=out, resume=True)
    return out


def log_steps(expert: Any, env: gymnasium.Env, seed: int) -> pd.DataFrame:
    rows, episode = [], 0
    observation, _ = env.reset(seed=seed)
    for _ in range(LOGGED_STEPS):
        rows.append({"episode": episode, "observation": observation, "action": expert.act(observation)})
        observation, _, terminated, truncated, _ = env.step(rows[-1]["action"])
        if terminated or truncated:
            observation, episode = env.reset()[0], episode + 1
    return pd.DataFrame(rows)


def study(folder: Path, kind: str, seeds: list[int]) -> None:
    settings = {"continuous": kind == "continuous"}
    env = gymnasium.make(ENV_ID, **settings)
    expert: Any = Controller()
    if kind == "discrete":
        run = trained(EXPERIMENTS / "zoo/ppo_lunar_lander.yaml", folder / "expert")
        expert = open_trained(str(run)).agent(env)

    def score(agent: Any) -> float:
        on_env = {} if isinstance(agent, Path) else {"env.id": ENV_ID, **settings}
        return runsleuth.evaluate(agent, episodes=EPISODES, seed=EVALUATION_SEED, overrides=on_env)["episode_return"]

    runs: dict[str, list[Path]] = {}
    for seed in seeds:
        logs, cloned = folder / f"{kind}-{seed}.parquet", folder / f"{kind}-bc-{seed}"
        log_steps(expert, env, seed).to_parquet(logs)
        shared = {"name": kind, "seed": seed, "env": {"id": ENV_ID, "config": settings}}
        shared |= {"stop": {"env_steps": PPO_STEPS}, "evaluation": {"every_iterations": 1000, "episodes": 1}}
        methods: dict[str, dict[str, Any]] = {
            "bc": {"algorithm": "bc", "logs": str(logs), "stop": {"env_steps": CLONING_STEPS}},
            "ppo-from-bc": {"init_from": str(cloned)},
        }
        if kind == "discrete":
            teacher = {"agent": str(folder / "expert"), "weight": [[0, 1], [PPO_STEPS, 0]]}
            methods |= {"ppo-with-teacher": {"teacher": teacher}, "ppo": {}}
        for method, keys in methods.items():
            runs.setdefault(method, []).append(trained(shared | keys, folder / f"{kind}-{method}-{seed}"))
    rows = [["random", f"{score('random'):.0f}", ""], ["expert", f"{score(expert):.0f}", ""]]
    for method, folders in runs.items():
        returns = [[row["episode_return"] for row in RunFolder(run).results() if row["episodes"]] for run in folders]
        rows.append([method, spread(map(score, folders)), spread(map(min, returns)) if any(returns) else ""])
    print_table([kind, f"greedy return over {EPISODES} episodes", "lowest return of a training iteration"], rows)


def write_noise(path: Path, rows: int) -> None:
    values = pa.array(np.random.default_rng(0).normal(size=rows * 8))
    observations = pa.FixedSizeListArray.from_arrays(values, 8).cast(pa.list_(pa.float64()))
    pq.write_table(pa.table({"observation": observations, "action": np.arange(rows) % 4}), path)


def memory(folder: Path) -> None:
    rows = []
    for count in (100_000, 10_000_000):
        logs, file = folder / "noise.parquet", folder / "noise.yaml"
        alone(write_noise, logs, count)  # A child's peak counts what its parent held.
        file.write_text(f"{{env: {{id: {ENV_ID}}}, algorithm: bc, logs: {logs.name}, stop: {{iterations: 10}}}}")
        peak = run_command("train", file, "--out", folder / f"noise-{count}")
        rows.append([f"{count:,}", f"{logs.stat().st_size / 1e6:,.0f}", f"{peak:,.0f}"])
        logs.unlink()
    print_table(["rows of logs", "file, MB", "peak memory, MB"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*", default=["memory", "discrete", "continuous"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    arguments = parser.parse_args()
    arguments.folder.mkdir(exist_ok=True)
    for part in arguments.parts:
        if part == "memory":
            memory(arguments.folder.absolute())
        else:
            study(arguments.folder.absolute(), part, arguments.seeds)
