"""Seq2Slate on the yardstick of Meta's ReAgent: closed tours of cities on the grid 0..4, from uniformly random logs.

    python experiments/benchmarks/tours.py

The reward is minus the squared length. A score is the greedy tour's length over the shortest's, averaged over maps.
"""

import math
import tempfile
from itertools import permutations
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from measuring import all_cores, print_table
from runsleuth.experiment import build_config
from runsleuth.experiment.yaml_reader import dump

BATCH, TEST_MAPS, SEED = 4096, 2000, 0
# Cities, whether every row has the same ones, batches in an epoch, epochs, and batches between steps.
TASKS = {"6 fixed cities": (6, True, 100, 1, 1), "4 varying cities": (4, False, 300, 3, 20)}


def lengths(cities: np.ndarray, orders: np.ndarray) -> np.ndarray:
    stops = np.take_along_axis(cities, orders[..., None], axis=-2)
    return np.linalg.norm(stops - np.roll(stops, 1, axis=-2), axis=-1).sum(axis=-1)


def lists(values: np.ndarray) -> pa.Array:
    return (
        pa.FixedSizeListArray.from_arrays(lists(values.reshape(-1, *values.shape[2:])), values.shape[1])
        if values.ndim > 1
        else pa.array(values)
    )


def ratio(ranker: torch.nn.Module, maps: np.ndarray) -> float:
    count = maps.shape[1]
    shortest = lengths(maps[:, None], np.array(list(permutations(range(count))))[None]).min(axis=1)
    inputs = torch.zeros(len(maps), 1), torch.tensor(maps), torch.full((len(maps),), count)
    found = lengths(maps, ranker.decode(*inputs, greedy=True).numpy())
    return float(np.mean(found[shortest > 0] / shortest[shortest > 0]))


def ratios(count: int, fixed: bool, batches: int, epochs: int, interval: int) -> tuple[float, float]:
    """Before training and after it."""
    torch.set_num_threads(1)
    rng, rows = np.random.default_rng(SEED), (batches + 1) * BATCH
    maps = rng.integers(5, size=(1 if fixed else rows + TEST_MAPS, count, 2)).astype(np.float32)
    cities, orders = np.broadcast_to(maps[:rows], (rows, count, 2)), rng.random((rows, count)).argsort(axis=1)
    columns = {
        "state": np.zeros((rows, 1)),
        "candidates": cities,
        "order": orders,
        "reward": -(lengths(cities, orders) ** 2),
    }
    columns["probability"] = np.full(rows, 1 / math.factorial(count))
    columns["split"] = np.where(np.arange(rows) < BATCH, "validation", "train")
    experiment = {"algorithm": "seq2slate", "logs": "logs.parquet", "seed": SEED, "stop": {"iterations": 1}}
    experiment["model"] = {"width": 32, "layers": 2, "heads": 2}
    experiment["training"] = {"batch_size": BATCH, "lr": 1e-3, "baseline": False, "policy_gradient_interval": interval}
    with tempfile.TemporaryDirectory() as folder:
        pq.write_table(
            pa.table({name: lists(values) for name, values in columns.items()}), Path(folder, "logs.parquet")
        )
        Path(folder, "tours.yaml").write_text(dump(experiment))
        algorithm = build_config(Path(folder, "tours.yaml")).build_algo()
        untrained = ratio(algorithm.get_module().ranker, maps[-TEST_MAPS:])
        for _ in range(batches * epochs):
            algorithm.train()
    return untrained, ratio(algorithm.get_module().ranker, maps[-TEST_MAPS:])


if __name__ == "__main__":
    with all_cores() as pool:
        jobs = {name: pool.submit(ratios, *task) for name, task in TASKS.items()}
    print_table(
        ["", "untrained", "trained"], [[name, *(f"{own:.4f}" for own in job.result())] for name, job in jobs.items()]
    )
