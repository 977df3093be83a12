"""Envs that pay nothing, and teachers whose every answer is known."""

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

from runsleuth import EvaluationOffer


def taught(name):
    return f"{__file__}:{name}"


class Quiz(gymnasium.Env):
    """Shows the number of the step and a card from 0 to 2. An episode has 2 to 4 steps. The card is the answer."""

    observation_space = spaces.Box(0, 4, (2,))
    action_space = spaces.Discrete(3, start=5)

    def __init__(self, box=False, forbidden=None):
        self.forbidden = forbidden
        if box:
            self.action_space = spaces.Box(4, 8, (1,))

    def _dealt(self):
        self.card = int(self.np_random.integers(3))
        info = {} if self.forbidden is None else {"action_mask": np.arange(3) != self.forbidden}
        return np.array([self.steps, self.card], np.float32), info

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.length = 0, self.np_random.integers(2, 5)
        return self._dealt()

    def step(self, action):
        self.steps += 1
        is_right = bool(abs(np.sum(action) - 5 - self.card) < 0.5)
        observation, info = self._dealt()
        return observation, 0.0, self.steps == self.length, False, info | {"is_success": is_right}

    def offer_evaluation(self):
        return EvaluationOffer(baselines={"peeks": Peeks(self)})


class Peeks:
    def __init__(self, env):
        self.env = env

    def act(self, observation):
        return 5 + self.env.card

    def act_batch(self, observations):
        return 5 + np.array(self.env.get_attr("card"))


class Quizzes(SyncVectorEnv):
    def __init__(self, num_envs, mode="NextStep", **settings):
        super().__init__([lambda: Quiz(**settings)] * num_envs, autoreset_mode=mode)


class OfferingQuizzes(Quizzes):
    def offer_evaluation(self):
        return EvaluationOffer(baselines={"peeks": Peeks(self)})


if __name__ == "teaching_parts":  # It is also imported by its path.
    gymnasium.register("Quiz-v0", Quiz, vector_entry_point=Quizzes)
    gymnasium.register("OfferingQuiz-v0", Quiz, vector_entry_point=OfferingQuizzes)


class Named(gymnasium.ObservationWrapper):
    observation_space = spaces.Dict(card=spaces.Discrete(3), step=spaces.Discrete(5))

    def observation(self, observation):
        return {"step": int(observation[0]), "card": int(observation[1])}


def LogsIn(env, api_key):
    return gymnasium.Wrapper(env)


class Reads:
    def act(self, observation):
        return 5 + int(observation["card"] if isinstance(observation, dict) else observation[1])


class CountsSteps:
    """Answers with the card only if its own count of the episode's steps is right."""

    def reset(self):
        self.steps = 0

    def act(self, observation):
        self.steps += 1
        return 5 + (int(observation[1]) + (self.steps - 1 != observation[0])) % 3


class FirstLegal:
    takes_action_mask = True

    def act(self, observation):
        return 5 + np.argmax(observation["action_mask"])


class Insists:
    def act(self, observation):
        return 5


class Strays:
    def act(self, observation):
        return 4 if observation[0] else 5


class Mumbles:
    def act(self, observation):
        return None
