import re

import pytest

from commands import DEBUGGER, write_experiment
from runsleuth.errors import InputError
from runsleuth.experiment.loading import load_experiment
from runsleuth.experiment.opening import checked_plan


def planned(folder, *overrides, **sweep):
    return checked_plan(load_experiment(write_experiment(folder, DEBUGGER, sweep=sweep), overrides))


def test_every_drawn_setting_is_repeated_over_the_seeds_and_stays_in_its_range(tmp_path):
    space = {
        "training.lr": {"loguniform": [1e-6, 1e-2]},
        "training.num_epochs": {"uniform": [1, 9]},
        "training.gamma": {"uniform": [0, 1]},
        "model.hidden": {"grid": [[4], [4, 4]]},
    }
    trials, experiments = planned(tmp_path, seeds=[3, 4], samples=25, space=space)
    assert [trial.values for trial in trials[:50]] == [trial.values for trial in trials[50:]]
    assert [experiment.seed for experiment in experiments] == [3] * 50 + [4] * 50
    rates = sorted(experiment.training.lr for experiment in experiments)
    assert 1e-6 <= rates[0] < 1e-5 < rates[50] < 1e-3 < rates[-1] <= 1e-2
    assert len({experiment.training.gamma for experiment in experiments}) > 20
    assert planned(tmp_path, seeds=[3], samples=30, space=space)[0][:50] == trials[:50]


def test_a_setting_that_is_drawn_twice_does_not_pass_for_another_seed(tmp_path):
    assert len(planned(tmp_path, samples=20, space={"adjoint_clip": {"choice": [1, 2]}})[0]) == 2


def test_swept_paths_are_relative_to_the_file_and_set_reaches_into_the_space(tmp_path):
    space = {"env.config.bank": {"grid": ["small"]}, "training.lr": {"uniform": [0, 1]}}
    [trial], _ = planned(tmp_path, "sweep.space.training.lr.grid=[0.5]", space=space)
    assert trial.values == {"env.config.bank": str(tmp_path / "small"), "training.lr": 0.5}


@pytest.mark.parametrize(
    ("sweep", "message"),
    [
        ({"space": {"training.lrr": {"grid": [1]}}}, 'Did you mean "lr"?'),
        ({"space": {"training.lr": {"gird": [1]}}}, 'Did you mean "grid"?'),
        ({"space": {"training.lr": [1, 2]}}, "must be like {grid:"),
        ({"space": {"training.lr": {"grid": []}}}, "must not be empty"),
        ({"space": {"training.lr": {"uniform": [1]}}}, "must be like {grid:"),
        ({"space": {"training.lr": {"loguniform": [0, 1]}}}, "above 0"),
        ({"space": {"training.gamma": {"grid": [0.5, 2]}}}, '"training.gamma" must be less than'),
        ({"space": {"training.gamma": {"uniform": [0.5, 1.001]}}}, "not 1.001"),
        ({"space": {"training": {"lr": {"grid": [1]}}}}, 'as in "training.lr: {grid'),
        ({"metric": "eval/retrun"}, "must be one of eval/episode_return,"),
        ({"space": {"seed": {"grid": [1]}}}, "under sweep.seeds"),
        ({"space": {"evaluation.env.split": {"grid": ["train"]}}}, "judged the same way"),
        ({"metric": "episode_return"}, 'Did you mean "eval/episode_return"?'),
        ({"seeds": [1, 1]}, "a seed twice"),
        ({"samples": 10**9}, "the most is 10,000"),
    ],
)
def test_a_mistake_in_the_sweep_is_named(tmp_path, sweep, message):
    with pytest.raises(InputError, match=re.escape(message)):
        planned(tmp_path, **sweep)
