"""The keys of `env`. docs/experiments.md describes them."""

from typing import Annotated

from pydantic import Field

from runsleuth.environments import resolver
from runsleuth.environments.parts import NamedPart
from runsleuth.experiment.fields import PartList, Section, Settings


class Env(Section):
    """The env, the keyword arguments for its constructor, and its wrappers, innermost first."""

    id: Annotated[str, Field(min_length=1)]
    config: Settings = {}
    wrappers: PartList = []

    @property
    def named_wrappers(self) -> list[NamedPart]:
        """The wrappers as plain data."""
        return [wrapper.named() for wrapper in self.wrappers]

    def make(self, env_index: int = 0) -> resolver.Env:
        """Make one copy of the env, inside its wrappers."""
        return resolver.make_env(self.id, self.config, env_index, self.named_wrappers)
