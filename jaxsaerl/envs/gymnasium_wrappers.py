"""What a Gymnasium environment and its wrappers say about themselves."""

import logging
from collections.abc import Iterator
from typing import Any

import gymnasium
from gymnasium import wrappers

_KEEP_STATISTICS = (wrappers.NormalizeObservation, wrappers.NormalizeReward)
_logger = logging.getLogger("jaxsaerl")


def layers(env: Any) -> Iterator[Any]:
    """Each wrapper from the outside in, and then the environment itself."""
    yield env
    if isinstance(env, gymnasium.Wrapper):
        yield from layers(env.env)


def time_limit(env: Any) -> int | None:
    """The steps after which it cuts its own episodes, if it says."""
    limits: list[Any] = [
        x._max_episode_steps for x in layers(env) if isinstance(x, wrappers.TimeLimit)
    ]
    *_, core = layers(env)
    if hasattr(core, "ale") and (frames := core.ale.getInt("max_num_frames_per_episode")) > 0:
        limits.append(frames)  # A step takes one frame or more, so ALE's own cut comes first.
    limits.append(getattr(getattr(env, "spec", None), "max_episode_steps", None))
    return min(filter(None, limits), default=None)


def warn_of_statistics(env: Any, name: str) -> None:
    for layer in layers(env):
        if isinstance(layer, _KEEP_STATISTICS) and layer.update_running_mean:
            _logger.warning(
                "%s has %s, whose statistics each instance keeps for itself. Tests and the saved "
                "policy will see others, and a resumed run will not repeat. Remove it: training "
                "does its own normalising.",
                name,
                type(layer).__name__,
            )
