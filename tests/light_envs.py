"""Envs and wrappers that import no torch, so that their processes start quickly."""

import ctypes
import os
import random
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

SHARED_STREAM = np.random.default_rng(0)


class Chores(gymnasium.Env):
    """Pays `wage` for each step. Episodes have 2 steps in an even copy and 4 in an odd one, which report more."""

    observation_space = spaces.Box(0, 1, (2,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self, env_index=0, wait=0, slow_steps=10**9, bonus=0):
        self.length = 4 if env_index % 2 else 2
        self.wait = wait
        self.slow_steps = slow_steps
        self.bonus = bonus
        self.wage = 1.0
        self.steps = 0

    def set_phase(self, wage):
        self.wage = wage

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.np_random.random(2, np.float32), {}

    def step(self, action):
        if self.wait and self.steps < self.slow_steps:
            time.sleep(self.wait)
        self.time += 1
        self.steps += 1
        ended = self.time == self.length
        metrics = {"time": self.time, "unknown": float("nan")} | ({"long": 7} if self.time == 4 else {})
        info = {"reward_components": {"wage": self.wage}, "metrics": metrics, "unsendable": lambda: None}
        reward = self.wage + self.bonus * action * self.np_random.random()
        return self.np_random.random(2, np.float32), reward, ended, False, info | {"is_success": bool(action)}


def native_chores(num_envs):
    return SyncVectorEnv([lambda index=index: Chores(index) for index in range(num_envs)])


if "NativeChores-v0" not in gymnasium.registry:  # This file is imported both by its name and by its path.
    gymnasium.register("NativeChores-v0", entry_point=lambda: Chores(), vector_entry_point=native_chores)


class Homebound(Chores):
    def __init__(self, home, wait):
        super().__init__(wait=wait)
        if os.getpid() != home:
            raise OSError("no licence here")


class OnePort(Chores):
    def __init__(self, name):
        super().__init__()
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.bind(f"\0{name}")

    def close(self):
        self.socket.close()


class Dice(Chores):
    observation_space = spaces.Box(0, 1, (3,), np.float32)

    def __init__(self):
        np.random.seed(0)

    def reset(self, *, seed=None, options=None):
        return np.float32([random.random(), np.random.random(), SHARED_STREAM.random()]), {}


class Mishap(Chores):
    """The first copy to reach its step 40 has a mishap. Each notes its process and its simulator's in `folder`."""

    def __init__(self, folder, how=None):
        super().__init__()
        self.folder = Path(folder)
        self.how = how
        self.simulator = subprocess.Popen(["sleep", "1000"])
        with open(self.folder / "pids", "a") as pids:
            print(os.getpid(), self.simulator.pid, file=pids)

    def step(self, action):
        if self.how and self.steps == 40 and not (self.folder / "happened").exists():
            (self.folder / "happened").touch()
            getattr(self, self.how)()
        return super().step(action)

    def sleeps(self):
        time.sleep(1000)

    def holds_the_lock(self):
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        ctypes.PyDLL(None).sleep(1000)

    def exits(self):
        sys.exit(0)

    def raises(self):
        raise KeyError("lever")

    def dies(self):
        os.kill(os.getpid(), signal.SIGKILL)

    def close(self):
        self.simulator.kill()
        self.simulator.wait()


class Scaled(gymnasium.RewardWrapper):
    def __init__(self, env, factor=2):
        super().__init__(env)
        self.factor = factor

    def reward(self, reward):
        return self.factor * reward


class ScaledByPhase(Scaled):
    def set_phase(self, factor, **settings):
        self.factor = factor
        self.env.get_wrapper_attr("set_phase")(**settings)


class Broken(gymnasium.Wrapper):
    def __init__(self, env, where):
        super().__init__(env)
        self.where = where
        self.fail_in("constructor")

    def fail_in(self, place):
        if place == self.where:
            raise ValueError(f"broken {place}")

    def reset(self, **options):
        self.fail_in("reset")
        return self.env.reset(**options)

    def step(self, action):
        self.fail_in("step")
        return self.env.step(action)
