"""The environments on offer, and the names that people type for them.

The lists are written out so that a typing error costs no simulator's import. A test holds them
to the simulators' own registries. gymnax's MNISTBandit is left out because it downloads data,
and Brax's swimmer because its fluid forces do not run on current JAX.
"""

import ast
import re
from collections.abc import Mapping
from importlib import import_module
from types import MappingProxyType
from typing import Any, NamedTuple

from jaxsaerl.base.errors import InputError, nearest, unknown

_ATARI = """
    Adventure AirRaid Alien Amidar Assault Asterix Asteroids Atlantis Atlantis2 Backgammon
    BankHeist BasicMath BattleZone BeamRider Berzerk Blackjack Bowling Boxing Breakout Carnival
    Casino Centipede ChopperCommand CrazyClimber Crossbow Darkchambers Defender DemonAttack
    DonkeyKong DoubleDunk Earthworld ElevatorAction Enduro Entombed Et FishingDerby FlagCapture
    Freeway Frogger Frostbite Galaxian Gopher Gravitar Hangman HauntedHouse Hero HumanCannonball
    IceHockey Jamesbond JourneyEscape Kaboom Kangaroo KeystoneKapers KingKong Klax Koolaid Krull
    KungFuMaster LaserGates LostLuggage MarioBros MiniatureGolf MontezumaRevenge MrDo MsPacman
    NameThisGame Othello Pacman Phoenix Pitfall Pitfall2 Pong Pooyan PrivateEye Qbert Riverraid
    RoadRunner Robotank Seaquest SirLancelot Skiing Solaris SpaceInvaders SpaceWar StarGunner
    Superman Surround Tennis Tetris TicTacToe3d TimePilot Trondead Turmoil Tutankham UpNDown
    Venture VideoCheckers VideoChess VideoCube VideoPinball WizardOfWor WordZapper YarsRevenge
    Zaxxon
    """
_GYMNAX = """
    CartPole-v1 Pendulum-v1 Acrobot-v1 MountainCar-v0 MountainCarContinuous-v0 Snake-misc
    Asterix-MinAtar Breakout-MinAtar Freeway-MinAtar Seaquest-MinAtar SpaceInvaders-MinAtar
    Catch-bsuite DeepSea-bsuite MemoryChain-bsuite UmbrellaChain-bsuite DiscountingChain-bsuite
    SimpleBandit-bsuite FourRooms-misc MetaMaze-misc PointRobot-misc BernoulliBandit-misc
    GaussianBandit-misc Reacher-misc Swimmer-misc Pong-misc FrozenLake-misc
    """
_MUJOCO = """
    Ant-v4 Ant-v5 HalfCheetah-v4 HalfCheetah-v5 Hopper-v4 Hopper-v5 Humanoid-v4 Humanoid-v5
    HumanoidStandup-v4 HumanoidStandup-v5 InvertedDoublePendulum-v4 InvertedDoublePendulum-v5
    InvertedPendulum-v4 InvertedPendulum-v5 Pusher-v4 Pusher-v5 Reacher-v4 Reacher-v5 Swimmer-v4
    Swimmer-v5 Walker2d-v4 Walker2d-v5
    """
_BRAX = """
    ant halfcheetah hopper humanoid humanoidstandup inverted_double_pendulum inverted_pendulum
    pusher reacher walker2d
    """
ENVIRONMENTS = {
    "atari": _ATARI.split(),
    "gymnax": _GYMNAX.split(),
    "mujoco": _MUJOCO.split(),
    "brax": _BRAX.split(),
}
# These have too many names to write out, so their own registries judge.
REGISTRIES = ("gymnasium", "envpool", "playground")
SIMULATORS = (*ENVIRONMENTS, *REGISTRIES)

# Gym's names for a game, and the chance of a sticky action that each stands for. A bare "-v5"
# is EnvPool's own name, which leaves the choice open.
_ATARI_FORMS = {
    r"ale/(\w+?)(?:-v5)?": 0.25,
    r"(\w+?)(?:noframeskip|deterministic)-v4": 0.0,
    r"(\w+?)(?:noframeskip|deterministic)-v0": 0.25,
    r"(.+?)(?:-v5)?": None,
}


