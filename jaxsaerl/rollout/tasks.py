"""Whole episodes on T tasks at once: one Gaussian policy a task, R rollouts of H steps each."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsaerl.envs.families import PooledSimulator, Simulator, StatePool, StepOutcome, TaskFamily
from jaxsaerl.maml import Params
from jaxsaerl.policies.network import Distribution
from jaxsaerl.rollout.base import Transition
from jaxsaerl.runtime import hardware, hosts
from jaxsaerl.runtime.compilation import jit, staged


class Summary(NamedTuple):
    """Scalars about one task's rollouts. Means leave out episodes that blew up (NaN if all did)."""

    returns: jax.Array
    length: jax.Array
    measures: dict[str, jax.Array]  # the mean of each scalar outcome over live steps
    frames: jax.Array
    blown_up: jax.Array


class _Motion(NamedTuple):
    """What the simulator did [R, H], before the goal scores it."""

    observations: jax.Array
    actions: jax.Array
    outcomes: StepOutcome
    stopped: jax.Array


def _score(family: TaskFamily, goal: jax.Array, played: _Motion) -> tuple[Transition, Summary]:
    def pay(outcome: StepOutcome, action: jax.Array) -> tuple[jax.Array, jax.Array]:
        reward = family.reward(goal, outcome, jnp.clip(action, -1, 1))
        return jnp.asarray(reward, action.dtype), jnp.asarray(family.ends(goal, outcome), bool)

    rewards, ends = jax.vmap(jax.vmap(pay))(played.outcomes, played.actions)
    ends |= played.stopped
    running = jnp.cumsum(ends, axis=1) == ends
    sane = (
        jnp.all(jnp.abs(played.observations) < family.blows_up_at, axis=-1)
        & jnp.all(jnp.isfinite(played.actions), axis=-1)
        & (jnp.abs(rewards) < family.blows_up_at)
    )
    # The whole episode goes: cutting it short would pay for blowing up where rewards are negative.
    finite = jnp.all(sane | ~running, axis=1)
    live = running & finite[:, None]
    summary = Summary(
        returns=jnp.sum(rewards, where=live) / finite.sum(),
        length=live.sum() / finite.sum(),
        measures={k: jnp.mean(x, where=live) for k, x in played.outcomes.items() if x.ndim == 2},
        frames=jnp.sum(running & (jnp.cumsum(~sane, axis=1) == 0)),
        blown_up=jnp.sum(~finite),
    )
    last = jnp.arange(family.horizon)[None] == family.horizon - 1
    flags = (live & ends, live & ~ends & last, live)
    return Transition(played.observations, played.actions, rewards, *flags), summary


def _noise(family: TaskFamily, rollouts: int, keys: jax.Array) -> jax.Array:
    """Standard normal values [H, T, R, A] for the actions."""
    shape = (family.horizon, rollouts, family.action_size)
    return jax.vmap(partial(jax.random.normal, shape=shape), out_axes=1)(keys)


