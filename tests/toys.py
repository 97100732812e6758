"""Tiny environments with known answers, in compiled and in pooled form."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxsaerl.envs.base import Box, CompiledEnvironment, Environment, PooledEnvironment, Stepped


def spaces(shape, actions, screen=False):
    return Environment(
        observation_shape=shape,
        screen=screen,
        actions=actions,
        max_steps=1,
        env_bytes=0,
        protocol={},
    )


def walk(position, action, xp):
    """Move by the action, and earn it. The episode ends at 3; an action of -1 blows up."""
    reward = xp.where(action[..., 0] == -1, xp.inf, action[..., 0])
    position = position + action
    return position, reward, position[..., 0] >= 3


_WALK = {"observation_shape": (1,), "actions": Box((-1.0,), (1.0,)), "env_bytes": 0}


def compiled_walk(max_steps=6, spread=0.0):
    def reset(key):
        position = spread * jax.random.uniform(key, (1,))
        return position, position

    def step(key, state, action):
        position, reward, ended = walk(state, action, jnp)
        return position, position, reward, ended, {"position": position[0]}

    return CompiledEnvironment(**_WALK, max_steps=max_steps, protocol={}, reset=reset, step=step)


class WalkPool:
    def __init__(self, seeds, spread):
        self.generators, self.spread = [np.random.default_rng(seed) for seed in seeds], spread
        self.positions, self.ended = np.zeros((len(seeds), 1), "f"), np.ones(len(seeds), bool)

    def reset(self, envs=None):
        envs = np.arange(len(self.ended)) if envs is None else envs
        self.positions[envs] = [self.spread * self.generators[g].random(1) for g in envs]
        self.ended[envs] = False
        return self.positions[envs]

    def skip(self, episodes):
        for generator, count in zip(self.generators, episodes, strict=True):
            generator.random(count)

    def step(self, actions, envs):
        assert np.isfinite(actions).all(), "a broken action reached the simulator"
        assert not self.ended[envs].any(), "an ended episode was stepped"
        positions, rewards, ended = walk(self.positions[envs], actions, np)
        self.positions[envs], self.ended[envs] = positions, ended
        info = {"position": positions[:, 0]}
        return Stepped(positions, rewards, ended, np.zeros_like(ended), info=lambda: info)


def pooled_walk(max_steps=6, spread=0.0, replayable=True):
    return PooledEnvironment(
        **_WALK,
        max_steps=max_steps,
        protocol={},
        make_pool=lambda seeds, threads: WalkPool(seeds, spread),
        replayable=replayable,
    )
