import re

import pytest

from commands import DEBUGGER, runsleuth, toy, write_experiment
from runsleuth.errors import InputError
from runsleuth.experiment.loader import load_experiment
from runsleuth.launch.preparation import checked_plan
from runsleuth.launch.run_record import record_start
from runsleuth.launch.sweep.plan import check_stored_trials
from runsleuth.runs.folder import RunFolder
from runsleuth.runs.sweeps import SweepRecord, write_sweep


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
        ({"space": {"training": {"grid": [{"lrr": 1}]}}}, 'Did you mean "lr"?'),
        ({"space": {"training": {"grid": [{"lr": 1}]}, "training.lr": {"grid": [2]}}}, 'sets "training.lr" twice'),
        ({"space": {"algorithm": {"grid": ["appo"]}, "training.num_epochs": {"grid": [2]}}}, "only for algorithm ppo"),
        ({"space": {"env": {"grid": [{"id": "CartPol-v1"}]}}}, 'Did you mean "CartPole-v1"?'),
        ({"space": {"env": {"grid": ["CartPole-v1"]}}}, '"env" must be a mapping'),
        ({"space": {"seed": {"grid": [1]}}}, "under sweep.seeds"),
        ({"space": {"evaluation.env.split": {"grid": ["train"]}}}, "judged the same way"),
        ({"metric": "episode_retrun"}, 'Did you mean "episode_return"?'),
        ({"metric": "lerner/entropy"}, 'Did you mean "learner/entropy"?'),
        ({"metric": "phase"}, "no numeric column"),
        ({"metric": "env_steps"}, 'use "seconds"'),
        ({"search": "optuna"}, "no space to search"),
        ({"search": "optuna", "space": {"training.lr": {"grid": [1]}}}, 'a grid for "training.lr"'),
        ({"search": "optuna", "scheduler": "pbt", "space": {"training.lr": {"choice": [1]}}}, "optuna with pbt"),
        ({"search": "optuna", "space": {"training.gamma": {"choice": [0.1, 0.2, 2]}}}, "must be less than"),
        ({"seeds": [1, 1]}, "a seed twice"),
        ({"samples": 10**9}, "the most is 10,000"),
    ],
)
def test_a_mistake_in_the_sweep_is_named(tmp_path, sweep, message):
    with pytest.raises(InputError, match=re.escape(message)):
        planned(tmp_path, **sweep)


FILE = {
    "config": {"wage": 2.0, "tip": {"day": 1, "night": 2}},
    "model": {"hidden": [16], "activation": "relu"},
    "workers": {"envs_per_runner": 4},
    "curriculum": {"window": 5, "phases": [{"name": "only", "env": {"wage": 3.0}}]},
}


def trials_of(folder, space, *overrides, env_id=None, **keys):
    path = write_experiment(folder, env_id or toy("Ledger"), **FILE | keys, sweep={"space": space})
    return checked_plan(load_experiment(path, overrides))[1]


@pytest.mark.parametrize("kind", ["grid", "choice"])
@pytest.mark.parametrize(
    ("key", "block", "assignments"),
    [
        ("training", {"lr": 0.5, "gamma": 0.9}, ["training.lr=0.5", "training.gamma=0.9"]),
        ("training", {}, []),
        ("env", {"config": {"tip": {"day": 9}}}, ["env.config.tip.day=9"]),
        ("env.config", {"length": 3, "tip": None}, ["env.config.length=3", "env.config.tip=null"]),
        ("env.config.tip", {"night": 7}, ["env.config.tip.night=7"]),
        ("model", {"hidden": [4, 4]}, ["model.hidden=[4, 4]"]),
        ("workers", {"env_runners": 1}, ["workers.env_runners=1"]),
        ("stop", {"seconds": 9}, ["stop.seconds=9"]),
        ("curriculum", {"window": 8}, ["curriculum.window=8"]),
        ("curriculum.phases.0", {"env": {"tip": 1}}, ["curriculum.phases.0.env.tip=1"]),
    ],
)
def test_a_swept_block_changes_only_the_keys_that_it_names(tmp_path, kind, key, block, assignments):
    [trial] = trials_of(tmp_path, {key: {kind: [block]}})
    expected = load_experiment(tmp_path / "trial.yaml", assignments)
    assert trial.model_dump(exclude={"sweep"}) == expected.model_dump(exclude={"sweep"})


