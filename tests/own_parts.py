"""Parts that a user might write, working and broken."""

import ctypes
import os
from pathlib import Path

import flax.linen as nn
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces


class Dial(gymnasium.Env):
    """Pays for the action that the hint names. While the file `flag` exists, it has that fault."""

    observation_space = spaces.Dict(hint=spaces.Discrete(2, start=5), noise=spaces.Box(0, 1, (2,)))
    action_space = spaces.Discrete(2, start=5)

    def __init__(self, flag="no-such-file"):
        self.flag = Path(flag)

    def look(self):
        self.hint = int(self.np_random.integers(5, 7))
        return {"hint": self.hint, "noise": self.np_random.random(2)}

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.look(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        reward, seen, self.steps = float(action == self.hint), self.look(), self.steps + 1
        match self.flag.read_text() if self.flag.exists() else None:
            case "raise":
                raise KeyError("valve")
            case "hang":  # In C, where no other Python thread can run.
                self.flag.with_name(f"hung-{os.getpid()}").touch()
                ctypes.PyDLL(None).sleep(1000)
            case "exit":
                os._exit(3)
            case "shape":
                seen["noise"] = np.zeros(3)
            case "nan":
                seen["noise"] *= np.nan
            case "large":
                seen["noise"][0] = np.finfo(np.float32).max
            case "reward":
                reward = np.nan
        return seen, reward, False, self.steps == 10, {}


def with_spaces(**changes):
    return type("Odd", (Dial,), changes)


class Linear(nn.Module):
    outputs: int = 2

    @nn.compact
    def __call__(self, observations):
        return nn.Dense(self.outputs)(observations)


class Head:
    """An embedding: the first weights, less their recent mean."""

    def init(self, key, size):
        return jnp.zeros(3)

    def refresh(self, key, state, remembered, latest):
        return jnp.nanmean(latest.codes[:, :3], axis=0)

    def encode(self, state, vectors):
        return vectors[:, :3] - state


class Counting:
    """A surrogate that only counts the steps that it has been shown."""

    def __init__(self, fault=None):
        self.fault = fault

    def init(self, key, code_size):
        return jnp.zeros(())

    def observe(self, state, played):
        if self.fault == "state":
            return played.returns
        return state + (played.transitions.live.sum() if played.transitions else 0)

    def score(self, state, codes):
        return codes if self.fault == "score" else jax.nn.tanh(codes[:, 0])
