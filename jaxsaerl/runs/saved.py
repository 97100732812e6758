"""A run's saved policy, back in its environment."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

import jax

from jaxsaerl.envs.base import Environment
from jaxsaerl.envs.load import load
from jaxsaerl.policies.module import make_policy
from jaxsaerl.policies.policy import Context, Policy
from jaxsaerl.rollout.base import Actor, Collector, Episodes, Request, Stream
from jaxsaerl.rollout.collectors import make_collector
from jaxsaerl.runs.folder import RunFolder
from jaxsaerl.runs.signals import TESTING, Watch
from jaxsaerl.runtime import compilation, memory
from jaxsaerl.settings.environment import EnvSettings, PolicySettings


class Opened(NamedTuple):
    settings: Mapping[str, Any]
    policy: Policy
    vector: jax.Array
    context: Context

    def play(
        self, actor: Actor, members: Any, episodes: int, stall_steps: int | None = None
    ) -> list[Episodes]:
        """What each member does from the starts of the run's test."""
        needs = {"the environments: lower --episodes": float(episodes * self.policy.episode_bytes)}
        memory.require(needs, memory.host_bytes())
        request = Request(
            actor=actor, stream=Stream.TEST, episodes=episodes, stall_steps=stall_steps
        )
        collector = self.collector(self.policy.env)

        def play(member: Any) -> Episodes:
            return jax.device_get(collector.episodes(request, member[None], self.context, 0))

        with Watch() as watch, closing(collector):
            return [watch.call(play, member, doing=TESTING) for member in members]

    def collector(self, env: Environment) -> Collector:
        return make_collector(env, self.settings["seed"], self.settings.get("threads"))


@contextmanager
def opened(folder: RunFolder, settings: Mapping[str, Any]) -> Iterator[Opened]:
    """`settings` are the run's, with its own parts supplied and any change of protocol made."""
    saved = folder.read_policy()
    compilation.enable_cache()
    with closing(load(EnvSettings.pick(settings))) as env:
        described = {**saved.description, "network": settings["network"]}
        policy = make_policy(PolicySettings.pick(described), env)
        yield Opened(settings, policy, *policy.load(saved))
