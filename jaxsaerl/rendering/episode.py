"""One of a run's test episodes, played as `evaluate` plays it."""

import math
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp

from jaxsaerl.envs.base import CompiledEnvironment, Environment
from jaxsaerl.policies.policy import Policy
from jaxsaerl.policies.turn import Turn
from jaxsaerl.rendering.film import Clip, Episode, Film
from jaxsaerl.rendering.settings import FilmSettings
from jaxsaerl.rendering.views import view_of
from jaxsaerl.rollout.base import Actor, Episodes, Request, Stream
from jaxsaerl.rollout.starts import episode_seeds
from jaxsaerl.runs.saved import Opened
from jaxsaerl.runs.signals import Watch
from jaxsaerl.runtime import memory
from jaxsaerl.settings.own import CUSTOM


@dataclass(frozen=True)
class _Blinkered:
    """An `Actor` that is given only the first `size` values of each observation."""

    actor: Policy
    size: int
    alone: bool = False

    def share(self, context: Any) -> Any:
        return self.actor.share(context)

    def prepare(self, member: Any, context: Any) -> Any:
        return self.actor.prepare(member, context)

    def act(self, weights: Any, observations: jax.Array, turn: Turn) -> jax.Array:
        return self.actor.act(weights, observations[:, : self.size], turn)

    @property
    def memory(self) -> int:
        return self.actor.memory

    def recur(self, weights: Any, observations: jax.Array, *rest: Any) -> Any:
        return self.actor.recur(weights, observations[:, : self.size], *rest)


def _revealing(env: Environment, read: Callable[[Any], jax.Array]) -> CompiledEnvironment:
    """`env`, with `read` of its state after each observation, since a rollout keeps only those."""
    assert isinstance(env, CompiledEnvironment)

    def extend(seen: jax.Array, state: Any, *rest: Any) -> Any:
        return jnp.concatenate([seen, read(state)]), state, *rest

    return replace(
        env,
        reset=lambda key: extend(*env.reset(key)),
        step=lambda key, state, action: extend(*env.step(key, state, action)),
    )


def _play(saved: Opened, env: Environment, actor: Actor, episode: int, kept: int) -> Episodes:
    """A test episode with its first `kept` steps. Those before it are played too, as in a test."""
    shape = env.observation_shape[1:] if env.screen else env.observation_shape
    kept_bytes = 2 * kept * math.prod(shape) * jnp.dtype(env.observation_dtype).itemsize
    needed = float((episode + 1) * (saved.policy.episode_bytes + kept_bytes))
    memory.require({"the episodes: lower --episode or --max-frames": needed}, memory.host_bytes())
    request = Request(
        actor=actor,
        stream=Stream.TEST,
        episodes=episode + 1,
        transitions=True,
        kept_steps=kept,
    )
    with Watch() as watch, closing(saved.collector(env)) as collector:
        played = watch.call(
            lambda: jax.device_get(
                collector.episodes(request, saved.vector[None], saved.context, 0)
            )
        )
    return jax.tree.map(lambda leaf: leaf[0, episode], played)


def film_episode(saved: Opened, shot: FilmSettings) -> Film:
    name, env, hidden = saved.settings["env"], saved.policy.env, 0
    view, actor = view_of(name, env), saved.policy
    pace = shot.pace(view.rate, env.frames_per_step)
    kept = min(pace.most_steps, env.max_steps)
    if view.read:
        (hidden,) = env.observation_shape
        played = _play(
            saved, _revealing(env, view.read), _Blinkered(actor, hidden), shot.episode, kept
        )
    else:
        played = _play(saved, env, actor, shot.episode, kept)
    assert played.transitions is not None
    seen, actions, rewards, *_ = played.transitions
    steps = min(int(played.steps), kept)
    seed = episode_seeds(saved.settings["seed"], Stream.TEST, 0, shot.episode + 1)[-1]
    seen = seen[: steps + 1, hidden:] if view.read else env.newest(seen[: steps + 1])
    scene = view.scene(Episode(seen, actions[:steps], int(seed)))
    title = name.removeprefix(CUSTOM)
    return Film([Clip(title, scene, rewards[:steps], float(played.returns))], pace)
