"""Trains the zoo's experiments over seeds, and prints their scores beside the published ones.

    python experiments/zoo/scores.py [NAME ...] [--out runs/zoo] [--seeds 0 1 2] [--sb3] [--jobs N]

It can be stopped and started again: each run goes on from its last checkpoint. --sb3 also trains Stable-Baselines3 at
the same settings, which keeps only the seeds that it has finished. The exit status is 1 if a median misses its aim.
"""

import argparse
import json
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from typing import NamedTuple

import runsleuth
from runsleuth.errors import InputError, WorkError, require_extra
from runsleuth.experiment.loader import load_experiment

HERE = Path(__file__).parent
MODULE_OF_EXTRA = {"box2d": "Box2D", "mujoco": "mujoco"}
EPISODES = 100
EVALUATION_SEED = 1000  # No run trains or evaluates on it.


class Entry(NamedTuple):
    published: str
    aim: float | None  # None: no worse than Stable-Baselines3 at the same settings
    extra: str | None = None  # that installs its env
    held_out_accuracy: bool = False  # whether the score is that of the debugger env, in place of a return


# The Zoo's figures are from its benchmark.md at 22e3ff2, and CleanRL's from its docs/benchmark at fe8d8a03.
ZOO = {
    "ppo_acrobot": Entry("-73.5 (Zoo), -86 (CleanRL)", -85),
    "ppo_lunar_lander": Entry("242 (Zoo, v2)", 220, extra="box2d"),
    "ppo_half_cheetah": Entry("5,819 (Zoo, v3), 1,443 (CleanRL, v4)", 3500, extra="mujoco"),
    "sac_pendulum": Entry("-157 (Zoo)", -170),
    "sac_half_cheetah": Entry("", None, extra="mujoco"),
    "dqn_cartpole": Entry("500 (Zoo)", 475),
    "dqn_acrobot": Entry("-77 (Zoo)", -90),
    "dqn_debugger": Entry("", 0.9, held_out_accuracy=True),
}


def our_score(name: str, seed: int, folder: Path) -> float:
    """Train to the end, and score the last weights."""
    with redirect_stdout(sys.stderr):
        run = runsleuth.train(HERE / f"{name}.yaml", folder / name / f"seed-{seed}", {"seed": seed}, resume=True)
    if ZOO[name].held_out_accuracy:
        return runsleuth.evaluate(run, split="test")["diagnosis_accuracy"]
    return runsleuth.evaluate(run, episodes=EPISODES, seed=EVALUATION_SEED)["episode_return"]


def sb3_file(name: str, seed: int, folder: Path) -> Path:
    return folder / name / f"sb3-seed-{seed}.json"


def train_sb3(name: str, seed: int, folder: Path) -> None:
    import sb3_port

    path = sb3_file(name, seed, folder)
    if not path.exists():
        experiment = load_experiment(HERE / f"{name}.yaml", [f"seed={seed}"])
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(sb3_port.trained_scores(experiment, EPISODES, EVALUATION_SEED)))


def shown(scores: list[float]) -> str:
    """Write the median, and then every seed's score."""
    if not scores:
        return ""
    size = max(map(abs, scores))
    style = ".3f" if size <= 1 else ".1f" if size < 1000 else ",.0f"
    return f"**{median(scores):{style}}** ({', '.join(f'{score:{style}}' for score in scores)})"


def print_row(name: str, ours: list[float], theirs: list[float]) -> bool:
    """Print an experiment's row, and return whether it falls short."""
    entry = ZOO[name]
    experiment = load_experiment(HERE / f"{name}.yaml")
    aim = median(theirs) if entry.aim is None and theirs else entry.aim
    falls_short = aim is not None and median(ours) < aim
    verdict = "" if aim is None else "missed" if falls_short else "met"
    aim_text = "Stable-Baselines3's" if entry.aim is None else f"{entry.aim:,g}"
    subject = f"{experiment.env.id.rpartition(':')[2]}, {experiment.stop.env_steps:,} steps"
    cells = [f"`{name}`", subject, shown(ours), shown(theirs), entry.published, aim_text, verdict]
    print(f"| {' | '.join(cells)} |", flush=True)
    return falls_short


def score_all(names: list[str], seeds: list[int], folder: Path, jobs: int, with_sb3: bool) -> bool:
    """Print the table, and return whether any row falls short."""
    for name in names:  # A missing extra is better met now than hours in.
        extra = ZOO[name].extra
        if extra:
            require_extra(extra, name, MODULE_OF_EXTRA[extra])
    if with_sb3:
        require_extra("benchmarks", "--sb3", "stable_baselines3")
    os.environ["OMP_NUM_THREADS"] = "1"  # Runs side by side use the cores better than threads do.
    pool = ProcessPoolExecutor(jobs, get_context("spawn"))
    try:
        ours = {name: [pool.submit(our_score, name, seed, folder) for seed in seeds] for name in names}
        compared = [name for name in names if with_sb3 and not ZOO[name].held_out_accuracy]
        theirs = [pool.submit(train_sb3, name, seed, folder) for name in compared for seed in seeds]
        scores = {name: [future.result() for future in futures] for name, futures in ours.items()}
        for future in theirs:
            future.result()
    finally:
        pool.shutdown(cancel_futures=True)

    print("| file | env | runsleuth | Stable-Baselines3 | published | aim | |\n|---|---|---|---|---|---|---|")
    short = []
    for name in names:
        files = [sb3_file(name, seed, folder) for seed in seeds]
        is_whole = all(file.exists() for file in files)
        sb3_scores = [json.loads(file.read_text())["episode_return"] for file in files] if is_whole else []
        short.append(print_row(name, scores[name], sb3_scores))
    return any(short)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(ZOO)}. Default: all")
    parser.add_argument("--out", type=Path, default=Path("runs/zoo"), help="the runs' folder. Default: runs/zoo")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--sb3", action="store_true", help="also train Stable-Baselines3")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="runs at once. Default: one for each core")
    options = parser.parse_intermixed_args()
    names = list(dict.fromkeys(Path(name).stem for name in options.names)) or list(ZOO)
    for name in names:
        if name not in ZOO:
            parser.error(f'the zoo has no "{name}", only {", ".join(ZOO)}')
    if options.jobs < 1:
        parser.error("--jobs must be 1 or more")
    try:
        return int(score_all(names, list(dict.fromkeys(options.seeds)), options.out, options.jobs, options.sb3))
    except (InputError, WorkError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print("Interrupted. The same command goes on.", file=sys.stderr)
        return 130


if __name__ == "__main__":
    sys.exit(main())
