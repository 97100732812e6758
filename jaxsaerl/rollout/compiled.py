"""Rollouts with the simulator compiled in."""

import copy
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsaerl import compilation, hardware
from jaxsaerl.arrays import where
from jaxsaerl.envs.base import CompiledEnvironment
from jaxsaerl.policies.turn import Turn
from jaxsaerl.rollout import heats
from jaxsaerl.rollout.base import (
    Actor,
    Episodes,
    Request,
    Team,
    Transitions,
    is_sound,
    like,
    stream_key,
    strong,
    welford,
)


class _Games(NamedTuple):
    """Games in play, flat: [members * episodes, ...]."""

    live: jax.Array
    observations: jax.Array
    states: Any
    result: Episodes


class CompiledPlayer:
    """Plays a population in one `while_loop` a chunk, which stops when all its games have ended."""

    def __init__(self, env: CompiledEnvironment, actor: Actor, request: Request) -> None:
        self._env, self._actor, self._request = env, actor, request
        self._play = compilation.jit(self.play_traced)

    def for_seed(self, seed: int) -> "CompiledPlayer":
        other = copy.copy(self)
        other._request = replace(self._request, seed=seed)
        return other

    def play(self, members: Any, context: Any, round_: int) -> Episodes:
        return self._play(np.uint32(self._request.seed), members, context, round_)

    def close(self) -> None:
        """There is nothing to free."""

    def play_traced(self, seed: Any, members: Any, context: Any, round_: Any) -> Episodes:
        """`play` as a pure function, for use inside another `jit`."""
        key = stream_key(seed, self._request.stream, round_)
        keys = jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(self._request.episodes))
        return hardware.spread(lambda share: self._play_share(share, context, keys), members)

    def _play_share(self, members: Any, context: Any, keys: jax.Array) -> Episodes:
        count = len(members)
        chunk = min(self._request.chunk or count, count)
        if chunk == count:
            return self._play_chunk(members, context, keys)
        rows = hardware.padded_rows(count, chunk).reshape(-1, chunk)
        chunks = jax.lax.map(lambda row: self._play_chunk(members[row], context, keys), rows)
        return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[:count], chunks)

    def _play_chunk(self, members: Any, context: Any, episode_keys: jax.Array) -> Episodes:
        shape = (len(members), len(episode_keys))
        team, seeds = (
            Team.of(self._actor, members, context),
            jax.random.key_data(episode_keys)[:, 0],
        )

        def act(team: Team, observations: jax.Array, step: Any) -> jax.Array:
            return team.act(self._actor, observations, Turn(step, seeds))

        def repeated(leaf: jax.Array, games: int) -> jax.Array:
            each = jnp.broadcast_to(leaf, (games // shape[1], *leaf.shape))
            return each.reshape(-1, *leaf.shape[1:])

        def keys_at(index: Any) -> jax.Array:
            return jax.vmap(jax.random.fold_in, (0, None))(episode_keys, index)

        def play(team: Team, games: _Games, first: Any, end: Any) -> _Games:
            def advance(carry: tuple[Any, _Games]) -> tuple[Any, _Games]:
                step, games = carry
                keys = repeated(keys_at(step + 1), len(games.live))
                return step + 1, self._step(step, games, act(team, games.observations, step), keys)

            def going(carry: tuple[Any, _Games]) -> jax.Array:
                return (carry[0] < end) & carry[1].live.any()

            return jax.lax.while_loop(going, advance, (jnp.int32(first), games))[1]

        start = strong(jax.vmap(self._env.reset)(keys_at(0)))
        observations, states = jax.tree.map(lambda x: repeated(x, shape[0] * shape[1]), start)
        games = self._start(observations, states, jax.eval_shape(act, team, observations, 0))
        games = heats.play_all(play, team, games, self._env.max_steps)
        return jax.tree.map(lambda leaf: leaf.reshape(*shape, *leaf.shape[1:]), games.result)

    def _start(self, observations: jax.Array, states: Any, actions: Any) -> _Games:
        count, horizon = len(observations), self._request.kept_steps or self._env.max_steps
        moments = jnp.zeros_like(observations) if self._request.moments else None
        transitions = None
        if self._request.transitions:
            seen = jnp.zeros((count, horizon + 1, *observations.shape[1:]), observations.dtype)
            flags = jnp.zeros((count, horizon), bool)
            transitions = Transitions(
                seen.at[:, 0].set(observations),
                jnp.zeros((count, horizon, *actions.shape[1:]), actions.dtype),
                jnp.zeros((count, horizon)),
                *(flags,) * 3,
            )
        result = Episodes(jnp.zeros(count), jnp.zeros(count, int), moments, moments, transitions)
        return _Games(jnp.ones(count, bool), observations, states, result)

    def _step(self, t: Any, games: _Games, actions: jax.Array, keys: jax.Array) -> _Games:
        result = games.result
        played = games.live & is_sound(actions)
        actions = where(played, actions, 0)
        observations, states, rewards, ended = jax.vmap(self._env.step)(keys, games.states, actions)
        states = like(states, games.states)
        returns = result.returns + where(played, rewards, 0)
        returns = jnp.where(jnp.isfinite(returns) & (played == games.live), returns, jnp.nan)
        terminated = played & ended
        truncated = played & ~terminated & (t + 1 == self._env.max_steps)
        result = result._replace(returns=returns, steps=result.steps + played)
        if self._request.moments:
            before = (result.observation_mean, result.observation_variance)
            mean, variance = welford(*before, self._request.view(games.observations), t + 1)
            result = result._replace(
                observation_mean=where(played, mean, before[0]),
                observation_variance=where(played, variance, before[1]),
            )
        if result.transitions is not None:
            new = Transitions(observations, actions, rewards, terminated, truncated, played)
            places = Transitions(t + 1, t, t, t, t, t)
            transitions = jax.tree.map(
                lambda kept, value, place: kept.at[:, place].set(
                    where(played, value, jnp.zeros_like(value)), mode="drop"
                ),
                *(result.transitions, new, places),
            )
            result = result._replace(transitions=transitions)
        live = played & ~terminated & ~truncated & ~jnp.isnan(returns)
        return _Games(live, observations, states, result)
