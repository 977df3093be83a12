import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from mpe2 import simple_adversary_v3
from pettingzoo.test import parallel_api_test

import parallel_envs
import runsleuth
from commands import Listener, config_of, latest_checkpoint, rows_in, running, train, write_experiment
from runsleuth.agents.standings import standings
from runsleuth.algorithms.run_state import result_row, weights_of
from runsleuth.analysis.report.page import write_report
from runsleuth.envs.copies import EnvFactory
from runsleuth.errors import InputError, WorkError
from runsleuth.launch import run as single_run
from runsleuth.launch.export import export, export_onnx
from runsleuth.launch.playback import play_named
from runsleuth.launch.shared_evaluation import SharedEvaluation
from runsleuth.launch.sweep import study
from runsleuth.runs.folder import RunFolder

SHIFTS, RIVALS, CREW, IN_TURNS = (
    f"{parallel_envs.__file__}:{name}" for name in ("Shifts", "Rivals", "Crew", "in_turns")
)
QUIRKY = f"{parallel_envs.__file__}:Quirky"
TEAMS = {"copiers": "copier_*", "contrarian": "contrarian_0"}
DAY_AND_NIGHT = {"day": ["early", "steady"], "night": "late"}
MEAN_RETURN = (2 + 60 + 300) / 3
QUICK_LEARNING = {"lr": 0.02, "gamma": 0, "num_epochs": 4}


@pytest.mark.parametrize(
    "env",
    [
        parallel_envs.Shifts(),
        parallel_envs.Rivals(),
        parallel_envs.Duel(),
        parallel_envs.Quirky("attribute"),
        *map(parallel_envs.Crew, ("observation", "info", "later infos")),
        parallel_envs.Crew(driver_actions="tuple"),
        simple_adversary_v3.parallel_env(),
    ],
)
def test_the_envs_here_pass_pettingzoos_own_test(env):
    parallel_api_test(env, num_cycles=30)


def one_episodes_targets(columns):
    """By wage and time."""
    return {tuple(seen): target for seen, target in zip(columns["obs"].tolist(), columns["value_targets"], strict=True)}


@pytest.mark.parametrize("policies", [None, DAY_AND_NIGHT])
def test_each_agent_gets_its_own_rewards_and_one_that_is_absent_adds_no_row(tmp_path, policies):
    keys = {"training": {"gamma": 1, "lambda_": 1}, "workers": {"envs_per_runner": 2}, "policies": policies}
    with running(tmp_path, SHIFTS, **keys) as algorithm, torch.no_grad():
        for name, weight in algorithm.env_runner.module.named_parameters():
            weight.fill_(1000 if name.endswith("value.2.bias") else 0)
        sampled = algorithm.env_runner.sample(num_timesteps=2 * 3 * 6)
    tables = [fragment.columns for fragment in (sampled if policies else [sampled])]
    early = {(1, 0): 2, (1, 1): 1}  # It quits, so nothing is bootstrapped.
    steady = {(10, time): 10 * (6 - time) + 1000 for time in range(6)}
    late = {(100, time): 100 * (6 - time) + 1000 for time in range(3, 6)}
    expected = [early | steady, late] if policies else [early | steady | late]
    assert list(map(one_episodes_targets, tables)) == expected
    assert [len(table["obs"]) for table in tables] == [2 * 3 * len(rows) for rows in expected]


@pytest.mark.parametrize(("components", "vectorization"), [(None, "sync"), ({"bonus": "extra"}, "async")])
def test_the_columns_are_means_over_agents_and_count_steps_of_the_whole_env(tmp_path, components, vectorization):
    env = {"id": SHIFTS, "reward_components": components, "reward_weights": {"bonus": 5}}
    keys = {"env": env | {"vectorization": vectorization}, "workers": {"envs_per_runner": 2}}
    train(write_experiment(tmp_path, None, policies=DAY_AND_NIGHT, **keys), tmp_path / "run")
    last = rows_in(tmp_path / "run")[-1]
    unweighted = {
        "episode_return": MEAN_RETURN,
        "policies/day/episode_return": 31,
        "policies/night/episode_return": 300,
    }
    expected = {"env_steps": 256, "reward_components/bonus": 5 * MEAN_RETURN / 4}
    expected |= {"eval/reward_components/bonus": MEAN_RETURN / 4}
    for prefix, scale in (("", 2), ("eval/", 1)):
        expected |= {prefix + name: scale * value for name, value in unweighted.items()}
        expected |= {f"{prefix}episode_length": 6, f"{prefix}success_rate": 1, f"{prefix}metrics/last_step": 14 / 3}
    assert {name: last[name] for name in expected} == pytest.approx(expected)


