"""`model.critic_only`: keys of an observation that only the value network sees."""

import numpy as np
import pytest
import torch
from gymnasium.vector import SyncVectorEnv

import runsleuth
from commands import built, config_of, latest_checkpoint, rows_in, running, train, write_experiment
from privileged_envs import Bonus, privileged, with_vector_form
from runsleuth.agents.live import ModuleAgent
from runsleuth.agents.onnx.policy import GraphPolicy, open_session
from runsleuth.agents.trained import open_trained
from runsleuth.algorithms.networks import new_module
from runsleuth.algorithms.run_state import result_row
from runsleuth.envs.adapter import SpaceAdapter
from runsleuth.errors import InputError
from runsleuth.experiment.loader import load_experiment
from runsleuth.experiment.preflight import preflight
from runsleuth.launch.export import export, export_onnx
from runsleuth.runs.folder import RunFolder

MODEL = {"hidden": [16], "critic_only": ["bonus"]}
TRAINING = {"lr": 0.02, "num_epochs": 4, "normalize_observations": True}
BRIEF = {"evaluation": {"episodes": 2}, "stop": {"iterations": 1}}
EVERY_KIND = ["bonus", "camera", "cue", "door", "map", "noise"]


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


def module_of(path, run):
    """Return the run's whole module, with its interface."""
    experiment = load_experiment(path)
    facts = preflight(experiment)
    module = new_module(experiment, facts).eval()
    module.set_state(open_trained(str(run)).weights)
    return module, facts.interface


@torch.no_grad()
def value_of(module, interface, observation):
    seen = SpaceAdapter(interface).observations.for_network(observation)
    state = None if module.initial_state is None else module.initial_state[None]
    return module.values_from(module.run(torch.tensor(seen)[None], None, state).value_features).item()


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("critic_only")
    path = write_experiment(
        folder, privileged(), model=MODEL, training=TRAINING, **BRIEF | {"stop": {"iterations": 10}}
    )
    train(path, folder / "run")
    export(str(folder / "run"), str(folder / "policy"))
    return folder


def test_the_value_follows_the_critics_key_and_the_exported_action_follows_the_cue(trained):
    module, interface = module_of(trained / "trial.yaml", trained / "run")
    policy = runsleuth.load_policy(trained / "policy")
    for cue, right in ((np.float32([0.8, 0]), {1, 2}), (np.float32([-0.8, 0]), {0})):
        low, high = (value_of(module, interface, {"cue": cue, "bonus": [bonus]}) for bonus in (4.5, 5.5))
        assert high - low == pytest.approx(1, abs=0.3)
        [action] = {policy.act(seen) for seen in (cue, {"cue": cue}, {"cue": cue, "bonus": [np.nan]})}
        assert action in right


@pytest.mark.parametrize(
    ("keys", "model"),
    [
        (EVERY_KIND, {"critic_only": ["map", "bonus", "door"], "memory": "gru", "memory_size": 8}),
        slow(["bonus", "camera", "map"], {"critic_only": ["bonus", "map"], "encoder": privileged("camera_encoder")}),
    ],
)
def test_no_export_depends_on_the_critics_keys_and_the_value_depends_on_each(request, tmp_path, keys, model):
    settings = {"keys": keys, "continuous": True}
    path = write_experiment(tmp_path, privileged(), settings, model=MODEL | model, training=TRAINING, **BRIEF)
    train(path, tmp_path / "run")
    export(str(tmp_path / "run"), str(tmp_path / "policy"))
    exported = open_trained(str(tmp_path / "policy"))
    assert not [name for name in exported.weights if "value" in name or "critic" in name]
    if exported.graph:
        assert [port.name for port in open_session(exported.graph).get_inputs()] == ["camera"]
    module, interface = module_of(path, tmp_path / "run")
    policy, env = runsleuth.load_policy(tmp_path / "policy"), Bonus(**settings)
    first, other = env.reset(seed=0)[0] | {"door": 0}, env.reset()[0] | {"door": 1}

    def action_for(observation):
        policy.reset()
        return policy.act(observation).item()

    action = action_for({key: first[key] for key in keys if key not in model["critic_only"]})
    assert action == pytest.approx(ModuleAgent(module, interface).act(first).item(), abs=1e-5)
    for key in keys:
        changed = first | {key: other[key]}
        assert (action_for(changed) == action) == (key in model["critic_only"])
        assert value_of(module, interface, changed) != value_of(module, interface, first)


