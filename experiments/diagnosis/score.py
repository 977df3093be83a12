"""Scores the shipped agent and `rules` on a folder of scripts, whose `truth.tsv` has `script`, `cause` and `detail`.

python experiments/diagnosis/score.py experiments/diagnosis/scripts
"""

import csv
import sys
from pathlib import Path

from runsleuth.debugger.catalog import HEALTHY
from runsleuth.debugger.diagnose.consultant import consultant
from runsleuth.debugger.diagnose.consultation import consult
from runsleuth.debugger.diagnose.diagnosis import conclude, default_agent
from runsleuth.debugger.diagnose.script_run import run_script
from runsleuth.debugger.evidence.records import Observed
from runsleuth.environments.offer import Agent


def observe(script: Path) -> Observed:
    """Run a script under the probe, with the command's default limits. Exit if it does not complete."""
    run = run_script([str(script)], max_steps=3000, timeout=300, quiet=True)
    if run.observed is None or not run.completed:
        sys.exit(f"{script} did not train to its end: {run.ending}")
    return run.observed


def print_score(agent: Agent, truths: list[dict[str, str]], observations: list[Observed]) -> None:
    """Print each script that the agent gets wrong, and how many broken and healthy ones it gets right."""
    verdicts = {"broken": [], "healthy": []}
    for truth, observed in zip(truths, observations, strict=True):
        diagnosis = conclude(observed, consult(agent, observed["evidence"]))
        is_right = diagnosis.cause == truth["cause"] and (diagnosis.detail or "") == truth["detail"]
        verdicts["healthy" if truth["cause"] == HEALTHY else "broken"].append(is_right)
        if not is_right:
            expected = truth["detail"] or truth["cause"]
            print(f"  {truth['script']} is {expected}, not {diagnosis.detail or diagnosis.cause}")
    for kind, rights in verdicts.items():
        print(f"  {kind}: {rights.count(True)} of {len(rights)} right")


def main(folder: Path) -> None:
    """Run each script once, and score both agents on what was observed."""
    truths = list(csv.DictReader((folder / "truth.tsv").read_text().splitlines(), delimiter="\t"))
    observations = [observe(folder / truth["script"]) for truth in truths]
    agents = {"the shipped agent": default_agent(), "rules": consultant("rules")}
    for name, agent in agents.items():
        print(f"\n{name}")
        print_score(agent, truths, observations)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
