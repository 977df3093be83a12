"""Writes a set's broken scripts and their healthy twins into a new folder, under shuffled names, for `score.py`."""

import argparse
import csv
import random
import shutil
import subprocess
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="a folder with broken/, fixes.diff and truth.tsv")
    parser.add_argument("folder", type=Path)
    options = parser.parse_args()
    source, folder = options.source.resolve(), options.folder
    shutil.copytree(source / "broken", folder)
    subprocess.run(["patch", "--silent", "--input", source / "fixes.diff"], cwd=folder, check=True)
    reports = list(csv.DictReader((source / "truth.tsv").read_text().splitlines(), delimiter="\t"))
    scripts = [((source / "broken" / row["script"]).read_text(), row) for row in reports]
    for row in reports:
        twin = folder / row["script"]
        scripts.append((twin.read_text(), {"cause": "healthy", "report": row["report"]}))
        twin.unlink()
    random.Random(0).shuffle(scripts)
    with (folder / "truth.tsv").open("w") as file:
        truth = csv.DictWriter(file, list(reports[0]), delimiter="\t", lineterminator="\n")
        truth.writeheader()
        for number, (text, row) in enumerate(scripts, 1):
            name = f"run_{number:02}.py"
            (folder / name).write_text(text)
            truth.writerow(row | {"script": name})


if __name__ == "__main__":
    main()
