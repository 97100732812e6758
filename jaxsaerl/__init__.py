"""Reinforcement learning by search in parameter space, in JAX.

The public interface is the names in `__all__`, and those in the `__all__` of each module there.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxsaerl import algorithms, embedding, es, esnps, maml, ncs, surrogate
    from jaxsaerl.algorithms.base import Algorithm
    from jaxsaerl.algorithms.optimiser import Optimiser
    from jaxsaerl.base.errors import InputError, RunError
    from jaxsaerl.deploy import export, render
    from jaxsaerl.envs.families import Simulator, TaskFamily
    from jaxsaerl.envs.load import make_env
    from jaxsaerl.ncs import NCS
    from jaxsaerl.policies.trained import TrainedPolicy
    from jaxsaerl.reports import report
    from jaxsaerl.runs.evaluation import evaluate, load_policy
    from jaxsaerl.runs.launch import resume
    from jaxsaerl.runs.meta_testing import adapt, meta_test
    from jaxsaerl.runs.training import meta_train, train
    from jaxsaerl.search.embeddings import Embedding
    from jaxsaerl.search.surrogates import Played, Surrogate
    from jaxsaerl.settings.algorithms import Config
    from jaxsaerl.settings.listing import available
    from jaxsaerl.studies import study

__version__ = "0.1.0"
__all__ = [
    "NCS",
    "Algorithm",
    "Config",
    "Embedding",
    "InputError",
    "Optimiser",
    "Played",
    "RunError",
    "Simulator",
    "Surrogate",
    "TaskFamily",
    "TrainedPolicy",
    "adapt",
    "algorithms",
    "available",
    "embedding",
    "es",
    "esnps",
    "evaluate",
    "export",
    "load_policy",
    "make_env",
    "maml",
    "meta_test",
    "meta_train",
    "ncs",
    "render",
    "report",
    "resume",
    "study",
    "surrogate",
    "train",
]

# Imported on first use, because JAX takes seconds and `--help` does not need it.
_HOMES = {
    "Algorithm": "algorithms.base",
    "Config": "settings.algorithms",
    "Embedding": "search.embeddings",
    "InputError": "base.errors",
    "NCS": "ncs",
    "Optimiser": "algorithms.optimiser",
    "Played": "search.surrogates",
    "RunError": "base.errors",
    "Simulator": "envs.families",
    "Surrogate": "search.surrogates",
    "TaskFamily": "envs.families",
    "TrainedPolicy": "policies.trained",
    "adapt": "runs.meta_testing",
    "available": "settings.listing",
    "evaluate": "runs.evaluation",
    "export": "deploy",
    "load_policy": "runs.evaluation",
    "make_env": "envs.load",
    "meta_test": "runs.meta_testing",
    "meta_train": "runs.training",
    "render": "deploy",
    "report": "reports",
    "resume": "runs.launch",
    "study": "studies",
    "train": "runs.training",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'jaxsaerl' has no attribute {name!r}")
    if name not in _HOMES:
        return import_module(f"jaxsaerl.{name}")
    return getattr(import_module(f"jaxsaerl.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
