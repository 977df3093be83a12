"""Holds every use of a private Ray name. A test fails when one of them moves."""

import json
import logging
import os
import re
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest.mock import patch

import ray
import tree
from ray._common import deprecation
from ray._common.utils import get_system_memory
from ray._private import accelerators, node, ray_constants, services, utils
from ray._private.runtime_env import packaging
from ray._private.runtime_env.constants import RAY_JOB_CONFIG_JSON_ENV_VAR
from ray._private.thirdparty.pathspec.patterns.gitwildmatch import GitWildMatchPattern
from ray.autoscaler._private.util import format_readonly_node_type
from ray.autoscaler.v2.sdk import get_cluster_resource_state
from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply  # type: ignore[attr-defined]
from ray.experimental.internal_kv import _internal_kv_get, _internal_kv_put, internal_kv_get_gcs_client
from ray.util.placement_group import PlacementGroup

WEIGHTS_AFTER_UPDATE = "_rl_module_state_after_update"  # the key of the new weights in an APPO learner's results
JOB_CONFIG_VARIABLE = RAY_JOB_CONFIG_JSON_ENV_VAR  # is set in a job's driver, and holds the job's runtime_env
PACKAGING_LOGGER = packaging.__name__


def _do_nothing(*arguments: object, **options: object) -> None:
    pass


def _start_and_await_raylet(self: node.Node, start: Callable[..., None] = node.Node.start_ray_processes) -> None:
    """Start the node's processes, and look for it ten times a second. Ray would look once a second."""
    start(self)
    services.wait_for_node(self.gcs_address, self.plasma_store_socket_name, timeout=30)


@contextmanager
def loopback_only() -> Iterator[None]:
    """Keep a cluster that starts inside this block off the network.

    Ray replaces a requested 127.0.0.1 with the machine's external address, unless its multi-node flag is off. Child
    processes read that flag from the environment. This process read it on import, so the constant is set as well.

    Without a dashboard, Ray still starts a process for usage statistics. Even when those are off, that process queries
    the metadata endpoints of three cloud providers. So it is not started.

    Nor is the autoscaler, which has no nodes to add, and the dashboard's agent runs in its minimal form.
    """
    variable = ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR
    before = os.environ.get(variable)
    os.environ[variable] = "0"
    try:
        with (
            patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
            patch.multiple(node.Node, start_api_server=_do_nothing, start_monitor=_do_nothing),
            patch.object(node.Node, "start_ray_processes", _start_and_await_raylet),
            patch.object(utils, "get_dashboard_dependency_error", ImportError),
        ):
            yield
    finally:
        if before is None:
            del os.environ[variable]
        else:
            os.environ[variable] = before


def without_callback_census() -> AbstractContextManager[object]:
    """Keep Tune from importing W&B and MLflow only to count its callbacks, for usage statistics."""
    return patch("ray.air._internal.usage.tag_callbacks", _do_nothing)


class _RayWithoutPut:
    """Stands in for the module `ray`, with a `put` that stores nothing."""

    def __getattr__(self, name: str) -> Any:
        return getattr(ray, name)

    @staticmethod
    def put(value: Any) -> Any:
        return value


def runner_arguments_by_value() -> AbstractContextManager[Any]:
    """Keep RLlib's runner group from calling `ray.put`.

    The group calls it even with no remote runner, which would start a cluster. With remote runners, it puts their
    config in the object store, and Ray then logs an error that they may fail to restart.
    """
    return patch("ray.rllib.env.env_runner_group.ray", _RayWithoutPut())


class NoLogFolder:
    """A mixin that keeps an algorithm that runs outside Tune from leaving an empty folder in ~/ray_results."""

    _logdir: Any

    def _setup_logdir(self: Any) -> None:
        if self._storage:
            super()._setup_logdir()  # type: ignore[misc]
        else:
            self._logdir = tempfile.gettempdir()


def exact_path_pattern(glob: str) -> re.Pattern[str]:
    """Compile a .gitignore pattern into a regex that matches a listed folder itself, and not the paths inside it."""
    regex, _ = GitWildMatchPattern.pattern_to_regex(f"!{glob}")  # Only a negated pattern is compiled in that way.
    return re.compile(regex)


def local_cpus() -> int:
    """Count the cores that a Ray started here would have, which respects a container's limit."""
    return int(utils.get_num_cpus(override_docker_cpu_warning=True))


def has_local_gpus() -> bool:
    """Tell whether a Ray started here would find a GPU."""
    manager = accelerators.get_accelerator_manager_for_resource("GPU")
    return bool(manager and manager.get_current_node_num_accelerators())


def local_memory() -> int:
    """Return this machine's bytes of memory, which respects a container's limit."""
    return int(get_system_memory())


