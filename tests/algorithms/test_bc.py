"""`algorithm: bc`."""

import warnings
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest

import runsleuth
import runsleuth.analysis
from commands import Listener, rows_in, sweep, train, write_experiment
from privileged_envs import privileged
from runsleuth.agents.trained import open_trained
from runsleuth.algorithms.bc import logs
from runsleuth.algorithms.bc.learner import CloningLearner
from runsleuth.algorithms.run_state import result_row
from runsleuth.analysis.report.metric_charts import learner_charts
from runsleuth.errors import InputError
from runsleuth.experiment import build_config
from runsleuth.experiment.loader import load_experiment
from runsleuth.experiment.preflight import preflight
from runsleuth.launch import run as single_run
from runsleuth.launch.export import export
from teaching_parts import Named, Quiz, taught

QUIZ = taught("Quiz")
CARDS = np.arange(3000) // 1000  # Sorted, so that reading in order would teach only the last.
STEPS = np.arange(3000) % 4


def experiment_in(folder, config=None, actions=5 + CARDS, **keys):
    frame = pd.DataFrame({"obs_0": STEPS, "obs_1": CARDS, "action": actions, "episode": np.arange(3000) // 4})
    frame.to_parquet(folder / "logs.parquet")
    training = {"lr": 0.05, "updates_per_iteration": 40} | keys.pop("training", {})
    keys = {"algorithm": "bc", "logs": "logs.parquet", "evaluation": {"episodes": 20}} | keys
    return write_experiment(folder, QUIZ, config, training=training, **keys)


@pytest.mark.parametrize("box", [False, True])
def test_it_learns_the_logged_policy_and_ppo_starts_from_that(tmp_path, box):
    normalized = {"normalize_observations": box}
    train(experiment_in(tmp_path, {"box": box}, training=normalized), tmp_path / "run")
    last = rows_in(tmp_path / "run")[-1]
    assert (last["eval/success_rate"], last["env_steps"]) == (1, 2 * 40 * 64)
    assert last["learner/held_out_error"] < 0.1 if box else last["learner/held_out_accuracy"] == 1
    export(str(tmp_path / "run"), str(tmp_path / "policy"))
    assert runsleuth.load_policy(tmp_path / "policy").act(np.float32([0, 2])) == pytest.approx(7, abs=0.3)

    keys = {"init_from": "run", "training": normalized, "stop": {"iterations": 1}}
    train(write_experiment(tmp_path, QUIZ, {"box": box}, **keys), tmp_path / "ppo")
    assert rows_in(tmp_path / "ppo")[0]["success_rate"] > 0.55  # A random policy has a third at most.


@pytest.mark.parametrize("config", [{"box": True}, {"forbidden": 2}])
def test_the_steps_by_hand_are_autograds(tmp_path, monkeypatch, config):
    training = {"lr": 0.01, "updates_per_iteration": 3, "normalize_observations": True}
    path = experiment_in(tmp_path, config, actions=5 + CARDS % 2, training=training, adjoint_clip=0.5)
    frame = pd.read_parquet(tmp_path / "logs.parquet")
    frame.assign(action_mask=[[True, True, step < 2] for step in STEPS]).to_parquet(tmp_path / "logs.parquet")

    def trained():
        algorithm = build_config(path).build_algo()
        row = result_row(algorithm.train())
        algorithm.stop()
        return row | {"seconds": 0}, algorithm.get_module().get_state()

    row, weights = trained()
    monkeypatch.setattr(CloningLearner, "_train_dense", CloningLearner._train_with_autograd)
    expected_row, expected_weights = trained()
    assert row["action_adjoint_clipped_fraction"] > 0
    assert row == pytest.approx(expected_row, rel=1e-4)
    assert all(np.allclose(weights[name], expected_weights[name], atol=1e-5) for name in expected_weights)


def test_the_run_reads_its_logs_once_and_says_what_it_found_and_its_report_shows_the_fit(tmp_path, monkeypatch):
    monkeypatch.setattr(logs, "read_steps", Mock(wraps=logs.read_steps))
    path = experiment_in(tmp_path, evaluation={"episodes": 1}, training={"updates_per_iteration": 1})
    frame = pd.read_parquet(tmp_path / "logs.parquet").head(40)
    frame.loc[7, "obs_1"] = 1000
    frame.to_parquet(tmp_path / "logs.parquet")
    listener = Listener()
    single_run.train(str(path), listener, out=str(tmp_path / "run"), overrides=(), resume=False, address=None)
    assert '40 rows of "obs_0" to "obs_1", "action": 36 train, and 4 are held out. Row 7 is' in "".join(listener.said)
    assert logs.read_steps.call_count == 1
    frame = runsleuth.analysis.load(tmp_path / "run")
    assert "Held-out loss" in [chart.title for chart in learner_charts(frame, list(frame["setting"].unique()))]


@pytest.mark.parametrize("column", ["cue", "obs"])
def test_the_logs_need_no_key_that_only_a_critic_sees(tmp_path, column):
    cues = np.random.default_rng(0).uniform(-1, 1, (100, 2))
    pd.DataFrame({column: list(cues), "action": cues[:, 0] > 0}).to_parquet(tmp_path / "logs.parquet")
    keys = {"model": {"critic_only": ["bonus"]}, "training": {"normalize_observations": True}}
    train(write_experiment(tmp_path, privileged(), algorithm="bc", logs="logs.parquet", **keys), tmp_path / "run")
    weights = open_trained(str(tmp_path / "run")).weights
    assert (weights["observation_moments.count"], weights["observation_moments.critic.count"]) == (512, 0)


def test_held_out_episodes_are_never_trained_on(tmp_path):
    is_held_out = (np.arange(3000) // 4 + 1) * (1 + 5**0.5) / 2 % 1 < 0.6
    actions = 5 + (CARDS + is_held_out) % 3  # They are the majority, and contradict the others.
    train(experiment_in(tmp_path, actions=actions, training={"held_out": 0.6}), tmp_path / "run")
    last = rows_in(tmp_path / "run")[-1]
    assert (last["eval/success_rate"], last["learner/held_out_accuracy"]) == (1, 0)


def test_a_resumed_run_ends_as_an_unbroken_one_and_needs_the_same_logs(tmp_path):
    path = experiment_in(tmp_path, training={"updates_per_iteration": 2}, evaluation={"episodes": 1})
    train(path, tmp_path / "whole")
    train(path, tmp_path / "parts", "stop.iterations=1")
    train(path, tmp_path / "parts", resume=True)
    whole, parts = (open_trained(str(tmp_path / name)).weights for name in ("whole", "parts"))
    assert all(np.array_equal(whole[name], parts[name]) for name in whole)
    experiment_in(tmp_path, actions=7 - CARDS, training={"updates_per_iteration": 2}, evaluation={"episodes": 1})
    with pytest.raises(InputError, match=r"has changed: .*logs\.parquet"):
        train(path, tmp_path / "parts", "stop.iterations=3", resume=True)


def test_a_minari_dataset_is_read_by_its_id(tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    path = experiment_in(tmp_path, logs="quiz/right-v0", env={"id": QUIZ, "wrappers": taught("Named")})
    with pytest.raises(InputError, match=r"no Minari dataset at .*datasets/quiz/right-v0"):
        preflight(load_experiment(path))
    with warnings.catch_warnings(action="ignore"):  # of each description that the dataset lacks
        episodes = [
            minari.data_collector.EpisodeBuffer(
                observations={"card": cards, "step": np.arange(5)},
                actions=5 + cards[:4],
                rewards=[0.0] * 4,
                terminations=[False] * 3 + [True],
                truncations=[False] * 4,
            )
            for cards in np.random.default_rng(0).integers(3, size=(20, 5))
        ]
        spaces = {"observation_space": Named.observation_space, "action_space": Quiz.action_space}
        minari.create_dataset_from_buffers("quiz/right-v0", episodes, **spaces)
    train(path, tmp_path / "run")
    last = rows_in(tmp_path / "run")[-1]
    assert (last["eval/success_rate"], last["learner/held_out_accuracy"]) == (1, 1)
    with pytest.raises(InputError, match=r'episode 0: .*no column "observation"'):
        preflight(load_experiment(path, ["env.wrappers=[]"]))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"workers": {"env_runners": 1}}, "workers.env_runners does not apply to bc"),
        ({"model": {"memory": "gru"}}, "bc cannot train a network with memory"),
        ({"stop": {"reached": {"episode_return": 1}}}, "Use eval/episode_return"),
        ({"actions": CARDS}, 'column "action", row 0: the env needs a whole number from 5 to 7, not 0'),
    ],
)
def test_what_it_cannot_serve_is_refused_before_launch(tmp_path, keys, message):
    with pytest.raises(InputError, match=message):
        preflight(load_experiment(experiment_in(tmp_path, **keys)))


@pytest.mark.slow
def test_a_sweep_ranks_its_trials(cluster, tmp_path):
    sweep(experiment_in(tmp_path, sweep={"space": {"training.lr": {"grid": [0.05]}}}), tmp_path / "sweep")
    [trial] = (tmp_path / "sweep").glob("*seed-0")
    assert rows_in(trial)[-1]["eval/success_rate"] == 1
