"""ONNX files, and the exported policies of users' own networks."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import warnings

import gymnasium
import numpy as np
import pytest
import torch
import tree

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # before onnxruntime is imported

import onnx
import onnxruntime

import runsleuth
from commands import ROOT, rows_in, train, write_experiment
from exported_parts import Sampled, Unexportable, part
from made_up_runs import row_of, write_run
from runsleuth.agents.evaluation import evaluate
from runsleuth.agents.live import ModuleAgent
from runsleuth.agents.onnx.check import Sampler
from runsleuth.agents.onnx.policy import GraphPolicy
from runsleuth.agents.onnx.ports import Ports
from runsleuth.agents.trained import open_trained
from runsleuth.algorithms.networks import new_module
from runsleuth.envs.adapter import describe_interface
from runsleuth.errors import InputError
from runsleuth.experiment.loader import load_experiment
from runsleuth.experiment.preflight import preflight
from runsleuth.launch.evaluation import evaluate_named
from runsleuth.launch.export import export, export_onnx
from runsleuth.launch.playback import play_named
from runsleuth.runs.checkpoint import Checkpoint, save_checkpoint

FIXTURES = ROOT / "tests" / "fixtures"
RLLIBS_LSTM = {
    "id": "ray.rllib.algorithms.ppo.torch.default_ppo_torch_rl_module:DefaultPPOTorchRLModule",
    "config": {"use_lstm": True, "fcnet_hiddens": [8], "lstm_cell_size": 8},
}
NET = """import torch
from ray.rllib.callbacks.callbacks import RLlibCallback

class Net(torch.nn.Module):
    def __init__(self, space):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.BatchNorm1d(6), torch.nn.Dropout(0.5))

    def forward(self, observations):
        return self.layers(observations.view(len(observations), -1))

class Hook(RLlibCallback):
    pass
"""


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


def stored(folder, settings, model, normalize=False):
    """Store a module with large random weights as a run would, and return it with its env's interface."""
    keys = {"model": model, "training": {"normalize_observations": normalize}}
    experiment = load_experiment(write_experiment(folder, part("Sampled"), settings, **keys))
    facts = preflight(experiment)
    torch.manual_seed(0)
    module = new_module(experiment, facts).eval()
    for parameter in module.parameters():
        parameter.data.normal_(0, 1 / parameter[0].numel() ** 0.5 if parameter.ndim > 1 else 0.1)
    if normalize:
        module.observation_moments.mean.uniform_(-1, 1)
        module.observation_moments.variance.uniform_(0.1, 9)
    description = facts.interface | experiment.model.model_dump(exclude={"hidden"})
    run = write_run(folder / "stored", [{}])
    run.update(experiment=experiment.stored())
    save_checkpoint(run.path, Checkpoint(module.get_state(), {}, description, row_of(1)))
    return module, facts.interface


def inputs_of(observations, masked):
    """Return a batch for each leaf, by sorted key, and then the mask."""
    batch = tree.map_structure(lambda *rows: np.stack(rows), *observations)
    return [*tree.flatten(batch["observations"]), batch["action_mask"]] if masked else tree.flatten(batch)


