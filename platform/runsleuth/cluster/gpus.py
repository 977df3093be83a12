"""Finds the GPUs that torch can compute on. The counts of Ray and `torch.cuda.device_count` include unusable ones."""

import warnings
from dataclasses import dataclass

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from runsleuth.cluster.session import node_is_alive
from runsleuth.errors import one_line

TIMEOUT_SECONDS = 30 * 60  # A node may first have to install the runtime_env.
# The check reserves no GPU, so that it never waits for a busy one. A cluster may be set to hide GPUs from such a task.
KEEP_GPUS_VISIBLE = {"env_vars": {"RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}}


@dataclass(frozen=True)
class Gpus:
    """How many GPUs a learner may be given, and why the others that are present cannot be used."""

    usable: float
    fault: str | None = None


def _has_kernels(capability: tuple[int, int]) -> bool:
    """Tell whether torch was built for a card of this compute capability.

    Machine code, such as sm_80, runs on later cards of its own generation. PTX, such as compute_80, runs on all later
    ones. Running a test kernel would also work, but would hold memory on each card until this process exits.
    """
    import torch

    targets = torch.cuda.get_arch_list()
    for target in targets:
        kind, _, number = target.partition("_")
        built_for = divmod(int(number.rstrip("af")), 10)
        if built_for <= capability and (kind == "compute" or built_for[0] == capability[0]):
            return True
    return not targets


def _why_unusable(index: int) -> str | None:
    import torch

    if torch.version.cuda is None:  # AMD's cards have no compute capability.
        return None
    try:
        major, minor = torch.cuda.get_device_capability(index)
    except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
        return f"torch cannot open GPU {index} ({one_line(error)})"
    if _has_kernels((major, minor)):
        return None
    return f"torch {torch.__version__} is not built for GPU {index}, whose compute capability is {major}.{minor}"


def local_gpus() -> Gpus:
    """Count this machine's cards up to the first that torch cannot use, since learners are given them in order."""
    import torch  # The driver of a sweep needs it for nothing else.

    present = torch.cuda.device_count()
    if not present:
        return Gpus(0)
    with warnings.catch_warnings(record=True) as caught:  # Only a warning says that the driver is too old.
        warnings.simplefilter("always")
        if not torch.cuda.is_available():
            warning = str(caught[0].message) if caught else "torch.cuda.is_available() is false"
            first_sentence = " ".join(warning.split()).partition(". ")[0]
            return Gpus(0, f"torch {torch.__version__} cannot start CUDA ({first_sentence})")
        for index in range(present):
            fault = _why_unusable(index)
            if fault:
                return Gpus(index, fault)
    return Gpus(present)


def _why_unusable_on_this_node(offered: float) -> str | None:
    """Return why torch cannot use all the GPUs that Ray offers on the node that runs this, or None."""
    import torch

    gpus = local_gpus()
    if gpus.fault and gpus.usable < offered:
        return gpus.fault
    return None if gpus.usable else f"torch {torch.__version__} sees no GPU"


def cluster_gpus() -> Gpus:
    """Count the cluster's usable GPUs, by asking torch on each node that has any.

    If one GPU is unusable the count is 0, since Ray may place a learner on any of them.
    """
    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("GPU")]
    ask = ray.remote(num_cpus=0, max_retries=0, max_calls=1, runtime_env=KEEP_GPUS_VISIBLE)(_why_unusable_on_this_node)
    answers = []
    for node in nodes:
        place = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        answers.append(ask.options(scheduling_strategy=place).remote(node["Resources"]["GPU"]))

    usable = 0.0
    for node, answer in zip(nodes, answers, strict=True):
        try:
            fault = ray.get(answer, timeout=TIMEOUT_SECONDS)
        except RayError as error:
            if not node_is_alive(node["NodeID"]):
                continue
            last_line = str(error).strip().rpartition("\n")[2]
            fault = f"torch could not be asked ({type(error).__name__}: {last_line})"
        if fault:
            return Gpus(0, f"on the node {node['NodeManagerAddress']}, {fault}")
        usable += node["Resources"]["GPU"]
    return Gpus(usable)
