import os
import shutil
import subprocess
import sys

import psutil
import pytest

from made_up_runs import contents, write_run
from runsleuth.analysis import load
from runsleuth.runs.writers import this_writer

TAKE_ON = """
import pathlib, sys
from runsleuth.runs.folder import RunFolder
RunFolder(pathlib.Path(sys.argv[1])).update(status="running")
print(flush=True)
sys.stdin.read()
"""


def status(folder):
    return load(folder).status.iloc[0]


def test_a_run_and_its_copy_are_running_while_its_process_lives_and_killed_after(tmp_path):
    run = write_run(tmp_path / "run", [{}], status="interrupted")
    command = [sys.executable, "-c", TAKE_ON, run.path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        copy = shutil.copytree(run.path, tmp_path / "copy")
        before = contents(tmp_path)
        assert [status(run.path), status(copy)] == ["running", "running"]
        process.kill()
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)  # which leaves it a zombie
        assert status(run.path) == "killed"
    assert [status(run.path), status(copy)] == ["killed", "killed"]
    assert contents(tmp_path) == before


GONE = {"started": -100.0}  # another process once had this one's pid


@pytest.mark.parametrize(
    ("writer", "sweep_writer", "expected"),
    [
        (GONE, None, "killed"),
        (GONE | {"host": "another host"}, None, "running"),
        (GONE | {"pid_space": "another container"}, None, "running"),
        (None, None, "running"),  # as release 0.1.0 stored it
        (GONE, {}, "running"),  # a trial that its sweep has paused, or will retry
        (GONE, {"host": "another host"}, "running"),
        ({"host": "another host"}, GONE, "killed"),
        ({}, GONE, "running"),
    ],
)
def test_a_run_is_killed_only_where_that_is_known(tmp_path, writer, sweep_writer, expected):
    run = write_run(tmp_path / "run", [{}], status="running")
    changes = {"writer": writer, "sweep_writer": sweep_writer}
    run.update(**{key: None if change is None else this_writer() | change for key, change in changes.items()})
    assert status(run.path) == expected


def test_a_run_last_written_before_its_machine_restarted_is_killed(tmp_path):
    run = write_run(tmp_path / "run", [{}], status="running")
    run.update(writer=this_writer() | {"pid_space": "an earlier boot"})
    for file in run.path.iterdir():
        os.utime(file, (0, psutil.boot_time() - 60))
    assert status(run.path) == "killed"
