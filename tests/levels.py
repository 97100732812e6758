"""A task in any units, in a module without JAX."""

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec


class Levels(gymnasium.Env):
    """It shows one of four levels at each of ten steps, and pays for the action that names it.

    `shown` and `paid` are a factor and an offset. Each instance also pays `once` at its 50th step.
    """

    spec = EnvSpec("Levels", max_episode_steps=10)

    def __init__(self, continuous=False, shown=(1, 0), paid=(1, 0), once=0, shape=(1,), ends=False):
        self.action_space = spaces.Box(0, 3, (1,)) if continuous else spaces.Discrete(4)
        self.observation_space = spaces.Box(-np.inf, np.inf, shape)
        self.shown, self.paid, self.once, self.ends, self.steps = shown, paid, once, ends, 0

    def show(self, level):
        value = (level - 1.5) * self.shown[0] + self.shown[1]
        return np.full(self.observation_space.shape, value, np.float32)

    def _draw(self):
        self.level = int(self.np_random.integers(4))
        return self.show(self.level)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return self._draw(), {}

    def step(self, action):
        self.age, self.steps = self.age + 1, self.steps + 1
        reward = max(1 - abs(np.ravel(action)[0] - self.level), -np.ndim(action) * 2.0)
        reward = reward * self.paid[0] + self.paid[1] + self.once * (self.steps == 50)
        return self._draw(), float(reward), self.ends and self.age == 10, False, {}

    def named_by(self, policy):
        """The level that a policy names for each."""
        return [round(float(np.ravel(policy(self.show(level)))[0])) for level in range(4)]


class Cliff(gymnasium.Env):
    """Each step pays about `wage`. The action 1 ends the episode, and pays a little more."""

    observation_space, action_space = spaces.Box(-1, 1, (1,)), spaces.Discrete(2)
    spec = EnvSpec("Cliff", max_episode_steps=10)

    def __init__(self, wage):
        self.wage = wage

    def reset(self, seed=None, options=None):
        return np.zeros(1, "f"), {}

    def step(self, action):
        return np.zeros(1, "f"), self.wage + float(action), bool(action), False, {}
