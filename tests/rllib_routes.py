"""A small experiment for each way in which an algorithm pairs a runner with a learner."""

from gymnasium.spaces import Box

from commands import config_of, toy, write_experiment
from slate_logs import sorting_logs
from toy_envs import Ledger

RELEASED_WITH_ENV = ["array_ppo", "stock_ppo", "appo", "reinforce"]  # those that the first release had
WITH_ENV = [*RELEASED_WITH_ENV, "sac", "dqn"]
ROUTES = [*WITH_ENV, "seq2slate"]
LEDGER_RETURN = 7 * 1.25


def config_for(route, folder, **keys):
    """Return the route's config. Every episode of its env has the return `LEDGER_RETURN`."""
    if route == "seq2slate":
        sorting_logs(200).to_parquet(folder / "logs.parquet")
        return config_of(write_experiment(folder, None, algorithm=route, logs="logs.parquet", **keys))
    if route == "stock_ppo":
        settings = {"what": "reward", "value": 0, "every": 10**9, "stock": True}
        return config_of(write_experiment(folder, toy("Spoiled"), settings, **keys))
    if route == "sac":
        return config_of(write_experiment(folder, f"{__file__}:Steered", algorithm=route, **keys))
    return config_of(write_experiment(folder, toy("Ledger"), algorithm=route.removeprefix("array_"), **keys))


class Steered(Ledger):
    action_space = Box(-1, 1, (1,))


class Unpaid(Ledger):
    """Pays no wage until a phase sets one."""

    def __init__(self, config):
        super().__init__(wage=0.0)

    def set_phase(self, **settings):
        self.next_wage = settings.get("wage", self.next_wage)
