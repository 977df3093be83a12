"""The keys of `model`, for the algorithms that act in an env."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from runsleuth.models.architecture import NATURE_CNN
from runsleuth.schema.fields import (
    Count,
    Part,
    Section,
)


def _known_encoder_settings(encoder: Part) -> Part:
    features = encoder.config.get("features", 1)
    is_count = type(features) is int and features > 0
    if encoder.id == NATURE_CNN and not (is_count and encoder.config.keys() <= {"features"}):
        raise ValueError(f'takes one setting for {NATURE_CNN}, a whole number of "features", not {encoder.config}')
    return encoder


class Model(Section):
    """The keys of `model` for the algorithms that act in an env."""

    hidden: list[Count] = [128, 128]
    activation: Literal["tanh", "relu"] = "tanh"
    initialization: Literal["orthogonal", "uniform"] = "orthogonal"
    log_std_init: Annotated[float, Field(ge=-20, le=20)] = 0.0
    encoder: Annotated[Part, AfterValidator(_known_encoder_settings)] | None = None
    memory: Literal["lstm", "gru"] | None = None
    memory_size: Count = 128
    module: Part | None = None
    critic_only: Annotated[list[str], BeforeValidator(lambda keys: [keys] if isinstance(keys, str) else keys)] = []

    @property
    def implied(self) -> dict[str, Any]:
        """What the algorithm fixes of the network. No key can change it, and a stored policy must still say it."""
        return {}

    @model_validator(mode="after")
    def _each_key_is_read(self) -> Self:
        changed = [key for key in self.model_dump(exclude_defaults=True) if key != "module"]
        if self.module and changed:
            raise ValueError(f'has a module, which takes the place of "{changed[0]}". Give it settings in its config.')
        if "memory_size" in changed and "memory" not in self.model_fields_set:
            raise ValueError("has a memory_size and no memory. Add memory: lstm, or memory: gru.")
        return self
