"""What evolution and the gradient methods share in preparing a run on one environment."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from jaxsaerl import hardware
from jaxsaerl.envs.base import CompiledEnvironment
from jaxsaerl.errors import InputError
from jaxsaerl.memory import usable_cores
from jaxsaerl.policies.policy import Policy
from jaxsaerl.runs.folder import RunFolder
from jaxsaerl.runs.job import Job
from jaxsaerl.settings.fields import flatten

# A run on EnvPool keeps about this many cores busy.
_CORES_A_SEED = 6


def with_policy(values: Mapping[str, Any], policy: Policy) -> dict[str, Any]:
    """`values`, with what the environment and the policy have resolved."""
    return {
        **values,
        **flatten(policy.settings),
        "schedule_frames": values["schedule_frames"] or values["frames"],
        "max_episode_frames": policy.env.max_steps * policy.env.frames_per_step,
    }


def _first_policy(source: str, policy: Policy) -> Callable[[], Any]:
    @cache
    def load() -> Any:
        saved = RunFolder(source).read_policy()
        try:
            return policy.load(saved)
        except InputError as error:
            raise InputError(f"--start-from {source}: {error}") from None

    return load


def make_job(values: dict[str, Any], policy: Policy, trainer: Any, memory_share: float) -> Job:
    """`memory_share` is that of a device which one seed takes."""
    env, fitting = policy.env, max(1, int(0.5 / memory_share))
    if not isinstance(env, CompiledEnvironment):
        fitting = min(fitting, max(1, (values["threads"] or usable_cores()) // _CORES_A_SEED))
    elif hardware.on_cpu():  # One at a time keeps each seed bit for bit what it is alone.
        fitting = 1
    protocol = {"frames_per_step": env.frames_per_step, **env.protocol}
    job = Job(values, protocol, trainer, fitting, close_env=env.close)
    if values["start_from"] is None:
        return job
    trainer.first_policy = _first_policy(values["start_from"], policy)
    return job._replace(check_source=trainer.first_policy)
