"""Meta-testing: runs a method by name, on held-out goals or a given one, and reports."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jaxsaerl.base.errors import InputError
from jaxsaerl.base.estimates import interval, mean_of_known
from jaxsaerl.envs.tasks.family import TaskFamily
from jaxsaerl.meta import assemble
from jaxsaerl.meta.methods import Adapted, Trial
from jaxsaerl.meta.sampler import Stream, repeat, subkey, subkeys, take
from jaxsaerl.meta.saved import Models
from jaxsaerl.policies.gaussian import GaussianPolicy, Params
from jaxsaerl.settings.meta import AdaptSettings, MamlSettings, TaskSettings

_PAPER_CANDIDATES = 14
# maml-long tries these shares of the inner rate, on at most this many tasks of its own.
_TUNING_SHARES = (1, 0.3, 0.1, 0.03, 0.01)
_TUNING_TASKS = 10


@dataclass(frozen=True, eq=False)
class AdaptedPolicy:
    """A policy for one goal. Call it on observations [..., O] for actions [..., A] within ±1."""

    network: GaussianPolicy
    params: Params
    returns: list[float]
    """The mean return on fresh rollouts after 0, 1, 2, ... steps; the last is this policy's."""
    gradient_steps: int
    frames: int

    def __call__(self, observations: ArrayLike, key: jax.Array | None = None) -> jax.Array:
        """The mean action, or with `key` a sample, which is how `returns` were played."""
        actions = self.network.distribution(self.params, jnp.asarray(observations, float))
        if key is None:
            return jnp.clip(actions.mean, -1, 1)
        return jnp.clip(actions.shift(jax.random.normal(key, actions.mean.shape)), -1, 1)


class Tester:
    """A run's models with the simulator to adapt them on, `count` tasks at a time."""

    __test__ = False  # for pytest

    def __init__(
        self,
        family: TaskFamily,
        models: Models,
        tasks: TaskSettings,
        training: MamlSettings,
        how: AdaptSettings,
        count: int,
    ) -> None:
        assert training.inner_rate is not None
        self.tasks, self.training = tasks, training
        self._family, self._models, self._count, self._steps = family, models, count, how.steps
        self._key, self._first_rate = jax.random.key(how.seed), training.inner_rate
        self._later_rate = how.later_rate or self._first_rate * tasks.defaults.later_share
        self._candidates = len(models.iterations) - 1 or _PAPER_CANDIDATES
        self._esnps_steps = (2 * self._candidates + 1) * how.steps
        kept = how.steps + 1 if how.method == "maml" else 2 * self._esnps_steps
        self._sampler = assemble.sampler(family, training, count, 1, kept)

    def test(self, how: AdaptSettings) -> dict[str, Any]:
        """Run a method on the held-out tasks. `how` keeps this tester's steps, rate and seed."""
        adapted, notes = self._run(self._held_out, how)
        return _report(adapted) | notes | {"goals": np.asarray(self._held_out.goals)}

    def adapt(self, goal: ArrayLike, how: AdaptSettings) -> AdaptedPolicy:
        """Run a method on one goal."""
        keys, like = self._draw(Stream.TEST, 1)
        adapted, _ = self._run(self._trial(keys, _checked_goal(goal, like[0])[None]), how)
        returns = [float(summary.returns[0]) for summary in adapted.fresh]
        steps, frames = adapted.cost.gradient_steps, int(adapted.cost.frames[0])
        return AdaptedPolicy(self._models.network, take(adapted.params, 0), returns, steps, frames)

    @cached_property
    def _held_out(self) -> Trial:
        return self._trial(*self._draw(Stream.TEST, self._count))

    def _draw(self, stream: Stream, count: int) -> tuple[jax.Array, jax.Array]:
        """Keys and goals. A task's do not depend on how many are drawn."""
        keys = jax.vmap(lambda task: subkey(self._key, stream, task))(jnp.arange(count))
        regions = repeat(np.asarray(self._family.goals)[None], count)
        return subkeys(keys, 1), self._sampler.goals(subkeys(keys, 0), regions)

    def _trial(self, keys: jax.Array, goals: jax.Array) -> Trial:
        rates = (self._first_rate, self._later_rate)
        return Trial(self._sampler, self._models.params, goals, keys, self._steps, rates)

    def _run(self, trial: Trial, how: AdaptSettings) -> tuple[Adapted, dict[str, Any]]:
        notes = {"later_rate": self._later_rate}
        match how.method:
            case "maml":
                return trial.maml(), notes
            case "psne":
                return trial.psne(how.sigma, self._candidates), notes
            case "best-specialist":
                return trial.best_specialist(), notes
            case "maml-long":
                notes = {"later_rate": how.later_rate} if how.later_rate else self._tune()
                return trial.maml_long(self._esnps_steps, notes["later_rate"]), notes
            case "esnps" | "esnps-simple":
                difference, simplified = how.noise == "difference", how.method == "esnps-simple"
                return trial.esnps(how.alpha, how.delta, difference, simplified), notes

    def _tune(self) -> dict[str, Any]:
        """The later rate at which maml-long ends best, on tasks that the test does not use."""
        trial = self._trial(*self._draw(Stream.TUNING, min(_TUNING_TASKS, -(-self._count // 4))))
        rates = [self._first_rate * share for share in _TUNING_SHARES]
        returns, frames = [], 0
        for rate in rates:
            adapted = trial.maml_long(self._esnps_steps, rate)
            returns.append(float(adapted.fresh[-1].returns.mean()))  # NaN if any task diverged
            frames += int(adapted.cost.frames.sum())
        best = rates[int(np.argmax(np.nan_to_num(returns, nan=-np.inf)))]
        return {
            "later_rate": best,
            "tuning": {"rates": rates, "returns": returns, "frames": frames},
        }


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


def _report(adapted: Adapted) -> dict[str, Any]:
    fresh, last = np.stack([summary.returns for summary in adapted.fresh]), adapted.fresh[-1]
    report = {
        "returns": mean_of_known(fresh, axis=1),
        "intervals": [interval(row) for row in fresh],
        "gradient_steps": adapted.cost.gradient_steps,
        "frames": float(adapted.cost.frames.mean()),
        "episode_lengths": [mean_of_known(summary.length) for summary in adapted.fresh],
        "blown_up": sum(int(summary.blown_up.sum()) for summary in adapted.fresh),
        "task_returns": fresh,
        "task_measures": {
            name: np.stack([summary.measures[name] for summary in adapted.fresh])
            for name in last.measures
        },
    }
    if adapted.selected is not None:
        report["selected_returns"] = mean_of_known(adapted.selected, axis=1)
        report["selected_intervals"] = [interval(row) for row in adapted.selected]
    if adapted.alpha is not None:
        report["task_alphas"] = np.asarray(adapted.alpha)
    return report
