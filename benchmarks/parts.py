"""What each part of `pe-saerl` adds, on the fast tasks. See docs/results.md.

python benchmarks/parts.py screen table spoiled [--tasks NAME...]

Each stage goes on where it stopped. `saving_report.py` prints the tables.
"""

from typing import Any

from curves import Curves, marks
from saving import SEEDS, Task, main, other_inputs, tuned_peer

# Choices for the defaults are made on seeds of their own, and each variant changes one of these.
SCREEN_SEEDS = (1000, 1001, 1002)
SCREEN_FRAMES = {
    "gymnax:Pendulum-v1": 16_000,
    "gymnax:Swimmer-misc": 120_000,
}
SCREEN_BASE = {
    "twin_critics": True,
    "lookahead": 5,
    "target_noise": 0.2,
    "step_size": 0.1,
    "critic_updates": 1.0,
    "scout_rate": 0.003,
}
SCREEN: dict[str, dict[str, Any]] = {
    "Base": {},
    "One critic": {"twin_critics": False},
    "1-step returns": {"lookahead": 1},
    "No target smoothing": {"target_noise": 0},
    "More exploration: step size 0.2": {"step_size": 0.2},
    "A quarter of the updates": {"critic_updates": 0.25},
    "Observations not compressed": {"compress_observations": False},
    "8 surrogate generations, no gradient": {"surrogate_generations": 8},
    "64 surrogate generations, no gradient": {"surrogate_generations": 64},
}

# Changes to the defaults that might raise a final return which stops short of the peer's.

# Each row is added to the task's tuned peer.
FRAMES = {"gymnax:Pendulum-v1": 500_000}
_PAIRS = [
    {"embedding": embedding, "surrogate": surrogate}
    for embedding in ("random", "autoencoder", "behaviour")
    for surrogate in ("fuzzy", "gaussian-process")
]
TABLE: list[dict[str, Any]] = [
    {"surrogate": "none"},
    {"surrogate": "random"},
    *(pair | {"decoding": "candidate"} for pair in _PAIRS),
    {"surrogate": "critic", "candidates": 16},
    {"surrogate": "oracle"},
    {"surrogate": "critic"},
    {"embedding": "random", "surrogate": "none"},
    {"embedding": "random", "surrogate": "fuzzy", "candidates": 3, "trust": False},
]

# The default search, with its settings beside an RL actor. Alone it does not learn Swimmer.
_DEFAULT_SEARCH = {"population": 4, "step_size": 0.2}
# The target is the plain search's at half of these, which leaves room to see a delay.
SPOILED_FRAMES = {"gymnax:Pendulum-v1": 1_000_000, "gymnax:Swimmer-misc": 2_000_000}
_SPOILED_SEEDS = {"gymnax:Pendulum-v1": range(9), "gymnax:Swimmer-misc": SEEDS}
TESTS_AN_OCTAVE = 5


def screen(curves: Curves, task: Task) -> dict[str, Any]:
    tests = marks(SCREEN_FRAMES[task.env], octaves=2)
    return {
        name: curves.get(task.env, SCREEN_BASE | change, SCREEN_SEEDS, tests, task.test_episodes)
        for name, change in SCREEN.items()
    }


def table(curves: Curves, task: Task) -> list[Any]:
    tests = marks(FRAMES[task.env], octaves=6, each=TESTS_AN_OCTAVE)
    peer, rows = tuned_peer(curves, task), []
    for row in TABLE:
        settings = peer | row
        if row.get("embedding") == "random" and "decoding" not in row:
            # A step in a subspace of 100 dimensions moves each weight ten times as far.
            settings["step_size"] = round(peer["step_size"] / 10, 6)
        rows.append(curves.get(task.env, settings, SEEDS, tests, task.test_episodes))
    return rows


def spoiled(curves: Curves, task: Task) -> dict[str, dict[str, Any]]:
    """For each search: its runs alone, and with a critic that is noise or flipped."""
    tests = marks(SPOILED_FRAMES[task.env], octaves=5, each=TESTS_AN_OCTAVE)
    peer, seeds = tuned_peer(curves, task), _SPOILED_SEEDS[task.env]
    searches = {"tuned peer": (peer, peer | {"surrogate": "critic"})}
    if "Pendulum" in task.env:
        searches["default"] = {"surrogate": "none"} | _DEFAULT_SEARCH, {}
    else:
        raw = other_inputs(curves, task)[0]["settings"]
        searches["peer on raw inputs"] = raw, raw | {"surrogate": "critic"}

    # A file of its own, because the peers' curves of the same budget have fewer tests.
    own = curves.beside("spoiled")

    def get(settings: dict[str, Any]) -> Any:
        return own.get(task.env, settings, seeds, tests, task.test_episodes)

    return {
        name: {"plain": get(plain)} | {how: get(led | {"spoil": how}) for how in ("noise", "flip")}
        for name, (plain, led) in searches.items()
    }


if __name__ == "__main__":
    main({"screen": screen, "table": table, "spoiled": spoiled}, __doc__)
