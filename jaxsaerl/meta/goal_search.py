"""Adaptation as PE-SAERL's search in an embedding of one or two dimensions, from returns alone."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy.stats import qmc

from jaxsaerl import surrogate
from jaxsaerl.base.errors import InputError
from jaxsaerl.base.estimates import mean_of_known
from jaxsaerl.envs.base import Environment
from jaxsaerl.envs.families import GymnasiumTasks, TaskFamily
from jaxsaerl.envs.load import load
from jaxsaerl.meta.models import Adapted, GoalPolicy, as_plain_policy
from jaxsaerl.meta.sampler import subkeys
from jaxsaerl.policies.policy import Policy
from jaxsaerl.rollout import make_collector
from jaxsaerl.rollout.base import Request, Stream
from jaxsaerl.rollout.tasks import Summary, TaskCollector
from jaxsaerl.settings.environment import EnvSettings, PolicySettings
from jaxsaerl.settings.own import Own

# Training's codes lie within ±1. The search may go a little beyond, as a new task may.
BOUND = 1.6
_CANDIDATES = 32
# With less, the next code lies so near the best that it tells nothing new.
_OPTIMISM = 4.0
# Of a mutation, against the spacing of the first codes.
_STEP = 0.4
ROLLOUTS = 5  # That measure a result, by default.
_SEARCH = 2  # The streams 0 and 1 of a task's key are its starts.

Play = Callable[[np.ndarray, bool], Summary]
"""Codes [tasks, size], and whether these are fresh rollouts, to a summary for each task.

