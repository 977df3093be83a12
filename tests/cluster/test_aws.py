"""`cluster.yaml` and its roles, through Ray's own launcher, with moto on loopback in the place of AWS."""

import json
import os
import re
import subprocess
import sys
import tomllib
from functools import cache
from pathlib import Path

import boto3
import pytest
import yaml
from moto.iam.access_control import IAMPolicy, PermissionResult
from moto.iam.aws_managed_policies import aws_managed_policies_data
from moto.server import ThreadedMotoServer
from packaging.requirements import Requirement
from ray.autoscaler._private.aws import config as aws_config
from ray.autoscaler._private.aws.node_provider import AWSNodeProvider
from ray.autoscaler._private.aws.utils import client_cache, resource_cache
from ray.autoscaler._private.util import prepare_config, validate_config

from commands import ROOT
from runsleuth.experiment.loader import load_experiment

BUCKET = "my-bucket"
TEMPLATE = yaml.safe_load((ROOT / "cluster-roles.yaml").read_text())["Resources"]
PROFILES = {
    resource["Properties"]["InstanceProfileName"]: resource["Properties"]["Roles"][0]["Ref"]
    for resource in TEMPLATE.values()
    if resource["Type"] == "AWS::IAM::InstanceProfile"
}


@pytest.fixture
def cluster_file():
    return yaml.safe_load((ROOT / "cluster.yaml").read_text())


@pytest.fixture
def aws(tmp_path, monkeypatch):
    """Point every AWS client at moto, and hide the user's own credentials and SSH keys."""
    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    for name in [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.get_host_and_port()[1]}")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "dummy")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("MOTO_EC2_LOAD_DEFAULT_AMIS", "false")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(boto3, "DEFAULT_SESSION", None)
    yield
    resource_cache.cache_clear()
    client_cache.cache_clear()
    server.stop()


def role_arn(name):
    return f"arn:aws:iam::123456789012:role/{name}"


def evaluated(value):
    """Apply the CloudFormation functions that the template's policies use."""
    match value:
        case {"Fn::Sub": text}:
            return text.replace("${Bucket}", BUCKET)
        case {"Fn::GetAtt": [name, "Arn"]}:
            return role_arn(name)
        case dict():
            return {key: evaluated(inner) for key, inner in value.items()}
        case list():
            return [evaluated(inner) for inner in value]
    return value


@cache
def aws_policy(arn):
    return json.loads(aws_managed_policies_data)[arn.rpartition("/")[2]]["Document"]


def allows(role, action, resource="*"):
    """Tell whether moto's reading of the role's policies permits the action."""
    properties = TEMPLATE[role]["Properties"]
    documents = [policy["PolicyDocument"] for policy in properties.get("Policies", [])]
    for managed in properties["ManagedPolicyArns"]:
        if isinstance(managed, dict):
            documents.append(TEMPLATE[managed["Ref"]]["Properties"]["PolicyDocument"])
        else:
            documents.append(aws_policy(managed))
    policies = [IAMPolicy(json.dumps(evaluated(document))) for document in documents]
    return any(policy.is_action_permitted(action, resource) == PermissionResult.PERMITTED for policy in policies)


def role_of(node_type):
    return PROFILES[node_type["node_config"]["IamInstanceProfile"]["Name"]]


def test_the_cluster_file_passes_rays_schema_and_fits_the_cluster_experiment(cluster_file):
    validate_config(cluster_file)
    with pytest.raises(Exception, match="max_wokers"):
        validate_config(cluster_file | {"max_wokers": 1})
    start = " ".join(cluster_file["head_start_ray_commands"])
    assert re.findall(r"--dashboard-host=(\S+)", start) == ["127.0.0.1"]

    docker = cluster_file["docker"]
    ray_version, _, platform = docker["image"].partition(":")[2].split("-")
    assert f"\nray=={ray_version}\n" in (ROOT / "constraints.txt").read_text()
    assert platform == "cpu"
    assert "--gpus all" in docker["head_run_options"]  # Such an image does not ask for the cards itself.

    head, runners = cluster_file["available_node_types"].values()
    workers = load_experiment(ROOT / "experiments" / "cluster.yaml").workers
    assert runners["resources"]["CPU"] * runners["max_workers"] == 2 * workers.env_runners
    assert cluster_file["max_workers"] == runners["max_workers"]
    assert head["resources"]["GPU"] == workers.gpus_per_learner * workers.learners == 1


