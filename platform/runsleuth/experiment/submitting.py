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

from runsleuth.cluster import TOKEN_ADVICE, check_reachable
from runsleuth.errors import InputError, WorkError, one_line
from runsleuth.experiment.cargo import JOB_LIMIT
from runsleuth.experiment.document import dump
from runsleuth.experiment.schema import Experiment
from runsleuth.experiment.shipping import Say, packed
from runsleuth.runs.claiming import folder_name

SUBMITTED_FILE = ".submitted.yaml"  # exists only among the shipped files, beside the copy of the experiment's own
POLL_SECONDS = 0.5
# Without this Ray gives a stopped job 3 seconds between SIGTERM and SIGKILL, too few for a long iteration to be saved.
JOB_VARIABLES = {"RAY_JOB_STOP_WAIT_TIME_S": "60", "PYTHONUNBUFFERED": "1"}


def _checked_url(address: str) -> str:
    target = urlsplit(address if "://" in address else f"http://{address}")
    if "@" in target.netloc or target.query:  # not quoted back, as it may hold a secret
        raise InputError("--address must not hold credentials. Put the cluster's token in RAY_AUTH_TOKEN.")
    if target.scheme not in ("http", "https"):
        raise InputError(
            f'--address must be the URL of Ray\'s dashboard, such as http://127.0.0.1:8265, not "{address}"'
        )
    return target.geturl()


class Job:
    def __init__(self, address: str) -> None:
        self.address = _checked_url(address)
        target = urlsplit(self.address)
        check_reachable(
            target.netloc if ":" in target.netloc else f"{target.netloc}:{443 if target.scheme == 'https' else 80}"
        )
        logging.getLogger("ray").setLevel(logging.WARNING)
        logging.getLogger("ray.dashboard.modules.dashboard_sdk").setLevel(logging.WARNING)
        logging.getLogger("ray._private.runtime_env.packaging").setLevel(logging.ERROR)  # it names our scratch copies
        with self._talking(InputError):
            self._client = JobSubmissionClient(self.address)
            self._client.list_jobs()  # the version check above needs no token
        self.id = ""

    @contextmanager
    def _talking(self, failure: type[Exception] = WorkError) -> Iterator[None]:
        try:
            yield
        except AuthenticationError as error:
            raise InputError(
                f"the cluster at {self.address} refused the token, or was given none. {TOKEN_ADVICE}"
            ) from error
        except (InputError, WorkError):
            raise
        except (OSError, RuntimeError, ValueError, aiohttp.ClientError) as error:
            raise failure(f"the Ray Jobs API at {self.address} failed: {one_line(error):.500}") from error

    def submit(self, command: str, experiments: Sequence[Experiment], arguments: Sequence[str], say: Say) -> None:
        """Run the first experiment. The others are its trials, whose files must go too."""
        experiment = experiments[0]
        file = (experiment.origin.folder or Path.cwd()).resolve() / SUBMITTED_FILE
        entrypoint = shlex.join(["python", "-P", "-m", "runsleuth", command, str(file), *arguments])
        name = folder_name(experiment.name.encode("ascii", "ignore").decode())
        texts = {file: dump(experiment.without_secrets().as_written())}
        with packed(experiments, JOB_LIMIT, say, texts) as runtime_env, TemporaryDirectory() as empty, self._talking():
            Path(empty, "job").write_text(name)
            runtime_env.setdefault("working_dir", empty)  # or the job would run wherever the head was started
            runtime_env["env_vars"] = JOB_VARIABLES | runtime_env.get("env_vars", {})
            self.id = self._client.submit_job(
                entrypoint=entrypoint, runtime_env=runtime_env, submission_id=f"{name}-{uuid.uuid4().hex[:8]}"
            )

    def details(self) -> JobDetails:
        with self._talking():
            return self._client.get_job_info(self.id)

    def follow(self, write: Callable[[str], object]) -> JobDetails:
        """Pass the job's log on until the job ends."""

        async def stream() -> JobDetails:
            async for text in self._client.tail_job_logs(self.id):
                write(text)
            while not (details := self.details()).status.is_terminal():
                await asyncio.sleep(POLL_SECONDS)
            return details

        with self._talking():
            return asyncio.run(stream())

    @staticmethod
    def reason(details: JobDetails) -> str:
        """Why a job never ran, without the traceback in which Ray wraps that."""
        lines = [line.strip() for line in (details.message or "").splitlines() if line.strip()]
        causes = [line for line in lines if line.startswith("ERROR")][-1:] or lines[1:][-1:]
        return " ".join([*(line.partition("Traceback")[0] for line in lines[:1]), *causes])[:500]
