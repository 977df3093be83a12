import ipaddress
import logging
import os
import socket

import psutil
import pytest
import ray
from ray.experimental import internal_kv

from commands import running, runsleuth, toy, write_experiment
from runsleuth.cluster import ray_private
from runsleuth.cluster.session import ray_session
from runsleuth.errors import InputError, WorkError


def test_a_private_cluster_listens_on_loopback_alone():
    before = dict(os.environ)
    with ray_session():
        assert ray.get(ray.remote(lambda: 7).remote()) == 7
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        connections = [connection for process in processes for connection in process.net_connections("tcp")]
        commands = [" ".join(process.cmdline()) for process in processes]
    assert any("gcs_server" in command for command in commands)
    assert not any("autoscaler" in command for command in commands)
    assert not any("UsageStatsHead" in command for command in commands)  # which asks the clouds' metadata addresses
    listening = [connection.laddr.ip for connection in connections if connection.status == psutil.CONN_LISTEN]
    assert listening
    assert all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in listening)
    assert os.environ.get("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER") == before.get("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER")


def test_a_single_process_run_starts_no_cluster_leaves_no_folder_and_logs_no_notice(tmp_path, monkeypatch):
    monkeypatch.setattr("ray.tune.trainable.trainable.DEFAULT_STORAGE_PATH", str(tmp_path / "ray_results"))
    monkeypatch.setattr(ray, "init", lambda *_, **__: pytest.fail("Ray was started"))
    records = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = records.append
    for name in ("ray", "ray.rllib"):
        monkeypatch.setattr(logging.getLogger(name), "handlers", [handler])
    with running(tmp_path, toy("Ledger")) as algorithm:
        assert algorithm.train()["episodes"] > 0
    assert not (tmp_path / "ray_results").exists()
    assert [record.getMessage() for record in records] == []


def test_a_cluster_that_fails_to_start_leaves_ray_unconnected(monkeypatch):
    """Half connected, Ray would start a cluster on the network at RLlib's next call."""

    def time_out(*_, **__):
        raise Exception("The current node timed out during startup.")

    before = set(psutil.Process().children())
    monkeypatch.setattr(ray_private, "_start_and_await_raylet", time_out)
    with pytest.raises(WorkError, match=r"cannot start or reach Ray .* timed out"), ray_session():
        pass
    for left in set(psutil.Process().children()) - before:
        left.kill()
    assert not internal_kv._internal_kv_initialized()


def test_the_cores_and_the_memory_are_this_machines():
    assert 10**8 < ray_private.local_memory() <= psutil.virtual_memory().total
    assert 1 <= ray_private.local_cpus() <= os.cpu_count()


@pytest.mark.slow
def test_train_uses_the_cluster_at_an_address(tmp_path):
    path = write_experiment(tmp_path, toy("Ledger"), workers={"env_runners": 1})
    with ray_session():
        done = runsleuth("train", path, "--out", tmp_path / "run", "--address", ray.get_runtime_context().gcs_address)
        assert done.returncode == 0, done.stderr
        assert [actor["ActorClassName"] for actor in ray._private.state.actors().values()] == ["ArrayEnvRunner"]


def test_a_dead_address_is_refused_at_once():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))  # ours, and not listening
        for address in (f"127.0.0.1:{unused.getsockname()[1]}", "no-port"):
            with pytest.raises(InputError, match=r"no Ray cluster at|is not the address"), ray_session(address):
                pass
