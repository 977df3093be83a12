"""A wrapper with metrics, an encoder and a callback for Gymnasium's Pendulum. upright.yaml names all three."""

import math
from typing import Any

import gymnasium
import torch
from ray.rllib.callbacks.callbacks import RLlibCallback


class Upright(gymnasium.Wrapper):
    """Adds a bonus for each step near the top, and measures each episode."""

    def __init__(self, env: gymnasium.Env, degrees: float = 10, bonus: float = 1) -> None:
        super().__init__(env)
        self._least_height = math.cos(math.radians(degrees))
        self._bonus = bonus

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        self._steps = 0
        self._steps_upright = 0
        self._torque = 0.0
        return self.env.reset(**options)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        is_upright = observation[0] > self._least_height
        bonus = self._bonus if is_upright else 0.0
        self._steps += 1
        self._steps_upright += int(is_upright)
        self._torque += abs(float(action[0]))

        info["reward_components"] = {"pendulum": reward, "bonus": bonus}
        if terminated or truncated:
            info["metrics"] = {"upright": self._steps_upright / self._steps, "torque": self._torque / self._steps}
        return observation, reward + bonus, terminated, truncated, info


class FourierFeatures(torch.nn.Module):
    """Scales an observation by its bounds, and adds the sines and cosines of learned mixtures of it."""

    def __init__(self, observation_space: gymnasium.spaces.Box, waves: int = 16) -> None:
        super().__init__()
        self.register_buffer("limit", torch.tensor(observation_space.high))
        self.phases = torch.nn.Linear(len(observation_space.high), waves)

    def forward(self, observations: torch.Tensor) -> torch.Tensor:
        scaled = observations / self.limit
        phases = math.pi * self.phases(scaled)
        return torch.cat([scaled, phases.sin(), phases.cos()], dim=1)


class WatchFrequencies(RLlibCallback):
    """Adds the size of the encoder's learned frequencies to each result, where it becomes `metrics/frequency`."""

    def on_train_result(self, *, algorithm: Any, result: dict[str, Any], **kwargs: Any) -> None:
        encoder = algorithm.get_module().encoder.network
        result["frequency"] = encoder.phases.weight.abs().mean().item()
