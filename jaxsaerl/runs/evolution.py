"""Training by evolution, and evaluating the policy that it saved."""

import os
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

from jaxsaerl import memory
from jaxsaerl.errors import InputError, unknown
from jaxsaerl.runs import launch
from jaxsaerl.runs.files import plain
from jaxsaerl.runs.folder import RunFolder
from jaxsaerl.runs.signals import Watch
from jaxsaerl.settings import evolution
from jaxsaerl.settings.environment import EnvSettings, PolicySettings, RolloutSettings
from jaxsaerl.settings.fields import check, flatten, refuse_unknown
from jaxsaerl.settings.parts import Parts
from jaxsaerl.settings.run import BudgetSettings, RunSettings


def _checked(algorithm: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """The preset's settings under the given ones, as far as they can be checked without JAX."""
    if algorithm not in evolution.PRESETS:
        raise unknown("algorithm", algorithm, evolution.PRESETS)
    refuse_unknown(given, *evolution.GROUPS)
    values = {**evolution.PRESETS[algorithm], **given}
    values = flatten(*(group.pick(values) for group in evolution.GROUPS))
    Parts.pick(values)
    return values | flatten(EnvSettings.pick(values).canonical())


def prepare(algorithm: str, settings: Mapping[str, Any]) -> launch.Job:
    """Resolve every setting against the environment and the machine, and build the trainer."""
    values = _checked(algorithm, settings)

    from jaxsaerl import compilation
    from jaxsaerl.envs.load import load
    from jaxsaerl.evolution.assembly import assemble
    from jaxsaerl.evolution.footprint import fit_in_memory, kept_steps
    from jaxsaerl.evolution.steps import Steps
    from jaxsaerl.evolution.trainer import EvolutionTrainer
    from jaxsaerl.policies.policy import Policy
    from jaxsaerl.rollout.base import Request, Stream

    compilation.enable_cache()
    env = load(EnvSettings.pick(values))
    if env.screen and values["surrogate"] == "critic":
        values["network"] = values["network"] or "patch-cnn"
    policy = Policy(PolicySettings.pick(values), env)
    budget = BudgetSettings.pick(values)
    parts = Parts.pick(values).resolved(policy.settings, policy.size)
    rollout = fit_in_memory(parts, RolloutSettings.pick(values), policy, budget.test_episodes)
    values |= flatten(policy.settings, *parts, rollout)
    values["schedule_frames"] = budget.schedule_frames or budget.frames
    values["max_episode_frames"] = env.max_steps * env.frames_per_step
    request = Request(
        seed=values["seed"],
        stream=Stream.TRAIN,
        members=parts.members,
        moments=bool(policy.settings.normalise_observations),
        view=policy.view,
        transitions=parts.needs_transitions,
        kept_steps=kept_steps(env),
        **flatten(rollout),
    )
    saerl = assemble(parts, policy.size, policy)
    trainer = EvolutionTrainer(
        Steps(policy, saerl, values["initial_range"], values["schedule_frames"]),
        request,
        test_episodes=budget.test_episodes,
        oracle=values["surrogate"] == "oracle",
    )
    return launch.Job(values, {"frames_per_step": env.frames_per_step, **env.protocol}, trainer)


def train(
    algorithm: str,
    *,
    env: str,
    frames: int | float | str,
    out: str | os.PathLike[str] | None = None,
    resume_if_exists: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """Train a policy, and write the run to a folder.

    Args:
        algorithm: "saerl", or one of its presets "pe-fcps-ncs" and "ncs".
        env: Such as "atari:Freeway" or "gymnax:CartPole-v1".
        frames: The budget, such as 10_000_000 or "10M".
        out: The run's folder; by default runs/ALGORITHM-ENV-seedS. No run is ever overwritten.
        resume_if_exists: Continue the run in `out`, if there is one with these settings.
        **settings: Any option of `jaxsaerl train --help`, with underscores for hyphens.

    Returns:
        The content of summary.json, and `folder`.

    Raises:
        InputError: The input is wrong. Nothing has been written.
    """
    values = _checked(algorithm, {"env": env, "frames": frames, **settings})
    if out is None:
        out = f"runs/{algorithm}-{values['env'].replace(':', '-')}-seed{values['seed']}"
    return launch.start("evolution", algorithm, values, out, resume_if_exists)


def evaluate(
    folder: str | os.PathLike[str],
    *,
    episodes: int = 30,
    max_episode_frames: int | None = None,
) -> dict[str, Any]:
    """Play a run's saved policy on its test episodes, which training never sees.

    Args:
        folder: The run's folder. It may still be training.
        episodes: How many. With the run's `test_episodes`, the mean is its `test_return`.
        max_episode_frames: Another limit on an episode than the run's own.

    Returns:
        `mean`, `std`, and each episode's `returns` and `frames`. What failed is None.
    """
    episodes = check("episodes", int, episodes)
    run = RunFolder(folder)
    config = run.read_config()
    if config["kind"] != "evolution":
        raise InputError(f"{run.path} holds a {config['algorithm']} run. Use `jaxsaerl meta-test`.")
    settings = EnvSettings.pick(config["settings"])
    if max_episode_frames is not None:
        settings = replace(settings, max_episode_frames=max_episode_frames)
    seed, saved = RunSettings.pick(config["settings"]).seed, run.read_policy()

    import jax

    from jaxsaerl import compilation
    from jaxsaerl.envs.load import load
    from jaxsaerl.evolution.footprint import episode_bytes
    from jaxsaerl.policies.policy import Policy
    from jaxsaerl.rollout.play import make_tester

    compilation.enable_cache()
    env = load(settings)
    policy = Policy(PolicySettings.pick(saved.description), env)
    needs = {"the games: lower --episodes": float(episodes * episode_bytes(policy))}
    memory.require(needs, memory.host_bytes())
    vector, context = policy.load(saved)
    with Watch() as watch, closing(make_tester(env, policy, seed, episodes)) as tester:
        played = watch.call(lambda: jax.device_get(tester.play(vector[None], context, 0)))
    returns, frames = played.returns[0].astype(float), played.steps[0] * env.frames_per_step
    return plain(
        {"mean": returns.mean(), "std": returns.std(), "returns": returns, "frames": frames}
    )
