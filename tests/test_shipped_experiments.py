import pytest

from commands import ROOT, rows_in, train
from runsleuth.debugger.bank.slate_logs import log_slates
from runsleuth.experiment.loader import load_experiment
from runsleuth.launch.preparation import checked_plan

SMALLER = {
    "cluster.yaml": [
        "workers={env_runners: 8, envs_per_runner: 16, learners: 0, gpus_per_learner: 0}",
        "training.train_batch_size_per_learner=4096",
    ],
    "pong.yaml": ["training={train_batch_size_per_learner: 16}", "env.config.max_num_frames_per_episode=200"],
    "two_inspections.yaml": ["workers.env_runners=0"],
}


@pytest.mark.usefixtures("cluster")
@pytest.mark.parametrize("path", sorted((ROOT / "experiments").rglob("*.yaml")), ids=lambda path: path.name)
def test_every_experiment_runs_for_one_iteration_with_the_clip_on(path, tmp_path, bank):
    changes = ["stop={iterations: 1}", "evaluation.episodes=3", *SMALLER.get(path.name, [])]
    experiment = load_experiment(path)
    if experiment.algorithm == "seq2slate":
        log_slates(bank, tmp_path / "logs.parquet", slates_per_case=1)
        changes.append(f"logs={tmp_path / 'logs.parquet'}")
    if experiment.sweep:
        assert checked_plan(experiment)[0]
    assert train(path, tmp_path / "run", *changes)["iterations"] == 1
    assert rows_in(tmp_path / "run")[0]["learner/adjoint_clip"] > 0
