"""Runs an experiment as a Ray job, and follows it."""

import asyncio
import logging
import shlex
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import urlsplit

import aiohttp
from ray.exceptions import AuthenticationError
from ray.job_submission import JobDetails, JobSubmissionClient

from runsleuth.cluster.ray_private import PACKAGING_LOGGER
from runsleuth.cluster.session import check_reachable, token_refusal
from runsleuth.errors import InputError, WorkError, one_line
from runsleuth.experiment.schema import Experiment
from runsleuth.experiment.yaml_reader import dump
from runsleuth.launch.jobs.cargo import JOB_LIMIT
from runsleuth.launch.jobs.shipment import Say, packed
from runsleuth.runs.lock import folder_name

SUBMITTED_FILE = ".submitted.yaml"  # exists only among the shipped files, beside the copy of the experiment's own
POLL_SECONDS = 0.5
DEFAULT_PORTS = {"http": 80, "https": 443}
JOB_VARIABLES = {
    # Ray would give a stopped job 3 seconds between SIGTERM and SIGKILL, too few for a long iteration to be saved.
    "RAY_JOB_STOP_WAIT_TIME_S": "60",
    "PYTHONUNBUFFERED": "1",
}


def _checked_url(address: str) -> str:
    """Return `--address` as the URL of a dashboard at which something listens."""
    target = urlsplit(address if "://" in address else f"http://{address}")
    if "@" in target.netloc or target.query:  # It is not quoted back, as it may hold a secret.
        raise InputError("--address must not hold credentials. Put the cluster's token in RAY_AUTH_TOKEN.")
    if target.scheme not in DEFAULT_PORTS:
        raise InputError(
            f'--address must be the URL of Ray\'s dashboard, such as http://127.0.0.1:8265, not "{address}"'
        )
    has_port = ":" in target.netloc
    check_reachable(target.netloc if has_port else f"{target.netloc}:{DEFAULT_PORTS[target.scheme]}")
    return target.geturl()


def _quiet_rays_client() -> None:
    logging.getLogger("ray").setLevel(logging.WARNING)
    logging.getLogger("ray.dashboard.modules.dashboard_sdk").setLevel(logging.WARNING)
    logging.getLogger(PACKAGING_LOGGER).setLevel(logging.ERROR)  # Its warnings name our scratch copies.


class Job:
    """One Ray job, on the cluster whose dashboard is at `address`. It has an `id` once it is submitted."""

    def __init__(self, address: str) -> None:
        self.address = _checked_url(address)
        self.id = ""
        _quiet_rays_client()
        with self._explaining_errors(InputError):
            self._client = JobSubmissionClient(self.address)
            self._client.list_jobs()  # This tries the token, which making the client does not need.

    @contextmanager
    def _explaining_errors(self, failure: type[InputError | WorkError] = WorkError) -> Iterator[None]:
        """Turn what the Jobs API raises in the block into a `failure` of one line."""
        try:
            yield
        except AuthenticationError as error:
            raise token_refusal(self.address) from error
        except (InputError, WorkError):
            raise
        except (OSError, RuntimeError, ValueError, aiohttp.ClientError) as error:
            raise failure(f"the Ray Jobs API at {self.address} failed: {one_line(error):.500}") from error

    def submit(self, command: str, experiments: Sequence[Experiment], arguments: Sequence[str], say: Say) -> None:
        """Start `train` or `sweep` on the first experiment. The others are its trials, whose files must go too."""
        experiment = experiments[0]
        file = (experiment.origin.folder or Path.cwd()).resolve() / SUBMITTED_FILE
        entrypoint = shlex.join(["python", "-P", "-m", "runsleuth", command, str(file), *arguments])
        name = folder_name(experiment.name.encode("ascii", "ignore").decode())
        texts = {file: dump(experiment.without_secrets().as_written())}
        with (
            packed(experiments, JOB_LIMIT, say, texts) as runtime_env,
            TemporaryDirectory() as placeholder,
            self._explaining_errors(),
        ):
            # Without a `working_dir`, the job would run wherever the head was started.
            Path(placeholder, "job").write_text(name)
            runtime_env.setdefault("working_dir", placeholder)
            runtime_env["env_vars"] = JOB_VARIABLES | runtime_env.get("env_vars", {})
            self.id = self._client.submit_job(
                entrypoint=entrypoint, runtime_env=runtime_env, submission_id=f"{name}-{uuid.uuid4().hex[:8]}"
            )

    def details(self) -> JobDetails:
        """Ask the cluster for the job's present state."""
        with self._explaining_errors():
            return self._client.get_job_info(self.id)

    def follow(self, write: Callable[[str], object]) -> JobDetails:
        """Pass the job's log to `write` until the job ends, and return its last state."""

        async def stream() -> JobDetails:
            async for text in self._client.tail_job_logs(self.id):
                write(text)
            while True:
                details = self.details()
                if details.status.is_terminal():
                    return details
                await asyncio.sleep(POLL_SECONDS)

        with self._explaining_errors():
            return asyncio.run(stream())

    @staticmethod
    def reason(details: JobDetails) -> str:
        """Return why a job never ran, without the traceback in which Ray wraps that."""
        lines = [line.strip() for line in (details.message or "").splitlines() if line.strip()]
        if not lines:
            return ""
        reason = lines[0].partition("Traceback")[0]
        # The cause is the last error that an installer such as pip has logged, or else the traceback's last line.
        causes = [line for line in lines if line.startswith("ERROR")] or lines[1:]
        if causes:
            reason += f" {causes[-1]}"
        return reason[:500]
