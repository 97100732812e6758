"""Meta-testing: runs a method by name, on held-out goals or a given task, and reports."""

from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jaxsaerl.base.errors import InputError
from jaxsaerl.base.estimates import interval, mean_of_known
from jaxsaerl.meta import goal_search
from jaxsaerl.meta.methods import GradientMethods
from jaxsaerl.meta.models import Adapted, AdaptedPolicy, MamlModels
from jaxsaerl.meta.sampler import MetaStream, Sampler, draw_tasks, take
from jaxsaerl.settings.environment import EnvSettings
from jaxsaerl.settings.meta import AdaptSettings, MamlSettings, TaskSettings

_PAPER_CANDIDATES = 14
# maml-long tries these shares of the inner rate, on at most this many tasks of its own.
_TUNING_SHARES, _TUNING_TASKS = (1, 0.3, 0.1, 0.03, 0.01), 10


class Tester:
    """A run's `models` with the `family` to adapt them on, `count` tasks at a time.

    `training` is None for goal-search, which needs no family in order to `adapt_to`.
    """

    __test__ = False  # for pytest

    def __init__(
        self,
        family: Any,
        models: Any,
        tasks: TaskSettings,
        training: MamlSettings | None,
        how: AdaptSettings,
        count: int,
    ) -> None:
        self.family, self.models, self.tasks = family, models, tasks
        self._count, self._steps, self._key = count, how.steps, jax.random.key(how.seed)
        if training is None:
            self.rollouts = how.rollouts or goal_search.ROLLOUTS
            self._searcher = goal_search.GoalSearcher(family, self.rollouts)
            return
        assert isinstance(models, MamlModels) and training.inner_rate and training.rollouts
        later_rate = how.later_rate or training.inner_rate * tasks.defaults.later_share
        self.rollouts, self._rates = training.rollouts, (training.inner_rate, later_rate)
        self._candidates = len(models.iterations) - 1 or _PAPER_CANDIDATES
        self._esnps_steps = (2 * self._candidates + 1) * how.steps
        kept = how.steps + 1 if how.method == "maml" else 2 * self._esnps_steps
        self._sampler = Sampler.within_memory(family, models.scaling, training, count, 1, kept)

    def test(self, how: AdaptSettings) -> dict[str, Any]:
        """Run a method on the held-out tasks. `how` keeps this tester's steps, rate and seed."""
        keys, goals = self._draw(MetaStream.TEST, self._count)
        if how.method == "goal-search":
            adapted = self._searcher.on_goals(self.models, keys, goals, how.episodes)
        else:
            adapted = self._by_gradients(self._held_out, how)
        returns = np.stack([summary.returns for summary in adapted.fresh])
        return adapted.notes | {
            "returns": mean_of_known(returns, axis=1),
            "intervals": [interval(row) for row in returns],
            "episode_lengths": [mean_of_known(summary.length) for summary in adapted.fresh],
            "blown_up": sum(int(summary.blown_up.sum()) for summary in adapted.fresh),
            "gradient_steps": adapted.gradient_steps,
            "frames": float(adapted.frames.mean()),
            "episodes": adapted.episodes[-1],
            "step_episodes": adapted.episodes,
            "goals": np.asarray(goals),
            "task_returns": returns,
            "task_measures": {
                name: np.stack([summary.measures[name] for summary in adapted.fresh])
                for name in adapted.fresh[-1].measures
            },
        }

    def adapt(self, goal: Any, how: AdaptSettings) -> AdaptedPolicy:
        """Run a method on one goal."""
        keys, like = self._draw(MetaStream.TEST, 1)
        goals = _checked_goal(goal, like[0])[None]
        if how.method == "goal-search":
            return self._best(self._searcher.on_goals(self.models, keys, goals, how.episodes))
        best = self._best(self._by_gradients(self._methods(keys, goals), how))
        return replace(best, params=self.models.scaling.folded(best.params))

    def adapt_to(self, env: EnvSettings, horizon: int, how: AdaptSettings) -> AdaptedPolicy:
        """Run goal-search on one environment."""
        search = self._searcher.on_environment
        return self._best(search(self.models, self._key[None], env, horizon, how.episodes))

    def _best(self, adapted: Adapted) -> AdaptedPolicy:
        returns = [float(summary.returns[0]) for summary in adapted.fresh]
        # Later steps can make things worse. Among equals the latest is taken.
        step = max(adapted.params, key=lambda k: (np.nan_to_num(returns[k], nan=-np.inf), k))
        cost = adapted.gradient_steps, int(adapted.frames[0]), adapted.episodes[-1]
        params = take(adapted.params[step], 0)
        return AdaptedPolicy(self.models.network, params, returns, *cost, step, self.models.spaces)

    def _draw(self, stream: MetaStream, count: int) -> tuple[jax.Array, jax.Array]:
        return draw_tasks(self.family, self._key, stream, count)

    def _methods(self, keys: jax.Array, goals: jax.Array) -> GradientMethods:
        params = self.models.scaling.unfolded(self.models.params)
        return GradientMethods(self._sampler, params, keys, goals, self._steps, self._rates)

    @cached_property
    def _held_out(self) -> GradientMethods:
        return self._methods(*self._draw(MetaStream.TEST, self._count))

    def _by_gradients(self, methods: GradientMethods, how: AdaptSettings) -> Adapted:
        notes: dict[str, Any] = {"later_rate": self._rates[1]}
        match how.method:
            case "maml":
                adapted = methods.maml()
            case "psne":
                adapted = methods.psne(how.sigma, self._candidates)
            case "best-specialist":
                adapted = methods.best_specialist()
            case "maml-long":
                notes = notes if how.later_rate else self._tune()
                adapted = methods.maml_long(self._esnps_steps, notes["later_rate"])
            case _:
                difference, simplified = how.noise == "difference", how.method == "esnps-simple"
                adapted = methods.esnps(how.alpha, how.delta, difference, simplified)
        return adapted.noting(**notes)

    def _tune(self) -> dict[str, Any]:
        """The later rate at which maml-long ends best, on tasks that the test does not use."""
        count = min(_TUNING_TASKS, -(-self._count // 4))
        methods = self._methods(*self._draw(MetaStream.TUNING, count))
        rates, returns, frames = [self._rates[0] * share for share in _TUNING_SHARES], [], 0
        for rate in rates:
            adapted = methods.maml_long(self._esnps_steps, rate)
            returns.append(float(adapted.fresh[-1].returns.mean()))  # NaN if any task diverged
            frames += int(adapted.frames.sum())
        best = rates[int(np.argmax(np.nan_to_num(returns, nan=-np.inf)))]
        tuning = {"rates": rates, "returns": returns, "frames": frames}
        return {"later_rate": best, "tuning": tuning}


def _checked_goal(goal: ArrayLike, like: jax.Array) -> jax.Array:
    """`goal` in the shape and type of `like`, since a family's goals may be indices."""
    whole = not jnp.issubdtype(like.dtype, jnp.floating)
    with suppress(TypeError, ValueError):
        values = np.asarray(goal, float).reshape(like.shape)
        if np.isfinite(values).all() and not (whole and (values % 1).any()):
            return jnp.asarray(values.astype(like.dtype))
    kind = "whole" if whole else "finite"
    wanted = f"{kind} numbers of shape {like.shape}" if like.shape else f"one {kind} number"
    raise InputError(f"a goal of this family is {wanted}, not {goal!r}.")