def autoscales() -> bool:
    """Tell whether the connected cluster has an autoscaler that can add nodes.

    Ray's launcher and KubeRay give each node a type. On a fixed cluster, the monitor makes one up from the node's id.
    """
    nodes = get_cluster_resource_state(internal_kv_get_gcs_client()).node_states
    types = {node.ray_node_type_name for node in nodes}
    v1_status = json.loads(_internal_kv_get(ray_constants.DEBUG_AUTOSCALING_STATUS) or "{}")
    types.update(v1_status.get("autoscaler_report", {}).get("active_nodes", {}))
    made_up_types = {format_readonly_node_type(node.node_id.hex()) for node in nodes}
    return bool(types - made_up_types - {""})


def autoscaler_refuses(group: PlacementGroup) -> bool:
    """Tell whether the autoscaler has marked the placement group as infeasible. Autoscaler v1 never reports that."""
    status = GetClusterStatusReply.FromString(internal_kv_get_gcs_client().get_cluster_status(timeout_s=10))
    refused = status.autoscaling_state.infeasible_gang_resource_requests
    return any(group.id.hex() in request.details for request in refused)


class SharedFlag:
    """A flag that any process of the cluster can read, even while its actor is busy. It needs no actor itself."""

    def __init__(self) -> None:
        self._key = f"runsleuth-flag-{uuid.uuid4().hex}"

    def set(self) -> None:
        """Set the flag. It cannot be cleared."""
        _internal_kv_put(self._key, b"set")

    def is_set(self) -> bool:
        """Tell whether any process has set the flag."""
        return _internal_kv_get(self._key) is not None


def adopt_env(runner: Any, envs: Any, seed: int | None) -> None:
    """Install a vector env on RLlib's env runner, as its `make_env` would. `seed` is for the first reset."""
    from ray.rllib.callbacks.utils import make_callback  # Importing RLlib takes seconds, and only runners need it.
    from ray.rllib.env.env_context import EnvContext

    runner.env = envs
    runner.num_envs = envs.num_envs
    runner._seed = seed
    runner._needs_initial_reset = True
    context = EnvContext(runner.config.env_config, runner.worker_index, num_workers=runner.num_workers)
    make_callback(
        "on_environment_created",
        callbacks_objects=runner._callbacks,
        callbacks_functions=runner.config.callbacks_on_environment_created,
        kwargs={"env_runner": runner, "metrics_logger": runner.metrics, "env": envs.unwrapped, "env_context": context},
    )


class SameStepEpisodes:
    """Lets RLlib's env runner step an env that has already reset a copy when its episode ends.

    RLlib would take the copy's next step for its reset. Here the next episode begins at once instead, from the env's
    `first_observations`, and its row of the module's next input is replaced.
    """

    def _new_episode(self: Any, env_index: int, episodes: Any = None) -> None:
        episodes = episodes or self._ongoing_episodes
        follows_another = episodes[env_index] is not None
        super()._new_episode(env_index, episodes)  # type: ignore[misc]
        first_observations = getattr(self.env, "first_observations", {})
        if not follows_another or env_index not in first_observations:
            return
        episodes[env_index].add_env_reset(observation=first_observations[env_index])
        inputs = self._env_to_module(
            episodes=[episodes[env_index]], rl_module=self.module, explore=self.config.explore, shared_data={}
        )
        for batch, [row] in zip(tree.flatten(self._cached_to_module), tree.flatten(inputs), strict=True):
            batch[env_index] = row
        self._make_on_episode_callback("on_episode_start", env_index, episodes)


def has_learner_connector(config: Any) -> bool:
    """Say whether the user has added to the pipeline that turns episodes into a learner's batch."""
    return config._learner_connector is not None


def kill_remote_runners(group: Any) -> None:
    """Kill the remote runners of a runner group. The group's own `stop` never returns if one of them hangs."""
    group._worker_manager.clear()


def seed_without_compiler() -> None:
    """Have RLlib seed a torch without CUDA as it would, but for `use_deterministic_algorithms`.

    That imports torch's compiler, which takes seconds in each process. The debug mode is the same switch.
    """
    import torch
    from ray.rllib.utils.debug import deterministic

    def set_torch_seed(seed: int | None = None) -> None:
        torch.manual_seed(seed)
        torch.set_deterministic_debug_mode("error")
        # Otherwise that mode first fills each new tensor with NaN.
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]

    if torch.version.cuda is None:
        deterministic.set_torch_seed = set_torch_seed


def _drop_messages(logger: logging.Logger, containing: str) -> None:
    logger.addFilter(lambda record: containing not in record.getMessage())


def silence_notices() -> None:
    """Drop warnings that RLlib logs about its own defaults, calls and imports. No user can act on them."""
    _drop_messages(logging.getLogger("ray.rllib.algorithms.algorithm_config"), "This is the new default behavior")
    # The error is raised as well, and its traceback goes into the run folder.
    _drop_messages(logging.getLogger("ray.rllib"), "This env will not be recreated")
    _drop_messages(deprecation.logger, "`RLModule(config=[RLModuleConfig object])`")
    _drop_messages(deprecation.logger, "appo_torch_rl_module.APPOTorchRLModule")
