"""`init_from`."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from commands import ROOT, Listener, rows_in, sweep, toy, train, write_experiment
from exported_parts import part
from flaky_s3 import serving
from own_parts import own
from runsleuth.agents.exported import write_policy
from runsleuth.agents.trained import open_trained
from runsleuth.algorithms.networks import new_module
from runsleuth.errors import InputError
from runsleuth.experiment.loader import load_experiment
from runsleuth.experiment.preflight import preflight
from runsleuth.launch import run as single_run
from runsleuth.launch.export import export
from runsleuth.launch.jobs.package import DRIVER_LIMIT, JOB_LIMIT, packed
from runsleuth.runs.checkpoint import load_checkpoint

NORMALIZED = {"normalize_observations": True, "normalize_rewards": True}
BRIEF = {"evaluation": {"episodes": 1}, "stop": {"iterations": 1}}


def experiment_in(folder, settings=None, **keys):
    folder.mkdir(exist_ok=True)
    return write_experiment(folder, part("Sampled"), settings, **BRIEF | keys)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """Two runs, `plain` and `normalized`, and `policy`, the export of the first."""
    folder = tmp_path_factory.mktemp("sources")
    train(experiment_in(folder, seed=7, training={"lr": 0.01}, stop={"iterations": 2}), folder / "plain")
    train(experiment_in(folder, seed=8, training=NORMALIZED, stop={"iterations": 2}), folder / "normalized")
    export(str(folder / "plain"), str(folder / "policy"))
    return folder


def weights_in(folder):
    return open_trained(str(folder)).weights


def same_names(one, other):
    """Return the names of the first's weights that the second has too, with the same values."""
    return {name for name in one if name in other and np.array_equal(one[name], other[name])}


def first_checkpoint(run):
    return load_checkpoint(run / "checkpoints" / "000000")


def test_weights_and_normalisers_are_taken_and_a_resume_needs_no_source(sources, tmp_path):
    source = shutil.copytree(sources / "normalized", tmp_path / "runs" / "first")
    taken = weights_in(source)
    path = experiment_in(tmp_path, init_from="runs/first", training=NORMALIZED)
    train(path, tmp_path / "run")
    start = first_checkpoint(tmp_path / "run")
    assert same_names(start.weights, taken) == taken.keys()
    assert not start.optimizer
    assert [(row["iteration"], row["env_steps"] < 200) for row in rows_in(tmp_path / "run")] == [(1, True)]

    counts = [taken["observation_moments.count"], weights_in(tmp_path / "run")["observation_moments.count"]]
    shutil.rmtree(source)
    train(path, tmp_path / "run", "stop.iterations=2", resume=True)
    counts.append(weights_in(tmp_path / "run")["observation_moments.count"])
    assert counts[0] < counts[1] < counts[2]  # Had it been applied again, the last two would be equal.
    with pytest.raises(InputError, match='cannot resume with "init_from" changed'):
        train(path, tmp_path / "run", f"init_from={sources / 'normalized'}", resume=True)


def test_a_policy_on_s3_gives_all_but_the_value_network_and_the_run_says_so(sources, tmp_path, monkeypatch):
    listener = Listener()
    with serving() as server:
        for name, value in server.environment().items():
            monkeypatch.setenv(name, value)
        export(str(sources / "plain"), "s3://bucket/policy")
        path = experiment_in(tmp_path, init_from="s3://bucket/policy")
        single_run.train(str(path), listener, out=str(tmp_path / "run"))
    assert "Starting from the weights of s3://bucket/policy. It has no value network, so that starts afresh." in (
        listener.said
    )
    same = same_names(first_checkpoint(tmp_path / "run").weights, weights_in(sources / "plain"))
    assert same == {"policy.0.weight", "policy.0.bias", "policy.2.weight", "policy.2.bias"}


def test_reinforce_takes_the_policy_of_a_checkpoint(sources, tmp_path):
    source = sources / "plain" / "checkpoints" / "000002"
    train(experiment_in(tmp_path, init_from=str(source), algorithm="reinforce"), tmp_path / "run")
    assert same_names(first_checkpoint(tmp_path / "run").weights, weights_in(source)) == set(
        weights_in(sources / "policy")
    )


def test_weights_of_the_first_release_keep_their_reading_of_images_and_their_scale(tmp_path):
    settings = {"observations": "cockpit", "actions": "mixed"}
    experiment = load_experiment(experiment_in(tmp_path, settings))
    facts = preflight(experiment)
    weights = new_module(experiment, facts, separate_images=False).get_state()
    description = json.loads(json.dumps(facts.interface)) | {"activation": "tanh"}
    half_open = description["action"]["parts"][0]
    del half_open["low"], half_open["high"]
    (tmp_path / "old").mkdir()
    write_policy(tmp_path / "old", description, weights, {})

    small = {"train_batch_size_per_learner": 16, "minibatch_size": 16}
    train(experiment_in(tmp_path, settings, init_from="old", training=small), tmp_path / "run")
    trained = open_trained(str(tmp_path / "run"))
    assert trained.weights.keys() == weights.keys()
    assert trained.description["action"]["parts"][0]["stretch"] is False


