"""An env that has nothing to do with debugging, and uses all four things that any env may offer."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

WEEK = (4, 4, 5, 5, 7, 10, 2)  # mean demand, from Monday
DAYS, MOST_TRAYS, SHELF = 28, 12, 14
PRICE, COST, LOST_GOODWILL = 0.1, 0.04, 0.03


class Bakery(gymnasium.Env):
    """Each morning, choose how many trays to bake. Bread keeps for two days, and the shelf limits what fits."""

    action_space = spaces.Discrete(MOST_TRAYS + 1)
    observation_space = spaces.Dict(
        observations=spaces.Box(0, 1, (len(WEEK) + 1,), np.float32),
        action_mask=spaces.Box(0, 1, (MOST_TRAYS + 1,), np.int8),
    )

    def __init__(self, randomness: float = 1.0) -> None:
        self.set_phase(randomness)

    def set_phase(self, randomness: float) -> None:
        """From 0, where demand is always its mean, to 1, where it is Poisson. It holds from the next reset."""
        self.next_randomness = randomness

    def _observe(self) -> dict[str, np.ndarray]:
        weekday = np.arange(len(WEEK)) == self.day % len(WEEK)
        fits = np.arange(MOST_TRAYS + 1) <= SHELF - self.stale
        return {
            "observations": np.append(weekday, self.stale / SHELF).astype(np.float32),
            "action_mask": fits.astype(np.int8),
        }

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        super().reset(seed=seed)
        self.randomness, self.day, self.stale, self.asked, self.served = self.next_randomness, 0, 0, 0, 0
        return self._observe(), {}

    def step(self, action: int) -> tuple[dict[str, np.ndarray], float, bool, bool, dict[str, Any]]:
        mean = WEEK[self.day % len(WEEK)]
        demand = round(mean + self.randomness * (self.np_random.poisson(mean) - mean))
        sold = min(demand, self.stale + action)
        self.stale = action - max(sold - self.stale, 0)  # yesterday's is sold first, and its rest thrown away
        self.day, self.asked, self.served = self.day + 1, self.asked + demand, self.served + sold
        components = {"sales": PRICE * sold, "flour": -COST * action, "sold_out": -LOST_GOODWILL * (demand - sold)}
        info: dict[str, Any] = {"reward_components": components}
        if self.day == DAYS:
            info["is_success"] = self.served >= 0.9 * self.asked
        return self._observe(), sum(components.values()), False, self.day == DAYS, info
