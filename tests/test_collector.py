"""Start-up and exit skip the garbage collector, and lose nothing by it."""

import gc
import gzip
import subprocess
import sys
import weakref

import pytest

from runsleuth.collector import collector_paused

# `holder` is in a cycle, so only a collection frees what it holds.
PROGRAM = """import atexit, gc, os
from runsleuth.collector import exit_without_collecting
frozen = gc.get_freeze_count()
atexit.register(lambda: print(gc.get_freeze_count() > frozen))
exit_without_collecting()
def save(open=open):
    with open("kept", "w") as file:
        file.write("all")
class Saver:
    def __del__(self, save=save):
        save()
def saving(save=save):
    try:
        yield
    finally:
        save()
def holder(): ...
{}
"""


@pytest.mark.parametrize(
    ("code", "is_quick"),
    [
        ("save(); holder.file = open('kept')", True),
        ("log = open('kept', 'w'); log.write('all')", False),
        ("holder.saver = Saver()", False),
        ("holder.steps = saving(); next(holder.steps)", False),
        ("os.write(os.open('kept', os.O_WRONLY | os.O_CREAT), b'all')", False),
    ],
)
def test_the_exit_is_quick_only_if_nothing_is_left_to_finish(tmp_path, code, is_quick):
    done = subprocess.run([sys.executable, "-c", PROGRAM.format(code)], cwd=tmp_path, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == (f"{is_quick}\n", "")
    assert (tmp_path / "kept").read_text() == "all"


def test_garbage_of_a_paused_import_is_still_collected(monkeypatch):
    with collector_paused():
        assert not gc.isenabled()
        monkeypatch.setitem(sys.modules, "just_imported", sys)
        garbage = weakref.ref(type("InACycle", (), {}))
    assert gc.isenabled()
    gc.collect()
    assert garbage() is None


LOGGING_ENV = """import gzip
from gymnasium.envs.classic_control import CartPoleEnv
LOG = gzip.open("log.gz", "wt")
LOG.write("all")
"""


def test_a_compressed_file_that_an_envs_module_leaves_open_is_finished(tmp_path):
    (tmp_path / "logs.py").write_text(LOGGING_ENV)
    command = ["runsleuth", "evaluate", "random", "--episodes", "1", "--set", "env.id=./logs.py:CartPoleEnv"]
    subprocess.run([sys.executable, "-m", *command], cwd=tmp_path, capture_output=True, check=True)
    assert gzip.decompress((tmp_path / "log.gz").read_bytes()) == b"all"
