"""Which Atari games' starts depend on what was played before the reset.

Those games must be in `REMEMBERING` in jaxsaerl/envs/envpool.py, or their runs would not resume
exactly. Run this again after a new EnvPool release, and compare the two lists.
"""

import argparse

import envpool
import numpy as np

import jaxsaerl

PLAYED, COMPARED = (0, 151, 700), 100


def remembers(game: str) -> bool:
    """Environments with one seed play for different times, reset, and then act alike."""
    count, random = len(PLAYED), np.random.default_rng(0)
    pool = envpool.make_gymnasium(f"{game}-v5", num_envs=count, seed=[1] * count, num_threads=1)
    pool.reset()
    live = np.arange(count, dtype=np.int32)
    for step in range(max(PLAYED)):
        live = live[np.take(PLAYED, live) > step]
        if len(live):
            live = live[~pool.step(random.integers(pool.action_space.n, size=len(live)), live)[2]]
    observations = pool.reset()[0]
    for action in random.integers(pool.action_space.n, size=COMPARED):
        if (observations != observations[0]).any():
            return True
        observations = pool.step(np.full(count, action))[0]
    return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    games = [name.removeprefix("atari:") for name in jaxsaerl.available()["atari environments"]]
    parser.add_argument("--games", nargs="+", default=games)
    print("remembering:", *filter(remembers, parser.parse_args().games))


if __name__ == "__main__":
    main()
