"""The driver dies at random moments, or its disk fills, and the run goes on from where it was."""

import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress

import psutil
import pytest
from ray.autoscaler._private.fake_multi_node.node_provider import (
    FAKE_HEAD_NODE_ID,
    FAKE_HEAD_NODE_TYPE,
    FakeMultiNodeProvider,
)

from commands import latest_checkpoint, rows_in, runsleuth, toy, wait_for, write_experiment
from ray_nodes import environment, free_ports, node
from runsleuth.analysis import load
from runsleuth.runs.folder import RunFolder

pytestmark = pytest.mark.chaos
PHASES = [{"name": f"{wage:02}", "env": {"wage": wage}, "promote_at": 0} for wage in range(1, 20)]
OPTIONS = {"curriculum": {"window": 60, "phases": PHASES}, "checkpoint": {"every_iterations": 3}}


def start(*arguments, **options):
    command = [sys.executable, "-m", "runsleuth", *map(str, arguments)]
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, start_new_session=True, **options
    )


def progress(run):
    checkpoint = latest_checkpoint(RunFolder(run))
    return (checkpoint.progress["env_steps"], checkpoint.progress["curriculum"]["phase"]) if checkpoint else (0, 0)


def stamps(out):
    return {
        file: file.stat().st_mtime_ns for file in [*out.glob("tensorboard/*"), *out.glob("setting-*/tensorboard/*")]
    }


def lines_in(out):
    """Return every whole row that the folder holds, dropped or not."""
    return {line for file in out.rglob("results.jsonl") for line in RunFolder(file.parent).whole_lines().splitlines()}


def kill_while_writing(process, out):
    """Freeze it to look, so that the checkpoint is certainly half written when the kill comes."""
    while True:
        wait_for(lambda: any(out.glob("checkpoints/.0*")))
        process.send_signal(signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)
        if any(out.glob("checkpoints/.0*")):
            return process.kill()
        process.send_signal(signal.SIGCONT)


def assert_whole(frame, iterations):
    for _, rows in frame.groupby("trial"):
        assert rows.iteration.tolist() == list(range(1, iterations + 1))
        assert (rows.env_steps.diff().dropna() > 0).all()
        assert rows.phase.is_monotonic_increasing


def test_a_run_survives_ten_kills(tmp_path):
    path, out, rng = write_experiment(tmp_path, toy("Ledger"), **OPTIONS), tmp_path / "run", random.Random(0)
    reached = (0, 0)
    kept = []
    written = set()
    for number in range(10):
        before = stamps(out)
        process = start("train", path, "--out", out, "--resume", "--set", "stop.iterations=1e6")
        if number:  # the first dies while it starts
            wait_for(lambda before=before: stamps(out) != before)
            moment = len(kept) + rng.randrange(12)
            wait_for(lambda moment=moment: len(rows_in(out)) >= moment)
        time.sleep(rng.uniform(0, 0.05 if number else 3))
        kill_while_writing(process, out) if number % 3 == 2 else process.kill()
        assert process.wait() == -signal.SIGKILL
        if number:
            assert set(load(out).status) == {"killed"}
        assert all(now >= earlier for now, earlier in zip(progress(out), reached, strict=True))
        assert rows_in(out)[: len(kept)] == kept
        written |= lines_in(out)
        reached = progress(out)
        kept = [row for row in rows_in(out) if row["env_steps"] <= progress(out)[0]]
    done = runsleuth("train", path, "--out", out, "--resume", "--set", f"stop.iterations={len(kept) + 20}")
    assert done.returncode == 0, done.stderr
    assert reached[1] > 1
    assert rows_in(out)[: len(kept)] == kept
    assert_whole(load(out), len(kept) + 20)
    assert written <= lines_in(out)


def test_a_sweep_survives_ten_kills_and_runs_no_finished_trial_again(tmp_path):
    options = OPTIONS | {"stop": {"iterations": 60}, "sweep": {"seeds": list(range(12))}}
    path, out, rng = write_experiment(tmp_path, toy("Ledger"), **options), tmp_path / "sweep", random.Random(0)
    reached, over = {}, {}
    for _ in range(10):
        before = stamps(out)
        process = start("sweep", path, "--out", out, "--resume")
        wait_for(lambda before=before: stamps(out) != before)
        moment = sum(len(rows_in(run)) for run in out.glob("setting-*")) + rng.randrange(50)
        wait_for(lambda moment=moment: sum(len(rows_in(run)) for run in out.glob("setting-*")) >= moment)
        family = psutil.Process(process.pid).children(recursive=True)
        trials = [member for member in family if "Trial" in member.name()]
        process.kill()
        assert process.wait() == -signal.SIGKILL
        alive = psutil.wait_procs(trials, timeout=30)[1]
        assert not [member for member in alive if member.status() != psutil.STATUS_ZOMBIE]
        for member in family:  # Ray's agents can take a minute to notice
            with suppress(psutil.NoSuchProcess):
                member.kill()
        wait_for(lambda: "running" not in set(load(out).status))  # A signal takes a moment to end its process.
        for run in out.glob("setting-*"):
            assert progress(run) >= reached.get(run, (0, 0))
            reached[run] = progress(run)
            if RunFolder(run).record()["status"] == "finished":
                assert over.setdefault(run, stamps(run)) == stamps(run)
    done = runsleuth("sweep", path, "--out", out, "--resume")
    assert done.returncode == 0, done.stderr
    assert over
    assert all(stamps(run) == own for run, own in over.items())
    assert load(out).trial.nunique() == 12
    assert_whole(load(out), 60)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("command", ["train", "sweep"])
