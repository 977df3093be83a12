"""How many broken validation runs the quickstart's agent recovers early in training, with one setting changed.

python experiments/benchmarks/finding_fixes.py
"""

import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from statistics import median

SEEDS = (0, 1, 2)
# One process on one core for each run, so that runs can go side by side.
SHARED = ["stop.env_steps=1e6", "training.overlap_sampling=false", "workers.env_runners=0"]
CHANGES = [None, "adjoint_clip=0", "adjoint_clip=1", "training.log_barrier_coeff=0", "curriculum=null"]


def recovery_rate(change: str | None, seed: int) -> float:
    settings = [part for setting in (*SHARED, f"seed={seed}", change) if setting for part in ("--set", setting)]
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "runsleuth", "train", "--json", "--out", folder, *settings]
        result = subprocess.check_output(command, env=os.environ | {"OMP_NUM_THREADS": "1"})
    return json.loads(result)["evaluation"]["agent"]["recovery_rate"]


if __name__ == "__main__":
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        jobs = {change: [pool.submit(recovery_rate, change, seed) for seed in SEEDS] for change in CHANGES}
    print("| change | recovered, median | lowest | highest |\n|---|---|---|---|")
    for change, own in jobs.items():
        rates = [job.result() for job in own]
        print(f"| {f'`{change}`' if change else 'none'} | {median(rates):.2f} | {min(rates):.2f} | {max(rates):.2f} |")
