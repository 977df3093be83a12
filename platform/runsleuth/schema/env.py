"""The keys of `env`. docs/experiments.md describes them."""

from typing import Annotated, Any, Literal

from pydantic import Field, PlainValidator

from runsleuth.envs import resolver
from runsleuth.envs.parts import NamedPart
from runsleuth.envs.rewards import UNATTRIBUTED
from runsleuth.schema.fields import PartList, Section, Settings, Weights

Vectorization = Literal["auto", "native", "sync", "pooled", "async"]


def _checked_component_keys(value: object) -> object:
    if value is None:
        return {}
    words = [*value, *value.values()] if isinstance(value, dict) else [value]
    if not all(isinstance(word, str) and word for word in words):
        raise ValueError(
            "must give each component's name and its key in info, as in {effort: reward_ctrl}, "
            f"or be the one key of info that holds a dict of them, not {value!r:.60}"
        )
    if isinstance(value, dict) and UNATTRIBUTED in value:
        raise ValueError(f'cannot name a component "{UNATTRIBUTED}", which is the part of the reward that none covers')
    return value


class Env(Section):
    """The env, its constructor's arguments, its wrappers, innermost first, how copies step, and its reward's terms."""

    id: Annotated[str, Field(min_length=1)]
    config: Settings = {}
    wrappers: PartList = []
    vectorization: Vectorization = "auto"
    reward_components: Annotated[Any, PlainValidator(_checked_component_keys)] = {}
    reward_weights: Weights = {}

    @property
    def named_wrappers(self) -> list[NamedPart]:
        """The wrappers as plain data."""
        return [wrapper.named() for wrapper in self.wrappers]

    def make(self, env_index: int = 0) -> resolver.Env:
        """Make one copy of the env, inside its wrappers."""
        return resolver.make_env(self.id, self.config, env_index, self.named_wrappers)
