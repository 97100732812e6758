"""A run's saved policy, back in its environment."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

import jax

from jaxsaerl import compilation, memory
from jaxsaerl.envs.load import load
from jaxsaerl.policies.module import make_policy
from jaxsaerl.policies.policy import Context, Policy
from jaxsaerl.rollout.base import Actor, Episodes
from jaxsaerl.rollout.play import make_tester
from jaxsaerl.runs.folder import RunFolder
from jaxsaerl.runs.signals import Watch
from jaxsaerl.settings.environment import EnvSettings, PolicySettings


class Opened(NamedTuple):
    settings: Mapping[str, Any]
    policy: Policy
    vector: jax.Array
    context: Context

    def play(self, actor: Actor, members: Any, episodes: int) -> list[Episodes]:
        """What each member does from the starts of the run's test."""
        needs = {"the games: lower --episodes": float(episodes * self.policy.episode_bytes)}
        memory.require(needs, memory.host_bytes())
        seed, threads = self.settings["seed"], self.settings.get("threads")
        tester = make_tester(self.policy.env, actor, seed, episodes, threads)

        def play(member: Any) -> Episodes:
            return jax.device_get(tester.play(member[None], self.context, 0))

        with Watch() as watch, closing(tester):
            return [watch.call(play, member) for member in members]


@contextmanager
def opened(folder: RunFolder, settings: Mapping[str, Any]) -> Iterator[Opened]:
    """`settings` are the run's, with its own parts supplied and any change of protocol made."""
    saved = folder.read_policy()
    compilation.enable_cache()
    with closing(load(EnvSettings.pick(settings))) as env:
        described = {**saved.description, "network": settings["network"]}
        policy = make_policy(PolicySettings.pick(described), env)
        yield Opened(settings, policy, *policy.load(saved))
