"""The keys of `model` and `training` for the algorithms that learn from a replay buffer. See docs/off_policy.md."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, FiniteFloat, model_validator

from runsleuth.experiment.algorithm_keys import Model
from runsleuth.experiment.fields import AUTO, Count, CountFromZero, Positive, Schedule, Section, Share

PositiveShare = Annotated[float, Field(gt=0, le=1)]


class ReplayModel(Model):
    """The keys of `model`, with the defaults that suit Q-values, which may run into the thousands."""

    hidden: list[Count] = [256, 256]
    activation: Literal["tanh", "relu"] = "relu"
    initialization: Literal["orthogonal", "uniform"] = "uniform"

    @model_validator(mode="before")
    @classmethod
    def _has_no_policy_gradient_keys(cls, value: Any) -> Any:
        keys = value if isinstance(value, dict) else {}
        if keys.get("module"):
            raise ValueError("has a module, which sac and dqn cannot train. Give them your network as model.encoder.")
        if keys.get("log_std_init"):
            raise ValueError("has a log_std_init, which sac and dqn do not read")
        return value


class SACModel(ReplayModel):
    """The keys of `model` for `sac`."""

    initial_temperature: Positive = 1.0

    @property
    def implied(self) -> dict[str, Any]:
        """That its actions pass through tanh."""
        return {"squashed": True}


class DQNModel(ReplayModel):
    """The keys of `model` for `dqn`."""

    dueling: bool = False


class ReplayTraining(Section):
    """The keys of `training` that `sac` and `dqn` share. The defaults here are SAC's."""

    lr: Schedule = 3e-4
    gamma: Share = 0.99
    n_step: Count = 1
    batch_size: Count = 256
    buffer_size: Count = 1_000_000
    save_buffer: bool = True
    learning_starts: CountFromZero = 1000
    steps_per_round: Count = 32
    updates_per_step: Positive = 1.0
    rounds_per_iteration: Count = 32
    tau: PositiveShare = 0.005
    target_network_update_freq: Count = 1
    grad_clip: Positive | None = None

    @model_validator(mode="after")
    def _buffer_holds_a_round(self) -> Self:
        if self.buffer_size < 2 * self.steps_per_round:
            raise ValueError(
                f"needs a buffer_size of at least twice its steps_per_round, which is {self.steps_per_round:,}, "
                f"and has {self.buffer_size:,}"
            )
        return self


def _none_if_auto(value: object) -> object:
    return None if value == AUTO else value


class SACTraining(ReplayTraining):
    """The keys of `training` for `sac`."""

    temperature_lr: Schedule | None = None
    target_entropy: Annotated[FiniteFloat | None, BeforeValidator(_none_if_auto)] = None


def _within_one(schedule: float | list[list[float]]) -> float | list[list[float]]:
    largest = max(value for _, value in schedule) if isinstance(schedule, list) else schedule
    if largest > 1:
        raise ValueError(f"is a probability, and must not be above 1, as {largest:g} is")
    return schedule


class DQNTraining(ReplayTraining):
    """The keys of `training` for `dqn`."""

    lr: Schedule = 5e-4
    batch_size: Count = 128
    buffer_size: Count = 100_000
    steps_per_round: Count = 128
    updates_per_step: Positive = 0.25
    rounds_per_iteration: Count = 16
    tau: PositiveShare = 1.0
    target_network_update_freq: Count = 64
    epsilon: Annotated[Schedule, AfterValidator(_within_one)] = [[0, 1.0], [10_000, 0.05]]
