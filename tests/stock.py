"""An environment in a module without JAX, so that worker processes start quickly."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Stock(gymnasium.Env):
    """It pays most for ordering `best`, and never ends."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Box(0, 10, (1,))

    def __init__(self, best=2.7):
        self.best = best

    def reset(self, seed=None, options=None):
        return np.zeros(self.observation_space.shape), {}

    def step(self, action):
        return self.reset()[0], -abs(action[0] - self.best), False, False, {}
