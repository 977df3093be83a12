import re
from pathlib import Path

import pytest
import yaml
from ray.autoscaler._private.util import validate_config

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


def test_the_cluster_file_passes_rays_schema_opens_no_port_and_fits_the_cluster_experiment():
    cluster = yaml.safe_load((ROOT / "cluster.yaml").read_text())
    validate_config(cluster)
    with pytest.raises(Exception, match="max_wokers"):
        validate_config(cluster | {"max_wokers": 1})
    assert "security_group" not in cluster["provider"]
    assert re.findall(r"--dashboard-host=(\S+)", " ".join(cluster["head_start_ray_commands"])) == ["127.0.0.1"]
    assert all(Path(ROOT, source).exists() for source in cluster["file_mounts"].values())
    assert f"ray=={cluster['docker']['image'].split(':')[1].split('-')[0]}" in (ROOT / "constraints.txt").read_text()

    head, runners = cluster["available_node_types"].values()
    workers = load_experiment(ROOT / "experiments" / "cluster.yaml").workers
    assert runners["resources"]["CPU"] * runners["max_workers"] >= workers.env_runners == 64
    assert head["resources"]["GPU"] == workers.gpus_per_learner * workers.learners == 1
