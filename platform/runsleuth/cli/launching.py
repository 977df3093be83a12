"""The commands that train: `train`, `sweep` and `submit`."""

import shlex
import sys
from typing import Annotated

import typer

from runsleuth.cli.output import (
    JsonFlag,
    Overrides,
    Result,
    console,
    print_scores,
    quoted,
    run_command,
)
from runsleuth.cli.standings import print_standings

Out = Annotated[str | None, typer.Option(metavar="DIR", help="A folder or s3://bucket/prefix. Default: one in runs/.")]
Address = Annotated[str | None, typer.Option(metavar="ADDR", help="A running Ray cluster to use.")]
Resume = Annotated[bool, typer.Option("--resume", help="Go on from the folder's last checkpoints.")]


def train(
    file: Annotated[str | None, typer.Argument(help="An experiment file. Without one, the quickstart.")] = None,
    out: Out = None,
    overrides: Overrides = None,
    address: Address = None,
    resume: Resume = False,
    as_json: JsonFlag = False,
) -> None:
    """Train an agent, and compare it with the baselines."""

    def work() -> Result:
        from runsleuth.cli.progress import TrainingReport
        from runsleuth.experiment.job_driver import settle_in
        from runsleuth.experiment.opening import opened_run

        folder = settle_in(file, out, resume)
        with opened_run(file, overrides or (), folder, resume) as (experiment, facts, mirror):
            from runsleuth.experiment import launch  # Ray and torch take seconds to import, so the checks come first

            return launch.train(experiment, facts, mirror, address, TrainingReport())

    def show(result: Result) -> None:
        if not result["evaluation"]:
            console().print(f"\nThe evaluation was cut off. To run it: runsleuth evaluate {quoted(result['run'])}")
            return
        where = f"{result['split']} split" if result["split"] else "evaluation env"
        console().print(f"\nOn the {where}:", style="bold")
        print_scores(result["evaluation"])
        console().print(f"\nTo evaluate it again: runsleuth evaluate {quoted(result['run'])}")

    run_command(work, show, as_json)


def sweep(
    file: Annotated[str, typer.Argument(help="An experiment file with a sweep.")],
    out: Out = None,
    overrides: Overrides = None,
    address: Address = None,
    resume: Resume = False,
    as_json: JsonFlag = False,
) -> None:
    """Train every setting of the file's sweep at every seed, on Ray Tune, and rank the settings."""

    def work() -> Result:
        from runsleuth.cli.progress import SweepReport
        from runsleuth.experiment.job_driver import settle_in
        from runsleuth.experiment.opening import opened_sweep

        folder = settle_in(file, out, resume)
        with opened_sweep(file, overrides or (), folder, resume) as (experiment, trials, mirror):
            from runsleuth.experiment import standings, sweeping

            sweeping.sweep(experiment, trials, mirror, address, SweepReport())
            return standings.conclude(experiment, mirror)

    run_command(work, print_standings, as_json)


def submit(
    file: Annotated[str, typer.Argument(help="An experiment file.")],
    address: Annotated[str, typer.Option(metavar="URL", help="The cluster's dashboard, as http://127.0.0.1:8265.")],
    out: Annotated[
        str | None, typer.Option(metavar="DIR", help="A shared folder or s3://. Default: ~/runs/ on the head node.")
    ] = None,
    overrides: Overrides = None,
    as_sweep: Annotated[bool, typer.Option("--sweep", help="Run the file's sweep.")] = False,
    resume: Resume = False,
    no_wait: Annotated[bool, typer.Option("--no-wait", help="Return as soon as the job is submitted.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Run `train` or `sweep` as a Ray job, with the experiment's folder, and follow its log."""

    def work() -> Result:
        from runsleuth.experiment.loading import load_experiment
        from runsleuth.experiment.opening import checked_plan
        from runsleuth.runs.location import Location

        experiment = load_experiment(file, overrides or ())
        trials = checked_plan(experiment)[1] if as_sweep else []
        location = None if out is None else Location.of(out).text
        from runsleuth.experiment.submitting import Job

        job = Job(address)
        arguments = [*(["--out", location] if location else []), *["--resume"] * resume]
        job.submit("sweep" if as_sweep else "train", [experiment, *trials], arguments, console().print)
        hint = shlex.join(["--address", job.address, job.id])
        console().print(f"Submitted the job {job.id}. To follow it: ray job logs --follow {hint}")
        try:
            details = job.details() if no_wait else job.follow(lambda text: print(text, end="", flush=True))
        except KeyboardInterrupt:
            raise KeyboardInterrupt(f"The job goes on. To stop it: ray job stop {hint}") from None
        unstarted = details.status == "FAILED" and details.driver_exit_code is None
        return {
            "job": job.id,
            "status": details.status.value,
            "exit_code": details.driver_exit_code,
            "out": location,
            "error": job.reason(details) if unstarted else None,
        }

    def show(result: Result) -> None:
        console().print(f"The job {result['job']} is {result['status']}.")
        if result["error"]:
            print(f"error: {result['error']}", file=sys.stderr)

    def exit_status(result: Result) -> int:
        return {"FAILED": 2 if result["exit_code"] == 2 else 1, "STOPPED": 130}.get(result["status"], 0)

    run_command(work, show, as_json, exit_status)
