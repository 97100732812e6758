"""Settings of meta-training and meta-testing."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, NamedTuple, Self, get_args

from jaxsaerl.base.errors import InputError, unknown
from jaxsaerl.settings.environment import Pipeline
from jaxsaerl.settings.fields import (
    Count,
    Range,
    Seed,
    Settings,
    check,
    flag,
    names,
    refuse_unknown,
)
from jaxsaerl.settings.own import is_own
from jaxsaerl.settings.run import RunSettings

MetaAlgorithm = Literal["goal-search", "maml", "esnps"]
Method = Literal[
    "maml", "psne", "esnps", "esnps-simple", "best-specialist", "maml-long", "goal-search"
]
NEED_SPECIALISTS = ("esnps", "esnps-simple", "best-specialist")
Physics = Literal["brax", "mujoco"]
Goal = Annotated[float, Range(-1e6, 1e6)]
Share = Annotated[float, Range(0, 1)]
ALGORITHMS = get_args(MetaAlgorithm)


class FamilyDefaults(NamedTuple):
    """Where the protocol differs between families. Most is that of Finn et al. 2017."""

    horizon: int = 200
    meta_batch: int = 40
    rollouts: int = 20
    inner_rate: float = 0.1
    later_share: float = 0.5  # of the inner rate, for test steps after the first
    test_multiple: int = 1  # of the training's rollouts, in a test
    substeps: int | None = None  # on Brax
    initial_std: float = 1.0
    max_kl: float = 0.01


WEAK_LEG = "cheetah-weak-leg"
# With the original's settings, six million frames of ant-direction teach little but to stand.
_ANT = FamilyDefaults(meta_batch=10, substeps=4, initial_std=0.4, max_kl=0.05)
FAMILIES = {
    # The original's later share of 0.5 overshoots the goal from the third step on.
    "navigation": FamilyDefaults(horizon=100, inner_rate=0.5, later_share=0.2, test_multiple=2),
    "cheetah-velocity": FamilyDefaults(),
    "cheetah-direction": FamilyDefaults(),
    "ant-velocity": _ANT,
    "ant-direction": _ANT._replace(later_share=0.01),
    WEAK_LEG: FamilyDefaults(),
}


def family_name(text: str) -> str:
    """The name of a built-in family, however it was typed, or of a user's own."""
    if is_own(text):
        return text
    name = text.strip().lower().replace("_", "-")
    if name not in FAMILIES:
        raise unknown("task family", text, FAMILIES)
    return name


@dataclass(frozen=True, kw_only=True)
class TaskSettings(Settings):
    """Which tasks, on which simulator."""

    tasks: str
    """navigation, cheetah-velocity, cheetah-direction, ant-velocity, ant-direction or
    cheetah-weak-leg, or your own as module:function."""
    physics: Physics | None = None
    """What moves the cheetah and the ant. By default brax; mujoco runs through EnvPool."""
    pipeline: Pipeline | None = None
    """Brax's pipeline. By default generalized, which here solves contacts as MuJoCo does."""
    substeps: Annotated[int, Range(1, 1000)] | None = None
    """Brax's steps in one of the task's. By default as few as the pipeline needs, and 4 for the
    ant, which with fewer jumps higher than on MuJoCo."""
    velocity_scale: float | None = None
    """Multiplies the joint velocities that a cheetah or an ant observes. By default 0.1, which
    learns faster than the original 1, at which they dwarf the other inputs."""
    hide_position: bool = False
    """A cheetah or an ant observes 0 for its place on the ground. That has no bearing on the
    reward, and grows as it runs until it is the largest of the inputs. On by default for
    goal-search."""
    goal_low: Goal | None = None
    """The least goal on every axis. By default the family's own."""
    goal_high: Goal | None = None
    """The greatest goal on every axis. By default the family's own."""

    def resolve(self) -> Self:
        """These settings with the family's defaults filled in."""
        name = family_name(self.tasks)
        has_body = name.startswith(("cheetah", "ant"))
        physics = (self.physics or "brax") if has_body else None
        if name == WEAK_LEG and physics != "brax":
            raise InputError(f"{name} runs on Brax. Leave out --physics.")
        for setting in ("physics", "velocity_scale", "hide_position"):
            if getattr(self, setting) and not has_body:
                raise InputError(f"{flag(setting)} is for the cheetah and the ant. Leave it out.")
        for setting in ("pipeline", "substeps"):
            if getattr(self, setting) and physics != "brax":
                raise InputError(
                    f"{flag(setting)} is for the cheetah and the ant on Brax. Leave it out."
                )
        pipeline = (self.pipeline or "generalized") if physics == "brax" else None
        scale = (self.velocity_scale or 0.1) if has_body else None
        own = replace(self, tasks=name, physics=physics, pipeline=pipeline, velocity_scale=scale)
        return replace(own, substeps=self.substeps or own.defaults.substeps) if pipeline else own

    @property
    def defaults(self) -> FamilyDefaults:
        return FAMILIES.get(self.tasks, FamilyDefaults())