def test_a_time_limit_truncates_every_agent(tmp_path):
    keys = {"training": {"gamma": 1, "lambda_": 1}, "workers": {"envs_per_runner": 1}}
    with running(tmp_path, SHIFTS, {"max_episode_steps": 1}, **keys) as algorithm, torch.no_grad():
        for name, weight in algorithm.env_runner.module.named_parameters():
            weight.fill_(1000 if name == "value.2.bias" else 0)
        columns = algorithm.env_runner.sample(num_timesteps=4).columns
    assert len(columns["obs"]) == 8
    assert one_episodes_targets(columns) == {(1, 0): 1001, (10, 0): 1010}


def test_a_policy_whose_agents_never_join_is_left_as_it_was(tmp_path):
    keys = {"policies": DAY_AND_NIGHT, "training": {"normalize_rewards": True, "normalize_observations": True}}
    with running(tmp_path, SHIFTS, {"max_episode_steps": 2}, **keys) as algorithm:
        before = weights_of(algorithm)
        row = result_row(algorithm.train())
        changed = [name for name, now in weights_of(algorithm).items() if not np.array_equal(now, before[name])]
    assert {name.split(".")[1] for name in changed} == {"0"}
    assert row["episode_return"] == row["policies/day/episode_return"] == 11
    assert "policies/night/episode_return" not in row


def test_phases_advance_by_a_policys_return_and_reach_the_env(tmp_path):
    phases = [{"name": "low", "env": {"rate": 1}, "promote_at": 299}, {"name": "high", "env": {"rate": 3}}]
    curriculum = {"phases": phases, "metric": "policies/night/episode_return", "window": 4}
    with running(tmp_path, SHIFTS, policies=DAY_AND_NIGHT, curriculum=curriculum) as algorithm:
        rows = [result_row(algorithm.train()) for _ in range(3)]
    assert [row["phase"] for row in rows] == ["low", "high", "high"]
    assert [rows[0]["episode_return"], rows[2]["episode_return"]] == pytest.approx([MEAN_RETURN, 3 * MEAN_RETURN])


def test_each_episode_draws_a_task(tmp_path):
    with running(tmp_path, SHIFTS, curriculum={"tasks": [{"rate": 2}, {"rate": 4}]}) as algorithm:
        row = result_row(algorithm.train())
    assert 2.2 < row["episode_return"] / MEAN_RETURN < 3.8
    assert row["policies/early/episode_return"] == pytest.approx(row["episode_return"])


@pytest.fixture(scope="module")
def rivals(tmp_path_factory):
    """A run of two policies that has been resumed once."""
    folder = tmp_path_factory.mktemp("rivals")
    path = write_experiment(folder, RIVALS, policies=TEAMS, training=QUICK_LEARNING | {"normalize_rewards": True})
    train(path, folder / "run")
    train(path, folder / "run", "stop.iterations=5", resume=True)
    return folder / "run"


def test_two_policies_learn_opposite_answers_to_one_cue_and_a_shared_one_cannot(rivals, tmp_path):
    last = rows_in(rivals)[-1]
    assert (last["eval/policies/copiers/episode_return"], last["eval/policies/contrarian/episode_return"]) == (4, 4)
    train(write_experiment(tmp_path, RIVALS, training=QUICK_LEARNING, stop={"iterations": 5}), tmp_path / "run")
    assert rows_in(tmp_path / "run")[-1]["eval/episode_return"] == pytest.approx(8 / 3)


