"""`analysis.load` beside Tune's `ExperimentAnalysis`, on the same results, each in its own format.

    python experiments/benchmarks/loading.py

The rows are one real run's, repeated. Tune gets the same lines, without the dozens of fields that it would add.
"""

import json
import tempfile
import time
from pathlib import Path

import pandas as pd
from ray import tune
from ray.train._internal.storage import StorageContext
from ray.tune.experiment import Trial
from ray.tune.registry import register_trainable

from measuring import print_table, spread
from runsleuth.analysis import load
from runsleuth.cluster.session import ray_session
from runsleuth.runs.folder import RunFolder

SAMPLE = RunFolder(Path(__file__).parents[2] / "tests" / "fixtures" / "run-format-1")
ITERATIONS, SIZES, ROUNDS = 200, (100, 1000), 3


def write_both(folder: Path, trials: int) -> None:
    rows = [row | {"iteration": number} for number, row in enumerate(SAMPLE.results() * ITERATIONS, 1)][:ITERATIONS]
    lines, record = "".join(json.dumps(row) + "\n" for row in rows), SAMPLE.record()
    register_trainable("sample", tune.Trainable)
    states = []
    for seed in range(trials):
        experiment = record["experiment"] | {"seed": seed}
        (run := folder / "ours" / f"seed-{seed}").mkdir(parents=True)
        (run / "run.json").write_text(json.dumps(record | {"experiment": experiment}))
        (run / "results.jsonl").write_text(lines)
        trial = Trial("sample", config=experiment, storage=StorageContext(str(folder), "tune"), stub=True)
        trial.placement_group_factory = tune.PlacementGroupFactory([{"CPU": 1}])
        trial.init_local_path()
        Path(trial.path).mkdir(parents=True)
        Path(trial.path, "result.json").write_text(lines)
        states.append(trial.get_json_state())
    state = {"trial_data": states, "runner_data": {}, "stats": {}}
    (folder / "tune" / "experiment_state-2026-01-01_00-00-00.json").write_text(json.dumps(state))


def load_with_tune(folder: Path) -> pd.DataFrame:
    return pd.concat(tune.ExperimentAnalysis(str(folder / "tune")).trial_dataframes.values())


def seconds(reader: str, folder: Path, trials: int) -> float:
    start = time.perf_counter()
    frame = load(folder / "ours") if reader == "load" else load_with_tune(folder)
    assert len(frame) == trials * ITERATIONS
    return time.perf_counter() - start


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        with ray_session():  # Tune's trials ask Ray for their folders
            for size in SIZES:
                write_both(Path(scratch, str(size)), size)
        cases = [(reader, size) for size in SIZES for reader in ("load", "ExperimentAnalysis")]
        rounds = [
            {case: seconds(case[0], Path(scratch, str(case[1])), case[1]) for case in cases} for _ in range(1 + ROUNDS)
        ][1:]
    few, many = SIZES
    rows = [
        [
            f"`{reader}`",
            *(spread((own[reader, size] for own in rounds), ".2f") for size in SIZES),
            spread((own[reader, many] / own[reader, few] for own in rounds), ".1f"),
        ]
        for reader in ("load", "ExperimentAnalysis")
    ]
    print_table(["seconds", *(f"{size:,} trials" for size in SIZES), "ratio"], rows)
