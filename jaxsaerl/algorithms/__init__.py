"""Every algorithm as a factory, whose result has `init`, `step`, `run`, `act` and `evaluate`.

A factory takes what `train` takes as `env`, or what `make_env` gives, and the same settings. Sizes
are static, and rates may be traced. docs/functional.md has the whole of it.

    >>> import jax
    >>> import jaxsaerl as js
    >>> algorithm = js.algorithms.ppo("CartPole-v1", frames=2048)
    >>> state = algorithm.run(jax.random.key(0))
    >>> int(state.frames), algorithm.evaluate(state, jax.random.key(1), episodes=3).shape
    (2048, (3,))
"""

from collections.abc import Mapping
from importlib import import_module
from typing import TYPE_CHECKING, Any

from jaxsaerl.base.errors import InputError
from jaxsaerl.settings import meta as meta_settings
from jaxsaerl.settings import own
from jaxsaerl.settings.algorithms import entry_of
from jaxsaerl.settings.fields import flag
from jaxsaerl.settings.parts import refuse_unread
from jaxsaerl.settings.search import asks_for_a_model

if TYPE_CHECKING:
    from jaxsaerl.algorithms.base import Algorithm

__all__ = [
    "a3c",
    "ces",
    "dqn",
    "esnps",
    "goal_search",
    "maml",
    "ncs",
    "pe_fcps_ncs",
    "pe_saerl",
    "ppo",
    "sac",
    "saerl",
]

_META = {"maml": "meta:Maml", "esnps": "meta:Esnps", "goal-search": "meta:GoalSearch"}
_OF_A_RUN = ("seed", "max_seconds", "checkpoint_seconds", "test_every", "start_from")


def class_of(name: str, settings: Mapping[str, Any]) -> type["Algorithm"]:
    """Only its own module is imported, since evosax alone takes half a second."""
    code = _META[name] if name in meta_settings.ALGORITHMS else entry_of(name).code
    if name == "pe-saerl" and asks_for_a_model(settings):
        code = "model_based:ModelBased"
    module, member = code.split(":")
    return getattr(import_module(f"{__name__}.{module}"), member)


def _made(name: str, task: Any, settings: dict[str, Any]) -> "Algorithm":
    for setting in settings.keys() & _OF_A_RUN:
        raise InputError(f"{flag(setting)} is for a run in a folder. Leave it out, or use `train`.")
    if name in _META:
        task = own.adopt({"tasks": task})["tasks"]
    elif isinstance(task, str):
        task = own.adopt({"env": task})["env"]
    given = own.adopt(settings)
    algorithm = class_of(name, given)(task, **given)
    refuse_unread(algorithm.settings, settings)
    return algorithm


def saerl(env: Any, **settings: Any) -> "Algorithm":
    """A learner and a population, which gets the frames when the learner stalls."""
    return _made("saerl", env, settings)


def sac(env: Any, **settings: Any) -> "Algorithm":
    """A soft actor-critic with CrossQ's critics, for continuous actions."""
    return _made("sac", env, settings)


def dqn(env: Any, **settings: Any) -> "Algorithm":
    """A dueling Q-network, for discrete actions."""
    return _made("dqn", env, settings)


def ppo(env: Any, **settings: Any) -> "Algorithm":
    """Proximal policy optimisation."""
    return _made("ppo", env, settings)


def a3c(env: Any, **settings: Any) -> "Algorithm":
    """The asynchronous advantage actor-critic, in an order that repeats."""
    return _made("a3c", env, settings)


def pe_saerl(env: Any, **settings: Any) -> "Algorithm":
    """PE-SAERL's framework: any search, embedding and surrogate."""
    return _made("pe-saerl", env, settings)


def pe_fcps_ncs(env: Any, **settings: Any) -> "Algorithm":
    """The PE-SAERL paper's algorithm, with the settings of its Table 2."""
    return _made("pe-fcps-ncs", env, settings)


def ncs(env: Any, **settings: Any) -> "Algorithm":
    """Negatively correlated search on all the weights."""
    return _made("ncs", env, settings)


def ces(env: Any, **settings: Any) -> "Algorithm":
    """Canonical ES."""
    return _made("ces", env, settings)


def maml(tasks: Any, **settings: Any) -> "Algorithm":
    """MAML with TRPO, on a built-in family's name or a `TaskFamily`. It counts `iterations`."""
    return _made("maml", tasks, settings)


def esnps(tasks: Any, **settings: Any) -> "Algorithm":
    """ESNPS's meta-training: MAML on all the goals, and on each part of them."""
    return _made("esnps", tasks, settings)


def goal_search(tasks: Any, **settings: Any) -> "Algorithm":
    """`sac` on one policy that also observes its goal."""
    return _made("goal-search", tasks, settings)
