"""Settings of `saerl`'s population."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from jaxsaerl.settings.fields import Range, Settings

ATARI_STALL_FRAMES = 3000
# A larger population is meant for an accelerator, which the learner should fill too.
_LARGE, _MEMBERS_AN_ENV = 64, 4
_SHORT_EPISODE = 250


@dataclass(frozen=True, kw_only=True)
class PopulationSettings(Settings):
    """saerl's population."""

    population: Annotated[int, Range(2, 2**24)] | None = None
    """Members of a generation. By default 6."""
    population_share: Annotated[float, Range(0, 1)] | None = None
    """Fix the population's share of the frames. By default it follows the returns."""
    inject_actor: bool | None = None
    """Restart the population from the learner's actor whenever that is the elite. On by default for
    pictures, whose features must be learnt. On vectors it has shown no gain."""
    share_replay: bool = True
    """Put the population's steps into the learner's replay buffer. With continuous actions, only
    those of members that beat the learner's training returns."""
    code_size: int = 32
    """The most directions in which a member's last layer can differ from the others'."""
    probes: int = 512
    """Stored states to which those directions are fitted, and on which the critic scores."""
    candidates: Annotated[int, Range(1, 100_000)] | None = None
    """Children that the critic scores for each one that plays. By default 1."""
    trust: bool = True
    """Draw fewer candidates when real returns do not bear out the critic's ranking."""


def standard_population(
    given: Mapping[str, Any], discrete: bool, pictures: bool, atari: bool, max_steps: int
) -> dict[str, Any]:
    """The values of the settings that `given` leaves open. Short episodes and games of chance
    get more validation, the former as far as a tenth of the run pays for one."""
    population = given["population"] or 6
    tenth = (given["schedule_frames"] or given["frames"]) // 10
    affordable = min(max(tenth // max_steps // 4, 1), 3) * 4
    noisy = 20 if discrete else affordable if max_steps <= _SHORT_EPISODE else 4
    standard = {
        "population": population,
        "candidates": 1,
        "episodes": 1,
        "inject_actor": pictures,
        "stall_frames": ATARI_STALL_FRAMES * atari,
        "num_envs": population // _MEMBERS_AN_ENV if population > _LARGE else None,
    }
    validation = given["validation_episodes"] or (8 if atari else noisy)
    open_ = {name: value for name, value in standard.items() if given[name] is None}
    return open_ | {"validation_episodes": validation}
