"""Importing a library without the plotting that it imports for itself, and that we never call."""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any

# With the pandas and scipy.stats that they bring, these take longer than JAX.
_PLOTTING = ("matplotlib.pyplot", "seaborn")


class _Deferred(ModuleType):
    """Imports the module of its name when one of that module's members is first used."""

    def __getattr__(self, member: str) -> Any:
        self.withdraw()
        return getattr(import_module(self.__name__), member)

    def withdraw(self) -> None:
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]


def import_without_plotting(name: str) -> Any:
    """The library can still plot, and nothing that is imported later is affected.

    `importlib.util.LazyLoader` would not do, because an `import` statement sets it off.
    """
    deferred = [_Deferred(x) for x in _PLOTTING if x not in sys.modules]
    sys.modules.update({module.__name__: module for module in deferred})
    try:
        return import_module(name)
    finally:
        for module in deferred:
            module.withdraw()
