"""Jobs on a real head node, on loopback. tests/chaos has a cluster of several machines."""

import json
import os
import shutil
import subprocess
import tempfile
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import Mock

import psutil
import pytest
from ray.job_submission import JobStatus
from typer.testing import CliRunner

from commands import ROOT, latest_checkpoint, runsleuth, toy, wait_for, write_experiment
from flaky_proxy import proxy_to
from ray_nodes import BIN, TOKEN, environment, free_ports, listens, node
from runsleuth.analysis import load
from runsleuth.cli.app import app
from runsleuth.cluster.ray_private import JOB_CONFIG_VARIABLE, local_cpus
from runsleuth.errors import WorkError
from runsleuth.experiment.loader import load_experiment
from runsleuth.launch.jobs import job as jobs
from runsleuth.launch.jobs.driver import use_all_cores
from runsleuth.runs.folder import RunFolder
from shipped_projects import env_source, write_files


@pytest.fixture(scope="module")
def head(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    port, dashboard, agent = free_ports(3)
    env = environment(HOME=home, OMP_NUM_THREADS=None, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    ports = [f"--port={port}", f"--dashboard-port={dashboard}"]
    ports += [f"--dashboard-agent-listen-port={agent}", "--min-worker-port=0", "--max-worker-port=0"]
    with (
        tempfile.TemporaryDirectory() as short,
        node(home / "log", env, "--head", "--num-cpus=2", f"--temp-dir={short}", *ports),
    ):
        wait_for(lambda: listens(agent))  # `ray start` does not wait for the agent that takes jobs.
        yield SimpleNamespace(
            port=dashboard, url=f"http://127.0.0.1:{dashboard}", address=f"127.0.0.1:{port}", home=home
        )


SHOP = """
import os, pathlib
from toy_envs import Ledger

def Shop(key, place):
    here = pathlib.Path(__file__).parent
    assert key == os.environ["MY_TOKEN"] + "$HOME"
    assert "users-home" not in place  # A node keeps its own value.
    assert "runsleuth_shipped" in str(here) and not (here / "credentials.json").exists()
    return Ledger(wage=float((here / "wage.txt").read_text()), length=int(os.environ["LENGTH"]))
"""


def test_a_job_brings_its_files_and_variables_shows_no_secret_and_outlasts_dropped_connections(head, tmp_path):
    project = tmp_path / "my project"
    write_files(project, {"shop.py": SHOP, "wage.txt": "2", "credentials.json": "", "../.gitignore": "cred*"})
    shutil.copy(ROOT / "tests" / "toy_envs.py", project)
    runtime_env = {"env_vars": {"LENGTH": "3", "MY_TOKEN": TOKEN}}
    config = {"key": "${SHOP_KEY}", "place": "${HOME}"}
    path = write_experiment(project, "shop:Shop", config, workers={"env_runners": 1}, runtime_env=runtime_env)
    # The answer to the submission is lost, then the log's stream breaks, and then a question about the job.
    faults = [(b"POST /api/jobs/", b""), (b"/logs/tail", b"run folder"), (b"GET /api/jobs/trial", b"")]

    def drops(request, answer):
        return faults and faults[0][0] in request and faults[0][1] in answer and faults.pop(0)

    with proxy_to(head.port, drops) as port:
        env = environment(HOME=tmp_path / "users-home", SHOP_KEY=f"{TOKEN}$HOME")
        done = runsleuth("submit", path, "--address", f"127.0.0.1:{port}", "--json", env=env)
    assert (done.returncode, faults) == (0, []), done.stderr
    assert json.loads(done.stdout)["status"] == "SUCCEEDED"
    assert [done.stderr.count(text) for text in ("Running entrypoint", "run folder", "Reconnecting")] == [1, 1, 1]
    assert "an episode: wage +6.00" in done.stderr
    assert load(head.home / "runs" / "trial")["reward_components/wage"].tolist() == [6, 6]
    stored = b"".join(file.read_bytes() for file in (head.home / "runs").rglob("*") if file.is_file())
    assert TOKEN not in done.stdout + done.stderr + stored.decode(errors="replace")


def shop(machine, **keys):
    """Write a project and a folder to run it from. Its env pays 21 + 30 + 400, from files found in many ways."""
    pay = "number('table.txt') * __import__('helper').FACTOR + sum(map(number, HERE.glob('*.csv')))"
    pay += " + __import__('prices.list').list.PAY"
    files = {"shop.py": env_source(pay), "helper.py": "FACTOR = 3", "prices/list.py": "PAY = 400", "table.txt": "0"}
    write_files(machine / "project", files | {"jan.csv": "10", "feb.csv": "20", "desk/table.txt": "7"})
    return write_experiment(machine / "project", "./shop.py:Shop", stop={"iterations": 1}, **keys)


def log_of(head, submission):
    """Wait for the job to end."""
    assert submission.returncode == 0, submission.stderr
    follow = [BIN / "ray", "job", "logs", "--follow", "--address", head.url, json.loads(submission.stdout)["job"]]
    return subprocess.run(follow, env=environment(), capture_output=True, text=True, timeout=600).stdout


def returns_in(folder):
    frame = load(folder)
    return {*frame["episode_return"], *frame["eval/episode_return"]}


@pytest.mark.slow
def test_a_job_reads_what_train_would_while_the_original_files_are_gone(head, tmp_path):
    path = shop(tmp_path / "machine", workers={"env_runners": 1})
    options = {"cwd": tmp_path / "machine" / "project" / "desk", "env": environment()}
    arguments = ["--address", head.url, "--out", tmp_path / "run", "--no-wait", "--json"]
    done = runsleuth("submit", path, *arguments, **options)
    (tmp_path / "machine").rename(tmp_path / "gone")
    assert "Shipping runsleuth and 8 files" in done.stderr
    assert "succeeded" in log_of(head, done)
    assert returns_in(tmp_path / "run") == {451}
    (tmp_path / "gone").rename(tmp_path / "machine")
    stored = load_experiment(tmp_path / "run" / "experiment.yaml")
    assert stored.env == load_experiment(path, ["env.vectorization=sync"]).env


@pytest.mark.slow
def test_the_example_with_its_own_encoder_wrapper_metric_and_callback_runs_as_a_job(head, tmp_path):
    project = shutil.copytree(ROOT / "experiments" / "upright", tmp_path / "project")
    changes = ["--set", "stop={iterations: 2}", "--set", "workers={env_runners: 1, envs_per_runner: 4}"]
    arguments = ["--address", head.url, "--out", tmp_path / "run", "--no-wait", "--json", *changes]
    done = runsleuth("submit", project / "upright.yaml", *arguments, cwd=tmp_path, env=environment())
    project.rename(tmp_path / "gone")
    assert "succeeded" in log_of(head, done)

    last = load(tmp_path / "run").iloc[-1]
    assert last["metrics/upright"] == pytest.approx(last["reward_components/bonus"] / 200)
    assert 0 < last["eval/metrics/torque"] < last["metrics/torque"] < 2  # Greedy actions have no noise.
    phases = latest_checkpoint(RunFolder(tmp_path / "run")).weights["encoder.network.phases.weight"]
    assert last["metrics/frequency"] == pytest.approx(abs(phases).mean())


@pytest.mark.slow
def test_a_sweep_at_an_address_reads_what_train_would_and_runs_the_users_hook(head, tmp_path):
    path = shop(tmp_path, sweep={}, runtime_env={"py_modules": ["../hook.py"], "worker_process_setup_hook": "hook.run"})
    write_files(tmp_path, {"hook.py": f"def run(): open('{tmp_path}/hooked', 'w').close()"})
    arguments = ["--address", head.address, "--out", tmp_path / "sweep"]
    done = runsleuth("sweep", path, *arguments, cwd=path.parent / "desk", env=environment())
    assert done.returncode == 0, done.stdout + done.stderr
    assert returns_in(tmp_path / "sweep") == {451}
    assert (tmp_path / "hooked").exists()


@pytest.mark.parametrize(
    ("job", "inherited", "expected"),
    [({}, "1", None), ({}, "2", "2"), ({"env_vars": {"OMP_NUM_THREADS": "1"}}, "1", "1"), (None, "1", "1")],
)
def test_a_driver_takes_its_nodes_cores_unless_the_user_has_set_the_threads(monkeypatch, job, inherited, expected):
    monkeypatch.setenv("OMP_NUM_THREADS", inherited)
    if job is not None:
        monkeypatch.setenv(JOB_CONFIG_VARIABLE, json.dumps({"runtime_env": job}))
    use_all_cores()
    assert os.environ.get("OMP_NUM_THREADS") == expected


@pytest.mark.slow
def test_a_plain_ray_job_works_and_its_results_outlive_its_working_folder(head, tmp_path):
    write_files(tmp_path, {"shop.py": env_source("__import__('torch').get_num_threads()")})
    write_experiment(tmp_path, "./shop.py:Shop", workers={"env_runners": 1})
    job = ["job", "submit", "--address", head.url, "--working-dir", ".", "--", "runsleuth", "train", "trial.yaml"]
    done = subprocess.run(
        [BIN / "ray", *job, "--out", "plain"], cwd=tmp_path, env=environment(), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    frame = load(head.home / "plain")
    assert frame["episode_return"].tolist() == [1, 1]  # the runner's threads
    assert frame["eval/episode_return"].iloc[-1] == min(psutil.cpu_count(logical=False), local_cpus())  # the driver's


@pytest.mark.parametrize("token", [None, "another-token"])
@pytest.mark.slow
def test_a_submission_without_the_token_is_refused(head, tmp_path, token):
    env = environment(HOME=tmp_path, RAY_AUTH_TOKEN=token)
    done = runsleuth("submit", write_experiment(tmp_path, toy("Ledger")), "--address", head.url, env=env)
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1), done.stderr
    assert "RAY_AUTH_TOKEN" in done.stderr


@pytest.mark.parametrize(("failure", "times", "sent"), [(OSError, 2, 3), (OSError, 9, 5), (RuntimeError, 1, 1)])
def test_a_submission_is_sent_again_only_if_it_was_lost(tmp_path, monkeypatch, failure, times, sent):
    client = Mock(**{"list_jobs.return_value": [], "submit_job.side_effect": [failure()] * times + [None]})
    monkeypatch.setattr(jobs, "JobSubmissionClient", lambda _: client)
    monkeypatch.setattr(jobs, "check_reachable", lambda _: None)
    monkeypatch.setattr(jobs, "RETRY_SECONDS", 0)
    experiment = load_experiment(write_experiment(tmp_path, "CartPole-v1"))
    with nullcontext() if sent > times else pytest.raises(WorkError, match="Jobs API"):
        jobs.Job("127.0.0.1:1", say=print).submit("train", [experiment], [])
    ids = [call.kwargs["submission_id"] for call in client.submit_job.call_args_list]
    assert ids == ids[:1] * sent


def test_submit_passes_the_flags_of_a_resume_on(tmp_path, monkeypatch):
    job = Mock(id="trial-1", options="")
    job.details.return_value = SimpleNamespace(status=JobStatus.PENDING, driver_exit_code=None)
    monkeypatch.setattr("runsleuth.launch.jobs.job.Job", lambda *_: job)
    command = ["submit", str(write_experiment(tmp_path, toy("Ledger"))), "--address", "none", "--no-wait"]
    refused = CliRunner().invoke(app, [*command, "--allow-changed"])
    assert (refused.exit_code, "only together with --resume" in refused.stderr) == (2, True)
    assert CliRunner().invoke(app, [*command, "--allow-changed", "--resume"]).exit_code == 0
    assert [call.args[2] for call in job.submit.call_args_list] == [["--resume", "--allow-changed"]]


@pytest.mark.slow
def test_resources_that_the_cluster_can_never_supply_fail_the_job_with_the_cause(head, tmp_path):
    path = write_experiment(tmp_path, toy("Ledger"), workers={"env_runners": 3})
    done = runsleuth("submit", path, "--address", head.url, env=environment())
    assert done.returncode == 2
    assert "need 3 CPU and 0 GPU at once, and the cluster has 2 CPU and 0 GPU and does not autoscale" in done.stdout


@pytest.mark.slow
def test_an_env_that_does_not_import_on_a_worker_is_refused_before_launch(head, tmp_path):
    (tmp_path / "only_here").mkdir()
    (tmp_path / "only_here" / "simulator.py").write_text("from gymnasium.envs.classic_control import CartPoleEnv\n")
    (tmp_path / "mine.py").write_text("from simulator import CartPoleEnv\n")
    path = write_experiment(tmp_path, "./mine.py:CartPoleEnv", workers={"env_runners": 1})
    env = environment(PYTHONPATH=tmp_path / "only_here")
    done = runsleuth("train", path, "--address", head.address, "--out", tmp_path / "run", env=env)
    assert done.returncode == 2, done.stderr
    assert "cannot run this experiment" in done.stderr
    assert "No module named 'simulator'" in done.stderr
    assert not (tmp_path / "run").exists()
