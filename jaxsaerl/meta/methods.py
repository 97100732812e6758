"""The ways to adapt by gradient steps: MAML, PSNE, ESNPS and their controls."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsaerl import esnps
from jaxsaerl.base.estimates import interval, mean_of_known
from jaxsaerl.maml import Params
from jaxsaerl.meta.models import Adapted
from jaxsaerl.meta.sampler import Sampler, exact_jit, repeat, subkeys, take
from jaxsaerl.rollout.tasks import Summary

# Streams of randomness. Methods share them, so their differences are paired.
_MODELS, _CANDIDATES, _FRESH, _PROBE, _NOISE = range(5)
# The search for α runs every candidate on these states some fifty times.
_PROBE_STATES = 512


class Descent(NamedTuple):
    """K gradient steps on every task."""

    params: list[Params]  # K + 1: before each step, and after the last
    played: list[Summary]  # K: the rollouts that each step learned from


class GradientMethods:
    """Models [M] facing `goals` [T]. Model 0 is the base, and the rest are specialists.

    Each adaptation takes k = `steps` steps: a model's very first at the first of `rates`, and all
    others at the second. The methods share the models' own adaptation.
    """

    def __init__(
        self,
        sampler: Sampler,
        models: Params,
        keys: jax.Array,
        goals: Any,
        steps: int,
        rates: tuple[float, float],
    ) -> None:
        self._sampler, self._models, self._keys, self._goals = sampler, models, keys, goals
        self._steps, (self._first_rate, self._later_rate) = steps, rates

    def esnps(
        self, alpha: float | None, threshold: float, difference: bool, simplified: bool
    ) -> Adapted:
        """Algorithm 1. With `alpha` None, each task finds its own from δ = `threshold`."""
        # Lines 3 to 6: adapt the base and every specialist.
        models = [self._base, *self._specialists]
        base, *noises = (model.params[-1] for model in models)
        if difference:
            noises = [jax.tree.map(jnp.subtract, noise, base) for noise in noises]
        # Equations 8 and 9: the scale at which the noise changes the actions by δ.
        scale, probing = self._scale(alpha, base, noises, threshold)
        # Lines 7 to 12: inject each specialist into the base, and adapt again.
        candidates = self._perturb(noises, scale, 0 if simplified else self._steps)
        # Line 13: keep the best.
        return self._choose(candidates, models, probing).noting(task_alphas=np.asarray(scale))

    def psne(self, sigma: float, candidates: int) -> Adapted:
        """Perturb the adapted base with Gaussian noise, adapt the candidates, and keep the best."""
        draw, base = jax.vmap(esnps.gaussian_noise), self._base.params[-1]
        noises = [draw(subkeys(self._keys, _NOISE, j), base) for j in range(candidates)]
        scale = jnp.full(len(self._keys), sigma)
        return self._choose(self._perturb(noises, scale, self._steps), [self._base])

    def maml(self) -> Adapted:
        return self._follow(self._base)

    def maml_long(self, steps: int, later_rate: float) -> Adapted:
        """A control: the base model alone, given as many gradient steps as ESNPS takes."""
        return self._follow(self._adapt_model(0, steps, later_rate))

    def best_specialist(self) -> Adapted:
        """A control: the best of the adapted specialists, with no injection."""
        return self._choose(self._specialists, [])

    @cached_property
    def _base(self) -> Descent:
        return self._adapt_model(0, self._steps, self._later_rate)

    @cached_property
    def _specialists(self) -> list[Descent]:
        count = len(self._models["log_std"])
        return [self._adapt_model(j, self._steps, self._later_rate) for j in range(1, count)]

    def _adapt_model(self, model: int, steps: int, later_rate: float) -> Descent:
        params = repeat(take(self._models, (model, None)), len(self._keys))
        rates = [self._first_rate] + [later_rate] * (steps - 1)
        return self._descend(params, subkeys(self._keys, _MODELS, model), rates)

    def _descend(self, params: Params, keys: jax.Array, rates: Sequence[float]) -> Descent:
        descent, improve = Descent([params], []), self._sampler.improve
        for step, rate in enumerate(rates):
            params, _, played = improve(params, self._goals, subkeys(keys, step), rate)
            descent.params.append(params)
            descent.played.append(played)
        return descent

    def _scale(
        self, alpha: float | None, base: Params, noises: list[Params], threshold: float
    ) -> tuple[jax.Array, list[Summary]]:
        """Each task's α, and the rollouts that finding it took."""
        if alpha is not None:
            return jnp.full(len(self._keys), alpha), []

        def find(task: tuple[Params, Params, jax.Array, jax.Array, jax.Array]) -> jax.Array:
            base, noises, seen, live, key = task
            odds = live.ravel() / live.sum()
            states = jax.random.choice(key, seen.reshape(live.size, -1), (_PROBE_STATES,), p=odds)
            policy, scaled = self._sampler.policy, self._sampler.scaling(states)
            return esnps.find_scale(policy, base, noises, scaled, threshold)

        played, summary = self._play(base, _PROBE, 0)
        stacked = jax.tree.map(lambda *x: jnp.stack(x, axis=1), *noises)
        tasks = (base, stacked, played.observations, played.live, subkeys(self._keys, _PROBE, 1))
        return exact_jit(self._sampler.over_tasks(find))(tasks), [summary]

    def _perturb(self, noises: list[Params], scale: jax.Array, steps: int) -> list[Descent]:
        base, rates = self._base.params[-1], [self._later_rate] * steps
        noisy = (jax.vmap(esnps.inject)(base, noise, scale) for noise in noises)
        return [
            self._descend(params, subkeys(self._keys, _CANDIDATES, j), rates)
            for j, params in enumerate(noisy, start=1)
        ]

    def _play(self, params: Params, *path: int) -> tuple[Any, Summary]:
        return self._sampler.collector.episodes(params, self._goals, subkeys(self._keys, *path))

    def _follow(self, descent: Descent) -> Adapted:
        # The rollouts that a step learns from were not used to find the policy that plays them.
        (params, played), steps = descent, len(descent.played)
        fresh = [*played, self._play(params[-1], _FRESH, steps)[1]]
        episodes = [self._sampler.rollouts * step for step in range(steps + 1)]
        return Adapted(dict(enumerate(params)), fresh, episodes, _frames(played), steps, {})

    def _choose(
        self, candidates: list[Descent], earlier: list[Descent], probing: Sequence[Summary] = ()
    ) -> Adapted:
        """After each step, take each task's best candidate and replay it on fresh rollouts."""
        steps, spent = len(candidates[0].played), [*probing]
        spent += [summary for descent in earlier for summary in descent.played]
        scores = [
            [*played, self._play(params[-1], _CANDIDATES, j, steps)[1]]
            for j, (params, played) in enumerate(candidates, start=1)
        ]
        winners, fresh, selected, episodes = {}, [], [], []
        for step, played in enumerate(zip(*scores, strict=True)):
            returns = np.stack([summary.returns for summary in played])
            winners[step], best = _best([each.params[step] for each in candidates], returns)
            fresh.append(self._play(winners[step], _FRESH, step)[1])
            selected.append(best)
            spent += played
            episodes.append(self._sampler.rollouts * len(spent))
        gradient_steps = sum(len(descent.played) for descent in earlier + candidates)
        return Adapted(winners, fresh, episodes, _frames(spent), gradient_steps, {}).noting(
            selected_returns=mean_of_known(selected, axis=1),
            selected_intervals=[interval(row) for row in selected],
        )


def _best(candidates: list[Params], returns: np.ndarray) -> tuple[Params, np.ndarray]:
    """Each task's candidate with the highest of `returns` [J, T]. NaN never wins."""
    winner = np.where(np.isnan(returns), -np.inf, returns).argmax(0), np.arange(returns.shape[1])
    return jax.tree.map(lambda *x: jnp.stack(x)[winner], *candidates), returns[winner]


def _frames(played: list[Summary]) -> np.ndarray:
    return np.array([summary.frames for summary in played], np.int64).sum(axis=0)
