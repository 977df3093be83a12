"""Envs with observations that are meant for the critic alone."""

from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces

from linear_envs import Regulator
from vector_envs import RslRlClock, copies_of, tensor_copies_of

PICTURE = spaces.Box(0, 255, (8, 10, 1), np.uint8)
KEYS = {
    "bonus": spaces.Box(4, 6, (1,)),
    "camera": PICTURE,
    "cue": spaces.Box(-1, 1, (2,)),
    "door": spaces.Discrete(2),
    "map": PICTURE,
    "noise": spaces.Box(-1, 1, (3,)),
}


def privileged(name="Bonus"):
    return f"{Path(__file__)}:{name}"


class Bonus(gymnasium.Env):
    """Takes one step, and pays `bonus` minus 5, and 1 more for the action that has the sign of the first cue.

    With one key, the observation is that key's value.
    """

    def __init__(self, keys=("bonus", "cue"), masked=False, continuous=False):
        self.keys, self.masked = keys, masked
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(3)
        seen = spaces.Dict({key: KEYS[key] for key in keys}) if len(keys) > 1 else KEYS[keys[0]]
        self.observation_space = spaces.Dict(observations=seen, action_mask=spaces.MultiBinary(3)) if masked else seen

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        draw = self.np_random
        self.state = {
            "bonus": np.float32(draw.uniform(4, 6, 1)),
            "cue": np.float32(draw.uniform(-1, 1, 2)),
            "door": int(draw.integers(2)),
            "noise": np.float32(draw.uniform(-1, 1, 3)),
        } | {key: draw.integers(256, size=PICTURE.shape, dtype=np.uint8) for key in ("camera", "map")}
        seen = {key: self.state[key] for key in self.keys} if len(self.keys) > 1 else self.state[self.keys[0]]
        self.observation = {"observations": seen, "action_mask": np.int8([1, 1, 0])} if self.masked else seen
        return self.observation, {}

    def step(self, action):
        is_right = (np.sum(action) > 0) == (self.state["cue"][0] > 0)
        return self.observation, float(self.state["bonus"][0] - 5 + is_right), True, False, {}


class BonusWithMaskInInfo(Bonus):
    def reset(self, **options):
        return super().reset(**options)[0], {"action_mask": np.int8([1, 1, 0])}

    def step(self, action):
        assert action != 2
        return *super().step(action)[:4], {"action_mask": np.int8([1, 1, 0])}


class CueReader:
    def act(self, observation):
        return int(observation["cue"][0] > 0)


def with_vector_form(name):
    """Register an env with both a single and a native vector form, and return its id."""
    if f"{name}-v0" not in gymnasium.registry:
        vector_form = partial(copies_of, id=privileged(name), mode="NextStep")
        gymnasium.register(f"{name}-v0", globals()[name], vector_entry_point=vector_form, disable_env_checker=True)
    return f"{name}-v0"


def tensor_bonus(num_envs, **settings):
    return tensor_copies_of(num_envs, privileged(), **settings)


class ClockWithCriticGroup(RslRlClock):
    def get_observations(self):
        groups = super().get_observations()
        return groups | {"critic": 10 * groups["policy"].expand(-1, 2)}


class RegulatorWithHiddenSpeed(Regulator):
    single_observation_space = spaces.Dict(bonus=spaces.Box(-9, 9, (1,)), cue=spaces.Box(-9, 9, (2,)))

    def shown(self, states):
        return {"bonus": states[:, 1:], "cue": states[:, :1].expand(-1, 2)}

    def reset(self, **options):
        return self.shown(super().reset()[0]), {}

    def step(self, actions):
        states, *rest, info = super().step(actions)
        return self.shown(states), *rest, {"final_obs": self.shown(info["final_obs"])}

    def detach_state(self):
        return self.shown(super().detach_state())


def camera_encoder(space):
    """An encoder that fails on anything but the camera's own image."""
    from torch import nn

    assert space == PICTURE
    return nn.Sequential(nn.Flatten(), nn.Linear(80, 4), nn.LayerNorm(4))
