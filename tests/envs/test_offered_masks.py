"""Masks from `action_masks()` and `info["action_mask"]`, and runs from before those and stacked frames were read."""

import shutil

import pytest

import runsleuth
from commands import ROOT, config_of, rows_in, train, write_experiment
from ecosystem_envs import Doors, MethodDoors
from own_parts import own
from runsleuth.agents.baselines import RandomAgent
from runsleuth.agents.evaluation import evaluate
from runsleuth.agents.trained import open_trained
from runsleuth.envs.resolver import make_env
from runsleuth.errors import InputError
from runsleuth.launch.evaluation import evaluate_named
from runsleuth.launch.export import export
from runsleuth.launch.playback import play_named

MASKER = "ecosystem_envs:Masker"
STATISTICS = "gymnasium.wrappers:RecordEpisodeStatistics"


def write(folder, name, config=None, wrappers=(), vectorization="auto", **keys):
    env = {"id": f"ecosystem_envs:{name}", "config": config, "wrappers": list(wrappers), "vectorization": vectorization}
    defaults = {"workers": {"envs_per_runner": 2}, "evaluation": {"episodes": 4}, "stop": {"iterations": 1}}
    return write_experiment(folder, None, env=env, **defaults | keys)


def returns_of(path):
    """Return training's return, the agent's and the random baseline's. 3 means that no action was illegal."""
    scores = train(path, path.parent / "run")["evaluation"]
    return [row["episode_return"] for row in (rows_in(path.parent / "run")[-1], scores["agent"], scores["random"])]


@pytest.mark.parametrize(
    ("name", "config", "keys"),
    [
        ("MethodDoors", {}, {}),
        ("MethodDoors", {"actions": "several"}, {"wrappers": [STATISTICS]}),
        ("MethodDoors", {}, {"algorithm": "reinforce"}),
        ("Doors", {"actions": "bits"}, {"wrappers": [MASKER, STATISTICS], "model": {"memory": "gru"}}),
        ("Doors", {"in_info": True}, {"algorithm": "dqn"}),
        ("Doors", {"in_info": True}, {"model": {"module": own("Plain")}}),
        ("InfoDoors-v0", {}, {"vectorization": "native"}),
        ("MethodDoors-v0", {}, {}),  # whose vector form has no mask
        pytest.param("Doors", {"in_info": True}, {"vectorization": "async"}, marks=pytest.mark.slow),
    ],
)
def test_training_evaluation_and_the_baseline_take_only_legal_actions(tmp_path, name, config, keys):
    assert returns_of(write(tmp_path, name, config, **keys)) == [3, 3, 3]


@pytest.mark.slow
@pytest.mark.usefixtures("cluster")
def test_so_does_a_remote_stock_runner(tmp_path):
    keys = {"callbacks": [own("CountsEpisodes")], "workers": {"env_runners": 1, "envs_per_runner": 2}}
    path = write(tmp_path, "MethodDoors", algorithm="appo", **keys)
    path.write_text(path.read_text().replace("ecosystem_envs:", f"{ROOT}/tests/ecosystem_envs.py:"))
    assert returns_of(path) == [3, 3, 3]


def test_a_wrapper_can_turn_the_mask_off(tmp_path):
    path = write(tmp_path, "Doors", {"in_info": True}, [{"id": MASKER, "config": {"on": False}}])
    assert returns_of(path)[0] < 2


def test_a_run_resumes_plays_and_exports_with_its_mask(tmp_path):
    run, policy = tmp_path / "run", str(tmp_path / "policy")
    train(write(tmp_path, "Doors", {"in_info": True}, algorithm="dqn"), run)
    train(None, run, "stop.iterations=2", resume=True)
    assert rows_in(run)[-1]["episode_return"] == 3
    export(str(run), policy)
    named = ["env.id=ecosystem_envs:Doors"]
    assert evaluate_named(policy, overrides=named)["episode_return"] == 3
    assert play_named(policy, say=lambda line: None, episodes=3, overrides=named)["episode_return"] == 3

    loaded = runsleuth.load_policy(policy)
    loaded.check_fits(Doors(in_info=True))
    assert loaded.act({"observations": [0, 0], "action_mask": [0, 0, 1, 0]}) == 3
    with pytest.raises(InputError, match='needs a dict of "observations" and "action_mask"'):
        loaded.act([0, 0])


def test_an_agent_that_does_not_ask_for_the_mask_gets_the_envs_own_observations():
    class First:
        def act(self, observation):
            return 1 + int(observation.sum())

    assert 0 < evaluate(First(), MethodDoors())["episode_return"] < 2


def test_the_random_baseline_makes_no_illegal_move_in_taxi():
    taxi = make_env("Taxi-v3", {"max_episode_steps": 20})
    assert (
        evaluate(RandomAgent(taxi.action_space, seed=0), taxi, episodes=3)["episode_return"] == -20
    )  # An illegal one costs 10.


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("Doors", {"wrappers": [{"id": MASKER, "config": {"entries": 3}}]}, r"action_masks\(\) .* 3 entries.* need 4"),
        ("Doors", {"config": {"actions": "amount", "in_info": True}}, r'info\["action_mask"\].*cannot be masked'),
        ("MethodDoors-v0", {"vectorization": "native"}, "cannot be native: the env's vector form gives no masks"),
        (
            "Doors",
            {
                "config": {"max_episode_steps": 1},
                "wrappers": [{"id": "gymnasium.wrappers:TimeLimit", "config": {"max_episode_steps": 2}}],
            },
            "TimeLimit of 2 steps has no effect",
        ),
    ],
)
def test_a_mask_or_a_limit_that_cannot_take_effect_is_refused(tmp_path, name, keys, message):
    path = write(tmp_path, name, **keys)
    with pytest.raises(InputError, match=message):
        train(path, tmp_path / "run")
    assert not (tmp_path / "run").exists()
    with pytest.raises(InputError, match=message):
        config_of(path)


@pytest.fixture
def old_runs(tmp_path):
    shutil.unpack_archive(ROOT / "tests" / "fixtures" / "unmasked-and-dense-runs.tar.xz", tmp_path, filter="data")
    return tmp_path / "runs"


@pytest.mark.parametrize(("name", "score"), [("mask", 0.6), ("short-mask", 0.2), ("frames", 2), ("frames-and-map", 3)])
def test_a_run_that_had_no_mask_or_no_cnn_scores_as_it_did_and_resumes(old_runs, name, score):
    run = str(old_runs / name)
    before = open_trained(run)
    assert evaluate_named(run)["episode_return"] == pytest.approx(score)
    assert train(None, run, "stop.iterations=2", resume=True)["iterations"] == 2
    after = open_trained(run)
    assert (after.weights.keys(), after.description["masked"]) == (before.weights.keys(), False)


def test_a_run_that_starts_from_unmasked_weights_has_the_mask(old_runs):
    path = write(old_runs, "InfoDoors-v0", algorithm="dqn", model={"hidden": [2]}, init_from="mask")
    assert returns_of(path) == [3, 3, 3]
