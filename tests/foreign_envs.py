"""Legal envs that are written in the ways that other people write them."""

import ctypes
import os
import pickle
import random
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

SHARED_STREAM = np.random.default_rng(0)
RECEIVED = []  # what the `Drawn` envs of this process were shown and sent


class Echo(gymnasium.Env):
    """Pays 1 for repeating the bit that it shows. An episode has 4 steps."""

    observation_space = spaces.Box(0, 1, (2,), np.float32)
    action_space = spaces.Discrete(2)
    steps = 0

    def draw(self):
        return int(self.np_random.integers(2))

    def observe(self):
        self.bit = self.draw()
        return np.eye(2, dtype=np.float32)[self.bit]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        reward = float(action == self.bit)
        self.time += 1
        self.steps += 1
        return self.observe(), reward, self.time == 4, False, {}


class Drawn(gymnasium.Env):
    """Has the two spaces that are pickled in `drawn`, and notes each observation with the action that it got."""

    def __init__(self, drawn):
        self.observation_space, self.action_space = pickle.loads(bytes.fromhex(drawn.removeprefix("x")))

    def observe(self):
        self.shown = self.observation_space.sample()
        if isinstance(self.shown, dict) and "action_mask" in self.shown:
            self.shown["action_mask"][self.np_random.integers(self.action_space.n)] = 1
        return self.shown

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(1 << 30)))
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        RECEIVED.append((self.shown, action))
        self.time += 1
        return self.observe(), self.np_random.normal(), self.time == 3, False, {}


class Untidy(Echo):
    """Pays 0.5 a step in the given form, and fills `info` with entries whose types and lengths vary."""

    def __init__(self, form="float"):
        self.form = form

    def clutter(self):
        values = [None, 3, "nobody", np.arange(self.np_random.integers(4)), {"a": 1}, [1.5], sys.stdin]
        return {"varies": values[self.np_random.integers(len(values))], 7: b"", "final_obs": None}

    def reset(self, **options):
        return super().reset(**options)[0], self.clutter()

    def step(self, action):
        observation, _, over, _, _ = super().step(action)
        forms = {"float": 0.5, "array": np.array([0.5]), "list": [0.5], "tensor": torch.tensor([[0.5]]), "two": [1, 2]}
        reward = forms[self.form] if over else np.float32(0.5)
        success = [None, np.float32(1), np.array([True]), 1][self.np_random.integers(4)]
        read = {"reward_components": {"pay": reward}, "is_success": success}
        return observation.tolist(), reward, np.array([over]), 0, self.clutter() | read


class GlobalDraws(Echo):
    """Seeds and draws from streams that all its copies share."""

    def draw(self):
        draws = [np.random.randint(2), random.randrange(2), torch.randint(2, ()).item(), SHARED_STREAM.integers(2)]
        return int(sum(draws) % 2)

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            np.random.seed(seed)
            SHARED_STREAM.bit_generator.state = np.random.default_rng(seed).bit_generator.state
        return super().reset(seed=seed)


class DoubledPole(gymnasium.Wrapper):
    def __init__(self, factor=2):
        super().__init__(gymnasium.make("CartPole-v1", max_episode_steps=5))
        self.factor = factor

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, self.factor * reward, *rest


def _other_spaces(num_envs):
    """A vector form that preprocesses by itself, as Atari's does."""
    envs = SyncVectorEnv([lambda: gymnasium.wrappers.FrameStackObservation(Echo(), 4)] * num_envs)
    assert envs.metadata["autoreset_mode"] == AutoresetMode.NEXT_STEP
    return envs


if "TwoFaced-v0" not in gymnasium.registry:
    gymnasium.register("TwoFaced-v0", entry_point=Echo, vector_entry_point=_other_spaces)


class OnePort(Echo):
    """Binds a socket in `folder`, which fails while another copy has it."""

    def __init__(self, folder):
        self.bind(folder, 0)

    def bind(self, folder, number):
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.bind(f"\0{folder}-{number}")
        with open(Path(folder, "bound"), "a") as log:
            log.write(f"{number}\n")

    def step(self, action):
        assert self.socket.fileno() >= 0, "it was closed"
        return super().step(action)

    def close(self):
        self.socket.close()


class IndexedPort(OnePort):
    def __init__(self, folder, env_index):
        self.bind(folder, env_index)


class SlowToClose(Echo):
    """Writes a file as it closes, if it has played, and takes a second over it."""

    def __init__(self, file):
        self.file = Path(file)

    def close(self):
        if self.steps > 1:
            time.sleep(1)
            self.file.write_text("whole")


class Trouble(Echo):
    """Gets into trouble at its step number `at`. With `once`, only the first copy to get there does.

    It notes its process, and that of its `simulator`, in `folder`.
    """

    def __init__(self, folder, how=None, at=40, once=False, simulator=False):
        self.folder = Path(folder)
        self.how = how
        self.at = at
        self.once = once
        self.simulator = subprocess.Popen(["sleep", "1000"]) if simulator else None
        with open(self.folder / "pids", "a") as pids:
            print(os.getpid(), self.simulator.pid if simulator else "", file=pids)

    def step(self, action):
        marker = self.folder / "in trouble"
        if self.how and self.steps == self.at and not (self.once and marker.exists()):
            marker.touch()
            getattr(self, self.how)()
        observation, reward, over, *rest = super().step(action)
        return observation, reward, over and self.how != "endless", *rest

    def sleeps(self):
        time.sleep(1000)

    def blocks_in_native_code(self):
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        ctypes.CDLL(None).sleep(1000)

    def holds_the_lock(self):
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        ctypes.PyDLL(None).sleep(1000)

    def endless(self):
        self.at += 1
        time.sleep(0.01)

    def exits(self):
        sys.exit(0)

    def dies(self):
        os.kill(os.getpid(), signal.SIGKILL)

    def close(self):
        if self.simulator:
            self.simulator.kill()
            self.simulator.wait()