@pytest.mark.parametrize(
    ("settings", "model", "normalize", "names"),
    [
        slow(
            {"actions": "choices", "masked": True},
            {"hidden": [8], "memory": "gru", "memory_size": 8},
            True,
            "observations action_mask state > actions next_state",
        ),
        (
            {"actions": "choices", "masked": True},
            {"hidden": [8, 8]},
            True,
            "observations action_mask > actions",
        ),
        (
            {"observations": "panel", "actions": "mixed"},
            {"hidden": [8], "activation": "relu"},
            False,
            "flaps/0 flaps/1 linear state > actions/open actions/rest/0 actions/rest/1 actions/rest/2",
        ),
        ({"actions": "bounded"}, {"hidden": [8]}, False, "observations > actions"),
        (
            {"observations": "screen", "actions": "bounded"},
            {"hidden": [], "encoder": {"id": "nature_cnn", "config": {"features": 8}}},
            False,
            "observations > actions",
        ),
        slow(
            {"observations": "cockpit", "actions": "mixed"},
            {"hidden": [8], "memory": "lstm", "memory_size": 8},
            False,
            "camera flaps/0 flaps/1 linear observations/state state > "
            "actions/open actions/rest/0 actions/rest/1 actions/rest/2 next_state",
        ),
        slow({}, {"module": part("Counter")}, False, "observations state > actions next_state"),
        slow({}, {"module": RLLIBS_LSTM}, False, "observations state > actions next_state"),
    ],
)
def test_onnxruntime_picks_the_modules_actions_at_any_batch_size(tmp_path, capfd, settings, model, normalize, names):
    module, interface = stored(tmp_path, settings, model, normalize)
    capfd.readouterr()
    assert "warning" not in export_onnx(str(tmp_path / "stored"), str(tmp_path / "policy.onnx"))
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    assert capfd.readouterr() == ("", "")
    input_names = [port.name for port in session.get_inputs()]
    assert " ".join([*input_names, ">", *(port.name for port in session.get_outputs())]) == names

    env = Sampled(**settings)
    env.reset(seed=0)
    chosen = set()
    for rows in (1, 70):
        agents = [ModuleAgent(module, interface) for _ in range(rows)]
        has_state = names.endswith("next_state")
        state = [np.zeros((rows, session.get_inputs()[-1].shape[1]), np.float32)] if has_state else []
        for _ in range(3):
            observations = [env.observe() for _ in range(rows)]
            if normalize:
                observations[0]["observations"][:3] = [np.nan, np.inf, -1e300]
            inputs = [*inputs_of(observations, settings.get("masked")), *state]
            outputs = session.run(None, dict(zip(input_names, inputs, strict=True)))
            state = [outputs.pop()] if has_state else []
            with np.errstate(over="ignore"):
                expected = inputs_of([agent.act(seen) for agent, seen in zip(agents, observations, strict=True)], False)
            for batch, expected_batch in zip(outputs, expected, strict=True):
                np.testing.assert_allclose(batch, expected_batch, atol=1e-4, strict=True)
            chosen |= {row.tobytes() for row in outputs[0]}
    assert len(chosen) > 2

    content = (tmp_path / "policy.onnx").read_bytes()
    played = [evaluate(agent, env, 5) for agent in (GraphPolicy(interface, content), ModuleAgent(module, interface))]
    assert played[0] == pytest.approx(played[1], abs=1e-3)

    onnx.checker.check_model(tmp_path / "policy.onnx", full_check=True)
    metadata = session.get_modelmeta().custom_metadata_map
    assert metadata["format_version"] == "1"
    assert json.loads(metadata["description"])["action"] == interface["action"]
    assert not [trace for trace in (b".py", b"site-packages", bytes(tmp_path), bytes(ROOT)) if trace in content]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["policy.onnx", "stored", "trial.yaml"]


@pytest.mark.slow
def test_a_run_of_the_first_release_is_exported_without_its_env_and_nothing_is_overwritten(tmp_path):
    export_onnx(str(FIXTURES / "run-format-1"), str(tmp_path / "old.onnx"))
    export(str(FIXTURES / "run-format-1"), str(tmp_path / "old"))
    policy = runsleuth.load_policy(tmp_path / "old")
    session = onnxruntime.InferenceSession(tmp_path / "old.onnx")
    features, actions = (port.shape[1] for port in session.get_inputs())
    random = np.random.default_rng(0)
    batch = {"observations": random.normal(size=(50, features)).astype(np.float32)}
    batch["action_mask"] = random.integers(2, size=(50, actions), dtype=np.int8)
    expected = [policy.act({name: rows[row] for name, rows in batch.items()}) for row in range(50)]
    assert session.run(None, batch)[0].tolist() == expected
    with pytest.raises(InputError, match=r"old\.onnx exists, and is never overwritten"):
        export_onnx(str(tmp_path / "old"), str(tmp_path / "old.onnx"))
    with pytest.raises(InputError, match="a seq2slate policy cannot be exported to ONNX"):
        export_onnx(str(FIXTURES / "ranker-format-1"), str(tmp_path / "ranker.onnx"))


