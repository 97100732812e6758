"""Adaptation as PE-SAERL's search in an embedding of one or two dimensions, from returns alone."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.stats import qmc

from jaxsaerl.search.base import Draw, beats, mix
from jaxsaerl.surrogate.base import Played
from jaxsaerl.surrogate.gaussian_process import GaussianProcess
from jaxsaerl.surrogate.preselection import preselect

# Training's codes lie within ±1. The search may go a little beyond, as a new task may.
BOUND = 1.6
_CANDIDATES = 32
# With less, the next code lies so near the best that it tells nothing new.
_OPTIMISM = 4.0
# Of a mutation, against the spacing of the first codes.
_STEP = 0.4


class Found(NamedTuple):
    codes: np.ndarray
    """[episodes + 1, tasks, size]: the best after 0, 1, 2, ... episodes."""
    returns: np.ndarray
    """[episodes, tasks]: of each episode that was spent."""


def usual_episodes(size: int) -> int:
    """About as many as find each of `size` numbers as well as ten episodes find two."""
    return min(max(5 * size * (size - 1), 10), 1000)


def first_codes(count: int, size: int) -> np.ndarray:
    """Spread evenly, with the middle first."""
    if size > 1:  # Sobol's first point is a corner, and its second the middle.
        points = qmc.Sobol(size, scramble=False).random_base2(count.bit_length())
        return 2 * points[1 : count + 1] - 1
    line = np.linspace(-1, 1, count) if count > 1 else np.zeros(1)
    return line[np.argsort(abs(line), kind="stable"), None]


@jax.jit
def _next_code(key: jax.Array, codes: jax.Array, returns: jax.Array, step: Any) -> jax.Array:
    """A mutation of the best of `codes`, pre-selected by a Gaussian process. NaN is not played."""
    surrogate = GaussianProcess(len(codes), _OPTIMISM)
    # All had one start. A cliff between two goals must not hide the gradient near the best.
    ranks = jnp.where(jnp.isnan(returns), jnp.nan, (returns[:, None] > returns[None]).sum(axis=1))
    played = Played(codes, ranks, jnp.zeros(len(codes), int))
    model = surrogate.observe(surrogate.init(key, codes.shape[1]), played)
    best = codes[jnp.nan_to_num(returns, nan=-jnp.inf).argmax()]

    def candidate(index: jax.Array) -> Draw:
        noise = jax.random.normal(jax.random.fold_in(key, index), best.shape)
        point = jnp.clip(best + step * noise, -BOUND, BOUND)[None]
        return Draw(point, point, surrogate.score(model, point), None)

    def choose(held: Draw, new: Draw) -> Draw:
        return mix(beats(new.scores, held.scores), new, held)

    return preselect(candidate, choose, _CANDIDATES).points[0]


def search(
    play: Callable[[np.ndarray], np.ndarray], keys: jax.Array, size: int, episodes: int
) -> Found:
    """`play(codes)` spends one episode on each task, and gives only their returns.

    Half the episodes survey the embedding, and the rest refine the best.
    """
    spread, tasks = first_codes(-(-episodes // 2), size), np.arange(len(keys))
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
    return Found(np.stack(best), returns)
