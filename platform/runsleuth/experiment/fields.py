"""The kinds of value that an experiment file's keys take."""

import math
from itertools import pairwise
from typing import Annotated, Any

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


def or_auto(least: int, *, whole: bool) -> PlainValidator:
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