class EnvName(NamedTuple):
    """An environment's canonical name, and the sticky actions that the typed one implied."""

    simulator: str
    name: str
    sticky_actions: float | None = None
    arguments: Mapping[str, Any] = MappingProxyType({})
    """For the simulator."""
    delayed: bool = False
    """The argument delay_reward, which any name takes."""

    def __str__(self) -> str:
        named = {**self.arguments, **({"delay_reward": True} if self.delayed else {})}
        given = ", ".join(f"{key}={value!r}" for key, value in sorted(named.items()))
        return f"{self.simulator}:{self.name}" + (f"({given})" if given else "")


def parse_arguments(text: str, call: str) -> tuple[list[Any], dict[str, Any]]:
    """The plain values in a `call` such as "(3, mode='hard')". Nothing is evaluated."""
    try:
        node: Any = ast.parse(f"f{call}", mode="eval").body
        if not isinstance(node.func, ast.Name) or not all(word.arg for word in node.keywords):
            raise ValueError(call)
        named = {word.arg: ast.literal_eval(word.value) for word in node.keywords}
        return [ast.literal_eval(value) for value in node.args], named
    except (SyntaxError, ValueError, AttributeError, TypeError, RecursionError, MemoryError):
        raise InputError(
            f"the arguments in {text!r} must be plain values, as in NAME(size=3, mode='hard')."
        ) from None


def _squeeze(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.lower())


def _find(simulator: str, typed: str) -> EnvName | None:
    forms = _ATARI_FORMS if simulator == "atari" else {r"(.+)": None}
    for form, sticky in forms.items():
        if match := re.fullmatch(form, typed.lower()):
            for name in ENVIRONMENTS[simulator]:
                if _squeeze(name) == _squeeze(match[1]):
                    return EnvName(simulator, name, sticky)
    return None


def parse_env(text: str) -> EnvName:
    """Read `simulator:name` or a bare name, and any `(key=value, ...)` after it."""
    name, bracket, rest = text.partition("(")
    values, named = parse_arguments(text, bracket + rest) if bracket else ([], {})
    if values:
        raise InputError(f"the arguments in {text!r} need names, as in NAME(size=3).")
    delayed = bool(named.pop("delay_reward", False))
    return _parse_name(name)._replace(arguments=named, delayed=delayed)


def _parse_name(text: str) -> EnvName:
    """Whatever its case, underscores and hyphens."""
    first, _, rest = (part.strip() for part in text.partition(":"))
    if first.lower() in REGISTRIES and rest:
        if ":" in rest:  # Gymnasium would import that module, also for a run that is only opened.
            raise InputError(f"--env {text!r} names a module. Give a factory as module:function.")
        return EnvName(first.lower(), rest)
    prefix, colon, typed = (part.strip() for part in text.rpartition(":"))
    if not typed:
        raise InputError(f"--env {text!r} names no environment. Try atari:Freeway.")
    if colon and prefix.lower() not in ENVIRONMENTS:
        raise unknown("simulator or module", prefix, SIMULATORS)
    simulators = [prefix.lower()] if colon else list(ENVIRONMENTS)
    for simulator in simulators:
        if found := _find(simulator, typed):
            return found
    for simulator in ENVIRONMENTS:
        if found := _find(simulator, typed):
            raise unknown("environment", text, (), str(found))
    # Prefixes and Gym's decorations would outweigh the name in the search for the nearest.
    stem = re.sub(r"(?i)^ale/|(noframeskip|deterministic)-v\d$", "", typed)
    names = {name: simulator for simulator in simulators for name in ENVIRONMENTS[simulator]}
    name = nearest(stem, names)
    other_version = name and name.partition("-v")[0] == stem.partition("-v")[0]
    if not other_version and typed in import_module("gymnasium").registry:
        raise unknown("environment", text, (), f"gymnasium:{typed}")
    if name:
        raise unknown("environment", text, (), f"{names[name]}:{name}")
    raise InputError(f"unknown environment {text!r}. `jaxsaerl list WORD` searches them all.")
