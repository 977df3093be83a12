"""The experiment file's keys, types and defaults. docs/experiments.md describes each."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainValidator,
    PrivateAttr,
    ValidationInfo,
    model_validator,
)

from runsleuth.envs.rewards import UNATTRIBUTED, RewardKeys
from runsleuth.redaction import without_secrets
from runsleuth.runs.fingerprints import split_source
from runsleuth.runs.scores import DEFAULT_METRIC, EVALUATION, is_episode_mean, mode_of
from runsleuth.runs.storage import S3
from runsleuth.schema.curriculum import CurriculumKeys
from runsleuth.schema.env import Env
from runsleuth.schema.fields import (
    AUTO,
    Count,
    CountFromZero,
    LimitOrAuto,
    Mode,
    PartList,
    Positive,
    Schedule,
    Section,
    Seed,
    Settings,
    or_auto,
)
from runsleuth.schema.metric_names import check_threshold, column_name
from runsleuth.schema.model import Model
from runsleuth.schema.sweep import Sweep
from runsleuth.schema.trackers import Trackers
from runsleuth.variables import keep_out_of_messages

DEFAULT_ALGORITHM = "ppo"
KNOWN_ALGORITHMS = "algorithms"  # in the context of a validation: the names that `algorithm` may have
ALGORITHM_SECTIONS = ("model", "training")  # Each algorithm has its own keys and defaults for these.
MODULE_KEYS = {"normalize_observations", "normalize_rewards", "max_seq_len"}  # keys of `training` for the network


class Workers(Section):
    """How many processes and envs sample and learn."""

    env_runners: Annotated[Any, or_auto(0, whole=True)] = AUTO
    envs_per_runner: Annotated[Any, or_auto(1, whole=True)] = AUTO
    learners: CountFromZero = 0
    gpus_per_learner: Annotated[Any, or_auto(0, whole=False)] = AUTO
    hang_seconds: Positive = 300.0


def _without_prefix(score: str) -> str:
    return score.removeprefix(EVALUATION)


class Evaluation(Section):
    """On what, and how often, the agent is evaluated, and the score that chooses its best checkpoint."""

    env: Settings = {}
    wrappers: PartList | None = None  # None stands for `env.wrappers`
    episodes: Count | None = None
    every_iterations: Count = 10
    metric: Annotated[str, Field(min_length=1), AfterValidator(_without_prefix)] | None = None
    mode: Mode = "max"


class Teacher(Section):
    """An agent to imitate, and the weight of that in the loss. A bare name stands for `{agent: ...}`."""

    agent: Annotated[str, Field(min_length=1)]
    weight: Schedule = 1.0

    @model_validator(mode="before")
    @classmethod
    def _bare_name_is_an_agent(cls, value: object) -> object:
        return {"agent": value} if isinstance(value, str) else value

    @property
    def is_trained(self) -> bool:
        """Whether it is a run or an export, whose place the loader has made absolute."""
        return self.agent.startswith(("/", S3)) and not split_source(self.agent)[1]


class Checkpoints(Section):
    """How often a checkpoint is saved."""

    every_iterations: Count = 10


def _checked_targets(targets: dict[str, Any]) -> dict[str, Any]:
    for metric, target in targets.items():
        try:
            column_name(metric)
        except ValueError as error:
            raise ValueError(f'has "{metric}", which {error}') from None
        has_direction = isinstance(target, dict) and list(target) in (["at_least"], ["at_most"])
        [bound] = target.values() if has_direction else [target]
        if type(bound) not in (int, float) or not math.isfinite(bound):
            raise ValueError(f"must give {metric} a number, {{at_least: N}} or {{at_most: N}}, not {target!r:.60}")
        check_threshold(metric, bound, "as a target")
    return targets


class Stop(Section):
    """The limits and targets, of which the first one reached ends the run."""

    env_steps: Count | None = None
    iterations: Count | None = None
    seconds: Positive | None = None
    reached: Annotated[Settings, AfterValidator(_checked_targets)] = {}

    @model_validator(mode="after")
    def _can_end(self) -> Self:
        if not (self.env_steps or self.iterations or self.seconds or self.reached):
            raise ValueError("needs one of env_steps, iterations or seconds, or a target under reached")
        return self

    def share_done(self, env_steps: int, iteration: int, seconds: float) -> float:
        """Return how near these counts are to the nearest limit. 1 or more means that the run is over."""
        pairs = ((env_steps, self.env_steps), (iteration, self.iterations), (seconds, self.seconds))
        return max((done / limit for done, limit in pairs if limit), default=0)


def _without_mixed_targets(stop: Stop, info: ValidationInfo) -> Stop:
    curriculum = info.data.get("curriculum")
    for column in stop.reached if curriculum and curriculum.tasks else ():
        if is_episode_mean(column) or column.startswith("best_worker/"):
            instead = EVALUATION + column if is_episode_mean(column) else DEFAULT_METRIC
            raise ValueError(f"has a target for {column}, which mixes easy and hard curriculum.tasks. Use {instead}")
    return stop


def _checked_policies(value: object) -> dict[str, list[str]] | None:
    if not value and isinstance(value, dict | None):
        return None
    given = value.items() if isinstance(value, dict) else [("", value)]
    policies = {name: globs if isinstance(globs, list) else [globs] for name, globs in given}
    for name, globs in policies.items():
        is_name = isinstance(name, str) and re.fullmatch(r"[\w-]{1,100}", name)
        if not (is_name and globs and all(type(glob) in (str, int) for glob in globs)):
            raise ValueError(
                "must give each policy a name of letters, digits, _ and -, and a pattern or a list of its agents, "
                f'as in {{hunters: "adversary_*"}}, not {value!r:.60}'
            )
    return {name: list(map(str, globs)) for name, globs in policies.items()}


def _known_algorithm(name: object, info: ValidationInfo) -> object:
    known = (info.context or {}).get(KNOWN_ALGORITHMS, [name])
    if name not in known:
        raise ValueError(f"must be {', '.join(map(repr, known[:-1]))} or {known[-1]!r}, not {name!r:.60}")
    return name


@dataclass(frozen=True)
class Origin:
    """What is known of an experiment's file, beyond its values. It is neither stored nor compared."""

    folder: Path | None = field(default=None, compare=False)
    default_keys: Mapping[str, set[str]] = field(default_factory=dict, compare=False)  # keys left out, by section