@pytest.mark.parametrize(
    ("source", "settings", "keys", "message"),
    [
        ("plain", {"observations": "screen"}, {}, "observation was .*float64.* in training and .*uint8"),
        ("plain", {"actions": "bounded"}, {}, "action was .*discrete.* in training and .*box"),
        ("policy", {}, {"model": {"hidden": [16, 16]}}, r"model.hidden was \[16\] in training and is \[16, 16\] here"),
        ("plain", {}, {"model": {"hidden": [16], "activation": "relu"}}, "activation was tanh in training and is relu"),
        ("plain", {}, {"model": {"hidden": [16], "memory": "gru"}}, "model.memory was unset in training and is gru"),
        ("plain", {}, {"model": {"module": own("Plain")}}, "model.module was unset in training and is your own"),
        ("plain", {}, {"training": NORMALIZED}, "normalize_observations was false in training and is true"),
        ("normalized", {}, {"training": {"normalize_observations": True}}, "normalize_rewards was true in training"),
        ("gone", {}, {}, "init_from: .*gone is not the folder of a run"),
        (ROOT / "tests/fixtures/sweep-format-1", {}, {}, "init_from: .* holds a sweep"),
        (ROOT / "tests/fixtures/ranker-format-1", {}, {}, "it ranks slates"),
    ],
)
def test_a_source_that_does_not_fit_is_refused_before_anything_starts(
    sources, tmp_path, source, settings, keys, message
):
    with pytest.raises(InputError, match=message):
        train(experiment_in(tmp_path, settings, init_from=str(sources / source), **keys), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_an_own_encoder_must_have_the_same_layers(tmp_path):
    def write(width, **keys):
        model = {"encoder": {"id": own("Gears"), "config": {"width": width}}}
        settings = {"observations": "record", "actions": "choice"}
        return write_experiment(tmp_path, toy("Shapes"), settings, model=model, **BRIEF, **keys)

    train(write(3), tmp_path / "first")
    with pytest.raises(InputError, match=r'"gears.weight" was \[3, 3\] in training and is \[3, 4\] now'):
        train(write(4, init_from="first"), tmp_path / "run")
    train(write(3, init_from="first", seed=1), tmp_path / "run")
    taken = weights_in(tmp_path / "first")
    assert same_names(first_checkpoint(tmp_path / "run").weights, taken) == taken.keys()


def test_a_sweep_is_refused_if_any_option_does_not_fit(sources, tmp_path):
    space = {"init_from": {"grid": [str(sources / "plain"), str(sources / "normalized")]}}
    with pytest.raises(InputError, match=r"normalized does not fit this experiment: training\.normalize_observations"):
        sweep(experiment_in(tmp_path, sweep={"space": space}), tmp_path / "sweep")
    assert not (tmp_path / "sweep").exists()


@pytest.mark.slow
@pytest.mark.usefixtures("cluster")
def test_it_is_swept_and_reaches_appos_target(sources, tmp_path):
    source = shutil.copytree(sources / "plain", tmp_path / "first")
    taken = weights_in(source)
    keys = {"algorithm": "appo", "sweep": {"space": {"init_from": {"grid": ["first"]}}}}
    path = experiment_in(tmp_path, **keys)
    assert set(sweep(path, tmp_path / "sweep")[1].values()) == {"finished"}
    start = first_checkpoint(tmp_path / "sweep/setting-1-seed-0").weights
    target = {name.removeprefix("target."): value for name, value in start.items() if name.startswith("target.")}
    assert same_names(start, taken) == same_names(target, taken) == taken.keys()
    shutil.rmtree(source)
    assert sweep(path, tmp_path / "sweep", resume=True)[1] == {}


@pytest.mark.slow
def test_only_the_weights_are_shipped_and_a_node_finds_them(sources, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = shutil.copytree(sources / "plain", tmp_path / "runs" / "first")
    experiment = load_experiment(write_experiment(tmp_path, "CartPole-v1", init_from="runs/first"))
    with packed([experiment], DRIVER_LIMIT, lambda _: None) as runtime_env:
        assert not list(Path(runtime_env["py_modules"][0]).rglob("*.safetensors"))  # The driver is this process.

    script = """import sys; sys.path.insert(0, sys.argv[1])
from runsleuth.agents.trained import open_source
print(open_source(sys.argv[2]).weights["value.2.bias"].item())"""
    with packed([experiment], JOB_LIMIT, lambda _: None) as runtime_env:
        package = Path(runtime_env["py_modules"][0])
        [tensors] = package.rglob("*.safetensors")
        assert not load_checkpoint(tensors.parent).optimizer
        assert not list(package.rglob("results.jsonl"))
        shutil.rmtree(source)
        printed = subprocess.check_output([sys.executable, "-c", script, package.parent, source])
    assert float(printed) == weights_in(sources / "plain")["value.2.bias"].item()
