"""Gymnasium environments with known answers, in a module without JAX."""

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec


class Doors(gymnasium.Env):
    """Each branch pays its choice's number, and raises for a choice that its mask forbids.

    It never shows which those are, except by the mask.
    """

    spec = EnvSpec("Doors", max_episode_steps=4)

    def __init__(self, actions=(3, 4), seen=(2,), unit=1.0):
        self.observation_space, self.unit = spaces.Box(0, 1, seen), unit
        self.counts = [2, 2, 2] if actions == "binary" else list(np.atleast_1d(actions))
        if actions == "binary":
            self.action_space = spaces.MultiBinary(3)
        else:
            kind = spaces.MultiDiscrete if np.ndim(actions) else spaces.Discrete
            self.action_space = kind(actions, start=np.ones_like(actions)[()])

    def _look(self):
        self.open = [np.arange(n) != self.np_random.integers(n) for n in self.counts]
        seen = self.np_random.random(self.observation_space.shape, np.float32)
        return seen, {"action_mask": np.concatenate(self.open).astype(np.int8)}

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return self._look()

    def step(self, action):
        assert self.action_space.contains(action), action
        chosen = np.atleast_1d(action) - getattr(self.action_space, "start", 0)
        assert all(own[one] for own, one in zip(self.open, chosen, strict=True)), "forbidden"
        best = sum(np.flatnonzero(own)[-1] for own in self.open)
        seen, info = self._look()
        info |= {"success": chosen.sum() == best, "toll": 0.5, "note": "text"}
        return seen, self.unit * float(chosen.sum()), False, False, info


class Cue(gymnasium.Env):
    """It shows −1 or 1, then nothing, and pays 1 if the third action repeats what it showed."""

    observation_space, action_space = spaces.Box(-1, 1, (1,)), spaces.Discrete(2)
    spec = EnvSpec("Cue", max_episode_steps=3)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.t = self.np_random.integers(2), 0
        return np.float32([2 * self.cue - 1]), {}

    def step(self, action):
        self.t += 1
        return np.zeros(1, "f"), float(self.t == 3 and action == self.cue), self.t == 3, False, {}


class Mixed(gymnasium.Env):
    """Observations of every kind, and lopsided bounds on a matrix of actions."""

    observation_space = spaces.Dict(
        day=spaces.Discrete(3, start=2),
        pair=spaces.Tuple([spaces.MultiDiscrete([2, 3]), spaces.Box(0, 255, (2, 2), np.uint8)]),
    )
    action_space = spaces.Box(np.float32([[0.1, -3]]), np.float32([[0.7, 1]]))
    spec = EnvSpec("Mixed", max_episode_steps=4)

    def reset(self, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), float(action.sum()), False, False, {}


class Wind(gymnasium.Env):
    """It pays for a push that cancels a hidden wind."""

    observation_space, action_space = spaces.Box(-1, 1, (1,)), spaces.Box(0, 4, (1,))
    spec = EnvSpec("Wind", max_episode_steps=5)

    def __init__(self, wind):
        self.wind = wind

    def reset(self, seed=None, options=None):
        return np.zeros(1, "f"), {}

    def step(self, action):
        return np.zeros(1, "f"), -abs(action[0] - self.wind), False, False, {}
