import shutil
import subprocess
import sys

import pytest

from runsleuth.analysis import load
from runsleuth.errors import InputError


def test_a_run_has_the_promised_columns(trained_run):
    frame = load(trained_run[0])
    assert frame.iteration.tolist() == [1, 2, 3, 4, 5, 6]
    assert (set(frame.trial), set(frame.seed), set(frame.status)) == ({"short run"}, {0}, {"finished"})
    assert frame.phase.nunique() == 3
    assert frame.env_steps.is_monotonic_increasing
    assert frame.seconds.is_monotonic_increasing
    components = frame.filter(regex="^reward_components/")
    assert components.shape[1] == 7
    assert components.sum(axis=1).tolist() == pytest.approx(frame.episode_return.tolist(), abs=1e-5)
    assert frame.filter(like="action_adjoint_").notna().to_numpy().sum() == 4 * 6
    assert frame["eval/diagnosis_accuracy"].notna().tolist() == [False, False, True] * 2
    assert frame.groupby(["config/model.hidden", "config/stop.iterations"]).ngroups == 1


def test_several_runs_with_one_name_stay_apart_and_a_half_written_line_is_left_out(trained_run, tmp_path):
    copy = shutil.copytree(trained_run[0], tmp_path / "deep" / "short run")
    with (copy / "results.jsonl").open("a") as results:
        results.write('{"iteration": 7, "env_st')
    assert load(trained_run[0], tmp_path).groupby("trial").size().tolist() == [6, 6]


def test_it_needs_neither_ray_nor_torch(trained_run):
    script = "import sys; sys.modules.update(ray=None, torch=None); from runsleuth.analysis import load"
    script += "; print(len(load(sys.argv[1])))"
    assert (
        subprocess.run([sys.executable, "-c", script, trained_run[0]], capture_output=True, text=True).stdout == "6\n"
    )


def test_a_run_that_ended_with_no_results_is_an_empty_frame_and_a_warning(trained_run, tmp_path):
    shutil.copy(trained_run[0] / "run.json", tmp_path)
    (tmp_path / "results.jsonl").touch()
    with pytest.warns(UserWarning, match="has no rows"):
        assert load(tmp_path).episode_return.empty


def test_other_folders_and_newer_formats_are_refused(tmp_path):
    with pytest.raises(InputError, match="holds no run"):
        load(tmp_path)
    (tmp_path / "run.json").write_text('{"format_version": 99}')
    with pytest.raises(InputError, match="format version 99"):
        load(tmp_path)