def test_set_still_replaces_a_block(tmp_path):
    [trial] = trials_of(tmp_path, {"training": {"grid": [{"lr": 0.5}]}}, "training={}")
    assert (trial.training.lr, trial.training.train_batch_size_per_learner) == (0.5, 4096)


def test_a_key_inside_a_swept_block_holds_wherever_it_is_listed(tmp_path):
    space = "sweep.space={model.hidden.0: {grid: [3]}, model: {grid: [{hidden: [8, 8]}]}}"
    [trial] = trials_of(tmp_path, {}, space)
    assert trial.model.model_dump(exclude_defaults=True) == {"hidden": [3, 8], "activation": "relu"}


def test_a_minibatch_that_the_file_does_not_give_follows_the_swept_batch(tmp_path):
    space = {"training": {"grid": [{"train_batch_size_per_learner": size} for size in (64, 2048)]}}
    trials = trials_of(tmp_path, space, "training={train_batch_size_per_learner: 256}")
    assert [trial.training.minibatch_size for trial in trials] == [64, 512]


def test_another_algorithm_takes_the_files_keys_that_it_has_and_its_own_defaults(tmp_path):
    ppo, appo = trials_of(tmp_path, {"algorithm": {"grid": ["ppo", "appo"]}, "training": {"grid": [{"gamma": 0.5}]}})
    assert (ppo.training.minibatch_size, ppo.training.lr, ppo.training.gamma) == (64, 3e-4, 0.5)
    assert (appo.training.train_batch_size_per_learner, appo.training.lr, appo.training.gamma) == (128, 5e-4, 0.5)


def test_another_env_takes_the_files_settings_that_it_has(tmp_path):
    blocks = [{"id": toy("Witness"), "config": {"diary": "x"}}, {"id": toy("Lock"), "config": {"misspelt": 1}}]
    witness, lock = trials_of(tmp_path, {"env": {"grid": blocks}})
    assert witness.env.config == {"wage": 2.0, "diary": "x"}
    assert lock.env.config == {"misspelt": 1}  # for the env to refuse


def test_paths_inside_swept_blocks_are_anchored_as_their_own_env_asks(tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    (tmp_path / "plain.py").write_text("def Plain(bank): ...")
    blocks = [{"config": {"bank": "a"}}, {"id": "./plain.py:Plain", "config": {"bank": "b"}}]
    first, second = trials_of(tmp_path, {"env": {"grid": blocks}}, env_id=DEBUGGER, config={})
    assert first.env.config == {"bank": str(tmp_path / "a")}
    assert (second.env.id, second.env.config) == (f"{tmp_path}/plain.py:Plain", {"bank": "b"})
    [typed] = trials_of(tmp_path, {}, "sweep.space.env.config.grid=[{bank: c}]", env_id=DEBUGGER, config={})
    assert typed.env.config == {"bank": str(tmp_path / "here" / "c")}


def test_a_sweep_whose_trials_began_with_a_reset_block_is_not_resumed(tmp_path):
    path = write_experiment(tmp_path, toy("Ledger"), sweep={"space": {"training": {"grid": [{"lr": 0.5}]}}})
    experiment = load_experiment(path)
    [trial], [laid_over] = checked_plan(experiment)
    run = RunFolder(tmp_path / "sweep" / trial.name)
    run.path.mkdir(parents=True)
    write_sweep(tmp_path / "sweep", SweepRecord(experiment.stored(), [trial]))
    record_start(run, laid_over, values=trial.values)
    check_stored_trials(experiment, [trial], tmp_path / "sweep")

    run.update(experiment=load_experiment(path, ["training={lr: 0.5}"]).stored())
    done = runsleuth("sweep", path, "--out", tmp_path / "sweep", "--resume")
    assert done.returncode == 2
    assert 'began with "training.train_batch_size_per_learner" at 4096' in done.stderr


def test_the_start_of_a_run_is_published_once_with_both_its_files(tmp_path):
    folder = tmp_path / "run"
    folder.mkdir()
    uploads = []
    run = RunFolder(folder, lambda: uploads.append({file.name for file in folder.iterdir()}))
    record_start(run, load_experiment(write_experiment(tmp_path, toy("Ledger"))))
    assert uploads == [{"experiment.yaml", "run.json"}]
