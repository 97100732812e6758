"""Playing for a film: a test episode, or a meta-trained policy before and after it adapts."""

import math
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsaerl.base.errors import InputError
from jaxsaerl.deploy import scenes
from jaxsaerl.deploy.film import Clip, Film, FilmSettings
from jaxsaerl.deploy.scenes import Recording
from jaxsaerl.deploy.views import view_of
from jaxsaerl.envs.base import CompiledEnvironment, Environment
from jaxsaerl.envs.families import (
    GymnasiumTasks,
    PooledSimulator,
    Simulator,
    TaskFamily,
    uniform,
)
from jaxsaerl.envs.locomotion import BODIES
from jaxsaerl.maml import Params
from jaxsaerl.meta.models import AdaptedPolicy
from jaxsaerl.meta.sampler import MetaStream, subkey, take
from jaxsaerl.policies.policy import Policy, Turn
from jaxsaerl.rollout.base import Actor, Episodes, Request, Stream, atari_skips, episode_seeds
from jaxsaerl.rollout.tasks import TaskCollector
from jaxsaerl.runs.folder import RunFolder
from jaxsaerl.runs.meta_testing import open_tester
from jaxsaerl.runs.saved import Opened
from jaxsaerl.runs.signals import Watch
from jaxsaerl.runtime import memory
from jaxsaerl.settings.meta import AdaptSettings, TaskSettings
from jaxsaerl.settings.own import CUSTOM

# A policy does well on goals in the middle of its range before it has adapted at all.
_DEFAULT_SHARE = 0.9
_FILMED = 2  # The streams 0 and 1 of a test's task draw its goal and adapt to it.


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
    skips = atari_skips(shot.episode) if env.screen else 0
    scene = view.scene(Recording(seen, actions[:steps], int(seed), skips))
    title = name.removeprefix(CUSTOM)
    return Film([Clip(title, scene, rewards[:steps], float(played.returns))], pace)


def _goal(family: TaskFamily, given: Any) -> Any:
    region = np.asarray(family.goals)
    if given is not None:
        return given
    if family.sample is uniform:
        return (region[0] + _DEFAULT_SHARE * (region[1] - region[0])).round(6)
    return np.asarray(family.sample(jax.random.key(0), jnp.asarray(region)))


def _with_pose(simulator: Any, joints: int) -> Simulator | PooledSimulator:
    """A body's simulator, with its joint positions after each observation, which may hide some."""
    if isinstance(simulator, PooledSimulator):
        observe = simulator.observe
        return replace(simulator, observe=lambda s: jnp.concatenate([observe(s), s[:joints]]))
    start, step = simulator.start, simulator.step

    def extend(state: Any, seen: jax.Array, *rest: Any) -> Any:
        return state, jnp.concatenate([seen, state[0].q]), *rest

    return replace(
        simulator,
        reset=lambda key, goal: extend(*start(key, goal)),
        step=lambda state, action: extend(*step(state, action)),
    )


def _before_and_after(
    family: TaskFamily, size: int, adapted: AdaptedPolicy, base: Params, goal: Any, key: jax.Array
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Each policy's observations [T + 1] and rewards [T], from one start and with the same noise.
    The policies are given the first `size` values of an observation."""

    def policy(params: Params, seen: jax.Array) -> Any:
        return adapted.network.distribution(params, seen[..., :size])

    # A rollout keeps the observation before each step, so it takes one more to show the end.
    collector = TaskCollector(
        replace(family, horizon=family.horizon + 1), policy, rollouts=1, chunk=1
    )
    episodes = []
    for params in (base, adapted.params):
        played = take(
            jax.device_get(collector.episodes(take(params, None), goal[None], key[None])[0]), (0, 0)
        )
        steps = min(played.live.sum(), family.horizon)
        episodes.append((played.observations[: steps + 1], played.rewards[:steps]))
    return episodes


def _model(tasks: TaskSettings) -> Any:
    from jaxsaerl.deploy import bodies

    body = BODIES[tasks.tasks.split("-")[0]]
    if tasks.physics == "brax":
        return bodies.brax_model(body.name)
    from jaxsaerl.envs.physics import gym_model

    return bodies.load_model(gym_model(body))


def _describe(tasks: TaskSettings, goal: np.ndarray) -> str:
    body, _, kind = tasks.tasks.partition("-")
    if tasks.physics and kind == "direction":
        return "backward" if goal < BODIES[body].top_goal / 2 else "forward"
    values = ", ".join(f"{value:.3g}" for value in goal.ravel())
    return f"{values} m/s" if tasks.physics and kind == "velocity" else values


def film_adaptation(
    run: RunFolder, own_family: Any, goal: Any, how: AdaptSettings, shot: FilmSettings
) -> tuple[Film, Any]:
    """The film, and its goal."""
    tester = open_tester(run.path, own_family, how, 1)
    tasks, family = tester.tasks, tester.family
    if isinstance(family.simulator, GymnasiumTasks):
        raise InputError(
            "a Gymnasium family cannot be filmed here. Save what `adapt` gives, and play that with "
            "`load_policy` in an environment that renders."
        )
    goal = _goal(family, goal)
    adapted = tester.adapt(goal, how)
    like = jax.eval_shape(family.sample, jax.random.key(0), jnp.asarray(family.goals))
    task, size = np.reshape(goal, like.shape).astype(like.dtype), family.observation_size
    if tasks.physics:
        model = _model(tasks)
        family = replace(family, simulator=_with_pose(family.simulator, model.nq))
    key = subkey(jax.random.key(how.seed), MetaStream.TEST, 0, _FILMED, shot.episode)
    episodes = _before_and_after(family, size, adapted, tester.models.base, task, key)
    seen = [observations for observations, _ in episodes]
    if tasks.physics:
        from jaxsaerl.deploy import bodies

        rate = 1 / BODIES[tasks.tasks.split("-")[0]].seconds
        shown = [bodies.body_scene(model, observations[:, size:]) for observations in seen]
    elif tasks.tasks == "navigation":
        reach = max(float(np.abs(points).max()) for points in (*seen, task, family.goals))
        rate, shown = scenes.PATH_RATE, [scenes.path_scene(path, task, reach) for path in seen]
    else:
        rate, shown = scenes.PLAIN_VIEW.rate, list(map(scenes.observation_scene, seen))
    pace, steps = shot.pace(rate), adapted.step
    unit = "step" if adapted.gradient_steps else "episode"
    titles = (
        f"before adapting to the goal: {_describe(tasks, task)}",
        f"after {steps} {unit}{'s' * (steps != 1)} of {how.method}",
    )
    clips = [
        # An episode that blew up has no live step.
        Clip(title, scene, rewards[: pace.most_steps], rewards.sum() if len(rewards) else np.nan)
        for title, scene, (_, rewards) in zip(titles, shown, episodes, strict=True)
    ]
    return Film(clips, pace), goal