def test_ctrl_c_and_sigterm_save_every_row_with_remote_workers_too(tmp_path, command, number):
    options = {"stop": {"seconds": 600}, "checkpoint": {"every_iterations": 10**6}, "sweep": {}}
    options |= {"evaluation": {"every_iterations": 10**6}, "workers": {"env_runners": int(command == "train")}}
    out = tmp_path / "out"
    run = out / "setting-1-seed-0" if command == "sweep" else out
    process = start(command, write_experiment(tmp_path, toy("Ledger"), **options), "--out", out)
    wait_for(lambda: rows_in(run))
    os.killpg(process.pid, number) if number == signal.SIGINT else process.send_signal(number)  # as a terminal does
    output, _ = process.communicate(timeout=120)
    assert (process.returncode, "Traceback" in output) == (130, False), output
    assert latest_checkpoint(RunFolder(run)).progress["iteration"] == len(rows_in(run))
    assert set(load(out).status) == {"interrupted"}


@pytest.mark.skipif(os.geteuid() != 0, reason="mounting a small disk needs root")
def test_a_disk_that_really_fills_gives_one_line_and_a_whole_checkpoint(tmp_path):
    path, disk = write_experiment(tmp_path, toy("Ledger"), stop={"iterations": 10**6}, **OPTIONS), tmp_path / "disk"
    disk.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=200k", "none", disk], check=True)
    try:
        done = runsleuth("train", path, "--out", disk / "run")
        assert (done.returncode, len(done.stderr.splitlines())) == (1, 1), done.stderr
        assert "No space left on device" in done.stderr
        saved = latest_checkpoint(RunFolder(disk / "run")).progress["iteration"]
        subprocess.run(["mount", "-o", "remount,size=5m", disk], check=True)
        assert (
            runsleuth(
                "train", path, "--out", disk / "run", "--resume", "--set", f"stop.iterations={saved + 9}"
            ).returncode
            == 0
        )
        assert_whole(load(disk / "run"), saved + 9)
    finally:
        subprocess.run(["umount", disk], check=True)


def test_an_autoscaling_cluster_is_given_its_time_unless_its_autoscaler_says_never(tmp_path):
    """Ray's real autoscaler, with the provider that starts its nodes on this machine. It may add two."""
    [port], loopback = free_ports(1), {"HOME": tmp_path, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    # As an external provider, since Ray's wheel lacks the defaults file that its own type would read.
    provider = {"type": "external", "module": f"{FakeMultiNodeProvider.__module__}.FakeMultiNodeProvider"}
    provider |= {"use_node_id_as_ip": True, "disable_node_updaters": True}
    provider |= {"disable_launch_config_check": True, "launch_multiple": True, "head_node_id": FAKE_HEAD_NODE_ID}
    types = {
        FAKE_HEAD_NODE_TYPE: {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
        "runners": {"resources": {"CPU": 1, "object_store_memory": 10**8}, "node_config": {}, "max_workers": 2},
    }
    config = {"cluster_name": "test", "max_workers": 2, "auth": {}, "available_node_types": types}
    config |= {"provider": provider | {"gcs_address": f"127.0.0.1:{port}"}, "head_node_type": FAKE_HEAD_NODE_TYPE}
    commands = ("initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray")
    config |= {f"{name}_commands": [] for name in commands} | {"file_mounts": {}, "cluster_synced_files": []}
    (tmp_path / "cluster.json").write_text(json.dumps(config))
    identity = dict.fromkeys(("RAY_CLOUD_INSTANCE_ID", "RAY_OVERRIDE_NODE_ID_FOR_TESTING"), FAKE_HEAD_NODE_ID)
    identity |= {"RAY_NODE_TYPE_NAME": FAKE_HEAD_NODE_TYPE, "RAY_FAKE_CLUSTER": "1"}
    env = environment(RAY_enable_autoscaler_v2="1", **identity, **loopback)
    options = ["--head", "--num-cpus=0", f"--port={port}", "--include-dashboard=false"]
    options.append(f"--autoscaling-config={tmp_path / 'cluster.json'}")

    def train(runners):
        path = write_experiment(tmp_path, toy("Ledger"), workers={"env_runners": runners})
        arguments = ["--out", tmp_path / "run", "--address", f"127.0.0.1:{port}"]
        return runsleuth("train", path, *arguments, env=environment(**loopback))

    with tempfile.TemporaryDirectory() as short, node(tmp_path / "head.log", env, *options, f"--temp-dir={short}"):
        began, refused = time.monotonic(), train(3)
        assert (refused.returncode, "more than the autoscaler may ever add" in refused.stderr) == (2, True), (
            refused.stderr
        )
        assert time.monotonic() - began < 30
        done = train(2)
    assert done.returncode == 0, done.stderr
    assert "Waiting for the autoscaler to add nodes: the workers need 2 CPU" in done.stdout
