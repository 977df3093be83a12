"""Jobs on a real head node, on loopback. tests/chaos has a cluster of several machines."""

import json
import shutil
import subprocess
import tempfile
from types import SimpleNamespace

import pytest

from commands import ROOT, runsleuth, toy, write_experiment
from ray_nodes import BIN, TOKEN, environment, free_ports, node
from runsleuth.analysis import load


@pytest.fixture(scope="module")
def head(tmp_path_factory):
    home, (port, dashboard, agent) = tmp_path_factory.mktemp("home"), free_ports(3)
    env = environment(HOME=home, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    ports = [f"--port={port}", f"--dashboard-port={dashboard}"]
    ports += [f"--dashboard-agent-listen-port={agent}", "--min-worker-port=0", "--max-worker-port=0"]
    with (
        tempfile.TemporaryDirectory() as short,
        node(home / "log", env, "--head", "--num-cpus=2", f"--temp-dir={short}", *ports),
    ):
        yield SimpleNamespace(url=f"http://127.0.0.1:{dashboard}", address=f"127.0.0.1:{port}", home=home)


def test_a_job_brings_its_env_its_data_and_its_runtime_env_and_shows_no_secret(head, tmp_path):
    (project := tmp_path / "my project").mkdir()
    shutil.copy(ROOT / "tests" / "toy_envs.py", project)
    (project / "wage.txt").write_text("2")
    (project / "shop.py").write_text(
        "import os, pathlib\nfrom toy_envs import Ledger\n"
        "def Shop():\n    wage = float(pathlib.Path(__file__).with_name('wage.txt').read_text())\n"
        "    return Ledger(wage=wage * ('runsleuth_shipped' in __file__), length=int(os.environ['LENGTH']))\n"
    )
    runtime_env = {"env_vars": {"LENGTH": "3", "MY_TOKEN": TOKEN}}
    path = write_experiment(project, "shop:Shop", workers={"env_runners": 1}, runtime_env=runtime_env)
    done = runsleuth("submit", path, "--address", head.url, "--json", env=environment(HOME=tmp_path))
    assert (done.returncode, json.loads(done.stdout)["status"]) == (0, "SUCCEEDED"), done.stderr
    assert "an episode: wage +6.00" in done.stderr
    assert load(head.home / "runs" / "trial")["reward_components/wage"].tolist() == [6, 6]
    stored = b"".join(file.read_bytes() for file in (head.home / "runs").rglob("*") if file.is_file())
    assert TOKEN not in done.stdout + done.stderr + stored.decode(errors="replace")


def test_a_plain_ray_job_works_and_its_results_outlive_its_working_folder(head, tmp_path):
    shutil.copy(ROOT / "tests" / "toy_envs.py", tmp_path)
    write_experiment(tmp_path, "./toy_envs.py:Ledger", workers={"env_runners": 1})
    job = ["job", "submit", "--address", head.url, "--working-dir", ".", "--", "runsleuth", "train", "trial.yaml"]
    done = subprocess.run(
        [BIN / "ray", *job, "--out", "plain"], cwd=tmp_path, env=environment(), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert len(load(head.home / "plain")) == 2


@pytest.mark.parametrize("token", [None, "another-token"])
def test_a_submission_without_the_token_is_refused(head, tmp_path, token):
    env = environment(HOME=tmp_path, RAY_AUTH_TOKEN=token)
    done = runsleuth("submit", write_experiment(tmp_path, toy("Ledger")), "--address", head.url, env=env)
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1), done.stderr
    assert "RAY_AUTH_TOKEN" in done.stderr


def test_resources_that_the_cluster_can_never_supply_fail_the_job_with_the_cause(head, tmp_path):
    path = write_experiment(tmp_path, toy("Ledger"), workers={"env_runners": 3})
    done = runsleuth("submit", path, "--address", head.url, env=environment())
    assert done.returncode == 2
    assert "need 3 CPU and 0 GPU at once, and the cluster has 2 CPU and 0 GPU and does not autoscale" in done.stdout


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
