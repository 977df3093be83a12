"""Stacked and grey frames get a CNN, in torch, numpy and ONNX alike."""

import json

import numpy as np
import pytest
import torch

import runsleuth
from commands import train, write_experiment
from ecosystem_envs import Camera
from runsleuth.agents.live import ModuleAgent
from runsleuth.agents.onnx.policy import GraphPolicy
from runsleuth.agents.policy import Policy
from runsleuth.agents.stored_module import stored_module
from runsleuth.agents.trained import open_trained
from runsleuth.algorithms.networks import new_module
from runsleuth.envs.layout import images_in
from runsleuth.experiment.loader import load_experiment
from runsleuth.experiment.preflight import preflight
from runsleuth.launch.export import export, export_onnx
from runsleuth.models import architecture
from runsleuth.models.encoders import ImageEncoder

CAMERA = "ecosystem_envs:Camera"


@pytest.mark.parametrize(
    ("shape", "dtype", "image"),
    [
        ((4, 210, 160, 3), "uint8", (12, [210, 160])),
        ((4, 84, 84, 1), "float32", (4, [84, 84])),
        ((2, 3, 20, 30), "uint8", (6, [20, 30])),
        ((16, 8, 8, 3), "uint8", (48, [8, 8])),
        ((4, 84, 84), "uint8", (4, [84, 84])),
        ((12, 10, 10), "uint8", (12, [10, 10])),
        ((10, 10, 12), "uint8", (12, [10, 10])),
        ((2, 12, 10, 10), "uint8", (24, [10, 10])),
        ((84, 84), "uint8", (1, [84, 84])),
        ((84, 84), "float32", None),
        ((16, 128), "uint8", None),
        ((4, 7, 7, 3), "uint8", None),
        ((), "uint8", None),
    ],
)
def test_frames_are_told_from_tables_and_small_grids(shape, dtype, image):
    images = images_in({"kind": "box", "shape": shape, "dtype": dtype})
    assert [(found.channels, found.sides) for found in images] == ([image] if image else [])


def module_for(folder, config):
    experiment = load_experiment(write_experiment(folder, CAMERA, config))
    facts = preflight(experiment)
    torch.manual_seed(0)
    return new_module(experiment, facts), facts.interface


def test_each_colour_of_each_frame_is_a_channel(tmp_path):
    encoder = module_for(tmp_path, {"shape": [2, 9, 11, 3]})[0].encoder
    frames = torch.randint(256, (5, 2, 9, 11, 3))
    planes = torch.stack([frames[:, frame, :, :, colour] for frame in range(2) for colour in range(3)], dim=1)
    torch.testing.assert_close(encoder(frames.flatten(1), None), torch.nn.Sequential(*encoder)(planes / 255))


@pytest.mark.parametrize("named", [None, {"config": {"features": 8}}])
@pytest.mark.parametrize(("shape", "start"), [((4, 36, 40), 0), ((4, 36, 40), 1), ((3, 36, 39), 0), ((36, 44), 4)])
def test_bytes_give_the_features_and_gradients_of_the_plain_layers(shape, start, named):
    torch.manual_seed(0)
    [image] = images_in({"kind": "box", "shape": shape, "dtype": "uint8"})
    encoder = ImageEncoder(architecture.cnn_for(image, named), orthogonal=False)
    entries = torch.randint(256, (start + 3 * image.entries.stop,), dtype=torch.uint8)[start:].view(3, -1)
    ours = encoder(entries, None)
    plain = torch.nn.Sequential(*encoder)(entries.view(3, -1, *image.sides) / 255)
    torch.testing.assert_close(ours, plain)
    [found], [expected] = (torch.autograd.grad(each.square().sum(), encoder[0].weight) for each in (ours, plain))
    assert (found - expected).norm() < 1e-5 * expected.norm()


@pytest.mark.parametrize(
    "config", [{"shape": [2, 9, 11, 3]}, {"shape": [2, 3, 9, 11], "with_map": True}, {"shape": [36, 40]}]
)
def test_the_numpy_policy_acts_as_the_module_does(tmp_path, config):
    module, interface = module_for(tmp_path, config)
    space = Camera(**config).observation_space
    space.seed(0)
    observations = [space.sample() for _ in range(30)]
    agent = ModuleAgent(module, interface)
    with torch.no_grad():  # With the mean logits at 0, the action depends on the picture.
        seen = np.stack([agent._adapter.observations.for_network(observation) for observation in observations])
        module.policy[-1].bias -= module.run(torch.from_numpy(seen), None)[0].mean(dim=0)
    policy = Policy(interface | {"activation": "tanh"}, module.get_state())
    actions = [agent.act(observation) for observation in observations]
    assert len(set(actions)) > 2
    assert [policy.act(observation) for observation in observations] == actions


@pytest.mark.parametrize(("square_images", "channels"), [(True, 12), (False, 10)])
def test_a_deep_stack_is_read_as_its_weights_were_trained(tmp_path, monkeypatch, square_images, channels):
    run = str(tmp_path / "run")
    with monkeypatch.context() as earlier_release:
        if not square_images:
            earlier_release.setattr(architecture, "images_in", lambda space, *_: images_in(space, False))
        train(write_experiment(tmp_path, CAMERA, {"shape": [12, 10, 10]}, stop={"iterations": 1}), run)
    train(None, run, "stop.iterations=2", resume=True)
    trained = open_trained(run)
    assert trained.weights["encoder.0.weight"].shape == (16, channels, 4, 4)
    agent = ModuleAgent(stored_module(trained), trained.description)
    policy = Policy(trained.description, trained.weights)
    frames = np.random.default_rng(0).integers(256, size=(20, 12, 10, 10), dtype=np.uint8)
    assert list(map(agent.act, frames)) == list(map(policy.act, frames))


@pytest.mark.parametrize("algorithm", ["dqn", pytest.param("ppo", marks=pytest.mark.slow)])
def test_a_stack_trains_resumes_and_exports_with_a_cnn(tmp_path, algorithm):
    stack = {"id": "gymnasium.wrappers:FrameStackObservation", "config": {"stack_size": 2}}
    env = {"id": CAMERA, "config": {"shape": [9, 11, 3]}, "wrappers": [stack]}
    run = str(tmp_path / "run")
    train(write_experiment(tmp_path, None, env=env, algorithm=algorithm, stop={"iterations": 1}), run)
    train(None, run, "stop.iterations=2", resume=True)
    trained = open_trained(run)
    assert trained.weights["encoder.0.weight"].shape == (16, 6, 4, 4)
    export(run, str(tmp_path / "policy"))
    assert json.loads((tmp_path / "policy" / "policy.json").read_text())["format_version"] == 3
    if algorithm == "ppo":
        export_onnx(run, str(tmp_path / "policy.onnx"))
        graph = GraphPolicy(trained.description, (tmp_path / "policy.onnx").read_bytes())
        policy = runsleuth.load_policy(tmp_path / "policy")
        frames = np.random.default_rng(0).integers(256, size=(20, 2, 9, 11, 3), dtype=np.uint8)
        assert list(map(graph.act, frames)) == list(map(policy.act, frames))
