"""The quickstart's wall time beside that of the first release's, and what its agent scores on `test`.

    python experiments/benchmarks/quickstart.py runs/agents

The two take turns over three seeds. The clock covers the whole `train` command. Today's runs are kept in that folder,
where `agents.py` finds them.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from agents import SEEDS, played, run_folder
from measuring import ROOT, print_table, processor, spread, unpack_commit
from runsleuth.agents.evaluation import mean_scores
from sides import FIRST_RELEASE

INSPECTIONS = 5


def seconds_to_train(source: str, seed: int, run: Path) -> float:
    """Run the quickstart of the package that is in `source`."""
    command = [sys.executable, "-m", "runsleuth", "train", "--set", f"seed={seed}", "--out", run]
    start = time.perf_counter()
    subprocess.run(command, env=os.environ | {"PYTHONPATH": source}, stdout=sys.stderr, check=True)
    return time.perf_counter() - start


def main(folder: Path) -> None:
    rows = []
    ratios = []
    with tempfile.TemporaryDirectory() as scratch:
        first_release = unpack_commit(FIRST_RELEASE, scratch)
        for seed in SEEDS:
            run = run_folder(folder, INSPECTIONS, seed)
            today = seconds_to_train(str(ROOT / "platform"), seed, run)
            before = seconds_to_train(first_release, seed, Path(scratch, f"seed-{seed}"))
            ratios.append(today / before)
            scores = mean_scores(played(run, "test", INSPECTIONS))
            times = [f"{today:.0f}", f"{before:.0f}", f"{today / before:.2f}"]
            rows.append([seed, *times, f"{scores['diagnosis_accuracy']:.3f}", f"{scores['episode_return']:.3f}"])
    print_table(["seed", "seconds", f"{FIRST_RELEASE}'s", "ratio", "`test` accuracy", "`test` return"], rows)
    rules = mean_scores(played("rules", "test", INSPECTIONS))["episode_return"]
    print(f"\nThe ratio is {spread(ratios, '.2f')} on {processor()}. `rules` returns {rules:.3f}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    main(parser.parse_args().folder)
