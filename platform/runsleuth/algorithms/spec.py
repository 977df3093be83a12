"""The description of an algorithm that the rest of the platform reads. Nothing else checks an algorithm's name."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from runsleuth.algorithms.memory import Sizes, weight_sizes
from runsleuth.learners.clip_limits import auto_limit
from runsleuth.schema.data_source import EnvFacts, Source
from runsleuth.schema.experiment import Experiment

if TYPE_CHECKING:
    from ray.rllib.algorithms.algorithm import Algorithm as RLlibAlgorithm

MAX_TENSOR_ENVS = 4096
MAX_NATIVE_ENVS = 256
MAX_LOOPED_ENVS = 16
MAX_WAITING_ENVS = 32  # for subprocess envs that mostly wait, and so need no core each
WAITING_ENVS_BYTES = 2 * 10**9  # the most memory that so many subprocesses may take


@dataclass(frozen=True, kw_only=True)
class RLlibClasses:
    """The RLlib classes that train an experiment. Each key of `training` becomes an attribute of their config."""

    algorithm: "type[RLlibAlgorithm]"
    runner: type
    learner: type
    module: type
    model_config: dict[str, Any]
    settings: dict[str, Any] = field(default_factory=dict)  # further attributes of the config


@dataclass(frozen=True, kw_only=True)
class BatchSpec:
    """The size of one iteration's data, and how it may be divided.

    `auto` values under `workers` are chosen from this.
    """

    size: int
    key: str  # the experiment file's key that sets the size
    least_for_runner: int  # the smallest share worth a runner. A smaller one costs more to send than to sample.
    least_for_env: int  # the smallest share worth an env
    most_envs: int  # for one runner
    # Each runner sends this many steps of each env whenever it is ready. None: the runners divide the batch.
    fragment_length: int | None = None
    sampled_by_learners: bool = False  # Each learner steps `envs_per_runner` copies of a tensor env, with no runner.


def most_envs(facts: EnvFacts) -> int:
    """Return how many envs are worth giving to one runner of the array path."""
    if facts.stock_reason:
        return MAX_LOOPED_ENVS
    if facts.returns_tensors:
        return MAX_TENSOR_ENVS
    if facts.has_native_vector_env:
        return MAX_NATIVE_ENVS
    waits = facts.slow_step is not None and facts.slow_step.mostly_waits
    is_small = facts.process_bytes is not None and MAX_WAITING_ENVS * facts.process_bytes < WAITING_ENVS_BYTES
    return MAX_WAITING_ENVS if waits and is_small else MAX_LOOPED_ENVS


@dataclass(frozen=True, kw_only=True)
class AlgorithmSpec:
    """One algorithm. Its functions take the experiment, and the facts of its env or logs.

    Attributes:
        keys: the experiment file's keys, with this algorithm's `training`.
        parts: gives its RLlib classes. It imports them as it runs, so that checking a file does not wait for torch.
        batch: gives the size of an iteration's data.
        sizes: gives lower bounds of the memory that it takes beside its batch.
        source: its kind of data, with the evaluator for that. None means the experiment's env.
        action_spaces: the names of the Gymnasium spaces in which it can act. None means all that the adapter serves.
        check: raises `InputError` for settings that do not go with the env.
        stock_reason: says why it must leave the array path for RLlib's own runner, or gives None.
        auto_clip: gives the limit that `adjoint_clip: auto` stands for, or `auto` if its learner sets one as it trains.
        has_critic: whether its module also estimates values.
        critic_only: what `model.critic_only` may name: nothing, vectors, or also images, whose CNN it must train.
        serves_memory: whether it can train a module that carries a state from step to step.
        serves_teacher: whether it can imitate a `teacher`.
        serves_several_agents: whether it can train on a PettingZoo env.
    """

    keys: type[Experiment]
    parts: Callable[[Experiment, EnvFacts], RLlibClasses]
    batch: Callable[[Experiment, EnvFacts], BatchSpec]
    sizes: Callable[[Experiment, EnvFacts], Sizes] = weight_sizes
    source: Source | None = None
    action_spaces: tuple[str, ...] | None = None
    check: Callable[[Experiment, EnvFacts], None] = lambda experiment, facts: None
    stock_reason: Callable[[Experiment, EnvFacts], str | None] = lambda experiment, facts: None
    auto_clip: Callable[[EnvFacts], float | str] = lambda facts: auto_limit(facts.action_space)
    has_critic: bool = True
    critic_only: Literal["nothing", "vectors", "images"] = "vectors"
    serves_memory: bool = False
    serves_teacher: bool = False
    serves_several_agents: bool = False
