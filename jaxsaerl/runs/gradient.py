"""From the settings of PPO or A3C to a trainer."""

import logging
import math
from collections.abc import Mapping
from typing import Any

from jaxsaerl import memory
from jaxsaerl.envs.base import Discrete, Environment
from jaxsaerl.envs.load import load
from jaxsaerl.gradient.a3c import A3c
from jaxsaerl.gradient.agent import Agent
from jaxsaerl.gradient.ppo import Ppo
from jaxsaerl.gradient.trainer import GradientTrainer
from jaxsaerl.policies.module import make_policy
from jaxsaerl.policies.policy import Policy
from jaxsaerl.runs.job import Job
from jaxsaerl.runs.setting_up import make_job, with_policy
from jaxsaerl.settings.algorithms import checked
from jaxsaerl.settings.environment import EnvSettings, PolicySettings
from jaxsaerl.settings.fields import flatten
from jaxsaerl.settings.gradient import LEARNERS

_logger = logging.getLogger("jaxsaerl")


def _kind(policy: Policy) -> str:
    if not isinstance(policy.env.actions, Discrete):
        return "continuous"
    return "atari" if policy.env.screen else "image" if policy.convolutional else "discrete"


def _memory_share(algorithm: str, values: Mapping[str, Any], policy: Policy) -> float:
    games, seen = values["games"], 4 * math.prod(policy.env.observation_shape)
    copies = 10 + 4 * games * (algorithm == "a3c")
    needs: dict[str, float] = {
        "the weights: lower --hidden or --games": 4 * copies * policy.size,
        "a segment: lower --games or --segment": 12 * seen * games * values["segment"],
        "the games: lower --games": games * policy.episode_bytes,
        "a test: lower --test-episodes": values["test_episodes"] * policy.episode_bytes,
    }
    memory.require(needs, memory.device_bytes())
    return sum(needs.values()) / memory.device_bytes()


def resolve(algorithm: str, values: Mapping[str, Any], env: Environment) -> tuple[Policy, Any]:
    """The policy, and the learner's settings for it."""
    sampled = env.screen if values["sample_actions"] is None else values["sample_actions"]
    chosen = {"sample_actions": sampled, "virtual_batch_norm": False}
    policy = make_policy(PolicySettings.pick({**values, **chosen}), env)
    return policy, LEARNERS[algorithm].pick(values).resolved(algorithm, _kind(policy))


def prepare(algorithm: str, settings: Mapping[str, Any]) -> Job:
    values = checked(algorithm, settings)
    policy, own = resolve(algorithm, values, load(EnvSettings.pick(values)))
    values = with_policy(values, policy) | flatten(own)
    if values["frames"] > values["schedule_frames"]:
        _logger.warning(
            "After %s frames the learning rate stays at a hundredth. To learn on at a full rate, "
            "train a new run with --start-from.",
            f"{values['schedule_frames']:,}",
        )
    memory_share = _memory_share(algorithm, values, policy)
    trainer = GradientTrainer(
        (Ppo if algorithm == "ppo" else A3c)(Agent(policy), own),
        **{name: values[name] for name in ("seed", "schedule_frames", "test_episodes", "threads")},
    )
    return make_job(values, policy, trainer, memory_share)
