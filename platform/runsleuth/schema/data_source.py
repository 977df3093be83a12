"""Where an algorithm's data comes from: what is known of it before launch, and how a run is evaluated on it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from gymnasium import Space

from runsleuth.agents.evaluation import Scores
from runsleuth.envs.adapter import Interface
from runsleuth.envs.timing import StepTime
from runsleuth.schema.experiment import Experiment

AGENT = "agent"  # the name of the trained agent among its baselines
# The settings of the env that is evaluated on, where a sweep has changed `env.config`. None means `env.config`.
EvaluationBase = Mapping[str, Any] | None


@dataclass(frozen=True, kw_only=True)
class EnvFacts:
    """What launching needs to know of an experiment's env or logs."""

    subject: str  # the env's id, or the path of the logs
    interface: Interface
    provenance: dict[str, Any]  # what the run folder records of the data
    split: str | None  # on which it is evaluated
    observation_space: Space[Any] | None = None  # the env's own, inside its wrappers
    action_space: str | None = None  # its kind, such as "Discrete"
    has_native_vector_env: bool = False  # whether it has a native vector env that `env.vectorization` allows
    native_metadata: Mapping[str, Any] = field(default_factory=dict)  # of that vector env
    is_vector_only: bool = False  # whether that is its only form
    policies_summary: str | None = None  # of a PettingZoo env, for the user
    returns_tensors: bool = False
    is_differentiable: bool = False  # whether it returns tensors and has `detach_state`
    slow_step: StepTime | None = None  # None for a fast env, or where there is nothing to choose
    process_bytes: int | None = None  # of one copy in a process of its own, if that was tried and worked
    ineffective_setting: str | None = None  # why a mask or a wrapper cannot work as meant. A new run is refused.
    has_memory: bool = False  # whether the experiment's network carries a state from step to step
    stock_reason: str | None = None  # why this experiment needs RLlib's stock runner instead of the array runner
    info_keys: tuple[str, ...] = ()  # that the env gave, if the experiment names any, for a later refusal to list
    outputs: tuple[str, ...] = ()  # the dotted keys of the files that the env wrote while it was tried

    @property
    def is_multi_agent(self) -> bool:
        """Whether it is a PettingZoo env."""
        return self.policies_summary is not None


class Evaluator(Protocol):
    """Scores a run in progress, and keeps the results of its latest evaluation."""

    def open(self) -> None:
        """Forget the latest evaluation, and get ready for the next."""

    def play_agent(self, module: Any, interface: Interface) -> None:
        """Evaluate the live RLlib module. If this is cut off, there is no score."""

    def play_baselines(self) -> None:
        """Evaluate the baselines in the same way as the agent."""

    def scores(self) -> dict[str, Scores]:
        """Return the scores of the latest evaluation, by agent."""

    def store(self, run: Path) -> None:
        """Write the details of the latest evaluation into a run folder."""

    def close(self) -> None:
        """Free what it holds. It can be opened again."""


@dataclass(frozen=True)
class Source:
    """A kind of data: an env, or logs. Both functions take the experiment, its evaluation base and a free env index."""

    survey: Callable[[Experiment, EvaluationBase, int], EnvFacts]
    evaluator: Callable[[Experiment, EvaluationBase, int], Evaluator]
