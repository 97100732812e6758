"""The collector of environments that JAX compiles."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxsaerl.base.arrays import where
from jaxsaerl.envs.base import OUTCOME, TRUNCATED, CompiledEnvironment, is_valid, like
from jaxsaerl.policies.policy import Turn
from jaxsaerl.rollout.base import (
    Act,
    Envs,
    Episodes,
    Request,
    Steps,
    Stream,
    Team,
    Transition,
    blank_memory,
    refuse_endless,
    stream_key,
    welford,
)
from jaxsaerl.runtime import compilation, hardware, loops


@dataclass(frozen=True)
class CompiledCollector:
    """A `Collector` of pure functions. Its seed may be traced."""

    env: CompiledEnvironment
    seed: Any
    _programs: dict[Any, Callable] = field(default_factory=dict)
    compiled = True

    def episodes(
        self, request: Request, members: Any, context: Any, round_: Any, playing: Any = None
    ) -> Episodes:
        if request not in self._programs:
            options = compilation.BRIEF if request.stream == Stream.TEST else None
            play = partial(_episodes, self.env, request)
            self._programs[request] = compilation.staged(play, options)
        played = self._programs[request](jnp.uint32(self.seed), members, context, round_, playing)
        return refuse_endless(self.env, played)

    def start(self, key: jax.Array, count: int) -> Envs:
        def start(key: jax.Array) -> Envs:
            observations, states = _reset(self.env, jax.random.split(key, count))
            return Envs(observations, states, jnp.zeros(count, int), jnp.zeros(count))

        return self._programs.setdefault(count, compilation.staged(start, compilation.BRIEF))(key)

    def steps(
        self, envs: Envs, act: Act, length: int, key: Any, cut: Any = False
    ) -> tuple[Envs, Steps]:
        count = len(envs.steps)

        def advance(envs: Envs, t: jax.Array) -> tuple[Envs, Steps]:
            step_key, reset_key = jax.random.split(jax.random.fold_in(key, t))
            actions, extras = act(t, envs.observations, envs.steps)
            keys = jax.random.split(step_key, count)
            seen, states, rewards, terminated, info = jax.vmap(self.env.step)(
                keys, envs.states, actions
            )
            # A step that blows up earns nothing, and ends its episode.
            live = jnp.isfinite(rewards) & jnp.isfinite(seen).reshape(count, -1).all(axis=1)
            own_cut = info.get(TRUNCATED, np.False_)
            rewards, terminated = jnp.where(live, rewards, 0), (terminated & ~own_cut) | ~live
            after = like(Envs(seen, states, envs.steps + 1, envs.returns + rewards), envs)
            limited = (cut & (t == 0)) | (after.steps >= self.env.max_steps)
            truncated = ~terminated & (own_cut | limited)
            ended = terminated | truncated

            def restarted() -> Envs:
                return jax.tree.map(partial(where, ended), self.start(reset_key, count), after)

            step = Transition(envs.observations, actions, rewards, terminated, truncated, live)
            returns = jnp.where(ended & live, after.returns, jnp.nan)
            steps = Steps(
                step,
                seen,
                envs.steps,
                returns,
                extras,
                info[OUTCOME] if self.env.relabelling else None,
            )
            return loops.if_any(ended, restarted, after), steps

        return jax.lax.scan(advance, envs, jnp.arange(length))

    def repeat(self, body: Callable, times: int, carry: Any, *fixed: Any) -> tuple[Any, Any]:
        def scan(seed: Any, carry: Any, *fixed: Any) -> tuple[Any, Any]:
            collector = self.for_seed(seed)
            return jax.lax.scan(lambda x, _: body(collector, x, *fixed), carry, length=times)

        program = compilation.staged(scan, compilation.ONE_CORE)
        return self._programs.setdefault((body, times), program)(self.seed, carry, *fixed)

    def for_seed(self, seed: Any) -> Self:
        return replace(self, seed=seed)

    def close(self) -> None:
        """There is nothing to free."""


def _reset(env: CompiledEnvironment, keys: jax.Array) -> tuple[jax.Array, Any]:
    """With no weak types, which would change in a loop."""
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), jax.vmap(env.reset)(keys))


class _Running(NamedTuple):
    """Episodes in play, flat: [members * episodes, ...]."""

    live: jax.Array
    observations: jax.Array
    states: Any
    unrewarded: jax.Array | None
    """Steps since the last reward, if stalled episodes are cut."""
    memory: jax.Array | None
    result: Episodes


def _episodes(
    env: CompiledEnvironment,
    request: Request,
    seed: Any,
    members: jax.Array,
    context: Any,
    round_: Any,
    playing: jax.Array | None,
) -> Episodes:
    """Each device plays its share of the members, a chunk at a time."""
    key = stream_key(seed, request.stream, round_)
    keys = jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(request.episodes))
    play = partial(_play_chunk, env, request, context, keys)

    def play_share(share: tuple[jax.Array, jax.Array]) -> Episodes:
        count = len(share[0])
        chunk = min(request.chunk or count, count)
        if chunk == count:
            return play(*share)
        rows = hardware.padded_rows(count, chunk).reshape(-1, chunk)
        chunks = jax.lax.map(lambda row: play(*(x[row] for x in share)), rows)
        return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[:count], chunks)

    playing = jnp.ones(len(members), bool) if playing is None else playing
    return hardware.spread(play_share, (members, playing))


def _play_chunk(
    env: CompiledEnvironment,
    request: Request,
    context: Any,
    episode_keys: jax.Array,
    members: jax.Array,
    playing: jax.Array,
) -> Episodes:
    """One loop, which stops when all these members' episodes have ended."""
    shape = (len(members), len(episode_keys))
    team, seeds = Team.of(request.actor, members, context), jax.random.key_data(episode_keys)[:, 0]

    def repeated(leaf: jax.Array, count: int) -> jax.Array:
        each = jnp.broadcast_to(leaf, (count // shape[1], *leaf.shape))
        return each.reshape(count, *leaf.shape[1:])  # Not -1: MuJoCo's states have empty arrays.

    def keys_at(index: Any) -> jax.Array:
        return jax.vmap(jax.random.fold_in, (0, None))(episode_keys, index)

    def play(team: Team, running: _Running, first: Any, end: Any) -> _Running:
        def advance(carry: tuple[jax.Array, _Running]) -> tuple[jax.Array, _Running]:
            t, running = carry
            keys = repeated(keys_at(t + 1), len(running.live))
            turn = Turn(t, seeds)
            actions, memory = team.recur(request.actor, running.observations, turn, running.memory)
            return t + 1, _step(env, request, t, running._replace(memory=memory), actions, keys)

        def going(carry: tuple[jax.Array, _Running]) -> jax.Array:
            return (carry[0] < end) & carry[1].live.any()

        return loops.while_any(going, advance, (jnp.int32(first), running))[1]

    live = playing.repeat(shape[1])
    observations, states = jax.tree.map(lambda x: repeated(x, len(live)), _reset(env, keys_at(0)))
    result = _blank(env, request, live, observations, states)
    unrewarded = jnp.zeros(len(live), int) if request.stall_steps else None
    memory = jax.tree.map(jnp.asarray, blank_memory(request.actor, len(live)))
    running = _Running(live, observations, states, unrewarded, memory, result)
    result = _compacted(play, team, running, env.max_steps).result
    return jax.tree.map(lambda leaf: leaf.reshape(*shape, *leaf.shape[1:]), result)


def _blank(
    env: CompiledEnvironment, request: Request, live: jax.Array, first: jax.Array, states: Any
) -> Episodes:
    count, horizon = len(live), request.kept_steps or env.max_steps
    moments, transitions = jnp.zeros_like(first) if request.moments else None, None
    actions, info = jnp.zeros((count, *env.actions.shape), env.actions.dtype), None
    if request.info:
        keys = jax.random.split(jax.random.key(0), count)
        names = jax.eval_shape(jax.vmap(env.step), keys, states, actions)[-1].keys() - {TRUNCATED}
        unknown = jnp.full(count, jnp.nan, float)
        info = {name: {"last": unknown, "sum": unknown} for name in names}
    if request.transitions:
        transitions = Transition(
            jnp.zeros((count, horizon + 1, *first.shape[1:]), first.dtype).at[:, 0].set(first),
            jnp.zeros((count, horizon, *actions.shape[1:]), actions.dtype),
            jnp.zeros((count, horizon)),
            *(jnp.zeros((count, horizon), bool),) * 3,
        )
    returns = jnp.where(live, jnp.zeros(count), jnp.nan)
    return Episodes(returns, jnp.zeros(count, int), moments, moments, transitions, info)


def _step(
    env: CompiledEnvironment,
    request: Request,
    t: jax.Array,
    running: _Running,
    actions: jax.Array,
    keys: jax.Array,
) -> _Running:
    result, unrewarded = running.result, running.unrewarded
    played = running.live & is_valid(actions)
    actions = where(played, actions, 0)
    observations, states, rewards, ended, info = jax.vmap(env.step)(keys, running.states, actions)
    returns = result.returns + where(played, rewards, 0)
    returns = jnp.where(jnp.isfinite(returns) & (played == running.live), returns, jnp.nan)
    result = result._replace(returns=returns, steps=result.steps + played)
    own_cut = info.get(TRUNCATED, np.False_)
    ended, cut = ended & ~own_cut, own_cut | (t + 1 == env.max_steps)
    if unrewarded is not None:
        unrewarded = jnp.where(rewards == 0, unrewarded + 1, 0)
        cut |= unrewarded == request.stall_steps
    terminated, truncated = played & ended, played & ~ended & cut
    if request.moments:
        before = (result.observation_mean, result.observation_variance)
        mean, variance = welford(*before, request.view(running.observations), t + 1)
        result = result._replace(
            observation_mean=where(played, mean, before[0]),
            observation_variance=where(played, variance, before[1]),
        )
    if result.info is not None:

        def counted(kept: dict[str, jax.Array], value: jax.Array) -> dict[str, jax.Array]:
            given, total = played & ~jnp.isnan(value), jnp.nan_to_num(kept["sum"]) + value
            return {
                "last": jnp.where(given, value, kept["last"]),
                "sum": jnp.where(given, total, kept["sum"]),
            }

        result = result._replace(info={k: counted(x, info[k]) for k, x in result.info.items()})
    if result.transitions is not None:

        def keep(kept: jax.Array, value: jax.Array, place: jax.Array) -> jax.Array:
            return kept.at[:, place].set(where(played, value, jnp.zeros_like(value)), mode="drop")

        new = Transition(observations, actions, rewards, terminated, truncated, played)
        places = Transition(t + 1, t, t, t, t, t)
        result = result._replace(transitions=jax.tree.map(keep, result.transitions, new, places))
    live = played & ~terminated & ~truncated & ~jnp.isnan(returns)
    states = like(states, running.states)
    return _Running(live, observations, states, unrewarded, running.memory, result)


# Compaction. On a CPU, members that are still playing are regrouped into small batches, or one long
# episode would keep every member's weights streaming through the cache. No result depends on it.

# A batch's weights about fit a core's own cache.
_BATCH_BYTES = 2**18
_FEWEST_MEMBERS = 8
# Each pass doubles the steps played, so that there are few regroupings.
_FIRST_PASS = 16


def _batch_size(team: Team, members: int) -> int:
    if not hardware.on_cpu():
        return members
    each = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(team.own)) / members
    batches = max(1, members // max(_FEWEST_MEMBERS, int(_BATCH_BYTES / max(each, 1))))
    return -(-members // batches)


def _compacted(
    play: Callable[[Team, Any, Any, Any], Any], team: Team, envs: Any, steps: int
) -> Any:
    """The `envs` [members * episodes, ...] once none of them is `live`.

    `play(team, envs, first, end)` takes some members' episodes through the steps before `end`.
    """
    members = len(jax.tree.leaves(team.own)[0])
    size, episodes = _batch_size(team, members), len(envs.live) // members
    if size == members:
        return play(team, envs, 0, steps)

    def one_pass(carry: tuple[Any, Any]) -> tuple[Any, Any]:
        first, envs = carry
        end = jnp.maximum(2 * first, _FIRST_PASS)
        playing = envs.live.reshape(members, episodes).any(axis=1)
        queue = jnp.flatnonzero(playing, size=members + size, fill_value=members)

        def batch(number: jax.Array, envs: Any) -> Any:
            rows = jax.lax.dynamic_slice_in_dim(queue, number * size, size)
            places = (rows[:, None] * episodes + jnp.arange(episodes)[None]).ravel()
            own = jax.tree.map(lambda x: x.at[rows].get(mode="clip"), team.own)
            some = jax.tree.map(lambda x: x.at[places].get(mode="clip"), envs)
            # Places beyond the last member fill the last batch, and are dropped.
            some = some._replace(live=some.live & (places < len(envs.live)))
            some = play(team._replace(own=own), some, first, end)
            return jax.tree.map(lambda x, new: x.at[places].set(new, mode="drop"), envs, some)

        return end, jax.lax.fori_loop(0, loops.shared_max(-(-playing.sum() // size)), batch, envs)

    def going(carry: tuple[Any, Any]) -> jax.Array:
        return loops.shared_max(carry[1].live.any())

    return jax.lax.while_loop(going, one_pass, (jnp.int32(0), envs))[1]