The search plays one episode, always from the same start. Fresh rollouts have starts of their own.
"""


def usual_episodes(size: int) -> int:
    """About as many as find each of `size` numbers as well as ten episodes find two."""
    return min(max(5 * size * (size - 1), 10), 1000)


def _first_codes(count: int, size: int) -> np.ndarray:
    """Spread evenly, with the middle first."""
    if size > 1:  # Sobol's first point is a corner, and its second the middle.
        points = qmc.Sobol(size, scramble=False).random_base2(count.bit_length())
        return 2 * points[1 : count + 1] - 1
    line = np.linspace(-1, 1, count) if count > 1 else np.zeros(1)
    return line[np.argsort(abs(line), kind="stable"), None]


@jax.jit
def _next_code(key: jax.Array, codes: jax.Array, returns: jax.Array, step: Any) -> jax.Array:
    """A mutation of the best of `codes`, pre-selected by a Gaussian process. NaN is not played."""
    # All had one start. A cliff between two goals must not hide the gradient near the best.
    ranks = jnp.where(jnp.isnan(returns), jnp.nan, (returns[:, None] > returns[None]).sum(axis=1))
    posterior = surrogate.gaussian_process(codes, ranks)
    best = codes[jnp.nan_to_num(returns, nan=-jnp.inf).argmax()]
    keys = jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(_CANDIDATES))
    noise = jax.vmap(partial(jax.random.normal, shape=best.shape))(keys)
    candidates = jnp.clip(best[None] + step * noise, -BOUND, BOUND)
    return candidates[surrogate.confidence_bound(posterior, candidates, _OPTIMISM).argmax()]


def search(
    play: Callable[[np.ndarray], np.ndarray], keys: jax.Array, size: int, episodes: int
) -> np.ndarray:
    """The best codes [episodes + 1, tasks, size] after 0, 1, 2, ... episodes.

    `play(codes)` spends one episode on each task, and gives only their returns.
    Half the episodes survey the embedding, and the rest refine the best.
    """
    spread, tasks = _first_codes(-(-episodes // 2), size), np.arange(len(keys))
    step = _STEP * 2 / len(spread) ** (1 / size)
    codes = np.zeros((episodes, len(keys), size), np.float32)
    returns, best = np.full((episodes, len(keys)), np.nan, np.float32), [codes[0].copy()]
    for episode in range(episodes):
        if episode < len(spread):
            codes[episode] = spread[episode]
        else:
            own = jax.vmap(jax.random.fold_in, (0, None))(keys, episode)
            codes[episode] = jax.vmap(_next_code, (0, 1, 1, None))(own, codes, returns, step)
        returns[episode] = play(codes[episode])
        best.append(codes[np.nan_to_num(returns, nan=-np.inf).argmax(axis=0), tasks])
    return np.stack(best)


def _searched(
    play: Play, policy: GoalPolicy, keys: jax.Array, episodes: int | None, every: bool
) -> Adapted:
    """With fresh rollouts after `every` episode, or only after the last."""
    spent: list[Summary] = []

    def one_episode(codes: np.ndarray) -> np.ndarray:
        spent.append(play(codes, False))
        return np.asarray(spent[-1].returns)

    episodes = episodes or usual_episodes(policy.goals.size)
    codes = search(one_episode, subkeys(keys, _SEARCH), policy.goals.size, episodes)
    fresh = [play(codes[0 if every else -1], True)]
    for before, after in pairwise(codes if every else []):
        fresh.append(fresh[-1] if np.array_equal(before, after) else play(after, True))
    params = {episodes: jax.vmap(policy.at)(jnp.asarray(codes[-1]))}
    frames = np.sum([summary.frames for summary in spent], axis=0)
    notes = {"steps": episodes, "codes": codes[-1]}
    return Adapted(params, fresh, [*range(episodes + 1)], frames, 0, notes)


class GoalSearcher:
    """Plays the search's codes on a family, and keeps what is compiled for that."""

    def __init__(self, family: TaskFamily, rollouts: int) -> None:
        self._family, self._rollouts = family, rollouts
        self._collectors: dict[int, TaskCollector] = {}

    def on_goals(
        self,
        policy: GoalPolicy,
        keys: jax.Array,
        goals: Any,
        episodes: int | None = None,
        every: bool = True,
    ) -> Adapted:
        """The search on each task, beside the oracle: the policy that is told the goal."""
        # Each Gymnasium task has a process while it is played.
        size = 1 if isinstance(self._family.simulator, GymnasiumTasks) else len(keys)
        parts = []
        for first in range(0, len(keys), size):
            own_keys, own = keys[first : first + size], np.asarray(goals[first : first + size])
            with self._playing(policy, own_keys, own) as play:
                found = _searched(play, policy, own_keys, episodes, every)
                oracle = play(np.stack([policy.goals.code(goal) for goal in own]), True).returns
            parts.append((found.params, found.fresh, found.frames, found.notes["codes"], oracle))
        params, fresh, frames, codes, oracle = jax.tree.map(lambda *x: np.concatenate(x), *parts)
        found = found._replace(params=params, fresh=fresh, frames=frames)
        return found.noting(codes=codes, oracle_return=mean_of_known(oracle))

    def on_environment(
        self,
        policy: GoalPolicy,
        keys: jax.Array,
        env: EnvSettings,
        horizon: int,
        episodes: int | None,
    ) -> Adapted:
        with self._playing_in(policy, keys, env, horizon) as play:
            return _searched(play, policy, keys, episodes, every=True)

    def _playing(self, policy: GoalPolicy, keys: jax.Array, goals: np.ndarray) -> Any:
        family = self._family
        if isinstance(family.simulator, GymnasiumTasks):
            from jaxsaerl.envs.worker import as_given

            made = Own.of(family.name, partial(family.simulator.make, as_given(goals[0])))
            return self._playing_in(policy, keys, EnvSettings(env=made, workers=1), family.horizon)

        def play(codes: np.ndarray, fresh: bool) -> Summary:
            count, acts = self._rollouts if fresh else 1, policy.network.distribution
            if count not in self._collectors:
                self._collectors[count] = TaskCollector(family, acts, count, max(200 // count, 1))
            params = jax.vmap(policy.at)(jnp.asarray(codes))
            played = self._collectors[count].episodes(params, goals, subkeys(keys, int(fresh)))
            return jax.device_get(played[1])

        return nullcontext(play)

    @contextmanager
    def _playing_in(
        self, policy: GoalPolicy, keys: jax.Array, settings: EnvSettings, horizon: int
    ) -> Iterator[Play]:
        """One task, which is an environment."""
        seed, wanted = int(jax.random.bits(keys[0])), Environment.of_spaces(policy.spaces)
        plain = partial(as_plain_policy, policy.network, spaces=policy.spaces)
        with closing(_cut_at(horizon, settings)) as env, closing(make_collector(env, seed)) as own:
            if (env.observation_shape, env.actions) != (wanted.observation_shape, wanted.actions):
                raise InputError(
                    f"{settings.env} has observations of the shape {env.observation_shape} and the "
                    f"actions {env.actions}, but this run has {wanted.observation_shape} and "
                    f"{wanted.actions}. Give an environment with the spaces of its family."
                )
            actor = Policy(PolicySettings.pick(plain(policy.base).description), env)
            searching = Request(actor=actor)
            testing = Request(actor=actor, stream=Stream.TEST, episodes=self._rollouts)

            def play(codes: np.ndarray, fresh: bool) -> Summary:
                vector, context = actor.load(plain(policy.at(jnp.asarray(codes[0]))))
                played = own.episodes(testing if fresh else searching, vector[None], context, 0)
                returns, steps = jax.device_get((played.returns, played.steps))
                failed = np.isnan(returns).sum(1)
                return Summary(mean_of_known(returns, 1), steps.mean(1), {}, steps.sum(1), failed)

            yield play


def _cut_at(horizon: int, settings: EnvSettings) -> Environment:
    """The environment, whose episodes end at the family's horizon or at its own earlier limit."""
    with suppress(InputError):  # It may have no limit. Any other fault is met again below.
        env = load(settings)
        if env.max_steps < horizon:
            return env
        env.close()
    return load(replace(settings, max_episode_frames=horizon))