def test_runs_that_group_the_agents_differently_are_compared_each_with_its_own_groups(rivals, tmp_path):
    swapped = {"copiers": TEAMS["contrarian"], "contrarian": TEAMS["copiers"]}
    path = write_experiment(tmp_path, RIVALS, policies=swapped, training=QUICK_LEARNING, stop={"iterations": 5})
    train(path, tmp_path / "run")
    names = [str(rivals), str(tmp_path / "run"), "random"]
    shared = SharedEvaluation(names, None, 50, 0, (), default_env=RIVALS, reserved_names=["random"])
    rows = standings({name: shared.play(name) for name in names})
    assert [row["episode_return"] for row in rows] == pytest.approx([4, 4, 2], abs=0.4)
    assert rows[-1]["against_best"]["policies/copiers/episode_return"]["mean"] == pytest.approx(-2, abs=0.5)


@pytest.mark.slow
def test_the_report_charts_each_policys_return(rivals, tmp_path):
    write_report([str(rivals)], str(tmp_path / "report.html"), None)
    assert "eval/policies/contrarian/episode_return" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("policies", [TEAMS, None])
def test_a_zero_sum_game_that_is_learned_raises_no_alarm_and_shows_who_wins(tmp_path, policies):
    keys = {"policies": policies, "training": QUICK_LEARNING | {"lr": 0.005}, "stop": {"iterations": 12}}
    train(write_experiment(tmp_path, f"{parallel_envs.__file__}:Duel", **keys), tmp_path / "run")
    last = rows_in(tmp_path / "run")[-1]
    assert last["episode_return"] == pytest.approx(0, abs=1e-9)
    assert runsleuth.diagnose(tmp_path / "run") == {"findings": []}
    if policies:
        successes = [last[f"eval/{owner}success_rate"] for owner in ("", "policies/copiers/", "policies/contrarian/")]
        assert successes == pytest.approx([2 / 3, 1, 0])


def test_a_resume_keeps_each_policys_optimizer_and_refuses_other_policies(rivals):
    steps = {float(step) for name, step in latest_checkpoint(RunFolder(rivals)).optimizer.items() if "/step" in name}
    assert steps == {5 * 4 * 2}  # iterations, epochs and minibatches
    with pytest.raises(InputError, match="old policies"):
        train(rivals.parent / "trial.yaml", rivals, "stop.iterations=6", "policies=null", resume=True)


def test_an_export_has_a_folder_for_each_policy_which_needs_no_state(rivals, tmp_path):
    export(str(rivals), str(tmp_path))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["contrarian", "copiers"]
    for name, answers in (("copiers", [0, 1]), ("contrarian", [1, 0])):
        policy = runsleuth.load_policy(tmp_path / name)
        assert [policy.act(np.float32([cue])) for cue in (-1, 1)] == answers
    assert runsleuth.evaluate(tmp_path, overrides={"env.id": RIVALS})["episode_return"] == pytest.approx(4)
    copiers_alone = runsleuth.evaluate(tmp_path / "copiers", overrides={"env.id": RIVALS})
    assert copiers_alone["policies/contrarian/episode_return"] == 0
    with pytest.raises(InputError, match="contrarian, copiers"):
        runsleuth.load_policy(tmp_path)
    with pytest.raises(InputError, match=r"policies were .* and are one here"):
        runsleuth.evaluate(rivals, overrides={"env.id": "CartPole-v1"})


@pytest.mark.slow
def test_an_onnx_export_has_a_file_for_each_policy(rivals, tmp_path):
    from onnxruntime import InferenceSession

    export_onnx(str(rivals), str(tmp_path / "out"))
    for name, answers in (("copiers", [0, 1]), ("contrarian", [1, 0])):
        [actions] = InferenceSession(tmp_path / "out" / f"{name}.onnx").run(
            None, {"observations": np.float32([[-1], [1]])}
        )
        assert actions.tolist() == answers


def test_play_shows_every_agents_action_and_a_users_agent_acts_for_them_all(rivals):
    said = []
    assert play_named(str(rivals), said.append)["episode_return"] == pytest.approx(4)
    assert all(f"'{agent}': " in said[-1] for agent in parallel_envs.Rivals.possible_agents)
    scores = runsleuth.evaluate(parallel_envs.Copycat(), overrides={"env.id": RIVALS})
    assert scores["episode_return"] == pytest.approx(8 / 3)


