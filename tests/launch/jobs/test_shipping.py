"""What is packed for a cluster. test_submitting.py sends it to a real one."""

import os
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from zipfile import ZipFile

import pytest
from ray._private import ray_constants
from ray._private.runtime_env.packaging import create_package

from commands import DEBUGGER, ROOT, write_experiment
from runsleuth.cluster.shipped import SETUP_HOOK, shipped_copy
from runsleuth.environments.resolver import make_env
from runsleuth.errors import InputError
from runsleuth.experiment.loader import load_experiment
from runsleuth.launch.jobs import shipment
from runsleuth.launch.jobs.cargo import DRIVER_LIMIT, JOB_LIMIT, MIB, Limit
from runsleuth.launch.jobs.selection import RAYS_DEFAULT_EXCLUDES, Rules
from runsleuth.launch.readiness import _problem_on_this_node
from shipped_projects import env_source, write_files

RUN = (ROOT / "tests" / "fixtures" / "run-format-1" / "run.json").read_text()
SWEEP = (ROOT / "tests" / "fixtures" / "sweep-format-1" / "sweep.json").read_text()
ON_A_NODE = f"""
import pkgutil
import sys
from {make_env.__module__} import make_env
pkgutil.resolve_name("{SETUP_HOOK}")()
print(make_env(sys.argv[1], dict()).unwrapped.pay)
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The experiment's folder, which is also the current one."""
    folder = tmp_path / "machine" / "project"
    folder.mkdir(parents=True)
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return folder


def shipped_from(project, env_id="CartPole-v1", config=None, limit=JOB_LIMIT, **keys):
    """Return the shipped files, by their paths from the project, and what was printed."""
    said = []
    experiment = load_experiment(write_experiment(project, env_id, config, **keys))
    with shipment.packed([experiment], limit, said.append) as runtime_env:
        copy = shipped_copy(Path(runtime_env["py_modules"][0]), project)
        files = [path for path in Path(runtime_env["py_modules"][0], "files").rglob("*") if path.is_file()]
    return {os.path.relpath(path, copy) for path in files} - {"trial.yaml"}, "\n".join(said)


