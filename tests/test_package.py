"""The package as users get it."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest

from commands import ROOT


def modules_after(code):
    script = f"import sys; {code}; print(*sys.modules)"
    return set(
        subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    )


@pytest.mark.parametrize("module", ["runsleuth", "runsleuth.cli"])
def test_importing_it_imports_nothing_heavy(module):
    assert not {"numpy", "torch", "ray", "pandas", "pyarrow", "gymnasium"} & modules_after(f"import {module}")


@pytest.mark.slow
def test_a_call_imports_only_what_it_needs(tmp_path):
    experiment = {"env": {"id": "CartPole-v1"}, "stop": {"iterations": 1}, "evaluation": {"episodes": 1}}
    run = str(tmp_path / "run")
    assert "torch._dynamo" not in modules_after(f"import runsleuth; runsleuth.train({experiment}, {run!r})")
    export = f"from runsleuth.launch.export import export_onnx; export_onnx({run!r}, {run + '.onnx'!r})"
    played = modules_after(f"import runsleuth; runsleuth.evaluate({run!r}); {export}")
    assert not {"torch", "ray", "pandas", "scipy"} & played
    assert not {"torch", "ray.rllib"} & modules_after("import runsleuth.launch.sweep.tuner")


def test_the_clip_imports_no_other_part():
    assert {name for name in modules_after("import runsleuth.adjoint") if "runsleuth" in name} == {
        "runsleuth",
        "runsleuth.adjoint",
        "runsleuth.collector",  # which the package imports
    }


def call(*command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def as_wheel(folder):
    call(sys.executable, "-m", "build", "--outdir", folder, ROOT)  # by way of the source distribution
    return next(folder.glob("*.whl"))


def as_git_url(folder):
    shutil.copytree(ROOT / "platform", folder / "platform")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], [*identity, "commit", "-m", "Snapshot"]):
        call("git", *arguments, cwd=folder)
    return f"git+{folder.as_uri()}"


@pytest.mark.slow
@pytest.mark.parametrize("packaged", [as_wheel, as_git_url])
def test_an_installed_copy_trains_outside_the_checkout(packaged, tmp_path):
    environment = tmp_path / "venv"
    venv.create(environment)
    python = environment / "bin" / "python"
    call(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", packaged(tmp_path / "source"))
    # Borrow the dependencies. That folder's own .pth files are not read, so the checkout stays out.
    [packages] = environment.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    options = {"cwd": tmp_path, "env": {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}}
    assert str(packages) in call(python, "-c", "import runsleuth; print(runsleuth.__file__)", **options)

    train = [environment / "bin" / "runsleuth", "train", "--set", "stop.iterations=1", "--set", "evaluation.episodes=5"]
    result = json.loads(call(*train, "--json", **options))
    assert (result["run"], result["iterations"]) == (str(tmp_path / "runs" / "quickstart"), 1)