def test_one_policy_exports_as_any_other_and_a_run_can_start_from_it(tmp_path):
    train(write_experiment(tmp_path, IN_TURNS, training=QUICK_LEARNING, stop={"iterations": 5}), tmp_path / "run")
    export(str(tmp_path / "run"), str(tmp_path / "out"))
    assert runsleuth.load_policy(tmp_path / "out").act(np.float32([1])) == 1
    train(write_experiment(tmp_path, RIVALS, init_from=str(tmp_path / "out"), training={"lr": 0}), tmp_path / "next")
    assert rows_in(tmp_path / "next")[-1]["eval/episode_return"] == pytest.approx(8 / 3)


def rows_of_an_episode(env_id, settings):
    with EnvFactory(env_id, settings).make(0) as env:
        steps = [env.reset()[0], *(env.step(dict.fromkeys(parallel_envs.WAGES, 0))[0] for _ in range(6))]
        return [step["early"]["observations"][1].tolist() for step in steps]  # those of `steady`


@pytest.mark.parametrize(
    ("quirk", "first", "last"),
    [
        ("attribute", [], []),
        ("dict", [1, 2, 0], [1, 2, 6]),
        ("needs agents", [0, 0.5], [5, 0.5]),
        ("nan", [0, 0], [6, 0]),
    ],
)
def test_a_state_is_taken_in_the_forms_that_people_write(quirk, first, last):
    rows = rows_of_an_episode(QUIRKY, {"quirk": quirk})
    assert (rows[0], rows[-1]) == ([*first, 10, 0], [*last, 10, 6])


def test_a_state_that_changes_size_and_pay_for_an_absent_agent_are_named():
    with pytest.raises(WorkError, match=r"state\(\) fails.*2 entries, and had 1"):
        rows_of_an_episode(QUIRKY, {"quirk": "grows"})
    with pytest.warns(UserWarning, match="has not acted"):
        rows_of_an_episode(QUIRKY, {"quirk": "late pay"})


def test_an_env_from_pettingzoos_registry_trains_and_its_groups_are_printed(tmp_path):
    listener = Listener()
    single_run.train(
        str(write_experiment(tmp_path, "pettingzoo:classic/rps-v2", {"max_cycles": 3})),
        listener,
        out=str(tmp_path / "run"),
    )
    assert "Policies: player for player_0, player_1." in listener.said
    assert rows_in(tmp_path / "run")[-1]["episode_return"] == 0  # The game is zero-sum.


def test_the_critic_explains_a_reward_that_only_the_state_shows(tmp_path):
    with running(tmp_path, RIVALS, {"largest_tip": 4}, training=QUICK_LEARNING) as algorithm:
        rows = [result_row(algorithm.train()) for _ in range(6)]
        assert weights_of(algorithm)["policy.0.weight"].shape == (16, 1)
    assert rows[-1]["learner/explained_variance"] > 0.8  # Without the state, it could not exceed 0.05.


