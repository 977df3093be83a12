import resource
import shutil
from pathlib import Path

import pytest

from made_up_runs import checkpoint_of, contents, row_of, write_run
from runsleuth.errors import InputError
from runsleuth.runs.checkpoint import checkpoints_in, save_checkpoint
from runsleuth.runs.folder import RunFolder
from runsleuth.runs.resume_point import resume_point

RELEASED_RUN = Path(__file__).parents[1] / "fixtures" / "run-format-1"


def cut(path, size):
    path.write_bytes(path.read_bytes()[:size])


def replace_line(path, number, text):
    lines = path.read_text().splitlines(keepends=True)
    lines[number - 1] = text
    path.write_text("".join(lines))


@pytest.fixture
def run(tmp_path):
    run = write_run(tmp_path / "run", [{}] * 6, status="interrupted")
    for iteration in (2, 6):
        save_checkpoint(run.path, checkpoint_of(iteration))
    return run


def test_a_sound_run_goes_on_from_its_latest_checkpoint_without_a_word(run):
    assert resume_point(run, pytest.fail).progress["iteration"] == 6
    before = contents(run.path)
    assert len(run.keep_results_until(6)) == 6
    assert contents(run.path) == before


DAMAGE_TO_THE_LATEST = {
    "cut tensors": lambda run: cut(run / "checkpoints/000006/tensors.safetensors", 100),
    "no tensors": lambda run: (run / "checkpoints/000006/tensors.safetensors").unlink(),
    "empty state": lambda run: cut(run / "checkpoints/000006/checkpoint.json", 0),
    "no state": lambda run: (run / "checkpoints/000006/checkpoint.json").unlink(),
    "cut results": lambda run: cut(run / "results.jsonl", -30),
    "zeroed row": lambda run: replace_line(run / "results.jsonl", 4, "\0\0\0\n"),
    "lost row": lambda run: replace_line(run / "results.jsonl", 3, ""),
}


@pytest.mark.parametrize("damage", DAMAGE_TO_THE_LATEST)
def test_it_falls_back_and_says_so_and_what_is_dropped_is_kept(run, damage):
    DAMAGE_TO_THE_LATEST[damage](run.path)
    before = contents(run.path)
    latest = contents(run.path / "checkpoints/000006")
    said = []
    assert resume_point(run, said.append).progress["iteration"] == 2
    [warning] = said
    assert "Falling back to the checkpoint of iteration 2" in warning
    assert contents(run.path) == before

    assert run.keep_results_until(2) == [row_of(1), row_of(2)] == run.results()
    assert [folder.name for folder in run.checkpoint_folders()] == ["000002"]
    assert contents(run.path / "dropped/1/000006") == latest
    assert run.whole_lines() + (run.path / "dropped/1/results.jsonl").read_bytes() == before[Path("results.jsonl")]


def test_a_finished_run_that_has_lost_its_last_checkpoint_says_so(run):
    run.update(status="finished")
    shutil.rmtree(run.path / "checkpoints/000006")
    said = []
    resume_point(run, said.append)
    assert "last iteration, 6, is gone" in said[0]


DAMAGE_TO_ALL = {
    "no checkpoints": lambda run: shutil.rmtree(run / "checkpoints"),
    "emptied checkpoints": lambda run: [shutil.rmtree(folder) for folder in checkpoints_in(run)],
    "all cut": lambda run: [cut(folder / "tensors.safetensors", 9) for folder in checkpoints_in(run)],
    "no results": lambda run: (run / "results.jsonl").unlink(),
    "first row": lambda run: replace_line(run / "results.jsonl", 1, "[]\n"),
}


@pytest.mark.parametrize("damage", DAMAGE_TO_ALL)
@pytest.mark.parametrize("released", [False, True])
def test_with_no_usable_checkpoint_it_is_refused(run, tmp_path, damage, released):
    if released:
        run = RunFolder(shutil.copytree(RELEASED_RUN, tmp_path / "released"))
    DAMAGE_TO_ALL[damage](run.path)
    with pytest.raises(InputError, match="no checkpoint to go on from"):
        resume_point(run, pytest.fail)


def test_a_checkpoint_of_a_later_release_is_not_passed_over(run):
    (run.path / "checkpoints/000006/checkpoint.json").write_text('{"format_version": 2}')
    with pytest.raises(InputError, match="Upgrade runsleuth"):
        resume_point(run, pytest.fail)


@pytest.mark.parametrize("status", ["running", "pending", "failed"])
def test_a_released_run_starts_again_only_if_it_ended_before_its_first_checkpoint(tmp_path, status):
    run = RunFolder(shutil.copytree(RELEASED_RUN, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints")))
    run.update(status=status)
    rows = run.whole_lines()
    said = []
    assert resume_point(run, said.append) is None  # killed between the tenth row and its checkpoint
    assert "starts again" in said[0]
    run.append(row_of(11))
    with pytest.raises(InputError, match="its checkpoints are gone"):
        resume_point(run, pytest.fail)

    for attempt in ("1", "2"):
        (run.path / "results.jsonl").write_bytes(rows)
        assert run.keep_results_until(0) == []
        assert (run.path / "dropped" / attempt / "results.jsonl").read_bytes() == rows


def test_a_first_checkpoint_whose_upload_was_cut_off_counts_as_none(tmp_path):
    run = write_run(tmp_path / "run", [{}] * 2, status="running")
    (run.path / "checkpoints/000002").mkdir(parents=True)
    (run.path / "checkpoints/000002/tensors.safetensors").touch()
    assert resume_point(run, lambda _: None) is None


def test_a_checkpoint_of_iteration_0_needs_no_rows(tmp_path):
    run = write_run(tmp_path / "run", [], status="interrupted")
    save_checkpoint(run.path, checkpoint_of(0))
    assert resume_point(run, pytest.fail).progress["iteration"] == 0
    assert run.keep_results_until(0) == []
    assert len(checkpoints_in(run.path)) == 1


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("columns", [1, 900])
def test_the_last_row_is_replaced_in_place(tmp_path, rows, columns):
    wide = {f"column {number}": number for number in range(columns)}
    run = write_run(tmp_path / "run", [wide] * rows)
    before = run.results()
    inode = (run.path / "results.jsonl").stat().st_ino
    run.replace_last(before[-1] | {"eval/score": float("nan")})
    run.append(row_of(rows + 1))
    assert run.results() == [*before[:-1], before[-1] | {"eval/score": None}, row_of(rows + 1)]
    assert (run.path / "results.jsonl").stat().st_ino == inode


def test_a_row_that_does_not_fit_on_the_disk_leaves_the_old_one(run):
    before = contents(run.path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(run.whole_lines()) + 5, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            run.replace_last(row_of(6) | {"eval/episode_return": 1.0})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(run.path) == before
