"""Reinforcement learning by search in parameter space, in JAX.

The names in `__all__` are the public interface; modules below this one are not.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxsaerl.errors import InputError
    from jaxsaerl.runs.evolution import evaluate, train
    from jaxsaerl.runs.launch import resume
    from jaxsaerl.search.ncs import NCS
    from jaxsaerl.settings.listing import available

__version__ = "0.1.0"
__all__ = ["NCS", "InputError", "available", "evaluate", "resume", "train"]

# Imported on first use, because JAX takes seconds and `--help` does not need it.
_HOMES = {
    "InputError": "errors",
    "NCS": "search.ncs",
    "available": "settings.listing",
    "evaluate": "runs.evolution",
    "resume": "runs.launch",
    "train": "runs.evolution",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'jaxsaerl' has no attribute {name!r}")
    return getattr(import_module(f"jaxsaerl.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
