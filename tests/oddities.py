"""Gymnasium environments that are unusual in one way each, in a module without JAX."""

import os
import random

import gymnasium
import numpy as np
from gymnasium import spaces, wrappers


class Clock(gymnasium.Env):
    """It pays 1 a step, states no limit, and cuts its own episodes after `length` steps."""

    observation_space, action_space = spaces.Box(-1, 1, (1,)), spaces.Discrete(3)

    def __init__(self, length=5):
        self.length = length

    def reset(self, seed=None, options=None):
        super().reset(seed=int(np.int32(seed)))
        self.time = 0
        return self.show(), {}

    def step(self, action):
        reward, self.time = self.pay(action), self.time + 1
        return self.show(), reward, False, self.time == self.length, self.report()

    def show(self):
        return np.zeros(1, "f")

    def pay(self, action):
        return 1.0

    def report(self):
        return {}


class Loiterer(Clock):
    """Any action but the last ends its episode."""

    def step(self, action):
        return self.show(), 0.0, action != 2, False, {}


class Gambler(Clock):
    """It draws from the global generators, and seeds neither."""

    def __init__(self):
        self.length, self.stake = 5, np.random.random()

    def pay(self, action):
        return self.stake + np.random.normal() + random.random()


class Veteran(Clock):
    """It pays more once it has played a thousand episodes."""

    episodes = 0

    def pay(self, action):
        self.episodes += self.time == 0
        return 1.0 + (self.episodes > 1000)


class Reporter(Clock):
    """Some of its episodes tell a depth of 60."""

    def report(self):
        told = self.time == 2 and self.np_random.random() < 0.5
        return {"cpu": os.environ["JAX_PLATFORMS"] == "cpu"} | ({"depth": 60} if told else {})


class OneDoor(Clock):
    """Its observation has a mask that allows one action. It pays for any other."""

    observation_space = spaces.Dict(
        level=spaces.Box(-1, 1, (1,)), rules=spaces.Dict(action_mask=spaces.MultiBinary(3))
    )

    def show(self):
        self.open = self.np_random.integers(3)
        return {"level": np.zeros(1, "f"), "rules": {"action_mask": np.arange(3) == self.open}}

    def pay(self, action):
        return float(action != self.open)


class Gallery(Clock):
    """It shows random observations of any space, and pays the action's number."""

    def __init__(self, space):
        self.length, self.observation_space = 5, space

    def show(self):
        self.observation_space.seed(int(self.np_random.integers(1000)))
        return self.observation_space.sample()

    def pay(self, action):
        return float(action)


def as_format_2_saw_it():
    """A grey picture, a mask among the parts and running statistics, all read otherwise today."""
    parts = {"action_mask": spaces.MultiBinary(3), "view": spaces.Box(0, 255, (16, 16), np.uint8)}
    return wrappers.NormalizeReward(Gallery(spaces.Dict(parts)))
