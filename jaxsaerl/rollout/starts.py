"""Starts that repeat, from pools that can be neither re-seeded nor saved."""

import threading
from concurrent.futures import CancelledError

import numpy as np

from jaxsaerl.envs.base import Pool, PooledEnvironment
from jaxsaerl.rollout.base import Request, Stream

# Saved runs' tests depend on these. Validation, which is part of training, shares its range.
_RANGES = 4
_SEEDS_A_STREAM = 2**31 // _RANGES - 1


def episode_seeds(seed: int, stream: Stream, round_: int, count: int) -> np.ndarray:
    """One positive int32 an episode, from a range that tests and training never share."""
    sequence = np.random.SeedSequence([seed, stream, round_])
    drawn = sequence.generate_state(count) % _SEEDS_A_STREAM
    return (1 + stream % _RANGES * _SEEDS_A_STREAM + drawn).astype(np.uint32)


class Starts:
    """A pool whose env i plays episode `episodes[i]` of whichever round is asked for.

    Round r is an env's (r + 1)-th reset, so one pool serves a whole run and a resumed run
    only repeats the resets. Where earlier play affects a start, each round gets a new pool.
    """

    def __init__(
        self,
        env: PooledEnvironment,
        request: Request,
        seed: int,
        episodes: np.ndarray,
        threads: int,
    ) -> None:
        self._env, self._request, self._episodes, self._threads = env, request, episodes, threads
        self._pool: Pool | None = None
        self._seed, self._next_round = seed, 0

    def begin(self, round_: int, stop: threading.Event) -> tuple[Pool, np.ndarray]:
        """The pool at the round's starts, and its first observations."""
        first = 0 if self._env.replayable else round_
        if self._pool is None or not self._env.replayable or round_ < self._next_round:
            self._pool = None  # Free the old envs first.
            request = self._request
            seeds = episode_seeds(self._seed, request.stream, first, request.episodes)[
                self._episodes
            ]
            self._pool, self._next_round = self._env.make_pool(seeds.tolist(), self._threads), first
        while True:
            if stop.is_set():
                raise CancelledError
            observations = self._pool.reset()
            self._next_round += 1
            if self._next_round > round_:
                return self._pool, observations