@pytest.mark.slow
def test_an_onnx_file_has_no_input_for_the_critics_keys(trained, tmp_path):
    export_onnx(str(trained / "run"), str(tmp_path / "policy.onnx"))
    graph = (tmp_path / "policy.onnx").read_bytes()
    assert [port.name for port in open_session(graph).get_inputs()] == ["cue"]
    policy = GraphPolicy(open_trained(str(trained / "run")).description, graph)
    assert [policy.act({"cue": [cue, 0], "bonus": [5]}) > 0 for cue in (0.8, -0.8)] == [True, False]


@pytest.mark.parametrize(("name", "envs"), [("Bonus", 4), ("Bonus", 32), ("tensor_bonus", 8)])
def test_sampling_and_the_update_see_the_same_policy_and_each_key_has_its_own_moments(tmp_path, name, envs):
    settings = {"keys": ["bonus", "cue", "door", "noise"], "masked": True}
    keys = {"model": MODEL | {"critic_only": ["bonus", "door"]}, "workers": {"envs_per_runner": envs}}
    with running(tmp_path, privileged(name), settings, training=TRAINING, **keys) as algorithm:
        algorithm.train()
        algorithm.ask_learners(lambda learner: learner.get_optimizer().param_groups[0].update(lr=0.0))
        row = result_row(algorithm.train())
        [moments] = algorithm.ask_learners(lambda learner: learner.network.observation_moments)
        assert algorithm.ask_learners(lambda learner: learner.is_fused) == [True]
    assert row["learner/approx_kl"] == pytest.approx(0, abs=1e-6)
    assert moments.mean.tolist() == pytest.approx([0] * 5, abs=0.2)
    assert moments.critic.mean.tolist() == pytest.approx([5, 0.5, 0.5], abs=0.2)


@pytest.mark.parametrize(
    ("algorithm", "name", "settings", "weight", "inputs"),
    [
        ("sac", "Bonus", {"continuous": True}, "critics.weights.0", 4),  # with the action
        ("shac", "RegulatorWithHiddenSpeed", {}, "critic.0.weight", 3),
        slow("appo", "Bonus", {}, "value.0.weight", 3),
    ],
)
def test_other_critics_read_the_keys_too(cluster_if_slow, tmp_path, algorithm, name, settings, weight, inputs):
    path = write_experiment(tmp_path, privileged(name), settings, algorithm=algorithm, model=MODEL, **BRIEF)
    train(path, tmp_path / "run")
    weights = open_trained(str(tmp_path / "run")).weights
    assert (weights["policy.0.weight"].shape[-1], weights[weight].shape[-1]) == (2, inputs)


def test_the_critic_group_of_an_rsl_rl_env_goes_to_the_critic_alone(tmp_path):
    train(write_experiment(tmp_path, privileged("ClockWithCriticGroup"), **BRIEF), tmp_path / "run")
    weights = latest_checkpoint(RunFolder(tmp_path / "run")).weights
    assert (weights["policy.0.weight"].shape, weights["value.0.weight"].shape) == ((16, 1), (16, 3))


def test_an_agent_plays_an_env_that_lacks_the_critics_keys_but_not_the_policys(trained):
    for keys in (["cue"], ["bonus", "cue"]):
        scores = runsleuth.evaluate(trained / "run", episodes=100, overrides={"env.config.keys": keys})
        assert scores["episode_return"] > 0.7
    with pytest.raises(InputError, match="does not fit this env: observation was"):
        runsleuth.evaluate(trained / "run", overrides={"env.config.keys": ["bonus", "noise"]})


@pytest.mark.parametrize("keys", [["bonus", "cue"], ["cue"]])
def test_a_teacher_reads_only_its_policys_keys(trained, tmp_path, keys):
    teacher = {"agent": str(trained / "run"), "weight": 10}
    training = TRAINING | {"lr": 0.05, "num_epochs": 10, "clip_param": 1e-3}
    path = write_experiment(tmp_path, privileged(), {"keys": keys}, teacher=teacher, training=training, **BRIEF)
    train(path, tmp_path / "run")
    assert runsleuth.evaluate(tmp_path / "run", episodes=100)["episode_return"] > 0.75


