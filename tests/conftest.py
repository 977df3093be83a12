import inspect
import os
import signal
import sys
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch
from threadpoolctl import threadpool_limits

if find_spec("hypothesis"):
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
    settings.load_profile("seeded")

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # before any test imports onnxruntime
os.environ.setdefault("GOMP_SPINCOUNT", "1000")  # The scripts that tests start share their cores with other tests.

# A shell ignores SIGINT in its background jobs, and the commands that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True, scope="session")
def _one_thread():
    """The networks here are tiny, and Ray's workers need the other cores."""
    torch.set_num_threads(1)
    with threadpool_limits(1, "blas"):
        yield


@pytest.fixture(autouse=True, scope="session")
def _quick_connectors():
    """Each of RLlib's connectors reads the source of the whole stack, which under pytest takes most of a build."""

    def stack():
        return [SimpleNamespace(frame=sys._getframe(1)), SimpleNamespace(frame=sys._getframe(2))]

    connectors = sys.modules.get("ray.rllib.connectors.connector_v2")
    if connectors:
        connectors.inspect = SimpleNamespace(stack=stack, getargvalues=inspect.getargvalues)


@pytest.fixture(scope="module")
def cluster():
    from runsleuth.cluster.session import ray_session

    with ray_session():
        yield


@pytest.fixture(scope="session")
def bank():
    from runsleuth.debugger.bank.storage import load_bank

    return load_bank()


@pytest.fixture(scope="session")
def state_bank():
    from runsleuth.debugger.bank.storage import load_state_bank

    return load_state_bank()


@pytest.fixture(scope="session")
def trained_run(tmp_path_factory):
    """A short run of the quickstart, made by the command itself."""
    from commands import runsleuth

    folder = tmp_path_factory.mktemp("runs") / "short run"
    settings = [
        "stop={iterations: 6}",
        "evaluation={every_iterations: 3, episodes: 40}",
        "checkpoint.every_iterations=2",
    ]
    settings += ["curriculum.phases.0.promote_at=-1", "curriculum.phases.1.promote_at=-1"]
    done = runsleuth("train", "--out", folder, "--json", *(part for value in settings for part in ("--set", value)))
    assert done.returncode == 0, done.stderr
    return folder, done


@pytest.fixture
def cluster_if_slow(request):
    """The module's cluster, for only those cases of a test that are marked slow."""
    if request.node.get_closest_marker("slow"):
        request.getfixturevalue("cluster")