def _step_live(simulator: Simulator, last: Any, actions: jax.Array, live: jax.Array) -> Any:
    """Step the `live` [N] episodes, a block at a time. `last` is their previous step's result."""
    size = _largest_divisor(len(live), simulator.block)
    order = jnp.argsort(~live)

    def step_block(block: jax.Array, last: Any) -> Any:
        ids = jax.lax.dynamic_slice_in_dim(order, block * size, size)
        new = jax.vmap(simulator.step)(jax.tree.map(lambda x: x[ids], last[0]), actions[ids])
        return jax.tree.map(lambda x, y: x.at[ids].set(y, unique_indices=True), last, new)

    return jax.lax.fori_loop(0, -(-live.sum() // size), step_block, last)


def play_tasks(
    family: TaskFamily,
    policy: Distribution,
    rollouts: int,
    params: Params,
    goals: Any,
    keys: jax.Array,
) -> tuple[Transition, Summary]:
    """The rollouts of T tasks on a compiled simulator. Pure, with a leading [T] throughout."""
    simulator, shape = family.simulator, (len(keys), rollouts)
    assert isinstance(simulator, Simulator)

    def by_task(tree: Any) -> Any:
        return jax.tree.map(lambda x: x.reshape(*shape, *x.shape[1:]), tree)

    def step(carry: tuple[Any, jax.Array], noise: jax.Array) -> tuple[Any, _Motion]:
        last, ended = carry
        seen = by_task(last[1])
        actions = jax.vmap(lambda p, o, z: policy(p, o).shift(z))(params, seen, noise)
        moves = jnp.clip(actions, -1, 1).reshape(ended.size, -1)
        if simulator.block and hardware.on_cpu():
            last = _step_live(simulator, last, moves, ~ended.ravel())
        else:
            last = jax.vmap(simulator.step)(last[0], moves)
        outcomes = by_task(last[2])
        ended |= jax.vmap(jax.vmap(family.ends, (None, 0)))(goals, outcomes).astype(bool)
        return (last, ended), _Motion(seen, actions, outcomes, ended)

    start_keys, noise_keys = jax.vmap(jax.random.split, out_axes=1)(keys)
    start_keys = jax.vmap(partial(jax.random.split, num=rollouts))(start_keys).ravel()
    state, seen = jax.vmap(simulator.start)(start_keys, jnp.repeat(goals, rollouts, axis=0))
    like = jax.eval_shape(
        jax.vmap(simulator.step), state, jnp.zeros((len(seen), simulator.action_size))
    )
    first = (state, seen, jax.tree.map(jnp.zeros_like, like[2])), jnp.zeros(shape, bool)
    _, played = jax.lax.scan(step, first, _noise(family, rollouts, noise_keys))
    played = jax.tree.map(lambda x: jnp.moveaxis(x, 0, 2), played)
    return jax.vmap(partial(_score, family))(goals, played)


class _PooledPlayer:
    """`play_tasks` on a simulator that is stepped from the host."""

    def __init__(self, family: TaskFamily, policy: Distribution, rollouts: int) -> None:
        simulator = family.simulator
        assert isinstance(simulator, PooledSimulator)
        self._simulator, self._rollouts = simulator, rollouts

        def act(params: Params, states: jax.Array, noise: jax.Array) -> tuple[jax.Array, jax.Array]:
            seen = jax.vmap(simulator.observe)(states)
            return seen, policy(params, seen).shift(noise)

        def score(goal: Any, states: Any, seen: Any, actions: Any, stopped: Any) -> Any:
            outcomes = jax.vmap(jax.vmap(simulator.outcome))(states[:, :-1], states[:, 1:])
            return _score(family, goal, _Motion(seen, actions, outcomes, stopped))

        self._noise = jit(partial(_noise, family, rollouts))
        self._act, self._score = jit(jax.vmap(act)), jit(jax.vmap(score))

    def seeds(self, key: jax.Array, tasks: int) -> np.ndarray:
        """[tasks, rollouts], for a new pool. One cannot be re-seeded, so keeping it would tie
        starts to call order."""
        seeds = jax.random.bits(jax.random.fold_in(key, 0), (tasks * self._rollouts,), jnp.uint32)
        return (np.asarray(seeds) >> 1).reshape(tasks, -1)

    def open(self, seeds: np.ndarray) -> StatePool:
        return self._simulator.open(seeds.ravel().tolist())

    def __call__(self, pool: StatePool, params: Params, goals: Any, keys: jax.Array) -> Any:
        shape = (len(keys), self._rollouts)
        state = pool.reset().reshape(*shape, -1)
        stopped = np.zeros(shape, bool)
        states, steps = [state], []
        for noise in np.asarray(self._noise(keys)):
            seen, actions = map(np.asarray, self._act(params, state, noise))
            state, stopped = state.copy(), stopped | ~np.isfinite(actions).all(-1)
            if not stopped.all():
                live = ~stopped
                moves = actions[live].clip(-1, 1)
                state[live], stopped[live] = pool.step(moves, np.flatnonzero(live))
            states.append(state)
            steps.append((seen, actions, stopped))
        return self._score(
            goals, *(np.stack(x, axis=2) for x in (states, *zip(*steps, strict=True)))
        )


class TaskCollector:
    """Plays tasks in equal groups, at most `chunk` on a device, so one compilation serves all."""

    def __init__(self, family: TaskFamily, policy: Distribution, rollouts: int, chunk: int) -> None:
        def play(*tasks: Any) -> Any:
            return hardware.spread(lambda own: play_tasks(family, policy, rollouts, *own), tasks)

        self.chunk, self._closed = chunk, False
        pooled = isinstance(family.simulator, PooledSimulator)
        self._play: Any = _PooledPlayer(family, policy, rollouts) if pooled else staged(play)
        self._most = chunk * (1 if pooled else len(hardware.devices()))

    def episodes(self, params: Params, goals: Any, keys: jax.Array) -> tuple[Transition, Summary]:
        """Arguments lead with [tasks], and transitions with [tasks, rollouts, horizon].

        Actions are as drawn, before clipping. No step of an episode that blew up is live.
        """
        size, play = _largest_divisor(len(keys), self._most), self._play
        rows = hosts.own_rows(size)  # Processes divide each group, so a task's starts stay its own.
        if isinstance(play, _PooledPlayer):
            play = partial(play, play.open(play.seeds(keys[0], size)[rows]))
        if hosts.count() > 1:
            params = hosts.from_first(params)
        parts = []
        for group in _groups((params, goals, keys), size):
            if self._closed:
                raise RuntimeError("these rollouts were closed")
            if hosts.count() == 1:
                parts.append(jax.block_until_ready(play(*group)))
            else:
                own = play(*jax.tree.map(lambda x: x[rows], group))
                parts.append(hosts.gather(own, size))
        return jax.tree.map(lambda *x: jnp.concatenate(x), *parts)

    def close(self) -> None:
        """Make a call under way on another thread end after its current group."""
        self._closed = True


def _largest_divisor(number: int, most: int) -> int:
    return max(n for n in range(1, min(number, most) + 1) if number % n == 0)


def _groups(tree: Any, size: int) -> Iterator[Any]:
    for start in range(0, len(jax.tree.leaves(tree)[0]), size):
        yield jax.tree.map(
            partial(jax.lax.dynamic_slice_in_dim, start_index=start, slice_size=size), tree
        )