def pay_on_a_node(project, env_id="./shop.py:Shop"):
    """Make the env in a process that has the packages, while the original files are gone."""
    experiment = load_experiment(write_experiment(project, env_id))
    with shipment.packed([experiment], JOB_LIMIT, print) as runtime_env:
        machine = project.parent
        machine.rename(machine.with_name("gone"))
        packages = str(Path(runtime_env["py_modules"][0]).parent)
        command = [sys.executable, "-c", ON_A_NODE, experiment.env.id]
        done = subprocess.run(command, cwd=packages, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return float(done.stdout)


def sparse(path, size):
    with path.open("wb") as file:
        file.truncate(size)


def test_the_folder_goes_without_runs_venvs_dotfiles_and_ignored_files(project):
    wanted = {"notes.txt": "", "levels/run.json": '{"laps": 3}', "runs/plan.txt": "", "env/__init__.py": ""}
    unwanted = {"deep/first/run.json": RUN, "deep/first/x": "", "tuned/sweep.json": SWEEP, "tuned/best.yaml": ""}
    unwanted |= {"hurt/run.json": "{", "hurt/results.jsonl": "", "py311/pyvenv.cfg": "", "conda/conda-meta/x": ""}
    unwanted |= {".env": "", ".git/HEAD": "", ".gitignore": "*.log", "a.log": "", ".rayignore": "big/", "big/x": ""}
    write_files(project, wanted | unwanted | {"secret.key": "", "__pycache__/x.pyc": ""})
    (project / "loop").symlink_to(project.parent)
    (project / "broken").symlink_to("nowhere")
    os.mkfifo(project / "pipe")
    files, said = shipped_from(project, runtime_env={"excludes": ["*.key"]})
    assert files == set(wanted)
    assert said.startswith("Shipping runsleuth and 5 files (")
    for line in ("folders: hurt, tuned, deep/first", "venvs: conda, py311", "gitignore: a.log", ": big, secret.key"):
        assert line in said


def test_the_ignore_rules_and_the_limits_are_rays(project, tmp_path):
    names = ["a.log", "keep.log", "top", "sub/top", "sub/b.tmp", "b.tmp", "data/x", "data/keep", "out/y", "z.bak"]
    rules = {".gitignore": "*.log\n!keep.log\n/top\ndata/\n!data/keep", "sub/.gitignore": "*.tmp", ".rayignore": "out/"}
    write_files(project, dict.fromkeys(names, "") | rules)
    write_files(tmp_path, {"outside/linked": ""})
    (project / "link").symlink_to(tmp_path / "outside")
    create_package(str(project), tmp_path / "rays.zip", include_gitignore=True, excludes=["*.bak"])
    ours = Rules(project, ["*.bak"], tidy=False).select().sizes
    assert {str(path.relative_to(project)) for path in ours} == set(ZipFile(tmp_path / "rays.zip").namelist())
    assert list(RAYS_DEFAULT_EXCLUDES) == ray_constants.get_runtime_env_default_excludes()
    assert JOB_LIMIT.most_bytes == ray_constants.DASHBOARD_CLIENT_MAX_SIZE
    assert DRIVER_LIMIT.most_bytes == ray_constants.GRPC_CPP_MAX_MESSAGE_SIZE


def test_what_the_experiment_names_goes_though_it_is_ignored_or_outside(project):
    write_files(project, {".gitignore": "bank", "bank/cases.parquet": "", "../held/cases.parquet": "", "../other": ""})
    files, _ = shipped_from(project, DEBUGGER, {"bank": "bank"}, evaluation={"env": {"bank": "../held"}})
    assert files == {"bank/cases.parquet", "../held/cases.parquet"}


def test_ignored_and_outside_files_that_the_env_reads_go_and_no_others(project):
    reads = [
        "number('table.txt')",
        "sum(map(number, HERE.glob('*.csv')))",
        "len(glob.glob('pictures/**/*.png', recursive=True))",
        "number('days/' + min(os.listdir('days')))",
        "sqlite3.connect('shop.db').execute('pragma user_version').fetchone()[0]",
        "number(HERE.parent / 'common' / 'rate.txt')",
        "__import__('generated').PAY",
        f"number('{project.parent}/shared/by_absolute_path.txt')",
    ]
    read = ["table.txt", "jan.csv", "pictures/a/1.png", "days/1.day", "days/2.day", "../common/rate.txt"]
    unread = ["other.txt", "days/readme", "../common/other.txt", "../shared/by_absolute_path.txt"]
    write_files(project, dict.fromkeys(read + unread, "1") | {"generated.py": "PAY = 1", ".gitignore": "*"})
    write_files(project, {"shop.py": env_source(" + ".join(reads))})
    with closing(sqlite3.connect("shop.db")) as database:
        database.execute("pragma user_version = 1")
    files, said = shipped_from(project, "./shop.py:Shop")
    assert files == {*read, "shop.db", "generated.py", "shop.py"}
    assert "included because the env reads them: " in said


def test_a_relative_path_starts_from_the_folder_in_which_the_command_ran(project, monkeypatch):
    write_files(project, {"shop.py": env_source("number('pay') + sum(map(number, glob.glob('*.csv')))"), "pay": "100"})
    write_files(project.parent / "desk", {"pay": "7", "jan.csv": "10"})
    monkeypatch.chdir(project.parent / "desk")
    assert pay_on_a_node(project) == 17


def test_a_linked_env_file_finds_what_lies_beside_its_target(project):
    write_files(project.parent / "library", {"shop.py": env_source("number(HERE / 'pay')"), "pay": "7"})
    (project / "shop.py").symlink_to("../library/shop.py")
    assert pay_on_a_node(project) == 7


def test_an_env_in_a_package_that_is_not_installed_brings_the_package_and_its_data(project, monkeypatch):
    files = {"mall/__init__.py": "", "mall/shop.py": env_source("number(HERE.parent / 'pay')"), "pay": "7"}
    write_files(project.parent / "src", files)
    monkeypatch.syspath_prepend(project.parent / "src")
    assert pay_on_a_node(project, "mall.shop:Shop") == 7


@pytest.mark.parametrize(
    ("name", "excludes", "message"),
    [("a.csv", ["*.csv"], r"reads a\.csv, which \.rayignore or"), (".data/a.csv", [], "dotfiles are never shipped")],
)
def test_data_that_the_env_reads_and_that_may_not_go_is_refused(project, name, excludes, message):
    write_files(project, {"shop.py": env_source("sum(map(number, HERE.rglob('*.csv')))"), name: "1"})
    with pytest.raises(InputError, match=message):
        shipped_from(project, "./shop.py:Shop", runtime_env={"excludes": excludes})


def test_a_dotfile_that_the_env_can_do_without_stays_behind_once_it_is_listed(project):
    write_files(project, {"shop.py": env_source("number('.env')"), ".env": "1", ".rayignore": ".env"})
    assert shipped_from(project, "./shop.py:Shop")[0] == {"shop.py"}


def test_of_the_home_folder_only_what_the_env_reads_goes(project, monkeypatch):
    monkeypatch.setenv("HOME", str(project))
    write_files(project, {"shop.py": env_source("number('pay')"), "pay": "1", "diary.txt": "", "photos/1.png": ""})
    write_files(project, {"imported_later.py": ""})
    files, said = shipped_from(project, "./shop.py:Shop")
    assert files == {"shop.py", "imported_later.py", "pay"}
    assert "is not shipped whole" in said


def test_an_env_that_starts_only_on_the_cluster_is_shipped_with_a_warning(project):
    write_files(project, {"shop.py": env_source("number('/only/on/the/nodes')")})
    files, said = shipped_from(project, "./shop.py:Shop")
    assert files == {"shop.py"}
    assert "files that it needs may stay behind: FileNotFoundError" in said


def test_too_large_a_folder_is_refused_by_its_largest_files_unless_the_env_is_not_from_it(project, monkeypatch):
    write_files(project, {"shop.py": env_source("1")})
    sparse(project / "first.bin", 60 * MIB)
    sparse(project / "second.bin", 41 * MIB)
    with pytest.raises(InputError, match=r"takes 100 MiB. The largest are first.bin \(60.0 MiB\), second.bin \(41"):
        shipped_from(project, "./shop.py:Shop")
    with pytest.raises(InputError, match=r"too much to ship: Ray Jobs takes 100 MiB. The largest are first.bin"):
        shipped_from(project, DEBUGGER, {"bank": "."})
    files, said = shipped_from(project)
    assert (files, "too large to ship" in said) == (set(), True)
    monkeypatch.setattr(shipment, "MOST_ENTRIES", 3)
    with pytest.raises(InputError, match="it has more than 3 files"):
        shipped_from(project, "./shop.py:Shop")


def test_a_package_that_is_let_through_fits_once_ray_has_zipped_it(project, tmp_path):
    write_files(project, {f"many/{number:0100}": "x" for number in range(600)})
    experiment = load_experiment(write_experiment(project, DEBUGGER, {"bank": "many"}))
    with shipment.packed([experiment], JOB_LIMIT, print) as runtime_env:
        create_package(runtime_env["py_modules"][0], tmp_path / "all.zip", True, include_parent_dir=True)
    with pytest.raises(InputError, match="too much to ship"):
        shipped_from(project, DEBUGGER, {"bank": "many"}, Limit("It", (tmp_path / "all.zip").stat().st_size - 1))


def test_excludes_apply_to_the_users_own_folders_and_never_to_runsleuth(project):
    write_files(project, {"work/a": "", "work/env/b": "", "work/.keep": "", "lib/c.py": "", "lib/runs/d": ""})
    asked = {"working_dir": "work", "py_modules": ["lib", "s3://bucket/more.zip"], "excludes": ["env", "runs"]}
    experiment = load_experiment(write_experiment(project, "CartPole-v1", runtime_env=asked))
    with shipment.packed([experiment], JOB_LIMIT, print) as runtime_env:
        _, runsleuth, library, remote = runtime_env["py_modules"]
        assert sorted(os.listdir(runtime_env["working_dir"])) == [".keep", "a"]
        assert (Path(library).name, os.listdir(library), remote) == ("lib", ["c.py"], "s3://bucket/more.zip")
        assert "runs" in os.listdir(runsleuth)
        originals = {path.relative_to(shipment.OWN_PACKAGE) for path in shipment.OWN_PACKAGE.rglob("*.py")}
        assert {path.relative_to(runsleuth) for path in Path(runsleuth).rglob("*.py")} == originals
        assert "excludes" not in runtime_env


WRAPPER = """
from pathlib import Path
import gymnasium

def tariff(env):
    rate = float((Path(__file__).parents[1] / "rates" / "rate.txt").read_text())
    return gymnasium.wrappers.TransformReward(env, lambda reward: rate * reward)
"""


@pytest.mark.parametrize("env_id", ["CartPole-v1", DEBUGGER])
def test_a_wrapper_outside_the_folder_goes_with_what_it_reads_whatever_the_env(project, env_id):
    write_files(project.parent, {"lab/tariff.py": WRAPPER, "rates/rate.txt": "2", "rates/other.txt": ""})
    files, _ = shipped_from(project, env={"id": env_id, "wrappers": ["../lab/tariff.py:tariff"]})
    assert files == {"../lab/tariff.py", "../rates/rate.txt"}


def test_a_callback_goes_with_what_it_imports_and_a_node_that_lacks_it_says_so(project):
    hooks = "from lab_tools import LIMIT\nfrom ray.rllib.callbacks.callbacks import RLlibCallback as Hook\n"
    write_files(project.parent, {"lab/hooks.py": hooks, "tools/lab_tools.py": "LIMIT = 1"})
    sys.path.append(str(project.parent / "tools"))
    files, _ = shipped_from(project, DEBUGGER, callbacks=["../lab/hooks.py:Hook"])
    assert files == {"../lab/hooks.py", "../tools/lab_tools.py"}

    experiment = load_experiment(project / "trial.yaml")
    experiment.callbacks[0] = experiment.callbacks[0].model_copy(update={"id": "absent_here:Hook"})
    assert 'the callback "Hook": cannot import "absent_here"' in _problem_on_this_node(experiment, None)