@dataclass(frozen=True, kw_only=True)
class MamlSettings(Settings):
    """How each model is meta-trained."""

    iterations: int
    """Meta-updates, each on new tasks."""
    meta_batch: int | None = None
    """Tasks in a meta-update. By default 40, and 10 for the ant."""
    stratified: bool = False
    """Draw one goal from each of --meta-batch equal slices of the range. An even batch of a
    direction family then has as many tasks forward as backward."""
    rollouts: int | None = None
    """Episodes in one gradient step on one task. By default 20."""
    inner_steps: Count = 1
    """Policy-gradient steps that a meta-update differentiates through. 0 is plain TRPO on the
    mix of tasks, at half the frames: a way to pretrain a model for --start-from."""
    inner_rate: float | None = None
    """Their learning rate. By default 0.1, and 0.5 for navigation."""
    first_order: bool = False
    """Leave out the second derivatives of the inner steps."""
    discount: Share = 0.99
    """The γ of returns and advantages."""
    gae_lambda: Share = 1.0
    """The λ of generalised advantage estimation."""
    max_kl: float | None = None
    """TRPO's bound on the mean KL divergence between adapted policies. By default 0.01, and 0.05
    for the ant."""
    cg_iterations: int = 10
    """Conjugate-gradient iterations in a TRPO step."""
    fisher_fraction: Annotated[float, Range(0.001, 1)] = 0.1
    """The share of each task's steps, but at least 200, that estimates the Fisher matrix."""
    hidden: tuple[int, ...] = (100, 100)
    """Widths of the policy's ReLU layers."""
    normalise_observations: bool | None = None
    """For your own family, and then on by default: the policy sees each observation scaled so that
    random play keeps it within ±1."""
    initial_std: float | None = None
    """The standard deviation of a new policy's actions. By default 1, and 0.4 for the ant."""
    start_from: str | None = None
    """A meta-training run whose base model this run's base model starts as. From a goal-search run,
    every model starts as its policy for the middle of that model's goals."""
    chunk: int | None = None
    """Tasks played at once. By default what suits a CPU's cache, or fits an accelerator."""


@dataclass(frozen=True, kw_only=True)
class PartitionSettings(Settings):
    """The specialists of `meta-train esnps`."""

    depth: Annotated[int, Range(1, 10)] = 3
    """Times that the goals are halved. 3 gives the paper's 15 models."""
    warm_start: int | None = None
    """Start each specialist as its parent and train it this many iterations, a level at a time."""
    base_iterations: Count | None = None
    """With --warm-start, the base model's iterations. By default all that the levels leave."""

    def resolve(self, iterations: int, pretrained: bool) -> Self:
        """These settings with the schedule of warm starts fixed."""
        if self.warm_start is None:
            if self.base_iterations is not None:
                raise InputError("--base-iterations needs --warm-start. Add it, or leave both out.")
            return self
        levels = self.depth * self.warm_start
        base = iterations - levels if self.base_iterations is None else self.base_iterations
        least = max(base, 0 if pretrained else 1)
        if base < least or iterations < base + levels:
            raise InputError(
                f"--warm-start {self.warm_start} takes {levels} iterations after the base "
                f"model's, for {self.depth} levels. Give --iterations {least + levels} or more."
            )
        return replace(self, base_iterations=base)


GROUPS: tuple[type[Settings], ...] = (TaskSettings, MamlSettings, PartitionSettings, RunSettings)


