"""Scores the shipped agent and `rules` on a folder of scripts, whose `truth.tsv` has `script`, `cause` and `detail`.

python experiments/diagnosis/score.py experiments/diagnosis/scripts
"""

import csv
import sys
from pathlib import Path

from runsleuth.diagnose.consulting import consult
from runsleuth.diagnose.diagnosis import conclude, default_agent
from runsleuth.diagnose.running import run_script
from runsleuth.evidence.records import Observed
from runsleuth.experiment.contest import consultant


def observe(script: Path) -> Observed:
    run = run_script([str(script)], max_steps=3000, timeout=300, quiet=True)
    if run.observed is None or run.ending not in ("finished", "step limit"):
        sys.exit(f"{script} did not train to its end: {run.ending}")
    return run.observed


def report(truths: list[dict[str, str]], observed: list[Observed]) -> None:
    for name, agent in (("the shipped agent", default_agent()), ("rules", consultant("rules"))):
        print(f"\n{name}")
        right = {"broken": [], "healthy": []}
        for truth, own in zip(truths, observed, strict=True):
            found = conclude(own, consult(agent, own["evidence"]))
            hit = (found.cause, found.detail or "") == (truth["cause"], truth["detail"])
            right["healthy" if truth["cause"] == "healthy" else "broken"].append(hit)
            if not hit:
                print(f"  {truth['script']} is {truth['detail'] or truth['cause']}, not {found.detail or found.cause}")
        print(*(f"  {kind}: {sum(hits)} of {len(hits)} right" for kind, hits in right.items()), sep="\n")


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    rows = list(csv.DictReader((folder / "truth.tsv").read_text().splitlines(), delimiter="\t"))
    report(rows, [observe(folder / row["script"]) for row in rows])
