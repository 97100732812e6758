"""From the settings of an evolutionary run to its trainer."""

from collections.abc import Mapping
from typing import Any

from jaxsaerl.envs.base import Environment
from jaxsaerl.envs.load import load
from jaxsaerl.evolution.assembly import actor_for, assemble
from jaxsaerl.evolution.footprint import fit_in_memory, kept_steps
from jaxsaerl.evolution.steps import Steps
from jaxsaerl.evolution.trainer import EvolutionTrainer
from jaxsaerl.evolution.trial import try_own_parts
from jaxsaerl.policies.module import make_policy
from jaxsaerl.policies.policy import Policy
from jaxsaerl.rollout.base import Request, Stream
from jaxsaerl.runs.job import Job
from jaxsaerl.runs.setting_up import make_job, with_policy
from jaxsaerl.settings.algorithms import checked
from jaxsaerl.settings.environment import EnvSettings, PolicySettings, RolloutSettings
from jaxsaerl.settings.fields import flatten
from jaxsaerl.settings.parts import Parts


def resolve(algorithm: str, values: Mapping[str, Any], env: Environment) -> tuple[Policy, Parts]:
    """The policy, and the parts that search for its weights."""
    if env.screen and values["surrogate"] == "critic":
        values = {**values, "network": values["network"] or "patch-cnn"}
    policy = make_policy(PolicySettings.pick(values), env)
    return policy, Parts.pick(values).resolved(policy.settings, policy.size)


def prepare(algorithm: str, settings: Mapping[str, Any]) -> Job:
    """Resolve every setting against the environment and the machine, and build the trainer."""
    values = checked(algorithm, settings)
    env, tests = load(EnvSettings.pick(values)), values["test_episodes"]
    policy, parts = resolve(algorithm, values, env)
    rollout = parts.rollouts(RolloutSettings.pick(values), env.screen)
    rollout, memory_share = fit_in_memory(parts, rollout, policy, tests)
    values = with_policy(values, policy) | flatten(*parts, rollout)
    request = Request(
        seed=values["seed"],
        stream=Stream.TRAIN,
        members=parts.members,
        threads=values["threads"],
        moments=bool(policy.settings.normalise_observations),
        view=policy.view,
        transitions=parts.needs_transitions,
        kept_steps=kept_steps(env),
        episodes=rollout.episodes,
        chunk=rollout.chunk,
        stall_steps=-(-rollout.stall_frames // env.frames_per_step),
    )
    saerl = assemble(parts, policy.size, policy)
    try_own_parts(parts, saerl, policy.size, policy, request.episodes)
    trainer = EvolutionTrainer(
        Steps(
            policy,
            saerl,
            values["initial_range"],
            values["schedule_frames"],
            bool(rollout.validation_episodes),
            parts.search.search != "ncs",
        ),
        actor_for(parts, saerl, policy),
        request,
        test_episodes=tests,
        validation_episodes=rollout.validation_episodes,
        oracle=values["surrogate"] == "oracle",
    )
    return make_job(values, policy, trainer, memory_share)