@pytest.mark.slow
def test_actions_that_the_first_release_stored_without_bounds_get_a_warning(tmp_path):
    stored(tmp_path, {"actions": "bounded"}, {"hidden": []})
    export(str(tmp_path / "stored"), str(tmp_path / "policy"))
    header = json.loads((tmp_path / "policy" / "policy.json").read_text())
    del header["policy"]["memory"], header["policy"]["action"]["low"], header["policy"]["action"]["high"]
    (tmp_path / "policy" / "policy.json").write_text(json.dumps(header))
    assert "does not clip" in export_onnx(str(tmp_path / "policy"), str(tmp_path / "policy.onnx"))["warning"]


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("branches", r"values in a tensor \(.*exported_parts\.py, line \d+: .*if "),
        ("mixes rows", "picks other actions"),
    ],
)
@pytest.mark.slow
def test_a_network_that_cannot_be_exported_is_named_and_leaves_nothing(tmp_path, capfd, fault, reason):
    stored(tmp_path, {}, {"encoder": {"id": part("Unexportable"), "config": {"fault": fault}}})
    with pytest.raises(InputError, match=f'^the encoder ".*:Unexportable" cannot be exported to ONNX: .*{reason}.*$'):
        export(str(tmp_path / "stored"), str(tmp_path / "policy"))
    assert not (tmp_path / "policy").exists()
    assert capfd.readouterr() == ("", "")


def test_a_format_1_policy_is_exported_again_in_the_present_format_and_acts_the_same(tmp_path):
    [old] = (ROOT / "tests").rglob("policy-format-1")
    export(str(old), str(tmp_path / "policy"))
    versions = [json.loads((path / "policy.json").read_text())["format_version"] for path in (old, tmp_path / "policy")]
    assert versions == [1, 3]

    description = open_trained(str(old)).description
    observations = Sampler(description, Ports(description, has_state=False), None).draw(50)
    before, after = ([*map(runsleuth.load_policy(path).act, observations)] for path in (old, tmp_path / "policy"))
    assert len(set(before)) > 1
    assert after == before


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A run with its own encoder and callback, and its export. The file of those two has since been deleted."""
    folder = tmp_path_factory.mktemp("project")
    (folder / "net.py").write_text(NET)
    keys = {
        "model": {"encoder": "./net.py:Net", "hidden": [8], "memory": "lstm", "memory_size": 8},
        "callbacks": ["./net.py:Hook"],
        "training": {"normalize_observations": True, "lr": 0.01},
        "evaluation": {"episodes": 4},
    }
    train(write_experiment(folder, part("Sampled"), {"masked": True}, **keys), folder / "run")
    export(str(folder / "run"), str(folder / "policy"))
    (folder / "net.py").unlink()
    for name in [name for name in sys.modules if name.startswith("net_")]:
        del sys.modules[name]
    return folder


def moved_with(project, folder, net):
    shutil.copytree(project / "run", folder / "run")
    (folder / "net.py").write_text(net)
    return str(folder / "run")


@pytest.mark.slow
def test_the_run_and_its_policy_give_the_scores_of_the_last_evaluation(project, tmp_path):
    last = rows_in(project / "run")[-1]["eval/episode_return"]
    named = [f"env.id={part('Sampled')}"]
    assert evaluate_named(str(project / "policy"), overrides=named)["episode_return"] == last
    assert play_named(str(project / "policy"), lambda _: None, episodes=4, overrides=named)["episode_return"] == last
    with pytest.raises(InputError, match=r'the encoder "Net": cannot import ".*net\.py"'):
        evaluate_named(str(project / "run"))
    assert evaluate_named(moved_with(project, tmp_path, NET.partition("class Hook")[0]))["episode_return"] == last


@pytest.mark.slow
def test_a_network_that_has_changed_shape_is_named(project, tmp_path):
    message = r'net.py:Net" has changed since training: its weight "layers.0.weight" was \[6, 4\] .* is \[7, 4\] now'
    with pytest.raises(InputError, match=message):
        evaluate_named(moved_with(project, tmp_path, NET.replace("6", "7")))


@pytest.mark.slow
def test_a_graph_policy_needs_neither_torch_nor_ray_and_refuses_what_does_not_fit(project):
    script = """import sys; sys.modules.update(ray=None, torch=None); import runsleuth
