"""Meta-testing of a `goal-search` run."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jaxsaerl.base.estimates import mean_of_known
from jaxsaerl.envs.tasks.family import GymnasiumTasks
from jaxsaerl.meta import goal_search
from jaxsaerl.meta.adapted import AdaptedPolicy, checked_goal, draw_tasks, fresh_returns
from jaxsaerl.meta.players import Play, Players, on_environments
from jaxsaerl.meta.sampler import Stream, subkeys
from jaxsaerl.meta.specialists import Specialists
from jaxsaerl.policies.gaussian import Params
from jaxsaerl.rollout.tasks import Summary
from jaxsaerl.settings.environment import EnvSettings
from jaxsaerl.settings.meta import AdaptSettings, TaskSettings

_SEARCH = 2  # The streams 0 and 1 of a task's key are its starts.
ROLLOUTS = 5


def searched(
    play: Play, keys: jax.Array, size: int, episodes: int, every: bool
) -> tuple[np.ndarray, list[Summary], np.ndarray]:
    """The best codes, fresh rollouts after `every` episode or only the last, and the frames."""
    spent: list[Summary] = []

    def one_episode(codes: np.ndarray) -> np.ndarray:
        spent.append(play(codes, False))
        return np.asarray(spent[-1].returns)

    codes = goal_search.search(one_episode, subkeys(keys, _SEARCH), size, episodes).codes
    fresh = [play(codes[0 if every else -1], True)]
    for before, after in zip(codes, codes[1:] if every else (), strict=False):
        fresh.append(fresh[-1] if np.array_equal(before, after) else play(after, True))
    return codes[-1], fresh, np.sum([summary.frames for summary in spent], axis=0)


def on_tasks(
    players: Players,
    specialists: Specialists,
    keys: jax.Array,
    goals: jax.Array,
    episodes: int,
    every: bool = True,
) -> tuple[np.ndarray, list[Summary], np.ndarray, Summary]:
    """`searched`, and fresh rollouts of the oracle: the policy that is told the goal."""
    space, size, parts = specialists.goals, players.tasks_at_once(len(keys)), []
    for first in range(0, len(keys), size):
        own_keys, own = keys[first : first + size], np.asarray(goals[first : first + size])
        with players.on(specialists, own, own_keys) as play:
            found = searched(play, own_keys, space.size, episodes, every)
            parts.append((*found, play(np.stack([space.code(goal) for goal in own]), True)))
    return jax.tree.map(lambda *x: np.concatenate(x), *parts)


class GoalTester:
    def __init__(
        self,
        family: Any,
        specialists: Specialists,
        tasks: TaskSettings,
        how: AdaptSettings,
        count: int,
    ) -> None:
        """With no `TaskFamily`, it can only adapt to an environment."""
        self.tasks, self.rollouts = tasks, how.rollouts or ROLLOUTS
        self._family = family
        self._specialists, self._count, self._key = specialists, count, jax.random.key(how.seed)
        self._episodes = how.episodes or goal_search.usual_episodes(specialists.goals.size)
        self._players = Players(self._family, self.rollouts)

    def test(self, how: AdaptSettings) -> dict[str, Any]:
        keys, goals = draw_tasks(self._family, self._key, Stream.TEST, self._count)
        codes, fresh, frames, oracle = on_tasks(
            self._players, self._specialists, keys, goals, self._episodes
        )
        return fresh_returns(fresh) | {
            "steps": self._episodes,
            "gradient_steps": 0,
            "frames": float(frames.mean()),
            "episodes": self._episodes,
            "step_episodes": list(range(self._episodes + 1)),
            "oracle_return": mean_of_known(oracle.returns),
            "goals": np.asarray(goals),
            "codes": codes,
        }

    def adapt(self, goal: ArrayLike, how: AdaptSettings) -> AdaptedPolicy:
        keys, like = draw_tasks(self._family, self._key, Stream.TEST, 1)
        goals = np.asarray(checked_goal(goal, like[0]))[None]
        with self._players.on(self._specialists, goals, keys) as play:
            return self._adapted(play, keys)

    def adapt_to(self, env: EnvSettings, horizon: int) -> AdaptedPolicy:
        keys = self._key[None]
        with on_environments(self._specialists, [env], keys, self.rollouts, horizon) as play:
            return self._adapted(play, keys)

    def _adapted(self, play: Play, keys: jax.Array) -> AdaptedPolicy:
        own, count = self._specialists, self._episodes
        codes, fresh, frames = searched(play, keys, own.goals.size, count, every=True)
        returns = [float(summary.returns[0]) for summary in fresh]
        params, spent = own.at(jnp.asarray(codes[0])), int(frames[0])
        return AdaptedPolicy(own.network, params, returns, 0, spent, count, count, own.spaces)

    @property
    def base(self) -> Params | None:
        """The policy before it adapts, if a `TaskCollector` can play it."""
        if isinstance(self._family.simulator, GymnasiumTasks):
            return None
        return self._specialists.at(jnp.zeros(self._specialists.goals.size))