@pytest.mark.slow
@pytest.mark.usefixtures("aws")
def test_the_launcher_starts_each_node_with_the_latest_image_its_own_role_and_only_ssh_open(cluster_file):
    region = cluster_file["provider"]["region"]
    iam = boto3.client("iam", region)
    for name in PROFILES:
        iam.create_instance_profile(InstanceProfileName=name)
    config = AWSNodeProvider.bootstrap_config(prepare_config(cluster_file))
    assert set(aws_config.get_log_state()["ami_src"].values()) == {"config"}  # and not Ray's default
    assert not iam.list_roles()["Roles"]

    provider = AWSNodeProvider(config["provider"], config["cluster_name"])
    launched = {}
    for name, node_type in config["available_node_types"].items():
        [instance] = provider.create_node(node_type["node_config"], {}, count=1).values()
        instance.reload()
        assert re.fullmatch(r"resolve:ssm:/aws/service/deeplearning/ami/x86_64/.*/latest/ami-id", instance.image_id)
        profile = instance.iam_instance_profile["Arn"].rpartition("/")[2]
        launched[name] = (profile, instance.instance_lifecycle)
        [group] = instance.security_groups
        rules = provider.ec2.SecurityGroup(group["GroupId"]).ip_permissions
        assert [(rule["FromPort"], rule["ToPort"]) for rule in rules if rule["IpRanges"]] == [(22, 22)]
    assert launched == {"learner": ("runsleuth-head", None), "runners": ("runsleuth-worker", "spot")}


def test_the_head_may_launch_workers_and_they_may_reach_only_the_bucket(cluster_file):
    head_type, worker_type = cluster_file["available_node_types"].values()
    head = role_of(head_type)
    worker = role_of(worker_type)
    parameter = worker_type["node_config"]["ImageId"].removeprefix("resolve:ssm:")
    assert allows(head, "ec2:RunInstances")
    assert allows(head, "ssm:GetParameters", f"arn:aws:ssm:us-west-2::parameter{parameter}")
    assert allows(head, "iam:PassRole", role_arn(worker))
    assert not allows(head, "iam:PassRole", role_arn(head))
    assert not allows(worker, "ec2:RunInstances")
    for role in (head, worker):
        assert allows(role, "s3:ListBucket", f"arn:aws:s3:::{BUCKET}")
        for action in ("s3:GetObject", "s3:PutObject", "s3:DeleteObject"):
            assert allows(role, action, f"arn:aws:s3:::{BUCKET}/first/run.json")
            assert not allows(role, action, "arn:aws:s3:::another/first/run.json")


def set_up(cluster_file, kind, home, **variables):
    """Run a node's set-up as the launcher orders it, until a command fails. pip only notes its arguments."""
    for target, source in cluster_file["file_mounts"].items():
        (home / target.removeprefix("~/")).write_bytes((ROOT / source).read_bytes())
    pip = home / "pip"
    pip.write_text('#!/bin/sh\necho "$@" >> ~/pip.log\n')
    pip.chmod(0o755)
    env = {"HOME": str(home), "PATH": f"{home}:{Path(sys.executable).parent}:{os.defpath}", **variables}
    for command in prepare_config(cluster_file)[f"{kind}_setup_commands"]:
        done = subprocess.run(["bash", "-c", command], env=env, capture_output=True, text=True)
        if done.returncode:
            break
    return done, [line.split() for line in (home / "pip.log").read_text().splitlines()]


def test_a_worker_installs_the_cpu_build_of_torch_first_and_no_tool_for_development(cluster_file, tmp_path):
    done, (first, second) = set_up(cluster_file, "worker", tmp_path)
    assert done.returncode == 0, done.stderr
    assert first[-1] == "torch"
    assert first[first.index("--index-url") + 1].endswith("/cpu")
    for arguments in (first, second):
        assert arguments[arguments.index("--constraint") + 1] == str(tmp_path / "constraints.txt")

    requirements = Path(second[second.index("--requirement") + 1]).read_text().splitlines()
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert set(project["dependencies"]) < set(requirements)
    names = {Requirement(line).name for line in requirements}
    assert not names & {Requirement(line).name for line in project["optional-dependencies"]["dev"]}


def test_the_heads_set_up_fails_unless_torch_computes_on_a_gpu(cluster_file, tmp_path):
    done, [arguments] = set_up(cluster_file, "head", tmp_path, CUDA_VISIBLE_DEVICES="")
    assert "boto3" in arguments  # The autoscaler needs it.
    assert "--index-url" not in arguments
    assert done.returncode == 1
    assert "cannot use a GPU on the head" in done.stderr
    assert "Traceback" not in done.stderr

    (tmp_path / "torch.py").write_text("import numpy\nones = lambda size, device: numpy.ones(size)\n")
    done, _ = set_up(cluster_file, "head", tmp_path, PYTHONPATH=str(tmp_path))
    assert done.returncode == 0, done.stderr
