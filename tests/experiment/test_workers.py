import pytest

from made_up_cards import A100, install_cards
from runsleuth.errors import InputError
from runsleuth.experiment.loader import load_experiment
from runsleuth.experiment.preflight import preflight
from runsleuth.experiment.workers import Resources, resolve_workers


def resolved(cpus, gpus, *overrides):
    experiment = load_experiment(None, ["training={train_batch_size_per_learner: 4096}", "workers={}", *overrides])
    result = resolve_workers(experiment, preflight(experiment), Resources(cpus, gpus, can_grow=False))
    assert result.training == experiment.training
    workers = result.workers
    return workers.env_runners, workers.envs_per_runner, workers.learners, workers.gpus_per_learner


def test_auto_grows_with_the_machine_and_leaves_the_batch_alone():
    assert [resolved(cpus, 0)[:2] for cpus in (2, 8, 256)] == [(0, 128), (4, 32), (8, 16)]


def test_auto_gives_each_learner_a_gpu_where_there_are_enough():
    assert [resolved(8, gpus, "workers.learners=2")[3] for gpus in (0, 1, 2)] == [0, 0, 1]


@pytest.mark.parametrize(("present", "expected"), [(0, 0), (1, 1)])
def test_a_learner_in_this_process_takes_this_machines_gpu(monkeypatch, present, expected):
    install_cards(monkeypatch, [A100] * present)
    assert resolved(2, 4)[3] == expected


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["workers={learners: 1, gpus_per_learner: 1}"], "asks for 1 GPU"),
        (["workers.envs_per_runner=5000"], "a batch of 4096 is too small"),
    ],
)
def test_what_cannot_be_had_is_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        resolved(2, 0, *overrides)
