"""Reinforcement learning by search in parameter space, in JAX.

The names in `__all__` are the public interface; modules below this one are not.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxsaerl.envs.tasks.family import Simulator, TaskFamily
    from jaxsaerl.errors import InputError
    from jaxsaerl.runs.evolution import evaluate, train
    from jaxsaerl.runs.launch import resume
    from jaxsaerl.runs.meta import meta_train
    from jaxsaerl.runs.meta_testing import adapt, meta_test
    from jaxsaerl.search.ncs import NCS
    from jaxsaerl.settings.listing import available

__version__ = "0.1.0"
__all__ = [
    "NCS",
    "InputError",
    "Simulator",
    "TaskFamily",
    "adapt",
    "available",
    "evaluate",
    "meta_test",
    "meta_train",
    "resume",
    "train",
]

# Imported on first use, because JAX takes seconds and `--help` does not need it.
_HOMES = {
    "InputError": "errors",
    "NCS": "search.ncs",
    "Simulator": "envs.tasks.family",
    "TaskFamily": "envs.tasks.family",
    "adapt": "runs.meta_testing",
    "available": "settings.listing",
    "evaluate": "runs.evolution",
    "meta_test": "runs.meta_testing",
    "meta_train": "runs.meta",
    "resume": "runs.launch",
    "train": "runs.evolution",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'jaxsaerl' has no attribute {name!r}")
    return getattr(import_module(f"jaxsaerl.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
