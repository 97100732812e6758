"""Plays a specialist on each of several tasks. The search is told nothing but the returns."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsaerl.base.errors import InputError
from jaxsaerl.base.estimates import mean_of_known
from jaxsaerl.envs.base import Environment
from jaxsaerl.envs.load import load
from jaxsaerl.envs.tasks.family import GymnasiumTasks, TaskFamily
from jaxsaerl.meta.sampler import subkeys
from jaxsaerl.meta.specialists import Specialists, as_plain_policy
from jaxsaerl.policies.policy import Policy
from jaxsaerl.rollout.base import Request, Stream
from jaxsaerl.rollout.collectors import make_collector
from jaxsaerl.rollout.tasks import Summary, TaskCollector
from jaxsaerl.settings.environment import EnvSettings, PolicySettings
from jaxsaerl.settings.own import Own

Play = Callable[[np.ndarray, bool], Summary]
"""Codes [tasks, size], and whether these are fresh rollouts, to a summary for each task.

The search plays one episode, always from the same start. Fresh rollouts have starts of their own.
"""


class Players:
    """Keeps what is compiled for a family."""

    def __init__(self, family: TaskFamily, rollouts: int) -> None:
        self._family, self._rollouts = family, rollouts
        self._collectors: dict[int, TaskCollector] = {}

    @contextmanager
    def on(self, specialists: Specialists, goals: Any, keys: jax.Array) -> Iterator[Play]:
        family, simulator = self._family, self._family.simulator
        if isinstance(simulator, GymnasiumTasks):
            from jaxsaerl.envs.gymnasium_tasks import as_given

            made = (Own.of(family.name, partial(simulator.make, as_given(x))) for x in goals)
            envs = [EnvSettings(env=x, workers=1) for x in made]
            with on_environments(specialists, envs, keys, self._rollouts, family.horizon) as play:
                yield play
            return

        def play_family(codes: np.ndarray, fresh: bool) -> Summary:
            count, policy = self._rollouts if fresh else 1, specialists.network.distribution
            if count not in self._collectors:
                self._collectors[count] = TaskCollector(family, policy, count, max(200 // count, 1))
            params = jax.vmap(specialists.at)(jnp.asarray(codes))
            played = self._collectors[count].episodes(params, goals, subkeys(keys, int(fresh)))
            return jax.device_get(played[1])

        yield play_family

    def tasks_at_once(self, tasks: int) -> int:
        """Each Gymnasium task has a process while it is played."""
        return 1 if isinstance(self._family.simulator, GymnasiumTasks) else tasks


@contextmanager
def on_environments(
    specialists: Specialists,
    envs: Sequence[EnvSettings],
    keys: jax.Array,
    rollouts: int,
    horizon: int,
) -> Iterator[Play]:
    with ExitStack() as stack:
        pairs = zip(envs, keys, strict=True)
        each = [
            stack.enter_context(_on_environment(specialists, *x, rollouts, horizon)) for x in pairs
        ]

        def play(codes: np.ndarray, fresh: bool) -> Summary:
            summaries = [own(code, fresh) for own, code in zip(each, codes, strict=True)]
            return jax.tree.map(lambda *parts: np.array(parts), *summaries)

        yield play


def _cut_at(horizon: int, settings: EnvSettings) -> Environment:
    """The environment, whose episodes end at the family's horizon or at its own earlier limit."""
    with suppress(InputError):  # It may have no limit. Any other fault is met again below.
        env = load(settings)
        if env.max_steps < horizon:
            return env
        env.close()
    return load(replace(settings, max_episode_frames=horizon))


@contextmanager
def _on_environment(
    specialists: Specialists, settings: EnvSettings, key: jax.Array, rollouts: int, horizon: int
) -> Iterator[Callable[[np.ndarray, bool], Summary]]:
    def saved(code: Any) -> Any:
        return as_plain_policy(specialists.network, specialists.at(code), specialists.spaces)

    seed = int(jax.random.bits(key))
    with (
        closing(_cut_at(horizon, settings)) as env,
        closing(make_collector(env, seed)) as collector,
    ):
        wanted = Environment.of_spaces(specialists.spaces)
        if (env.observation_shape, env.actions) != (wanted.observation_shape, wanted.actions):
            raise InputError(
                f"{settings.env} has observations of the shape {env.observation_shape} and the "
                f"actions {env.actions}, but this run has {wanted.observation_shape} and "
                f"{wanted.actions}. Give an environment with the spaces of its family."
            )
        blank = saved(jnp.zeros(specialists.goals.size))
        policy = Policy(PolicySettings.pick(blank.description), env)
        searching = Request(actor=policy)
        testing = Request(actor=policy, stream=Stream.TEST, episodes=rollouts)

        def play(code: np.ndarray, fresh: bool) -> Summary:
            vector, context = policy.load(saved(code))
            played = collector.episodes(testing if fresh else searching, vector[None], context, 0)
            returns, steps = jax.device_get((played.returns, played.steps))
            failed: Any = np.isnan(returns).sum()
            return Summary(mean_of_known(returns), steps.mean(), {}, steps.sum(), failed)

        yield play