@pytest.mark.parametrize(("name", "masked"), [("Bonus", False), ("Bonus", True), ("BonusWithMaskInInfo", False)])
def test_an_env_keeps_its_native_vector_form_and_its_teacher_gets_the_dict(tmp_path, name, masked):
    keys = {"model": MODEL} | ({} if masked else {"teacher": {"agent": privileged("CueReader"), "weight": 10}})
    path = write_experiment(tmp_path, with_vector_form(name), {"masked": masked}, training=TRAINING, **keys)
    with built(config_of(path)) as algorithm:
        assert isinstance(algorithm.env_runner.env.unwrapped.env, SyncVectorEnv)
        rows = [result_row(algorithm.train()) for _ in range(8)]
    assert rows[-1]["episode_return"] > 0.7


def test_a_run_resumes_only_with_the_critics_keys(tmp_path):
    path = write_experiment(tmp_path, privileged(), model=MODEL, training=TRAINING, **BRIEF)
    train(path, tmp_path / "run")
    train(path, tmp_path / "run", "stop.iterations=2", resume=True)
    assert len(rows_in(tmp_path / "run")) == 2
    with pytest.raises(InputError, match=r'cannot resume with "model\.critic_only" changed'):
        train(path, tmp_path / "run", "stop.iterations=3", "model.critic_only=[cue]", resume=True)


@pytest.mark.parametrize(
    ("source", "keys", "keeps_critic"),
    [("run", ["bonus"], True), ("policy", ["bonus"], False), ("run", ["door"], False), ("run", [], False)],
)
def test_init_from_takes_the_policy_and_a_critic_of_the_same_keys(trained, tmp_path, source, keys, keeps_critic):
    model, init_from = MODEL | {"critic_only": keys}, str(trained / source)
    path = write_experiment(tmp_path, privileged(), {"keys": ["cue", *keys]}, model=model, training=TRAINING, **BRIEF)
    train(path, tmp_path / "run", f"init_from={init_from}")
    before, after = (open_trained(str(run)).weights for run in (trained / "run", tmp_path / "run/checkpoints/000000"))
    kept = {name for name in before if np.array_equal(before[name], after.get(name))}
    of_critic = {name for name in before if "value" in name or "critic" in name}
    assert kept == before.keys() - (set() if keeps_critic else of_critic)


def test_init_from_refuses_a_policy_that_saw_other_keys(trained, tmp_path):
    path = write_experiment(tmp_path, privileged(), training=TRAINING, init_from=str(trained / "run"))
    with pytest.raises(InputError, match=r"model.critic_only was \['bonus'\] in training and is \[\] here"):
        train(path, tmp_path / "run")


@pytest.mark.parametrize(
    ("algorithm", "keys", "critic_only", "message"),
    [
        ("ppo", ["cue"], ["bonus"], "needs a Dict observation, and after any env.wrappers it is a box"),
        ("ppo", ["bonus", "cue"], "Bonus", r"names \"Bonus\", and the observation has only \['bonus', 'cue'\]"),
        ("ppo", ["bonus", "cue"], ["cue", "bonus"], "names every key"),
        ("dqn", ["bonus", "cue"], ["bonus"], "needs a critic beside the policy, and dqn has none"),
        ("reinforce", ["bonus", "cue"], ["bonus"], "needs a critic beside the policy, and reinforce has none"),
        ("shac", ["cue", "map"], ["map"], "has an image, and shac trains no CNN for it"),
        ("sac", ["cue", "map"], ["map"], "has an image, and sac trains no CNN for it"),
    ],
)
def test_keys_that_cannot_be_honoured_are_refused(tmp_path, algorithm, keys, critic_only, message):
    settings = {"keys": keys, "continuous": algorithm in ("sac", "shac")}
    path = write_experiment(tmp_path, privileged(), settings, algorithm=algorithm, model={"critic_only": critic_only})
    with pytest.raises(InputError, match=f"model.critic_only {message}"):
        preflight(load_experiment(path))
