"""How much torch's default threads cost a small run, beside one thread, while other work keeps every core busy.

python experiments/benchmarks/busy_machine.py
"""

import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from measuring import print_table, processor, spread

CORES = len(os.sched_getaffinity(0))
ROUNDS = 3
EXPERIMENT = {"env": {"id": "CartPole-v1"}, "stop": {"env_steps": 32768}}
CASES = {"one thread": {"OMP_NUM_THREADS": "1"}, "the default": {}, "OpenMP's own spin": {"GOMP_SPINCOUNT": "300000"}}


def seconds_to_train(variables: dict[str, str]) -> float:
    from runsleuth.runs.folder import RunFolder

    environment = {name: value for name, value in os.environ.items() if "OMP_" not in name} | variables
    with tempfile.TemporaryDirectory() as out:
        script = f"import runsleuth; runsleuth.train({EXPERIMENT}, out={out!r})"
        subprocess.run([sys.executable, "-c", script], env=environment, stdout=subprocess.DEVNULL, check=True)
        return float(RunFolder(Path(out)).results()[-1]["seconds"])


def main() -> None:
    with ExitStack() as stack:
        for _ in range(CORES):
            other_work = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(other_work.kill)
        rounds = [{name: seconds_to_train(case) for name, case in CASES.items()} for _ in range(ROUNDS)]
    rows = [[name, spread((times[name] / times["one thread"] for times in rounds), ".1f")] for name in CASES]
    print_table([f"{CORES} busy cores of {processor()}", "time, over that of one thread"], rows[1:])


if __name__ == "__main__":
    main()
