"""No run trains on at a learning rate that has decayed to 0."""

import numpy as np
import pytest

from commands import ROOT, Listener, latest_checkpoint, rows_in, toy, train, write_experiment
from runsleuth.algorithms.registry import ALGORITHMS, checked
from runsleuth.errors import InputError
from runsleuth.experiment.yaml_reader import read_document
from runsleuth.launch import run as single_run
from runsleuth.launch.lr_schedule_end import check_lr_schedule
from runsleuth.launch.preparation import open_sweep
from runsleuth.runs.folder import RunFolder

DECAY = [[0, 0.01], [256, 0]]


def experiment_of(lr, algorithm="ppo", **stop):
    source = {"logs": "logs.parquet"} if algorithm == "seq2slate" else {"env": {"id": "CartPole-v1"}}
    source |= {"logs": "steps.parquet"} if algorithm == "bc" else {}
    return checked({"name": "decay", "algorithm": algorithm, "training": {"lr": lr}, "stop": stop} | source)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_stop_far_beyond_the_schedule_is_refused_under_every_algorithm(algorithm):
    with pytest.raises(InputError, match=r"0 from 256 env .*=\[\[0, 0.01\], \[900, 0\]\]', or lower stop.env_steps to"):
        check_lr_schedule(experiment_of([*DECAY, [800, 0]], algorithm, env_steps=900))


@pytest.mark.parametrize(
    ("lr", "env_steps"),
    [(DECAY, 280), (0, 900), ([[0, 0], [9, 0]], 900), ([[0, 0], [9, 0.1]], 900), ([*DECAY, [300, 0.1]], 900)],
    ids=["rounded up", "frozen", "frozen by a schedule", "warm-up", "restart"],
)
def test_a_rate_that_lasts_or_never_decayed_is_taken(lr, env_steps):
    assert check_lr_schedule(experiment_of(lr, env_steps=env_steps)) is None


def test_the_shipped_experiments_have_schedules_that_last():
    documents = [read_document(file, source=file.name).data for file in (ROOT / "experiments").rglob("*.yaml")]
    experiments = [checked({"name": "shipped"} | data) for data in documents if "stop" in data]
    assert len(experiments) > 20
    for experiment in experiments:
        check_lr_schedule(experiment)


def test_an_extension_is_refused_until_it_has_the_schedule_that_the_message_gives(tmp_path):
    path = write_experiment(tmp_path, toy("Ledger"), training={"lr": DECAY}, stop={"env_steps": 256})
    train(path, run := tmp_path / "run")
    before = latest_checkpoint(RunFolder(run)).weights["policy.0.weight"]
    for stop in ("stop={iterations: 9}", "stop={seconds: 900}", "stop.env_steps=270", "stop.env_steps=384"):
        with pytest.raises(InputError, match=r'"training\.lr" is 0 from 256 env steps on') as refusal:
            train(None, run, stop, resume=True)
    train(None, run, stop, str(refusal.value).split("'")[1], resume=True)
    assert rows_in(run)[-1]["learner/lr"] == pytest.approx(0.01 / 3)
    assert not np.array_equal(latest_checkpoint(RunFolder(run)).weights["policy.0.weight"], before)


def test_a_run_with_no_limit_of_steps_ends_with_its_schedule_and_says_so(tmp_path):
    path = write_experiment(tmp_path, toy("Ledger"), training={"lr": DECAY}, stop={"iterations": 50})
    listener = Listener()
    result = single_run.train(str(path), listener, out=str(tmp_path / "run"))
    assert (result["env_steps"], RunFolder(tmp_path / "run").record()["status"]) == (256, "finished")
    assert [line for line in listener.said if "training.lr has reached 0 at 256 env steps" in line]


def test_a_sweep_is_refused_if_any_trial_would_outlast_its_schedule(tmp_path):
    sweep = {"space": {"stop.env_steps": {"grid": [256, 900]}}}
    path = write_experiment(tmp_path, toy("Ledger"), training={"lr": DECAY}, sweep=sweep)
    with pytest.raises(InputError, match="is 0 from 256"), open_sweep(str(path), [], str(tmp_path / "sweep"), False):
        pass
    assert not (tmp_path / "sweep").exists()
