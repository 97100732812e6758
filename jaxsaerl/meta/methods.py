"""The ways to adapt meta-trained models to new tasks: MAML, PSNE, ESNPS and their controls."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsaerl.meta.maml import each_task
from jaxsaerl.meta.noise import find_alpha, gaussian_noise, inject
from jaxsaerl.meta.sampler import Sampler, exact_jit, repeat, subkeys, take
from jaxsaerl.policies.gaussian import Params
from jaxsaerl.rollout.tasks import Summary

# Streams of randomness. Methods share them, so their differences are paired.
_MODELS, _CANDIDATES, _FRESH, _PROBE, _NOISE = range(5)

# The search for α runs every candidate on these states some fifty times.
_PROBE_STATES = 512


class Cost(NamedTuple):
    """What a method spent on each task. Rollouts that only measure its result are not counted."""

    gradient_steps: int
    frames: np.ndarray  # [T]
    batches: int = 1  # of rollouts


class Descent(NamedTuple):
    """K gradient steps on every task."""

    params: list[Params]  # K + 1: before each step, and after the last
    played: list[Summary]  # K: the rollouts that each step learned from

    @property
    def cost(self) -> Cost:
        """What the steps took."""
        return _total(Cost(1, _frames(summary)) for summary in self.played)


class Adapted(NamedTuple):
    """A method's result on T tasks."""

    params: list[Params]  # after 0, 1, ... steps
    fresh: list[Summary]  # of each, on rollouts that chose nothing
    cost: Cost
    batches: list[int]  # of rollouts that finding each took
    selected: list[np.ndarray] | None = None  # each step's best score among the candidates
    alpha: jax.Array | None = None