policy = runsleuth.load_policy(sys.argv[1])
print(policy.act({"observations": [1, 2, 3, 4], "action_mask": [0, 0, 0, 1]}))"""
    assert subprocess.check_output([sys.executable, "-c", script, project / "policy"]) == b"1\n"

    policy = runsleuth.load_policy(project / "policy")
    policy.check_fits(Sampled(masked=True))
    with pytest.raises(InputError, match="does not fit this env: masked was True"):
        policy.check_fits(Sampled())
    with pytest.raises(InputError, match="at least one of them legal"):
        policy.act({"observations": np.zeros(4), "action_mask": np.zeros(4)})


@pytest.mark.slow
def test_a_graph_is_passed_on_as_it_is_and_its_weights_stay_for_init_from(project, tmp_path):
    export_onnx(str(project / "policy"), str(tmp_path / "policy.onnx"))
    assert (tmp_path / "policy.onnx").read_bytes() == (project / "policy" / "graph.onnx").read_bytes()
    assert open_trained(str(project / "policy")).weights["encoder.network.layers.0.weight"].shape == (6, 4)


@pytest.mark.slow
def test_a_damaged_graph_and_one_that_reads_other_files_are_refused(project, tmp_path, monkeypatch):
    policy = shutil.copytree(project / "policy", tmp_path / "policy")
    model = onnx.load(policy / "graph.onnx")
    (policy / "graph.onnx").unlink()
    with pytest.raises(InputError, match=r"cannot read .*graph\.onnx"):
        runsleuth.load_policy(policy)

    onnx.save(model, policy / "graph.onnx", save_as_external_data=True, location="weights.bin", size_threshold=200)
    with pytest.raises(InputError, match=r"graph\.onnx is damaged"):
        runsleuth.load_policy(policy)

    header = json.loads((policy / "policy.json").read_text())
    header["graph_sha256"] = hashlib.sha256((policy / "graph.onnx").read_bytes()).hexdigest()
    (policy / "policy.json").write_text(json.dumps(header))
    monkeypatch.chdir(policy)
    with pytest.raises(InputError, match="refers to external data"):
        runsleuth.load_policy(policy)


def test_unbounded_float32_observations_are_sampled_without_a_warning():
    env = gymnasium.make("CartPole-v1")
    interface = describe_interface(env)
    with warnings.catch_warnings(action="error"):
        [observation] = Sampler(interface, Ports(interface, has_state=False), env.observation_space).draw(1)
    assert observation in env.observation_space


def test_a_run_whose_class_was_in_a_script_is_given_a_remedy_that_works(tmp_path, monkeypatch):
    run = tmp_path / "run"
    model = {"encoder": {"id": "__main__:Unexportable", "config": {"fault": None}}}
    with monkeypatch.context() as script:
        script.setattr(sys.modules["__main__"], "Unexportable", Unexportable, raising=False)
        train(write_experiment(tmp_path, part("Sampled"), model=model, stop={"iterations": 1}), run)
    remedy = r'replace "__main__:Unexportable" with "/path/to/file\.py:Unexportable" in that run.s run\.json'
    with pytest.raises(InputError, match=remedy):
        export(str(run), str(tmp_path / "policy"))
    record = run / "run.json"
    record.write_text(record.read_text().replace("__main__:Unexportable", part("Unexportable")))
    assert evaluate_named(str(run), episodes=1)["episode_length"] == 6
