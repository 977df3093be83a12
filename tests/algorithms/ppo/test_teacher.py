"""PPO with a `teacher`."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from ray import cloudpickle
from ray.rllib.core.columns import Columns

import runsleuth
from commands import config_of, rows_in, running, sweep, train, write_experiment
from own_parts import own
from privileged_envs import Bonus, privileged
from runsleuth.agents.policy import Policy
from runsleuth.agents.trained import open_trained
from runsleuth.algorithms.run_state import result_row
from runsleuth.envs.layers import vector_layers_of
from runsleuth.errors import InputError, WorkError
from runsleuth.experiment.loader import code_ids, load_experiment
from runsleuth.experiment.preflight import preflight
from runsleuth.launch.export import export
from runsleuth.launch.jobs.package import JOB_LIMIT, packed
from runsleuth.models.imitation import TARGET_DEVIATION, TEACHER_ACTIONS, TEACHER_WEIGHTS
from teaching_parts import taught
from vector_envs import vector_env

QUIZ = taught("Quiz")
FEW_ENVS = {"envs_per_runner": 3}
BRIEF = {"evaluation": {"episodes": 1}, "stop": {"iterations": 1}}
QUICK = {"lr": 0.03, "num_epochs": 8}
TENSORS = {"id": vector_env("tensor_copies_of"), "config": {"id": "teaching_parts:Quiz-v0"}}


def batches(folder, env, teacher, **keys):
    """Return the columns of two batches in a row, and the class of the vector env that gave them."""
    with running(folder, None, env=env, teacher=teacher, workers=FEW_ENVS, **keys) as algorithm:
        learner = algorithm.learner_group._learner
        seen, train_on = [], learner.train_on
        learner.train_on = lambda batch, *rest: seen.append(dict(batch)) or train_on(batch, *rest)
        algorithm.train()
        algorithm.train()
        stepped = type(algorithm.env_runner.env.unwrapped).__name__
    return {name: torch.cat([batch[name] for batch in seen]).numpy() for name in seen[0]}, stepped


@pytest.mark.parametrize(
    ("env", "teacher", "stepped"),
    [
        ({"id": QUIZ}, taught("CountsSteps"), "LoopedEnvs"),
        ({"id": "teaching_parts:Quiz-v0"}, taught("CountsSteps"), "Quizzes"),
        ({"id": "teaching_parts:Quiz-v0"}, "peeks", "LoopedEnvs"),
        ({"id": "teaching_parts:OfferingQuiz-v0"}, "peeks", "OfferingQuizzes"),
        ({"id": taught("Quizzes"), "config": {"mode": "SameStep"}}, taught("CountsSteps"), "NetworkVectorEnv"),
        (TENSORS, taught("CountsSteps"), "NetworkVectorEnv"),
        pytest.param({"id": QUIZ, "vectorization": "async"}, "peeks", "SubprocessVectorEnv", marks=pytest.mark.slow),
    ],
)
def test_each_row_has_the_teachers_answer_to_its_own_state(tmp_path, env, teacher, stepped):
    columns, vector_class = batches(tmp_path, env, teacher)
    assert np.array_equal(columns[TEACHER_ACTIONS], columns[Columns.OBS][:, 1])
    assert (columns[TEACHER_ACTIONS] != columns[Columns.ACTIONS]).any()
    assert vector_class == stepped


def test_code_sees_the_wrapped_envs_own_observations(tmp_path):
    columns, _ = batches(tmp_path, {"id": QUIZ, "wrappers": taught("Named")}, taught("Reads"))
    assert np.array_equal(columns[TEACHER_ACTIONS], columns[Columns.OBS][:, :3].argmax(axis=1))


@pytest.mark.parametrize("env_id", [QUIZ, "teaching_parts:Quiz-v0"])
def test_an_illegal_answer_is_not_imitated_and_a_teacher_may_ask_for_the_mask(tmp_path, env_id):
    env = {"id": env_id, "config": {"forbidden": 0}}
    columns, _ = batches(tmp_path, env, {"agent": taught("Reads"), "weight": 2})
    assert np.array_equal(columns[TEACHER_WEIGHTS], 2 * (columns[Columns.OBS][:, 1] != 0))
    assert set(batches(tmp_path, env, taught("FirstLegal"))[0][TEACHER_ACTIONS]) == {1}


def test_a_teacher_whose_answers_are_mostly_illegal_is_warned_of_once(tmp_path, capsys):
    batches(tmp_path, {"id": QUIZ, "config": {"forbidden": 0}}, taught("Insists"))
    assert capsys.readouterr().err.count("forbids 100% of the teacher's actions") == 1


@pytest.mark.parametrize("box", [False, True])
def test_the_student_learns_what_no_reward_teaches(tmp_path, box):
    keys = {"training": QUICK, "stop": {"iterations": 8}, "evaluation": {"episodes": 30}}
    train(write_experiment(tmp_path, QUIZ, {"box": box}, teacher="peeks", **keys), tmp_path / "run")
    first, *_, last = rows_in(tmp_path / "run")
    assert (last["eval/success_rate"], first["success_rate"] < 0.7) == (1, True)
    if box:
        assert last["learner/action_std"] == pytest.approx(TARGET_DEVIATION, rel=0.25)


@pytest.fixture(scope="module")
def recurrent(tmp_path_factory):
    """A run with memory and a normaliser, whose answers depend much on both."""
    folder = tmp_path_factory.mktemp("teacher")
    model = {"hidden": [8], "memory": "gru", "memory_size": 8}
    training = {"lr": 0.3, "normalize_observations": True}
    train(write_experiment(folder, QUIZ, model=model, training=training, teacher="peeks", **BRIEF), folder / "run")
    return folder / "run"


def assert_labels_are_its_actions(folder, source, policy):
    # A recurrent student's rows come in the order of their episodes.
    student = {"model": {"memory": "gru", "memory_size": 2}, "training": {"train_batch_size_per_learner": 200}}
    columns, _ = batches(folder, {"id": QUIZ}, str(source), **student)
    expected = {}
    for row, observation in enumerate(columns[Columns.OBS]):
        if observation[0] == 0:
            policy.reset()
        if observation[0] == 0 or (row - 1 in expected and not columns["starts"][row]):
            expected[row] = policy.act(observation) - 5
    assert len(expected) > 300
    assert len(set(expected.values())) > 1
    assert columns[TEACHER_ACTIONS][list(expected)].tolist() == list(expected.values())


def test_a_trained_teacher_keeps_its_own_memory_and_normaliser(recurrent, tmp_path):
    trained = open_trained(str(recurrent))
    assert_labels_are_its_actions(tmp_path, recurrent, Policy(trained.description, trained.weights))


@pytest.mark.parametrize(("teacher_hides", "student_hides"), [([], ["cue"]), (["bonus"], [])])
def test_the_teacher_and_the_student_may_see_different_keys(tmp_path, teacher_hides, student_hides):
    keys = {"model": {"hidden": [8], "critic_only": teacher_hides}, "training": QUICK}
    train(write_experiment(tmp_path, privileged(), **keys, **BRIEF), tmp_path / "run")
    columns, _ = batches(tmp_path, {"id": privileged()}, "run", model={"critic_only": student_hides})
    policy = open_trained(str(tmp_path / "run")).agent(Bonus())
    expected = [policy.act({"bonus": row[:1], "cue": row[1:]}) for row in columns[Columns.OBS]]
    assert columns[TEACHER_ACTIONS].tolist() == expected
    assert len(set(expected)) > 1


@pytest.mark.slow
def test_a_users_network_teaches_from_its_run_and_from_its_export(tmp_path):
    keys = {"model": {"module": own("Plain")}, "training": QUICK, "teacher": "peeks"}
    train(write_experiment(tmp_path, QUIZ, **keys, **BRIEF), tmp_path / "run")
    export(str(tmp_path / "run"), str(tmp_path / "policy"))
    for source in ("run", "policy"):
        assert_labels_are_its_actions(tmp_path, source, runsleuth.load_policy(tmp_path / "policy"))


@pytest.mark.parametrize("env", [{"id": "teaching_parts:Quiz-v0"}, TENSORS])
def test_the_weight_follows_its_schedule_and_then_the_teacher_is_gone(tmp_path, env):
    teacher = {"agent": taught("Reads"), "weight": [[0, 0], [50, 0], [51, 2], [150, 2], [151, 0]]}
    with running(tmp_path, None, env=env, teacher=teacher, workers=FEW_ENVS) as algorithm:
        rows = [result_row(algorithm.train()) for _ in range(4)]
        runner = getattr(algorithm.learner_group._learner, "env_runner", algorithm.env_runner)
        assert not any(hasattr(layer, "take_teacher_actions") for layer in vector_layers_of(runner.env))
    assert [row["teacher/weight"] for row in rows] == [0, 2, 0, 0]
    assert np.isnan([row["teacher/loss"] for row in rows]).tolist() == [False, False, True, True]


def test_a_resume_goes_on_with_the_schedule_and_an_export_needs_no_teacher(recurrent, tmp_path):
    source = shutil.copytree(recurrent, tmp_path / "expert")
    path = write_experiment(tmp_path, QUIZ, teacher={"agent": "expert", "weight": [[0, 1], [1000, 0]]}, **BRIEF)
    train(path, tmp_path / "run")
    train(None, tmp_path / "run", "stop.iterations=2", resume=True)
    first, second = rows_in(tmp_path / "run")
    assert (first["teacher/weight"], second["teacher/weight"]) == (1, pytest.approx(1 - first["env_steps"] / 1000))
    shutil.rmtree(source)
    export(str(tmp_path / "run"), str(tmp_path / "policy"))
    assert runsleuth.evaluate(tmp_path / "run", episodes=1)["episodes"] == 1


@pytest.mark.slow
def test_remote_runners_and_a_sweeps_trials_are_taught(cluster, tmp_path):
    space = {"teacher.weight": {"grid": [1]}}
    keys = {"training": QUICK, "stop": {"iterations": 6}, "workers": {"env_runners": 1}, "sweep": {"space": space}}
    sweep(write_experiment(tmp_path, QUIZ, teacher=taught("Reads"), **keys), tmp_path / "sweep")
    [trial] = (tmp_path / "sweep").glob("*seed-0")
    assert rows_in(trial)[-1]["eval/success_rate"] == 1


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"teacher": "peek"}, 'teacher: "peek" is not a run folder.*Did you mean "peeks"'),
        ({"teacher": "runs/none"}, "teacher: .*runs/none is not the folder of a run.*--set teacher=null"),
        ({"teacher": taught("Mumbles")}, "Mumbles.* must be one number, not None"),
        ({"teacher": taught("Absent")}, 'line \\d+: the teacher "Absent" is not a class'),
        ({"teacher": "peeks", "env": {"id": "teaching_parts:Quiz-v0", "vectorization": "native"}}, "with act_batch"),
        ({"teacher": "peeks", "algorithm": "dqn"}, "dqn cannot learn from a teacher"),
        ({"teacher": "peeks", "callbacks": own("CountsEpisodes")}, "teacher needs the array path"),
    ],
)
def test_a_teacher_that_cannot_serve_is_refused_before_launch(tmp_path, keys, message):
    with pytest.raises(InputError, match=message):
        preflight(load_experiment(write_experiment(tmp_path, QUIZ, **keys)))


def test_only_a_teachers_weights_reach_the_runners_and_a_job(tmp_path):
    wrapper = {"id": taught("LogsIn"), "config": {"api_key": "hunter2hunter2"}}
    train(write_experiment(tmp_path, None, env={"id": QUIZ, "wrappers": wrapper}, **BRIEF), tmp_path / "expert")
    (tmp_path / "project").mkdir()
    path = write_experiment(tmp_path / "project", QUIZ, teacher="../expert")
    assert b"hunter2" in (tmp_path / "expert/run.json").read_bytes()
    assert b"hunter2" not in cloudpickle.dumps(config_of(path).get_state())
    with packed([load_experiment(path)], JOB_LIMIT, lambda _: None) as runtime_env:
        shipped = [file for file in Path(runtime_env["py_modules"][0]).rglob("*") if file.is_file()]
        assert [file.suffix for file in shipped].count(".safetensors") == 1
        assert not any(b"hunter2" in file.read_bytes() for file in shipped)


def test_a_teacher_of_another_env_is_refused(recurrent, tmp_path):
    with pytest.raises(InputError, match=r"teacher: .* does not fit this env: observation"):
        preflight(load_experiment(write_experiment(tmp_path, "CartPole-v1", teacher=str(recurrent))))


def test_an_answer_outside_the_space_stops_the_run(tmp_path):
    with pytest.raises(WorkError, match=r"Strays\" chose 4.*not in Discrete\(3, start=5\)"):
        batches(tmp_path, {"id": QUIZ}, taught("Strays"))


def test_its_code_is_shipped_and_an_exports_teacher_is_never_imported(tmp_path):
    code = tmp_path / "mine.py"
    code.write_text("class Mine:\n    def act(self, observation):\n        return 0\n")
    path = write_experiment(tmp_path, "CartPole-v1", teacher="./mine.py:Mine", **BRIEF)
    assert f"{code}:Mine" in code_ids(load_experiment(path))
    train(path, tmp_path / "run")
    export(str(tmp_path / "run"), str(tmp_path / "policy"))
    code.write_text("raise SystemExit")
    assert runsleuth.evaluate(tmp_path / "policy", episodes=1)["episodes"] == 1
