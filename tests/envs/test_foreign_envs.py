"""Envs that are legal, and unlike ours."""

import gymnasium
import pytest
from ray.rllib.callbacks.callbacks import RLlibCallback

from commands import ROOT, built, config_of, rows_in, sweep, train, write_experiment
from own_parts import own
from runsleuth.errors import InputError, WorkError

STOCK_APPO = {"algorithm": "appo", "callbacks": [own("CountsEpisodes")]}
EACH_RUNNER = [{}, STOCK_APPO, {"algorithm": "reinforce"}, {"algorithm": "dqn"}]
pytestmark = pytest.mark.usefixtures("cluster")


def foreign(name):
    return f"{ROOT / 'tests' / 'foreign_envs.py'}:{name}"


@pytest.mark.parametrize("keys", EACH_RUNNER)
@pytest.mark.parametrize("form", ["array", "list", "tensor"])
def test_rewards_in_any_form_and_clutter_in_info_give_the_right_figures(tmp_path, keys, form):
    result = train(write_experiment(tmp_path, foreign("Untidy"), {"form": form}, **keys), tmp_path / "run")
    row = rows_in(tmp_path / "run")[-1]
    assert (row["episode_return"], row["reward_components/pay"], row["success_rate"]) == (2, 2, 1)
    assert result["evaluation"]["agent"] == {
        "episodes": 20,
        "episode_return": 2,
        "episode_length": 4,
        "success_rate": 1,
        "reward_components/pay": 2,
    }


def test_a_reward_of_several_numbers_is_named(tmp_path):
    with pytest.raises(WorkError, match=r"reward must be one number, not \[1, 2\]"):
        train(write_experiment(tmp_path, foreign("Untidy"), {"form": "two"}, **STOCK_APPO), tmp_path / "run")


def test_an_episode_callback_still_sees_the_whole_info(tmp_path):
    seen = []

    class Reader(RLlibCallback):
        def on_episode_end(self, *, episode, **kwargs):
            seen.append(set(episode.get_infos(-1)))

    config = config_of(write_experiment(tmp_path, foreign("Untidy"), algorithm="appo"))
    with built(config.callbacks([*config.callbacks_class, Reader])) as algorithm:
        algorithm.train()
    assert seen
    assert all({"varies", 7, "reward_components"} <= keys for keys in seen)


@pytest.mark.parametrize("algorithm", ["ppo", "reinforce"])
def test_how_often_it_is_evaluated_does_not_change_training(tmp_path, algorithm):
    path = write_experiment(tmp_path, foreign("GlobalDraws"), algorithm=algorithm, stop={"iterations": 4})
    results = [train(path, tmp_path / str(every), f"evaluation.every_iterations={every}") for every in (1, 10)]
    often, once = ([row["episode_return"] for row in rows_in(tmp_path / name)] for name in ("1", "10"))
    assert often == once
    assert len(set(once)) > 1
    assert results[0]["evaluation"] == results[1]["evaluation"]


@pytest.mark.parametrize("keys", EACH_RUNNER)
def test_a_wrapper_class_is_an_env(tmp_path, keys):
    path = write_experiment(tmp_path, foreign("DoubledPole"), {"factor": 3}, **keys)
    assert train(path, tmp_path / "run")["evaluation"]["agent"]["episode_return"] == 15
    assert rows_in(tmp_path / "run")[-1]["episode_return"] == 15


def test_a_vector_form_with_other_spaces_is_not_used(tmp_path):
    path = write_experiment(tmp_path, "foreign_envs:TwoFaced-v0", training={"lr": 0.03}, stop={"iterations": 5})
    assert train(path, tmp_path / "run")["evaluation"]["agent"]["episode_return"] == 4
    assert gymnasium.make_vec("TwoFaced-v0").single_observation_space.shape == (4, 2)


def bound_in(folder):
    return {int(number) for number in (folder / "bound").read_text().split()}


@pytest.mark.parametrize(
    ("algorithm", "runners"), [("ppo", 0), ("reinforce", 0), pytest.param("appo", 2, marks=pytest.mark.slow)]
)
def test_each_live_env_has_an_index_of_its_own(tmp_path, algorithm, runners):
    keys = {"workers": {"env_runners": runners, "envs_per_runner": 2}, "evaluation": {"every_iterations": 1}}
    path = write_experiment(tmp_path, foreign("IndexedPort"), {"folder": str(tmp_path)}, algorithm=algorithm, **keys)
    train(path, tmp_path / "run")
    assert bound_in(tmp_path) == ({0, 1, 2, 3, 6} if runners else {0, 1, 2})


@pytest.mark.slow
def test_the_trials_of_a_sweep_share_no_index(tmp_path):
    keys = {"workers": {"envs_per_runner": 2}, "sweep": {"seeds": [0, 1]}}
    path = write_experiment(tmp_path, foreign("IndexedPort"), {"folder": str(tmp_path)}, **keys)
    assert set(sweep(path, tmp_path / "sweep")[1].values()) == {"finished"}
    assert bound_in(tmp_path) == set(range(6))


def test_rllibs_own_evaluation_runner_has_its_own_indices(tmp_path):
    path = write_experiment(tmp_path, foreign("IndexedPort"), {"folder": str(tmp_path)}, workers={"envs_per_runner": 2})
    with built(config_of(path).evaluation(evaluation_interval=1, evaluation_duration=2)) as algorithm:
        algorithm.train()
    assert bound_in(tmp_path) == {0, 1, 2}


@pytest.mark.parametrize(
    ("algorithm", "runners"), [("ppo", 0), pytest.param("ppo", 1, marks=pytest.mark.slow), ("appo", 0)]
)
def test_an_env_that_opens_only_once_takes_turns_with_its_evaluation(tmp_path, algorithm, runners):
    keys = {"workers": {"env_runners": runners, "envs_per_runner": 1}, "evaluation": {"every_iterations": 1}}
    path = write_experiment(tmp_path, foreign("OnePort"), {"folder": str(tmp_path)}, algorithm=algorithm, **keys)
    train(path, tmp_path / "run", "stop.iterations=3")
    assert [row["eval/episodes"] for row in rows_in(tmp_path / "run")] == [20, 20, 20]


def test_several_copies_of_such_an_env_fail_with_advice(tmp_path):
    with pytest.raises(InputError, match=r"Address already in use.*env_index"):
        train(write_experiment(tmp_path, foreign("OnePort"), {"folder": str(tmp_path)}), tmp_path / "run")
