"""A run's saved policy, back in its environment."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxsaerl.envs.base import Environment
from jaxsaerl.envs.load import load
from jaxsaerl.policies.module import make_policy
from jaxsaerl.policies.policy import Context, Policy
from jaxsaerl.rollout import make_collector
from jaxsaerl.rollout.base import Actor, Collector, Episodes, Request, Stream
from jaxsaerl.runs.folder import RunFolder
from jaxsaerl.runs.signals import TESTING, Watch
from jaxsaerl.runtime import compilation, memory
from jaxsaerl.settings.environment import EnvSettings, PolicySettings


class Opened(NamedTuple):
    settings: Mapping[str, Any]
    policy: Policy
    vector: jax.Array
    context: Context

    @contextmanager
    def player(
        self, actor: Actor, episodes: int, **more: Any
    ) -> Iterator[Callable[[Any], Episodes]]:
        """A function that plays members from the starts of the run's test."""
        request = Request(actor=actor, stream=Stream.TEST, episodes=episodes, **more)
        size = request.members * episodes * self.policy.episode_bytes
        memory.require({"the environments: lower --episodes": float(size)}, memory.host_bytes())

        def play(members: Any) -> Episodes:
            return jax.device_get(collector.episodes(request, members, self.context, 0))

        with Watch() as watch, closing(self.collector(self.policy.env)) as collector:
            yield partial(watch.call, play, doing=TESTING)

    def collector(self, env: Environment) -> Collector:
        return make_collector(env, self.settings["seed"], self.settings.get("threads"))


@contextmanager
def opened(folder: RunFolder, settings: Mapping[str, Any]) -> Iterator[Opened]:
    """`settings` are the run's, with its own parts supplied and any change of protocol made."""
    saved = folder.read_policy()
    compilation.enable_cache()
    with closing(load(EnvSettings.pick(settings))) as env:
        played = {name: settings[name] for name in ("network", "sample_actions")}
        described = {**saved.description, **played}
        policy = make_policy(PolicySettings.pick(described), env)
        yield Opened(settings, policy, *policy.load(saved))


@contextmanager
def without_policy(settings: Mapping[str, Any]) -> Iterator[Opened]:
    """For actors that have no weights, and so need no network of the user's."""
    compilation.enable_cache()
    with closing(load(EnvSettings.pick(settings))) as env:
        blank = Policy(PolicySettings(), env)
        yield Opened(settings, blank, jnp.zeros(0), Context(None, None))
