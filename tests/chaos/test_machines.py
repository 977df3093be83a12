"""A head and two workers, each in its own network namespace, and a real S3 server. Needs root, `ip` and `weed`.

The workers see neither this checkout's package nor the test's project folder, so all that they run was shipped.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from commands import ROOT, toy, wait_for, write_experiment
from ray_nodes import TOKEN, environment, kill_tree, node

pytestmark = [
    pytest.mark.chaos,
    pytest.mark.skipif(
        os.geteuid() or not (shutil.which("ip") and shutil.which("weed")), reason="needs root, ip and weed"
    ),
]
HEAD = "10.77.0.1"
S3 = {"AWS_ENDPOINT_URL": f"http://{HEAD}:8333", "AWS_REGION": "us-east-1", "AWS_EC2_METADATA_DISABLED": "true"}
S3 |= {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "a-secret-for-this-test"}
CURRICULUM = {
    "window": 1,
    "phases": [{"name": "a", "env": {"wage": 1.0}, "promote_at": 0}, {"name": "b", "env": {"wage": 2.0}}],
}


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True)


def connect(stack, names):
    for number, name in enumerate(names, start=1):
        ip("netns", "add", name)
        stack.callback(ip, "netns", "delete", name)
        if number == 1:
            ip("-n", name, "link", "add", "eth0", "type", "bridge")
        else:
            ip("-n", name, "link", "add", "eth0", "type", "veth", "peer", "name", f"port{number}", "netns", names[0])
            ip("-n", names[0], "link", "set", f"port{number}", "master", "eth0", "up")
        ip("-n", name, "address", "add", f"10.77.0.{number}/24", "dev", "eth0")
        for device in ("lo", "eth0"):
            ip("-n", name, "link", "set", device, "up")
        ip("-n", name, "route", "add", "default", "dev", "eth0")  # Ray finds its own address by the default route


@pytest.fixture(scope="module")
def machines(tmp_path_factory):
    shared, project = tmp_path_factory.mktemp("shared"), tmp_path_factory.mktemp("project")
    shutil.copy(ROOT / "tests" / "toy_envs.py", project)
    names = [f"runsleuth-{os.getpid()}-{number}" for number in (1, 2, 3)]
    inside = ["ip", "netns", "exec", names[0]]

    def command(*arguments, **variables):
        line = [*inside, sys.executable, *map(str, arguments)]
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen(line, env=environment(HOME=shared, **S3 | variables), **options)

    with ExitStack() as stack:
        connect(stack, names)
        short = stack.enter_context(tempfile.TemporaryDirectory())
        store = [
            "weed",
            "server",
            "-s3",
            f"-dir={tmp_path_factory.mktemp('s3')}",
            f"-ip={HEAD}",
            "-master.telemetry=false",
        ]
        store += ["-volume.max=50", "-master.volumeSizeLimitMB=64"]
        log = stack.enter_context((shared / "weed.log").open("w"))
        stack.callback(kill_tree, subprocess.Popen([*inside, *store], env=environment(**S3), stdout=log, stderr=log))
        head = ["--head", "--num-cpus=0", f"--node-ip-address={HEAD}", f"--temp-dir={short}"]
        stack.enter_context(node(shared / "head.log", environment(HOME=shared, **S3), *head, prefix=inside))
        workers = []
        for number, name in enumerate(names[1:], start=2):
            hide = "".join(f"mount -t tmpfs none '{path}' && " for path in (ROOT / "platform", project, short))
            prefix = ["ip", "netns", "exec", name, "sh", "-c", hide + 'exec "$@"', "sh"]
            options = [f"--address={HEAD}:6379", "--num-cpus=2", f"--node-ip-address=10.77.0.{number}"]
            env = environment(HOME=shared, TEST_NODE=number, **S3)
            workers.append(stack.enter_context(node(shared / f"{name}.log", env, *options, prefix=prefix)))
        bucket = "from pyarrow.fs import S3FileSystem; "
        bucket += f"S3FileSystem(endpoint_override='http://{HEAD}:8333', allow_bucket_creation=True)"
        wait_for(lambda: finished(command("-c", bucket + ".create_dir('runs')"))[0] == 0)
        yield SimpleNamespace(command=command, project=project, shared=shared, workers=workers)


def finished(process):
    output, _ = process.communicate(timeout=600)
    return process.returncode, output


def submit(machines, path, *arguments, **variables):
    return machines.command(
        "-m", "runsleuth", "submit", path, "--address", "http://127.0.0.1:8265", *arguments, **variables
    )


def loaded(machines, location):
    script = "import sys; from runsleuth.analysis import load; print(load(sys.argv[1]).to_json(orient='records'))"
    return json.loads(finished(machines.command("-c", script, location))[1])


def witnessed(machines, name, **keys):
    diary = machines.shared / name
    diary.touch()
    path = write_experiment(
        machines.project, "./toy_envs.py:Witness", {"diary": str(diary)}, curriculum=CURRICULUM, **keys
    )
    return path, lambda: [line.split() for line in diary.read_text().split("\n")[:-1] if " here " not in line]


def test_a_submission_without_the_token_is_refused(machines):
    status, output = finished(submit(machines, write_experiment(machines.project, toy("Ledger")), RAY_AUTH_TOKEN=None))
    assert (status, "refused the token" in output) == (2, True), output


def test_a_job_runs_on_both_workers_into_s3_and_resumes_from_there(machines):
    path, diary = witnessed(machines, "job", workers={"env_runners": 3}, stop={"iterations": 3})
    for arguments in ([], ["--resume", "--set", "stop.iterations=5"]):
        status, output = finished(submit(machines, path, "--out", "s3://runs/job", *arguments))
        assert (status, TOKEN in output) == (0, False), output
    assert {machine for _, machine, _ in diary()} == {"2", "3"}
    assert [(row["iteration"], row["phase"]) for row in loaded(machines, "s3://runs/job")] == list(
        enumerate("abbbb", 1)
    )
    for arguments in (["evaluate", "s3://runs/job"], ["report", "s3://runs", "--out", machines.shared / "report.html"]):
        status, output = finished(machines.command("-m", "runsleuth", *arguments))
        assert status == 0, output


def test_a_bank_is_shipped(machines):
    shutil.copytree(ROOT / "tests" / "fixtures" / "bank-format-1", machines.project / "bank")
    options = {"workers": {"env_runners": 1}, "evaluation": {"env": {"split": "train"}}}
    path = write_experiment(machines.project, "runsleuth.env:TrainingDebugger-v0", {"bank": "bank"}, **options)
    status, output = finished(submit(machines, path, "--out", "s3://runs/bank"))
    assert status == 0, output


def test_a_sweep_runs_on_both_workers_into_s3(machines):
    sweep = {"scheduler": "pbt", "samples": 4, "space": {"training.lr": {"loguniform": [1e-4, 1e-2]}}}
    path, diary = witnessed(machines, "sweep", sweep=sweep, stop={"iterations": 5})
    status, output = finished(submit(machines, path, "--sweep", "--out", "s3://runs/sweep"))
    assert (status, " is in s3://runs/sweep/best.yaml" in output) == (0, True), output
    assert {machine for _, machine, _ in diary()} == {"2", "3"}
    assert [row["status"] for row in loaded(machines, "s3://runs/sweep")] == ["finished"] * 20


def test_a_folder_that_the_nodes_do_not_share_fails_within_30_seconds(machines):
    path, start = witnessed(machines, "unshared", sweep={})[0], time.monotonic()
    status, output = finished(submit(machines, path, "--sweep", "--out", machines.project / "out"))
    assert (status, "does not share the folder" in output) == (2, True), output
    assert time.monotonic() - start < 30


@pytest.mark.parametrize("algorithm", ["appo", "ppo"])
def test_a_killed_runner_is_replaced_and_a_killed_node_is_done_without(machines, algorithm):
    options = {"algorithm": algorithm, "workers": {"env_runners": 3, "envs_per_runner": 2}, "stop": {"seconds": 100}}
    path, diary = witnessed(machines, algorithm, checkpoint={"every_iterations": 500}, **options)
    job = submit(machines, path, "--out", f"s3://runs/{algorithm}")
    first = wait_for(lambda: len(pids := {pid for pid, _, wage in diary() if wage == "2.0"}) == 3 and pids)
    os.kill(int(min(first)), signal.SIGKILL)
    wait_for(lambda: {pid for pid, _, wage in diary() if wage == "2.0"} - first)
    if algorithm == "ppo":  # the last test, since the node stays dead
        kill_tree(machines.workers[0])
    seen = len(diary())
    status, output = finished(job)
    assert status == 0, output
    assert len(later := diary()[seen + 100 :]) > 500
    assert {wage for _, _, wage in later} == {"2.0"}
    assert algorithm != "ppo" or {machine for _, machine, _ in later} == {"3"}