def checked(
    algorithm: str, values: Mapping[str, Any]
) -> tuple[RunSettings, TaskSettings, MamlSettings, PartitionSettings]:
    """The settings of meta-training, resolved as far as they can be without JAX."""
    algorithm = check("algorithm", MetaAlgorithm, algorithm)
    if "frames" in values:
        raise InputError(f"{algorithm} counts --iterations. --frames is for goal-search.")
    refuse_unknown(values, *GROUPS)
    run, tasks = RunSettings.pick(values), TaskSettings.pick(values).resolve()
    maml, parts = MamlSettings.pick(values), PartitionSettings.pick(values)
    if algorithm == "maml" and any(values.get(x) is not None for x in names(PartitionSettings)):
        raise InputError("maml trains no specialists. Use esnps for --depth and --warm-start.")
    if maml.first_order and not maml.inner_steps:
        raise InputError("--first-order is about the inner steps, and there are 0. Leave it out.")
    if maml.normalise_observations and not is_own(tasks.tasks):
        raise InputError("--normalise-observations is for your own family. Leave it out.")
    if maml.normalise_observations is None:
        maml = replace(maml, normalise_observations=is_own(tasks.tasks))
    by_family = ("meta_batch", "rollouts", "inner_rate", "max_kl", "initial_std")
    maml = replace(maml, **{x: getattr(maml, x) or getattr(tasks.defaults, x) for x in by_family})
    return run, tasks, maml, parts.resolve(maml.iterations, pretrained=maml.start_from is not None)


# The methods that read each setting. The others refuse it, so that none is silently ignored.
_BY_GRADIENTS = get_args(Method)[:-1]
_ADAPT_ONCE = ("maml", "esnps-simple", "best-specialist")
_READERS = {
    "alpha": ("esnps", "esnps-simple"),
    "delta": ("esnps", "esnps-simple"),
    "noise": ("esnps", "esnps-simple"),
    "sigma": ("psne",),
    "episodes": ("goal-search",),
    "steps": _BY_GRADIENTS,
    "later_rate": _BY_GRADIENTS,
}


@dataclass(frozen=True, kw_only=True)
class AdaptSettings(Settings):
    """How a trained run adapts to a new task."""

    method: Method = "maml"
    """best-specialist (no injection) and maml-long (ESNPS's number of steps) are controls. A
    goal-search run has only its own."""
    episodes: Annotated[int, Range(1, 1000)] | None = None
    """goal-search: the episodes that it may spend on each task. By default 10, and 5·d·(d − 1) for
    goals of d > 2 numbers."""
    steps: int = 4
    """Gradient steps in each adaptation: the paper's k."""
    rollouts: int | None = None
    """Episodes in one gradient step or score. By default as in training (navigation: twice).
    goal-search measures its result on this many, 5 by default, and never learns from them."""
    later_rate: float | None = None
    """The learning rate after the first step. By default half the inner rate (navigation: a fifth;
    ant-direction: a hundredth); maml-long tunes it on tasks that are not the test's."""
    alpha: float | None = None
    """A fixed scale for the noise of ESNPS. By default each task finds its own from --delta."""
    delta: float = 1.0
    """The change of actions that the scale of ESNPS aims at."""
    noise: Literal["specialist", "difference"] = "specialist"
    """ESNPS adds a specialist's weights as in the paper, or their difference from the base's."""
    sigma: float = 0.01
    """The standard deviation of the noise of PSNE."""
    physics: Physics | None = None
    """Play on this physics. By default as in training."""
    pipeline: Pipeline | None = None
    """Play on this pipeline of Brax. By default as in training."""
    seed: Seed = 0
    """Draws the held-out tasks and their rollouts. No seed gives the tasks of any training."""

    @classmethod
    def pick(cls, values: Mapping[str, Any]) -> Self:
        """These settings, unless `values` names one that their method would not read."""
        how, given = super().pick(values), {k for k, v in values.items() if v is not None}
        for name, methods in _READERS.items():
            if name in given and how.method not in methods:
                raise InputError(
                    f"--method {how.method} does not use {flag(name)}. "
                    f"Leave it out, or use --method {methods[0]}."
                )
        if {"alpha", "delta"} <= given:
            raise InputError("--alpha fixes the scale that --delta would find. Give one of them.")
        if "later_rate" in given and how.steps == 1 and how.method in _ADAPT_ONCE:
            raise InputError(
                f"--method {how.method} with --steps 1 has no later step. Leave out --later-rate."
            )
        return how


@dataclass(frozen=True, kw_only=True)
class MetaTestSettings(AdaptSettings):
    """Adaptation, on held-out tasks."""

    test_tasks: Annotated[int, Range(2, 2**31 - 1)] = 40
    """Held-out tasks."""
    goal_low: Goal | None = None
    """The least held-out goal on every axis. By default as in training."""
    goal_high: Goal | None = None
    """The greatest. By default as in training."""
