"""Whatever a script does to files, it sees its own changes and the user sees none."""

import subprocess
import sys
import textwrap

from runsleuth.diagnose.running import run_script

CHORES = """
    import glob, os, pathlib, random, shutil, sys, tempfile
    rng = random.Random(0)
    def place():
        return os.path.join(*rng.choices(["a", "b"], k=rng.randint(1, 3)))
    def write(mode):
        with open(place(), mode) as file:
            file.write(str(rng.random()))
    def atomically():
        with tempfile.NamedTemporaryFile("w", dir="a", delete=False) as file:
            file.write("new")
        try:
            os.replace(file.name, "a/saved")
        finally:
            pathlib.Path(file.name).unlink(missing_ok=True)
    def move():
        source, target = place(), place() + "x"
        if os.path.exists(source) and not os.path.exists(target) and not target.startswith(source + "/"):
            os.rename(source, target)
    chores = [lambda: write("w"), lambda: write("a"), lambda: write("x"), lambda: os.remove(place()), atomically, move]
    chores += [lambda: os.makedirs(place()), lambda: os.rmdir(place()), lambda: pathlib.Path(place()).touch()]
    chores += [lambda: shutil.rmtree(place()), lambda: shutil.copy2(place(), "copy"), lambda: os.mkdir(place())]
    for _ in range(300):
        try:
            outcome = bool(rng.choice(chores)())
        except OSError:
            outcome = "refused"
        paths = sorted(pathlib.Path().rglob("*"))
        print(outcome, [(str(path), path.is_dir() or path.read_text()) for path in paths], sorted(glob.glob("*/*")))
"""


def populated(folder):
    (folder / "a" / "b").mkdir(parents=True)
    for name in ("a/a", "a/b/a", "a/saved", "b"):
        (folder / name).write_text(name)
    return folder


def contents(folder):
    return {path: path.is_dir() or (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*")}


def test_random_file_chores_look_to_the_script_as_they_would_on_the_real_disk(tmp_path, monkeypatch, capfd):
    arguments = ["-c", textwrap.dedent(CHORES)]
    expected = subprocess.check_output([sys.executable, *arguments], cwd=populated(tmp_path / "real"), text=True)
    monkeypatch.chdir(guarded := populated(tmp_path / "guarded"))
    before = contents(guarded)
    assert run_script(arguments, 10, 60).ending == "finished", capfd.readouterr().err
    assert capfd.readouterr().out.splitlines() == expected.splitlines()
    assert contents(guarded) == before
