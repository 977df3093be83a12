"""Whatever a script does to files, it sees its own changes and the user sees none."""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import psutil
import pytest

from commands import wait_for
from debugger.diagnose.machines import MACHINES, TEAM, USER
from runsleuth.debugger.diagnose.sandbox.places import MOST_COPIED_BYTES

OVERLAID = ["root", "user", "root that may not mount"]
RUN_SCRIPT = """
import dataclasses, json, sys
from runsleuth.debugger.diagnose.script_run import run_script
print(json.dumps(dataclasses.asdict(run_script(sys.argv[1:], 10, 120))))
"""
OVERWRITTEN = """
model.pt model.ts model.pt2 model.safetensors best linked original weights replaced packed archive array.npy mapped
train.log cut removed redirected above beside moved/file logs/first stale/inner/file cache/0 runs/v1/model.pt
runs/v1/old.pt out/checkpoint-1/model.safetensors out/checkpoint-4/tokenizer.json
"""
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


class Disk:
    """A user's folders on one of the machines. Every run checks that they are left as they were."""

    def __init__(self, root, machine):
        self.root = root
        self.machine = machine
        self.project = root / "a, b: c\\d" / "project"
        self.environment = os.environ | {"HOME": str(root / "home"), "TMPDIR": str(root / "t"), "OMP_NUM_THREADS": "1"}
        for variable in ("XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "TORCH_HOME", "TORCHINDUCTOR_CACHE_DIR"):
            self.environment.pop(variable, None)
        for folder in (self.project, root / "home", root / "t"):
            folder.mkdir(parents=True)
        machine.hand_over(root)

    def fill(self, *names):
        for name in names:
            (self.project / name).parent.mkdir(parents=True, exist_ok=True)
            (self.project / name).write_text("precious")
        self.machine.hand_over(self.root)

    def contents(self):
        def state(path):
            status = path.lstat()
            content = path.read_bytes() if path.is_file() and status.st_size < 2**20 else status.st_size
            return status.st_mode, status.st_gid, status.st_mtime_ns, content

        return {path: state(path) for path in self.root.rglob("*") if path != self.root / "t"}

    def python(self, *arguments, mounts=""):
        if self.machine.lacks(mounts):
            pytest.skip(self.machine.lacks(mounts))
        before = self.contents()
        command = self.machine.command(*arguments, mounts=mounts)
        done = subprocess.run(command, cwd=self.project, env=self.environment, capture_output=True, text=True)
        assert self.contents() == before
        assert str(self.root) not in Path("/proc/self/mountinfo").read_text()
        return done

    def run(self, code, *arguments, mounts="", ending="finished"):
        done = self.python("-c", RUN_SCRIPT, "-c", textwrap.dedent(code), *arguments, mounts=mounts)
        assert done.returncode == 0, done.stderr
        *printed, result = done.stdout.splitlines()
        run = json.loads(result) | {"printed": printed}
        assert (run["ending"], run["isolation"]["mode"]) == (ending, self.machine.mode), (done.stderr, run)
        return run


@pytest.fixture
def disk(request):
    machine = MACHINES[request.param]
    if machine.lacks():
        pytest.skip(machine.lacks())
    with tempfile.TemporaryDirectory() as folder:  # pytest's own are closed to other users
        yield Disk(Path(folder).resolve(), machine)


def on(*names):
    return pytest.mark.parametrize("disk", names, indirect=True)


@pytest.mark.slow
@on("root", "user", "container")
def test_a_script_saves_in_27_ways_and_reads_them_back_and_no_file_changes(disk):
    shutil.copy(Path(__file__).with_name("saving_script.py"), disk.project / "train.py")
    (disk.project / "latest").symlink_to("best")
    (disk.project / "absolute").symlink_to(disk.project / "linked")
    disk.fill(*OVERWRITTEN.split())
    done = disk.python("-m", "runsleuth", "diagnose", "--json", disk.project / "train.py")
    assert done.returncode == 0, done.stderr
    assert f"saved in 27 ways as user {disk.project.stat().st_uid}" in done.stderr
    result = json.loads(done.stdout)
    assert (result["isolation"], result["ending"], result["steps"]) == (disk.machine.mode, "finished", 4)
    assert done.stderr.count(f"Isolation: {disk.machine.mode}") == 1


@on("root", "user", "container", "old container")
def test_random_file_chores_look_to_the_script_as_they_would_on_the_real_disk(disk, tmp_path):
    disk.fill("a/a", "a/b/a", "a/saved", "b")
    real = shutil.copytree(disk.project, tmp_path / "real")
    expected = subprocess.check_output([sys.executable, "-c", textwrap.dedent(CHORES)], cwd=real, text=True)
    assert disk.run(CHORES)["printed"] == expected.splitlines()


@on(*OVERLAID)
def test_writes_far_from_the_project_are_overlaid_too(disk):
    disk.fill("../sibling", "../../home/.cache/mine/model", "../../t/kept")
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as shared:
        Path(shared.name).write_text("precious")
        os.chown(shared.name, disk.project.stat().st_uid, disk.project.stat().st_gid)
        fresh = [f"{folder}/{disk.root.name}.new" for folder in ("/tmp", "/var/tmp", "/dev/shm")]
        code = """
            import os, pathlib, sys
            for name in ["../sibling", "~/.cache/mine/model", os.environ["TMPDIR"] + "/kept", *sys.argv[1:]]:
                path = pathlib.Path(name).expanduser()
                with path.open("a") as file:
                    file.write("!")
                print(path.read_text())
        """
        assert disk.run(code, shared.name, *fresh)["printed"] == ["precious!"] * 4 + ["!"] * 3
        assert Path(shared.name).read_text() == "precious"
    assert not any(map(os.path.exists, fresh))


@on(*OVERLAID, "container")
def test_mounts_inside_the_project_are_covered(disk):
    disk.fill("data set/hidden", "config", "results/old", "top", "../volume/inner/x", "../deeper/file", "../single")
    mounts = """
        mount --bind ../volume "data set"
        mount --bind ../deeper "data set/inner"
        mount --bind ../single config
    """
    code = """
        import os, pathlib, shutil
        for name in ("data set/inner/file", "config", "top", "results/old"):
            with open(name, "a") as file:
                file.write("!")
            print(pathlib.Path(name).read_text())
        pathlib.Path("data set/new").touch()
        os.replace("top", "results/top")
        shutil.rmtree("results")
        print(sorted(os.listdir()), sorted(os.listdir("data set")))
    """
    assert disk.run(code, mounts=mounts)["printed"] == ["precious!"] * 4 + ["['config', 'data set'] ['inner', 'new']"]


def two_overlays_on(target):
    """The kernel stacks no third overlay on these two."""
    return f"""
        mount -t tmpfs none ../layers
        (cd ../layers; mkdir first u1 w1 u2 w2; chmod 777 u2)
        mount -t overlay none -o lowerdir=../base,upperdir=../layers/u1,workdir=../layers/w1 ../layers/first
        mount -t overlay none -o lowerdir=../layers/first,upperdir=../layers/u2,workdir=../layers/w2 {target}
    """


@on("root", "user")
def test_what_cannot_be_overlaid_is_read_only_and_the_refusal_is_ours(disk):
    disk.fill("stacked/hidden", "../base/file", "../layers/hidden")
    code = "print(open('stacked/file').read()); open('stacked/file', 'w')"
    run = disk.run(code, mounts=two_overlays_on("stacked"), ending="blocked")
    assert run["printed"] == ["precious"]
    assert str(disk.project / "stacked") in run["isolation"]["read_only"]
    assert run["blocked_by"] == f"it refused a write to {disk.project / 'stacked/file'}"


@on("root")
def test_a_project_that_cannot_be_overlaid_is_copied(disk):
    disk.fill("../base/runs/file", "../layers/hidden")
    code = "open('runs/file', 'a').write('!'); print(open('runs/file').read())"
    assert disk.run(code, mounts=two_overlays_on("."))["printed"] == ["precious!"]


@on("root", "user")
def test_a_temporary_folder_that_cannot_hold_an_overlay_is_no_obstacle(disk):
    disk.fill("model", "../lower/x")
    mounts = f"""
        mount -t tmpfs none ../lower
        mkdir ../lower/l ../lower/w
        mkdir -m 777 ../lower/u
        mount -t overlay none -o lowerdir=../lower/l,upperdir=../lower/u,workdir=../lower/w {disk.root}/t
    """
    assert disk.run("open('model', 'w').write('new'); print(open('model').read())", mounts=mounts)["printed"] == ["new"]


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
@on("user")
def test_a_teams_files_can_be_changed_and_a_strangers_cannot(disk):
    disk.fill("team/run/model", "team/run/old", "team/huge", "strangers/file", "strangers/mine/model")
    os.truncate(disk.project / "team/huge", MOST_COPIED_BYTES + 1)
    for name in ("team", "team/run", "team/run/model", "team/run/old", "team/huge"):
        os.chown(disk.project / name, USER + 7, TEAM)
        os.chmod(disk.project / name, 0o2775 if (disk.project / name).is_dir() else 0o664)
    for name in ("strangers", "strangers/file"):
        os.chown(disk.project / name, 0, 0)
    code = """
        import os
        for name in ("team/run/model", "team/run/new", "strangers/mine/model"):
            open(name, "a").write("!")
            print(open(name).read())
        os.remove("team/run/old")
    """
    assert disk.run(code)["printed"] == ["precious!", "!", "precious!"]
    assert "team/huge" in disk.run("open('team/huge', 'a')", ending="blocked")["blocked_by"]
    disk.run("open('strangers/new', 'w')", ending="crashed")  # as it would under plain Python


@on(*OVERLAID, "container", "old container")
def test_devices_shared_memory_and_sockets_work(disk):
    code = """
        import multiprocessing, os, socket, sys, tempfile
        from multiprocessing import shared_memory
        open("/dev/null", "w").write("x")
        os.openpty()
        multiprocessing.Lock()
        shared_memory.SharedMemory(create=True, size=8).unlink()
        with socket.socket(socket.AF_UNIX) as server:
            server.bind(tempfile.mktemp())
            server.listen()
            socket.socket(socket.AF_UNIX).connect(server.getsockname())
        with socket.socket(socket.AF_UNIX) as client:
            client.connect(sys.argv[1])
            client.send(b"hello")
    """
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(str(disk.root / "socket"))
        server.listen()
        disk.machine.hand_over(disk.root)
        disk.run(code, disk.root / "socket")
        assert server.accept()[0].recv(5) == b"hello"


@on("root", "user", "container")
def test_a_downloaded_model_stays_in_its_cache(disk):
    disk.fill("../../home/.cache/huggingface/hub/old")
    code = "import os, shutil; os.chdir(os.path.expanduser('~/.cache/huggingface/hub')); shutil.copy('old', 'new')"
    command = disk.machine.command("-c", RUN_SCRIPT, "-c", code)
    run = json.loads(subprocess.check_output(command, cwd=disk.project, env=disk.environment))
    cache = disk.root / "home/.cache/huggingface/hub"
    assert ((cache / "new").read_text(), run["isolation"]["caches"]) == ("precious", [str(cache)])


PYTHON_WRITES = {
    "open": "open(target, 'w')",
    "remove": "os.remove(target)",
    "rename": "os.rename(target, 'taken')",
    "tree": "shutil.rmtree(os.path.dirname(target))",
    "mode": "os.chmod(target, 0)",
    "symbolic link": "os.symlink(target, 'link'); open('link', 'w')",
    "hard link": "os.link(target, 'link'); open('link', 'w')",
    "caught": "with contextlib.suppress(OSError): open(target, 'w')\nsys.exit(1)",
    "missed": "with contextlib.suppress(OSError): open(target + '2', 'w')\nopen(target + '2')",
    "sqlite": "sqlite3.connect(target + '.db').execute('create table runs(loss)')",
}
NATIVE_WRITES = {
    "program": "subprocess.run(['rm', target], check=True)",
    "shell": "subprocess.run(f'echo > {target}', shell=True, check=True)",
    "sibling": "subprocess.run(['cp', '/dev/null', '../sibling'], check=True)",
    "tokenizer": "import tokenizers; tokenizers.Tokenizer(tokenizers.models.BPE()).save(target)",
}


@pytest.mark.parametrize(
    ("disk", "write"),
    [
        *(("container", name) for name in PYTHON_WRITES | NATIVE_WRITES),
        *(("old container", name) for name in PYTHON_WRITES),
        ("user in a container", "program"),
    ],
    indirect=["disk"],
)
def test_the_weaker_mode_refuses_a_write_outside_its_copy_and_owns_up_to_it(disk, write):
    disk.fill("../../home/runs/model", "../sibling")
    opening = "import contextlib, os, shutil, sqlite3, subprocess, sys; target = sys.argv[1]\n"
    run = disk.run(opening + (PYTHON_WRITES | NATIVE_WRITES)[write], disk.root / "home/runs/model", ending="blocked")
    assert "refused" in run["blocked_by"]


@on("root", "user", "container", "old container")
def test_a_scripts_own_error_is_still_a_crash_even_after_a_refusal_that_it_shrugged_off(disk):
    code = """
        import contextlib, os
        with contextlib.suppress(OSError):
            os.mkdir(os.path.expanduser("~/.config"))
        open("absent")
    """
    run = disk.run(code, ending="crashed")
    assert (run["blocked_by"], run["maybe_blocked"]) == (None, False)


@on("container")
def test_a_failure_that_may_hide_a_refusal_is_not_called_a_crash(disk):
    disk.fill("../sibling")
    (disk.project / "train.py").write_text("import os; assert os.system('echo > ../sibling') == 0")
    done = disk.python("-m", "runsleuth", "diagnose", "train.py")
    assert (done.returncode, "that was runsleuth's weaker mode" in done.stderr) == (1, True)
    assert "crashed" not in done.stderr


@on("container", "old container")
def test_the_weaker_mode_finds_a_cache_in_the_project_and_starts_the_cold_ones(disk):
    disk.fill("models/hub/old")
    disk.environment |= {"HF_HOME": str(disk.project / "models"), "TORCHINDUCTOR_CACHE_DIR": str(disk.root / "cold")}
    code = """
        import os
        print(open(os.environ["HF_HOME"] + "/hub/old").read())
        for name in ("HF_HOME", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "XDG_CACHE_HOME"):
            os.makedirs(os.environ[name] + "/hub/new")
    """
    assert disk.run(code)["printed"] == ["precious"]


@on("old container")
def test_a_refused_save_is_explained_after_the_diagnosis_of_what_came_before(disk):
    disk.fill("model.pt")
    (disk.project / "train.py").write_text(
        textwrap.dedent(f"""\
            import torch
            model = torch.nn.Linear(2, 1)
            for _ in range(3):
                model(torch.ones(4, 2)).sum().backward()
            torch.save(model, {str(disk.project / "model.pt")!r})
        """)
    )
    done = disk.python("-m", "runsleuth", "diagnose", "--json", "train.py")
    result = json.loads(done.stdout)
    assert (done.returncode, result["ending"], result["isolation"], result["steps"]) == (1, "blocked", "python", 3)
    assert {finding["file"] for finding in result["findings"]} == {str(disk.project / "train.py")}
    assert f"sandbox stopped the script: it refused a write to {disk.project / 'model.pt'}" in done.stderr
    assert "ANY FILE that native code" in done.stderr
    assert "crashed" not in done.stderr


@on("old container")
def test_with_no_fence_no_link_leads_out_of_the_copy(disk):
    disk.fill("../../home/runs/model", "../sibling")
    (disk.project / "runs").symlink_to(disk.root / "home/runs")
    run = disk.run("import os; os.system('cat runs/model; echo; rm runs/model; echo new > ../sibling')")
    assert run["printed"] == ["precious"]
    assert "lacks" in disk.run("open('../sibling')", ending="blocked")["blocked_by"]


@on("container", "old container")
def test_a_file_too_large_to_copy_is_readable_behind_a_fence_and_stops_the_run_without_one(disk):
    disk.fill("huge")
    os.truncate(disk.project / "huge", MOST_COPIED_BYTES + 1)
    code = "print(open('huge').read(8)); open('huge', 'w')"
    if disk.machine.landlock:
        assert disk.run(code, ending="blocked")["printed"] == ["precious"]
    else:
        done = disk.python("-c", RUN_SCRIPT, "-c", code)
        assert (done.stdout, "could not start the script" in done.stderr) == ("", True)


@on("root", "user", "container")
def test_a_killed_command_leaves_no_process_and_no_scratch_file(disk):
    code = """
        import os, subprocess, time
        os.makedirs("closed/inner")
        os.chmod("closed", 0)
        orphan = subprocess.check_output("setsid sleep 600 >/dev/null & echo $!", shell=True, env={}, text=True)
        print(os.getpid(), os.getppid(), orphan.strip())
        time.sleep(600)
    """
    command = disk.machine.command("-c", RUN_SCRIPT, "-c", textwrap.dedent(code))
    with subprocess.Popen(command, cwd=disk.project, env=disk.environment, stdout=subprocess.PIPE) as process:
        started = [psutil.Process(int(pid)) for pid in process.stdout.readline().split()]
        process.kill()
    wait_for(lambda: not any(map(is_alive, started)), 60)
    assert (len(started), os.listdir(disk.root / "t")) == (3, [])


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