class Experiment(Section):
    """What all algorithms share. Each algorithm's description has a subclass with its own `training`."""

    PATH_KEYS: ClassVar[tuple[str, ...]] = ()  # top-level keys that name a file of data

    name: str
    seed: Seed = 0
    env: Env
    algorithm: Annotated[str, BeforeValidator(_known_algorithm)] = DEFAULT_ALGORITHM
    model: Model = Model()
    policies: Annotated[Any, PlainValidator(_checked_policies)] = None
    training: Any
    adjoint_clip: LimitOrAuto = AUTO
    workers: Workers = Workers()
    curriculum: CurriculumKeys | None = None
    callbacks: PartList = []
    init_from: Annotated[str, Field(min_length=1)] | None = None
    teacher: Teacher | None = None
    evaluation: Evaluation = Evaluation()
    runtime_env: Settings = {}
    checkpoint: Checkpoints = Checkpoints()
    stop: Annotated[Stop, AfterValidator(_without_mixed_targets)]
    sweep: Sweep | None = None
    trackers: Trackers | None = None
    _origin: Origin = PrivateAttr(default=Origin())

    @model_validator(mode="before")
    @classmethod
    def _keep_secrets_out_of_messages(cls, data: Any) -> Any:
        keep_out_of_messages(data)
        return data

    @property
    def origin(self) -> Origin:
        """What is known of the file that it came from."""
        return self._origin

    def with_origin(self, origin: Origin) -> Self:
        """Return a copy that knows its file."""
        experiment = self.model_copy()
        experiment._origin = origin
        return experiment

    def as_written(self) -> dict[str, Any]:
        """Return the values without the defaults of `ALGORITHM_SECTIONS`, which depend on the algorithm."""
        return self.model_dump(exclude=self.origin.default_keys)

    @property
    def metric(self) -> str:
        """The column by which a sweep ranks settings."""
        return (self.sweep and self.sweep.metric) or self._evaluation_column

    @property
    def _evaluation_column(self) -> str:
        return EVALUATION + self.evaluation.metric if self.evaluation.metric else DEFAULT_METRIC

    def mode_of(self, column: str) -> Mode:
        """Return "min" for a metric that the experiment minimises anywhere, and else "max"."""
        keys = product(("evaluation", "sweep", "curriculum"), ("metric", "mode"))
        return mode_of(column, {f"{block}.{key}": getattr(getattr(self, block), key, None) for block, key in keys})

    def named_metrics(self) -> list[tuple[str, str]]:
        """Return each key that names a metric, with the metric's column."""
        named = [
            ("evaluation.metric", self.evaluation.metric and self._evaluation_column),
            ("curriculum.metric", self.curriculum and self.curriculum.metric),
            *(("stop.reached", column) for column in self.stop.reached),
            ("sweep.metric", self.sweep and self.sweep.metric),
        ]
        return [(key, column) for key, column in named if column]

    def trained_agents(self) -> dict[str, str]:
        """Return the runs and exports that it reads, by their keys."""
        teacher = self.teacher.agent if self.teacher and self.teacher.is_trained else None
        return {key: name for key, name in (("init_from", self.init_from), ("teacher", teacher)) if name}

    def merit(self, score: float) -> float:
        """Return a value of `metric`, negated if it is minimised, so that higher is always better."""
        return -score if self.mode_of(self.metric) == "min" else score

    def all_reward_weights(self) -> list[dict[str, float]]:
        """Return the env's reward weights, and then those of each phase or task."""
        return [self.env.reward_weights, *(self.curriculum.weights() if self.curriculum else [])] if self.env else []

    @property
    def assumes_summands(self) -> bool:
        """Whether it has reward weights, and does not say what becomes of the reward that no component covers."""
        names = {name for weights in self.all_reward_weights() for name in weights}
        return bool(names) and UNATTRIBUTED not in names

    def reward_keys(self) -> RewardKeys | None:
        """Return how training's envs find and weigh their reward's components, or None if they stay as they are."""
        if not (self.env.reward_components or any(self.all_reward_weights())):
            return None
        return RewardKeys(components=self.env.reward_components, weights=self.env.reward_weights)

    @property
    def overlaps(self) -> bool:
        """Whether the runners sample while the learner learns."""
        return False

    def ray_runtime_env(self) -> dict[str, Any]:
        """Return `runtime_env` without its empty entries."""
        return {key: value for key, value in self.runtime_env.items() if value}

    def without_secrets(self) -> Self:
        """Return a copy whose `runtime_env` holds no token or password."""
        return self.model_copy(update={"runtime_env": without_secrets(self.runtime_env)})

    def stored(self) -> dict[str, Any]:
        """Return the values to store in a run's folder. The env's secrets stay, since resuming needs them."""
        return self.without_secrets().model_dump()


def _no_env(value: Any) -> None:
    if value is not None:
        raise ValueError("does not apply to an algorithm that learns from logs and has no env")


class LogExperiment(Experiment):
    """What the algorithms that learn from logs share."""

    PATH_KEYS: ClassVar = ("logs",)

    logs: Annotated[str, Field(min_length=1)]
    env: Annotated[Any, PlainValidator(_no_env)] = None
    curriculum: Annotated[Any, PlainValidator(_no_env)] = None
    policies: Annotated[Any, PlainValidator(_no_env)] = None
