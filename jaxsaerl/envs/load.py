"""From settings to an environment."""

from importlib import import_module

from jaxsaerl.envs.base import Environment
from jaxsaerl.settings.environment import EnvSettings

_MODULES = {"atari": "envpool", "mujoco": "envpool", "gymnax": "gymnax", "brax": "brax"}


def load(settings: EnvSettings) -> Environment:
    """Import only the simulator that is named, so that a broken one stops no other."""
    settings = settings.canonical()
    simulator, name = settings.env.split(":")
    module = import_module(f"jaxsaerl.envs.{_MODULES[simulator]}")
    return getattr(module, f"load_{simulator}")(name, settings)
