"""PettingZoo envs whose answers are known."""
# ruff: noqa: RUF012

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Tuple
from pettingzoo import ParallelEnv
from pettingzoo.utils import parallel_to_aec

WAGES = {"early": 1.0, "steady": 10.0, "late": 100.0}
UNIT = Box(-1, 1, (1,))


class Base(ParallelEnv):
    metadata = {"name": "known", "render_modes": []}
    render_mode = None

    def observation_space(self, agent):
        return self.observation_spaces[agent]

    def action_space(self, agent):
        return self.action_spaces[agent]


class Shifts(Base):
    """`early` works steps 0 and 1, and quits. `steady` works 0 to 5 and `late` 3 to 5, and both are then truncated.

    Each sees its wage and the time. Their returns are 2, 60 and 300, times the phase's `rate`. A quarter is a `bonus`.
    """

    possible_agents = list(WAGES)
    observation_spaces = dict.fromkeys(WAGES, Box(0, 100, (2,)))
    action_spaces = dict.fromkeys(WAGES, Discrete(2))
    next_rate = 1

    def set_phase(self, rate):
        self.next_rate = rate

    def seen(self, agents):
        return {agent: np.float32([WAGES[agent], self.time]) for agent in agents}

    def reset(self, seed=None, options=None):
        self.agents, self.time, self.rate = ["early", "steady"], 0, self.next_rate
        return self.seen(self.agents), {agent: {} for agent in self.agents}

    def step(self, actions):
        assert sorted(actions) == sorted(self.agents)
        self.time += 1
        agents = self.agents + ["late"] * (self.time == 3)
        rewards = {agent: self.rate * WAGES[agent] * (agent in actions) for agent in agents}
        terminated = {agent: agent == "early" and self.time == 2 for agent in agents}
        truncated = dict.fromkeys(agents, self.time == 6)
        self.agents = [agent for agent in agents if not (terminated[agent] or truncated[agent])]
        infos = {
            agent: {"extra": pay / 4, "reward_components": {"bonus": pay / 4}, "is_success": True}
            | {"metrics": {"last_step": self.time}}
            for agent, pay in rewards.items()
        }
        return self.seen(agents), rewards, terminated, truncated, infos


class Rivals(Base):
    """All see one cue, for 4 steps. A `copier` is paid 1 for repeating it, and the `contrarian` for the opposite.

    The state is a tip, which each is paid too, and which nobody sees.
    """

    possible_agents = ["copier_0", "copier_1", "contrarian_0"]
    observation_spaces = dict.fromkeys(possible_agents, UNIT)
    action_spaces = dict.fromkeys(possible_agents, Discrete(2))

    def __init__(self, largest_tip=0.0):
        self.largest_tip = largest_tip
        self.rng = np.random.default_rng()

    def state(self):
        return np.float32([self.tip])

    def deal(self):
        self.cue, self.tip = self.rng.integers(2), self.rng.uniform(-1, 1)
        return {agent: np.float32([2 * self.cue - 1]) for agent in self.possible_agents}

    def reset(self, seed=None, options=None):
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.agents, self.time = self.possible_agents[:], 0
        return self.deal(), {agent: {} for agent in self.agents}

    def step(self, actions):
        self.time += 1
        right = {agent: (action == self.cue) == agent.startswith("copier") for agent, action in actions.items()}
        rewards = {agent: right[agent] + self.largest_tip * self.tip for agent in actions}
        self.agents = self.agents if self.time < 4 else []
        ended = dict.fromkeys(actions, not self.agents)
        return self.deal(), rewards, ended, dict.fromkeys(actions, False), {agent: {} for agent in actions}


class Duel(Rivals):
    """The contrarian pays each copier 100 for a right answer, and has won if both end on a wrong one."""

    def step(self, actions):
        seen, right, terminated, truncated, _ = super().step(actions)
        rewards = {agent: 100 * right[agent] for agent in self.possible_agents[:2]}
        rewards["contrarian_0"] = -sum(rewards.values())
        infos = {
            agent: {"is_success": reward > 0 if "copier" in agent else not reward} for agent, reward in rewards.items()
        }
        return seen, rewards, terminated, truncated, infos


class Crew(Base):
    """Each `picker` is paid 1 for its one legal action of 5, and the `driver` for keeping within [2, 3]. 3 steps."""

    possible_agents = ["picker_0", "picker_1", "driver"]

    def __init__(self, mask_in="observation", driver_actions=None):
        self.mask_in = mask_in
        masked = Dict(observation=UNIT, action_mask=Box(0, 1, (5,), np.int8))
        own = masked if mask_in == "observation" else UNIT
        self.observation_spaces = {"picker_0": own, "picker_1": own, "driver": Dict(map=UNIT, secret=UNIT)}
        self.action_spaces = {"picker_0": Discrete(5), "picker_1": Discrete(5), "driver": Box(2, 3, (2,))}
        if driver_actions == "tuple":
            self.action_spaces["driver"] = Tuple([Box(2, 3, (2,))])
        self.rng = np.random.default_rng(0)

    def deal(self):
        zero = np.zeros(1, np.float32)
        self.legal = {agent: self.rng.integers(5) for agent in self.possible_agents[:2]}
        masks = {agent: {"action_mask": np.eye(5, dtype=np.int8)[legal]} for agent, legal in self.legal.items()}
        driver = {"driver": {"map": zero, "secret": zero}}
        if self.mask_in == "observation":
            seen = {agent: mask | {"observation": zero} for agent, mask in masks.items()}
            return seen | driver, {agent: {} for agent in self.possible_agents}
        is_hidden = self.mask_in == "later infos" and not self.time
        infos = {agent: {} if is_hidden else masks.get(agent, {}) for agent in self.possible_agents}
        return dict.fromkeys(masks, zero) | driver, infos

    def reset(self, seed=None, options=None):
        self.agents, self.time = self.possible_agents[:], 0
        return self.deal()

    def step(self, actions):
        rewards = {agent: float(actions[agent] == legal) for agent, legal in self.legal.items()}
        rewards["driver"] = float(actions["driver"] in self.action_spaces["driver"])
        self.time += 1
        self.agents = self.agents if self.time < 3 else []
        seen, infos = self.deal()
        ended = dict.fromkeys(actions, not self.agents)
        return seen, rewards, dict.fromkeys(actions, False), ended, infos


class Quirky(Shifts):
    """Has one of the habits or the faults of envs that people write."""

    STATES = {
        "dict": lambda env: {"time": env.time, "pay": [1, 2], "picture": np.zeros((8, 8, 3))},
        "needs agents": lambda env: [env.time, 1 / len(env.agents)],
        "nan": lambda env: np.float32([env.time, np.nan]),
        "grows": lambda env: np.zeros(1 + env.time),
    }

    def __init__(self, quirk):
        self.quirk = quirk
        if quirk in self.STATES:
            self.state = lambda: self.STATES[quirk](self)
        elif quirk == "attribute":
            self.state = {"board": []}
        elif quirk == "mask method":
            self.action_masks = dict
        elif quirk == "wrong shape":
            self.seen = lambda agents: {agent: np.zeros(3) for agent in agents}

    def step(self, actions):
        seen, rewards, *rest = super().step(actions)
        return seen, {"one reward": 1.0, "late pay": rewards | {"early": 1.0}}.get(self.quirk, rewards), *rest


def in_turns():
    return parallel_to_aec(Rivals())


class Copycat:
    def act(self, observations):
        return {agent: int(cue[0] > 0) for agent, cue in observations.items()}
