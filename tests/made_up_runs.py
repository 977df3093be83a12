"""Run folders with chosen results, for tests of the analysis."""

from runsleuth.runs.folder import RunFolder


def write_run(
    folder,
    rows,
    status="finished",
    seed=0,
    name="study",
    record=None,
    env="runsleuth.env:TrainingDebugger-v0",
    **training,
):
    folder.mkdir(parents=True)
    run = RunFolder(folder)
    run.update(
        status=status,
        experiment={"name": name, "seed": seed, "env": {"id": env}, "training": training},
        **(record or {}),
    )
    for number, row in enumerate(rows, start=1):
        run.append({"iteration": number, "env_steps": 100 * number, "seconds": number / 2, "episodes": 1} | row)
