"""The experiment file's keys, types and defaults. docs/experiments.md describes each."""

import math
from itertools import pairwise
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator, model_validator

AUTO = "auto"


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value  # 5e5 is a fine step count


def _is_number(value: Any, least: float) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and least <= value < math.inf


def _schedule(value: Any) -> Any:
    if _is_number(value, 0):
        return float(value)
    if not isinstance(value, list) or not all(isinstance(point, list) and len(point) == 2 for point in value):
        raise ValueError(f"must be a number from 0 up, or a list of [env steps, value] pairs, not {value!r}")
    if len(value) < 2 or not all(_is_number(number, 0) for point in value for number in point):
        raise ValueError("needs two or more [env steps, value] pairs of numbers from 0 up")
    if value[0][0] != 0 or any(int(a[0]) >= int(b[0]) for a, b in pairwise(value)):
        raise ValueError("needs env steps that start at 0 and rise")
    return [[int(steps), float(level)] for steps, level in value]


def _or_auto(least: int, *, whole: bool) -> PlainValidator:
    def check(value: Any) -> Any:
        value = _whole(value)
        if value == AUTO or (_is_number(value, least) and (isinstance(value, int) or (not whole and value < 1))):
            return value
        raise ValueError(f"must be auto or a {'whole ' if whole else ''}number from {least} up, not {value!r}")

    return PlainValidator(check)


Count = Annotated[int, BeforeValidator(_whole), Field(ge=1)]
CountFromZero = Annotated[int, BeforeValidator(_whole), Field(ge=0)]
Seed = Annotated[int, BeforeValidator(_whole), Field(ge=0, lt=2**31)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Share = Annotated[float, Field(ge=0, le=1)]
Schedule = Annotated[Any, PlainValidator(_schedule)]
Settings = Annotated[dict[str, Any], BeforeValidator(lambda value: {} if value is None else value)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _bare_heading_is_empty(cls, value: Any) -> Any:
        return {} if value is None else value


class Env(Section):
    id: Annotated[str, Field(min_length=1)]
    config: Settings = {}


class Model(Section):
    hidden: list[Count] = [128, 128]
    activation: Literal["tanh", "relu"] = "tanh"


class PPOTraining(Section):
    lr: Schedule = 3e-4
    gamma: Share = 0.99
    lambda_: Share = 0.95
    train_batch_size_per_learner: Count = 4096
    minibatch_size: Count = 512
    num_epochs: Count = 4
    clip_param: Positive = 0.2
    entropy_coeff: Schedule = 0.0
    log_barrier_coeff: Schedule = 0.0
    vf_loss_coeff: NonNegative = 0.5
    vf_clip_param: Positive = 1e6
    grad_clip: Positive | None = None
    weight_decay: NonNegative = 0.0
    overlap_sampling: bool = False
    normalize_observations: bool = False
    normalize_rewards: bool = False

    @model_validator(mode="after")
    def _minibatch_fits(self) -> Self:
        if self.minibatch_size <= self.train_batch_size_per_learner:
            return self
        if "minibatch_size" in self.model_fields_set:
            raise ValueError("has a minibatch_size larger than its train_batch_size_per_learner")
        return self.model_copy(update={"minibatch_size": self.train_batch_size_per_learner})


class Workers(Section):
    env_runners: Annotated[Any, _or_auto(0, whole=True)] = AUTO
    envs_per_runner: Annotated[Any, _or_auto(1, whole=True)] = AUTO
    learners: CountFromZero = 0
    gpus_per_learner: Annotated[Any, _or_auto(0, whole=False)] = AUTO


class Phase(Section):
    name: str
    env: Settings = {}
    promote_at: Annotated[float, Field(allow_inf_nan=False)] | None = None


class Curriculum(Section):
    window: Count = 50
    phases: Annotated[list[Phase], Field(min_length=1)]

    @model_validator(mode="after")
    def _phases_connect(self) -> Self:
        names = [phase.name for phase in self.phases]
        for phase in self.phases[:-1]:
            if phase.promote_at is None:
                raise ValueError(f'has no promote_at for phase "{phase.name}", so the next would never be reached')
            if names.count(phase.name) > 1:
                raise ValueError(f'has two phases named "{phase.name}"')
        return self


class Evaluation(Section):
    env: Settings = {}
    episodes: Count | None = None
    every_iterations: Count = 10


class Checkpoints(Section):
    every_iterations: Count = 10


class Stop(Section):
    env_steps: Count | None = None
    iterations: Count | None = None
    seconds: Positive | None = None

    @model_validator(mode="after")
    def _has_a_limit(self) -> Self:
        if not (self.env_steps or self.iterations or self.seconds):
            raise ValueError("needs one of env_steps, iterations or seconds")
        return self

    def share_done(self, env_steps: int, iteration: int, seconds: float) -> float:
        pairs = ((env_steps, self.env_steps), (iteration, self.iterations), (seconds, self.seconds))
        return max(done / limit for done, limit in pairs if limit)


class Sweep(Section):
    seeds: list[Seed] = [0]
    samples: Count = 1
    metric: str = "eval/episode_return"
    scheduler: Literal["none", "asha", "pbt"] = "none"
    space: Settings = {}


class Experiment(Section):
    name: str
    seed: Seed = 0
    env: Env
    algorithm: Literal["ppo"] = "ppo"
    model: Model = Model()
    training: PPOTraining = PPOTraining()
    adjoint_clip: Annotated[float, Field(ge=0)] = 10.0
    workers: Workers = Workers()
    curriculum: Curriculum | None = None
    evaluation: Evaluation = Evaluation()
    runtime_env: Settings = {}
    checkpoint: Checkpoints = Checkpoints()
    stop: Stop
    sweep: Sweep | None = None
