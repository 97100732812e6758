"""Published scores on the real Atari games. MinAtar's games only share their names."""

from typing import NamedTuple

PAPER = "PE-SAERL paper"
PROTOCOL = (
    f"The {PAPER} averages three training seeds and 30 test episodes, with up to 30 no-ops and "
    "100,000 frames an episode. Published scores have their own budgets and protocols, so they "
    "are context and not a controlled comparison."
)
_STANDARD = "the standard Atari reference"
_GAMES = ("Alien", "BeamRider", "Bowling", "DoubleDunk", "Freeway")
_SCORES = (
    ("Random", None, _STANDARD, (227.8, 363.9, 23.1, -18.6, 0)),
    ("Human", None, _STANDARD, (7127.7, 16926.5, 160.7, -16.4, 29.6)),
    ("PE-FCPS-NCS", 100e6, PAPER, (825.68, 724.8, 92.87, -0.6, 22.69)),
    ("NCS", 100e6, PAPER, (1043.4, 703.8, 64.53, -1.3, 16.7)),
    ("NCS", 10e6, f"{PAPER}, Figure 3", (None, 656, 34, None, 14.9)),
    ("CES", 100e6, PAPER, (561.8, 433.1, 25, -3.7, 14.2)),
    ("PPO", 40e6, PAPER, (638.2, 600.8, 23.4, -3.1, 14.8)),
    ("A3C", 40e6, PAPER, (766, 633.8, 0, -2, 0)),
    ("OpenAI ES", 1e9, "Salimans et al. 2017", (994, 744, 30, 0.2, 31)),
    ("PPO", 40e6, "CleanRL", (1736, 2478, None, None, 33.1)),
)


class Published(NamedTuple):
    method: str
    score: float
    frames: float | None
    source: str


def published(env: str) -> list[Published]:
    games = [f"atari:{game}" for game in _GAMES]
    if env not in games:
        return []
    return [
        Published(method, score, frames, source)
        for method, frames, source, scores in _SCORES
        if (score := scores[games.index(env)]) is not None
    ]