@pytest.mark.parametrize(("mask_in", "model"), [("observation", {}), ("info", {"memory": "gru", "memory_size": 4})])
def test_masks_and_bounds_hold_in_training_evaluation_and_export(tmp_path, mask_in, model):
    train(write_experiment(tmp_path, CREW, {"mask_in": mask_in}, model={"hidden": [8]} | model), tmp_path / "run")
    last = rows_in(tmp_path / "run")[-1]
    assert last["episode_return"] == last["eval/episode_return"] == last["eval/policies/picker/episode_return"] == 3
    export(str(tmp_path / "run"), str(tmp_path / "out"))
    picker = runsleuth.load_policy(tmp_path / "out" / "picker")
    assert [picker.act({"observation": np.float32([0]), "action_mask": mask}) for mask in np.eye(5)] == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("env", "keys", "message"),
    [
        ({"id": "pettingzoo:classic/tictactoe-v3"}, {}, "turn-based PettingZoo env"),
        ({"id": RIVALS}, {"algorithm": "dqn"}, "dqn cannot train several agents"),
        ({"id": RIVALS}, {"algorithm": "appo"}, "appo cannot train several agents"),
        ({"id": RIVALS}, {"teacher": "random"}, "teacher cannot be used"),
        ({"id": RIVALS}, {"model": {"encoder": "torch.nn:Identity"}}, "an encoder or a module of your own cannot"),
        ({"id": RIVALS}, {"policies": TEAMS, "init_from": "."}, "init_from cannot be used"),
        ({"id": RIVALS}, {"policies": TEAMS, "workers": {"learners": 2}}, "workers.learners above 1 cannot"),
        ({"id": RIVALS, "wrappers": ["gymnasium.wrappers:TimeLimit"]}, {}, "Wrap it in the function"),
        ({"id": RIVALS, "vectorization": "native"}, {}, "cannot be native"),
        ({"id": RIVALS}, {"policies": {"all": "*", "none": "x*"}}, r'"x\*" matches none'),
        ({"id": RIVALS}, {"policies": {"some": "copier*"}}, '"contrarian_0" has none'),
        ({"id": RIVALS}, {"policies": {"all": "*", "some": "*_1"}}, '"copier_1" has all and some'),
        ({"id": RIVALS}, {"policies": {"../up": "*"}}, "a name of letters"),
        ({"id": RIVALS}, {"evaluation": {"metric": "policies/copiers/episode_return"}}, "policies/copier/episode"),
        ({"id": CREW}, {"policies": {"all": "*"}}, "have different spaces"),
        ({"id": CREW, "config": {"driver_actions": "tuple"}}, {}, "PettingZoo env needs the array path.*Tuple"),
        ({"id": CREW, "config": {"mask_in": "later infos"}}, {}, "a mask from the reset"),
        ({"id": QUIRKY, "config": {"quirk": "mask method"}}, {}, "action_masks is not read"),
        ({"id": QUIRKY, "config": {"quirk": "wrong shape"}}, {}, 'observation of "early" does not fit'),
        ({"id": QUIRKY, "config": {"quirk": "one reward"}}, {}, "each a dict"),
        ({"id": "mpe2.simple_spread_v4"}, {}, 'Did you mean "mpe2:simple_spread_v4"'),
        ({"id": "pettingzoo.classic:rps_v1"}, {}, "use rps_v2 instead"),
        ({"id": "CartPole-v1"}, {"policies": TEAMS}, "policies needs a PettingZoo env"),
    ],
)
def test_what_cannot_be_trained_is_refused_before_launch(tmp_path, env, keys, message):
    with pytest.raises(InputError, match=message):
        config_of(write_experiment(tmp_path, None, env=env, **keys))


@pytest.mark.slow
def test_remote_runners_train_two_policies(tmp_path, cluster):
    keys = {"policies": TEAMS, "training": QUICK_LEARNING, "workers": {"env_runners": 2}}
    with running(tmp_path, RIVALS, **keys) as algorithm:
        rows = [result_row(algorithm.train()) for _ in range(6)]
    assert rows[-1]["env_steps"] == 6 * 128
    assert min(rows[-1][f"policies/{name}/episode_return"] for name in TEAMS) > 3.5


@pytest.mark.slow
def test_a_sweep_ranks_settings_by_one_policys_return(tmp_path, cluster):
    search = {
        "space": {"training.lr": {"grid": [0, 0.02]}},
        "seeds": [0],
        "metric": "policies/contrarian/episode_return",
    }
    path = write_experiment(
        tmp_path, RIVALS, policies=TEAMS, training=QUICK_LEARNING, sweep=search, stop={"iterations": 5}
    )
    listener = Listener()
    result = study.sweep(str(path), listener, out=str(tmp_path / "sweep"))
    assert any(line.startswith("Policies: contrarian for contrarian_0; ") for line in listener.said)
    assert set(listener.fates.values()) == {"finished"}
    assert result["leaderboard"][0]["values"] == {"training.lr": 0.02}


def test_nothing_needs_pettingzoo_until_an_env_of_its_is_named(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "pettingzoo", None)
    assert train(write_experiment(tmp_path, "CartPole-v1"), tmp_path / "run")["iterations"] == 2
    sources = Path(runsleuth.__file__).parent.rglob("*.py")
    assert not [path for path in sources if re.search(r"(import|from) pettingzoo", path.read_text())]
