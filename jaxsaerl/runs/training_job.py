"""From the settings of `train` to a job."""

from collections.abc import Callable, Mapping
from functools import cache
from importlib import import_module
from typing import Any

from jaxsaerl.algorithms.base import Algorithm
from jaxsaerl.algorithms.validated import Validated
from jaxsaerl.base.errors import InputError
from jaxsaerl.envs.base import CompiledEnvironment
from jaxsaerl.envs.load import load
from jaxsaerl.policies.policy import Policy
from jaxsaerl.rollout import make_collector
from jaxsaerl.runs.driver import Driver
from jaxsaerl.runs.folder import RunFolder
from jaxsaerl.runs.job import Job
from jaxsaerl.runtime import hardware, memory
from jaxsaerl.settings import algorithms
from jaxsaerl.settings.environment import EnvSettings

# A run on EnvPool keeps about this many cores busy.
_CORES_A_SEED = 6


def class_of(algorithm: str) -> type[Algorithm]:
    module, name = algorithms.ALGORITHMS[algorithm].code.split(":")
    return getattr(import_module(f"jaxsaerl.algorithms.{module}"), name)


def _source(path: str, policy: Policy) -> Callable[[], Any]:
    @cache
    def read() -> Any:
        saved = RunFolder(path).read_policy()
        try:
            return policy.load(saved)
        except InputError as error:
            raise InputError(f"--start-from {path}: {error}") from None

    return read


def _seeds_at_once(algorithm: Algorithm) -> int:
    fitting = max(1, int(0.5 / algorithm.memory_share))
    if not isinstance(algorithm.env, CompiledEnvironment):
        cores = algorithm.settings["threads"] or memory.usable_cores()
        return min(fitting, max(1, cores // _CORES_A_SEED))
    # On a CPU, one at a time keeps each seed bit for bit what it is alone.
    return 1 if hardware.on_cpu() else fitting


def prepare(name: str, settings: Mapping[str, Any]) -> Job:
    """Resolve every setting against the environment and the machine, and build the driver."""
    values = algorithms.checked(name, settings)
    kind, env = class_of(name), load(EnvSettings.pick(values))
    algorithm = kind(kind.resolve(values, env), env)
    source = _source(values["start_from"], algorithm.policy) if values["start_from"] else None
    if source and kind.starting_from is Algorithm.starting_from:
        raise InputError(f"{name} cannot start from another run. Leave out --start-from.")
    if algorithm.settings["validation_episodes"] and not algorithm.validates:
        algorithm = Validated(algorithm)
    return Job(
        algorithm.settings,
        {"frames_per_step": env.frames_per_step, **env.protocol},
        Driver(algorithm, make_collector(env, values["seed"], values["threads"]), source),
        _seeds_at_once(algorithm),
        check_source=source or (lambda: None),
        close_env=env.close,
    )
