"""Settings of PPO and A3C, and their standard values for each kind of environment."""

from dataclasses import dataclass, replace
from typing import Annotated, Any, Self

from jaxsaerl.base.errors import InputError
from jaxsaerl.settings.fields import Range, Settings

Weight = Annotated[float, Range(0, 1e6)]

_COMMON = {"discount": 0.99, "value_weight": 0.5, "entropy_weight": 0.01}
_PPO = _COMMON | {"gae_lambda": 0.95, "max_gradient_norm": 0.5, "clip_range": 0.2}
_PPO |= {"num_envs": 8, "segment": 128, "epochs": 4, "minibatches": 4}
_A3C = _COMMON | {"gae_lambda": 1.0, "max_gradient_norm": 40.0, "num_envs": 16, "segment": 5}
# By kind of environment. docs/algorithms.md says where they come from.
_STANDARD: dict[str, dict[str, dict[str, Any]]] = {
    "ppo": {
        "atari": _PPO | {"learning_rate": 2.5e-4, "clip_range": 0.1},
        "image": _PPO | {"learning_rate": 2.5e-3, "minibatches": 8},
        "vector": _PPO | {"learning_rate": 1e-3},
        "continuous": _PPO
        | {"learning_rate": 3e-4, "segment": 256, "epochs": 10, "minibatches": 32}
        | {"entropy_weight": 0.0},
    },
    "a3c": {
        "atari": _A3C | {"learning_rate": 7e-4},
        "image": _A3C | {"learning_rate": 4e-3, "segment": 20},
        "vector": _A3C | {"learning_rate": 2e-3, "segment": 20},
        "continuous": _A3C | {"learning_rate": 7e-4, "segment": 20, "entropy_weight": 1e-4},
    },
}


@dataclass(frozen=True, kw_only=True)
class GradientSettings(Settings):
    """PPO and A3C. Defaults follow the kind of environment: see docs/algorithms.md."""

    num_envs: int | None = None
    """Environments in play at once. In A3C each has an actor-learner of its own."""
    segment: int | None = None
    """Steps of each environment between updates."""
    learning_rate: float | None = None
    """At first. It falls linearly over the schedule, to a hundredth."""
    discount: Annotated[float, Range(0, 1)] | None = None
    """Of future rewards."""
    gae_lambda: Annotated[float, Range(0, 1)] | None = None
    """The λ of generalised advantage estimation."""
    entropy_weight: Weight | None = None
    """Of the bonus for undecided actions."""
    value_weight: Weight | None = None
    """Of the values' squared error, which is halved first."""
    max_gradient_norm: float | None = None
    """A longer gradient is shortened to this."""

    def resolved(self, algorithm: str, kind: str) -> Self:
        standard = _STANDARD[algorithm][kind]
        return replace(self, **{k: v for k, v in standard.items() if getattr(self, k) is None})


@dataclass(frozen=True, kw_only=True)
class PpoSettings(GradientSettings):
    """PPO and A3C. Defaults follow the kind of environment: see docs/algorithms.md."""

    epochs: int | None = None
    """ppo: passes over each segment."""
    minibatches: int | None = None
    """ppo: updates in each pass."""
    clip_range: float | None = None
    """ppo: how far an action's odds may move before they stop earning (ε)."""

    def resolved(self, algorithm: str, kind: str) -> Self:
        made: Any = super().resolved(algorithm, kind)
        if (steps := made.num_envs * made.segment) % made.minibatches:
            raise InputError(
                f"--minibatches {made.minibatches} must divide --num-envs x --segment, which is "
                f"{steps}."
            )
        return made
