"""The experiment file's keys under `algorithm: bc`."""

import re
from typing import Annotated, ClassVar

from pydantic import Field

from runsleuth.schema.experiment import Experiment
from runsleuth.schema.fields import Count, NonNegative, Schedule, Section

MINARI_ID = re.compile(r"-v\d+$")  # how the id of a dataset ends, which `logs` may give in place of a path


class CloningTraining(Section):
    """The keys of `training` for `bc`."""

    lr: Schedule = 1e-3
    weight_decay: NonNegative = 0.0
    batch_size: Count = 256
    updates_per_iteration: Count = 32
    held_out: Annotated[float, Field(ge=0, lt=1)] = 0.1
    normalize_observations: bool = False


class CloningExperiment(Experiment):
    """An experiment that learns from `logs`, and is evaluated on `env`. Its `model` is PPO's, for `init_from`."""

    PATH_KEYS: ClassVar = ("logs",)

    logs: Annotated[str, Field(min_length=1)]
    training: CloningTraining = CloningTraining()
