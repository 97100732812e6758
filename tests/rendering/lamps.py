"""Gymnasium environments, apart from the tests so that a worker need not import JAX for them."""

import gymnasium
import numpy as np


class Lamp(gymnasium.Env):
    """It gets brighter with each step, from a random start."""

    observation_space = gymnasium.spaces.Box(0, 255, (1,))
    action_space = gymnasium.spaces.Discrete(2, start=1)
    metadata = {"render_modes": ["rgb_array"], "render_fps": 5}  # noqa: RUF012

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level = float(self.np_random.integers(100))
        return [self.level], {}

    def step(self, action):
        self.level += 10 * action
        return [self.level], self.level, False, False, {}

    def render(self):
        print("a library's greeting")
        return np.full((6, 8, 3), self.level) if self.render_mode == "rgb_array" else None


class DarkLamp(Lamp):
    def render(self):
        raise ImportError("no pygame")


class FickleLamp(Lamp):
    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level += np.random.default_rng().random()
        return [self.level], {}


class Ball(DarkLamp):
    """As Gymnasium's own MuJoCo environments hold their physics."""

    def __init__(self):
        import mujoco

        body = '<body><joint type="slide" axis="1 0 0" range="0 999"/><geom size="5"/></body>'
        self.model = mujoco.MjModel.from_xml_string(
            f"<mujoco><worldbody>{body}</worldbody></mujoco>"
        )
        self.data = mujoco.MjData(self.model)

    def step(self, action):
        self.data.qpos += 10
        return super().step(action)