class Trial:
    """Models [M] facing `goals` [T]. Model 0 is the base, and the rest are specialists.

    Each adaptation takes k = `steps` steps: a model's very first at `first_rate`, and all others
    at `later_rate`. Methods run on one trial share the models' own adaptation.
    """

    def __init__(
        self,
        sampler: Sampler,
        models: Params,
        goals: Any,
        keys: jax.Array,
        steps: int,
        rates: tuple[float, float],
    ) -> None:
        self._sampler, self._models, self.goals, self._keys = sampler, models, goals, keys
        self._steps = steps
        self._first_rate, self._later_rate = rates

    def maml(self) -> Adapted:
        """Adapt the base model."""
        return self._follow(self._base)

    def maml_long(self, steps: int, later_rate: float) -> Adapted:
        """A control: the base model alone, given as many gradient steps as ESNPS takes."""
        return self._follow(self._adapt_model(0, steps, later_rate))

    def best_specialist(self) -> Adapted:
        """A control: the best of the adapted specialists, with no injection."""
        return self._choose(self._specialists, _total([]))

    def psne(self, sigma: float, candidates: int) -> Adapted:
        """Perturb the adapted base with Gaussian noise, adapt the candidates, and keep the best."""
        base = self._base.params[-1]
        noises = [
            jax.vmap(gaussian_noise)(subkeys(self._keys, _NOISE, j), base)
            for j in range(candidates)
        ]
        scale = jnp.full(len(self._keys), sigma)
        return self._choose(self._perturb(noises, scale, self._steps), self._base.cost)

    def esnps(
        self, alpha: float | None, threshold: float, difference: bool, simplified: bool
    ) -> Adapted:
        """Algorithm 1. With `alpha` None, each task finds its own from δ = `threshold`."""
        base = self._base.params[-1]  # lines 3 to 6
        noises = [specialist.params[-1] for specialist in self._specialists]
        costs = [descent.cost for descent in (self._base, *self._specialists)]
        if difference:
            noises = [jax.tree.map(jnp.subtract, noise, base) for noise in noises]
        if alpha is None:
            scale, probing = self._find_alpha(base, noises, threshold)
            costs.append(probing)
        else:
            scale = jnp.full(len(self._keys), alpha)
        candidates = self._perturb(noises, scale, 0 if simplified else self._steps)  # lines 7 to 12
        return self._choose(candidates, _total(costs))._replace(alpha=scale)  # line 13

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
        descent = Descent([params], [])
        for step, rate in enumerate(rates):
            params, _, played = self._sampler.improve(params, self.goals, subkeys(keys, step), rate)
            descent.params.append(params)
            descent.played.append(played)
        return descent

    def _perturb(self, noises: list[Params], scale: jax.Array, steps: int) -> list[Descent]:
        return [
            self._descend(
                jax.vmap(inject)(self._base.params[-1], noise, scale),
                subkeys(self._keys, _CANDIDATES, j),
                [self._later_rate] * steps,
            )
            for j, noise in enumerate(noises, start=1)
        ]

    def _find_alpha(
        self, base: Params, noises: list[Params], threshold: float
    ) -> tuple[jax.Array, Cost]:
        learner = self._sampler.learner

        def one(task: tuple[Params, Params, jax.Array, jax.Array, jax.Array]) -> jax.Array:
            base, noises, seen, live, key = task
            chosen = jax.random.choice(
                key, live.size, (_PROBE_STATES,), p=live.ravel() / live.sum()
            )
            states = seen.reshape(live.size, -1)[chosen]
            return find_alpha(learner.policy, base, noises, states, threshold)

        played, summary = self._sampler.collector.episodes(
            base, self.goals, subkeys(self._keys, _PROBE, 0)
        )
        stacked = jax.tree.map(lambda *x: jnp.stack(x, axis=1), *noises)
        tasks = (base, stacked, played.observations, played.live, subkeys(self._keys, _PROBE, 1))
        return exact_jit(lambda x: each_task(learner, one, x))(tasks), Cost(0, _frames(summary))

    def _score(self, params: Params, *path: int) -> Summary:
        return self._sampler.collector.episodes(params, self.goals, subkeys(self._keys, *path))[1]

    def _follow(self, descent: Descent) -> Adapted:
        # The rollouts that a step learns from were not used to find the policy that plays them.
        last = self._score(descent.params[-1], _FRESH, len(descent.played))
        return Adapted(
            descent.params, [*descent.played, last], descent.cost, [*range(len(descent.params))]
        )

    def _choose(self, candidates: list[Descent], spent: Cost) -> Adapted:
        """After each step, take each task's best candidate and replay it on fresh rollouts."""
        steps = len(candidates[0].played)
        last = [
            self._score(c.params[-1], _CANDIDATES, j, steps) for j, c in enumerate(candidates, 1)
        ]
        costs = [spent, *(c.cost for c in candidates), *(Cost(0, _frames(s)) for s in last)]
        params, fresh, selected = [], [], []
        for step in range(steps + 1):
            played = last if step == steps else [c.played[step] for c in candidates]
            returns = np.stack([summary.returns for summary in played])
            winners, best = _best([c.params[step] for c in candidates], returns)
            fresh.append(self._score(winners, _FRESH, step))
            params.append(winners)
            selected.append(best)
        batches = [spent.batches + len(candidates) * (step + 1) for step in range(steps + 1)]
        return Adapted(params, fresh, _total(costs), batches, selected)


def _best(candidates: list[Params], returns: np.ndarray) -> tuple[Params, np.ndarray]:
    """Each task's candidate with the highest of `returns` [J, T]. NaN never wins."""
    winner = np.where(np.isnan(returns), -np.inf, returns).argmax(0), np.arange(returns.shape[1])
    return jax.tree.map(lambda *x: jnp.stack(x)[winner], *candidates), returns[winner]


def _frames(summary: Summary) -> np.ndarray:
    return np.asarray(summary.frames, np.int64)


def _total(costs: Any) -> Cost:
    costs = list(costs)
    return Cost(
        sum(c.gradient_steps for c in costs),
        np.asarray(sum(c.frames for c in costs)),
        sum(c.batches for c in costs),
    )
