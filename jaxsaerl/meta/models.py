"""What meta-training saves, and what adapting makes of it."""

import os
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from numpy.typing import ArrayLike

from jaxsaerl.base.errors import InputError
from jaxsaerl.base.files import SavedPolicy, save_policy
from jaxsaerl.envs.base import Box, Environment
from jaxsaerl.envs.families import GoalSpace, GymnasiumTasks, TaskFamily
from jaxsaerl.maml import Gaussian, Params
from jaxsaerl.policies import folded
from jaxsaerl.policies.network import GaussianPolicy
from jaxsaerl.policies.policy import Policy
from jaxsaerl.rollout.tasks import Summary, play_tasks
from jaxsaerl.runtime.compilation import jit
from jaxsaerl.settings.environment import PolicySettings
from jaxsaerl.settings.fields import flatten

_NO_SPREAD = -1e3
_RANDOM_EPISODES = 100


class Scaling(NamedTuple):
    """MAML learns on (observation − middle) / half, so that no unit matters. Both are [O]."""

    middle: np.ndarray
    half: np.ndarray

    @classmethod
    def none(cls, size: int) -> "Scaling":
        return cls(np.zeros(size, "f"), np.ones(size, "f"))

    @classmethod
    def of_random_play(cls, family: TaskFamily) -> "Scaling":
        """What it sees lies within ±1. A constant becomes ±1, since zeros leave ReLUs dead."""

        def at_random(_: None, seen: jax.Array) -> Gaussian:
            return Gaussian(jnp.zeros((len(seen), family.action_size)), jnp.zeros(1))

        def play(keys: jax.Array) -> Any:
            goals = jax.vmap(family.sample, (0, None))(keys[0], jnp.asarray(family.goals))
            return play_tasks(family, at_random, 1, None, goals, keys[1])[0]

        played = jit(play)(jax.random.split(jax.random.key(0), (2, _RANDOM_EPISODES)))
        if not len(seen := np.asarray(played.observations)[played.live]):
            return cls.none(family.observation_size)
        low, high = seen.min(axis=0), seen.max(axis=0)
        half = np.where(low < high, (high - low) / 2, np.where(low == 0, 1, abs(low)))
        return cls(np.where(low < high, (high + low) / 2, 0), half)

    def __call__(self, observations: jax.Array) -> jax.Array:
        middle, half = (jnp.broadcast_to(x, observations.shape) for x in self)
        return (observations - middle) / half

    def folded(self, params: Params) -> Params:
        """The weights that do to raw observations what `params` do to scaled ones."""
        name = "hidden_0" if "hidden_0" in params else "mean"
        kernel = np.asarray(params[name]["kernel"], float) / self.half[:, None]
        layer = {"kernel": kernel, "bias": np.asarray(params[name]["bias"]) - self.middle @ kernel}
        return params | {name: {part: jnp.asarray(x, float) for part, x in layer.items()}}

    def unfolded(self, params: Params) -> Params:
        """The inverse of `folded`."""
        half = self.half.astype(float)
        return Scaling(-self.middle / half, 1 / half).folded(params)


class MamlModels(NamedTuple):
    """The M models of a `maml` or `esnps` run. The first is the base. Arrays start [M], and
    the weights take raw observations."""

    network: GaussianPolicy
    observation_size: int
    params: Params
    iterations: Any
    regions: Any
    scaling: Scaling

    def pack(self) -> SavedPolicy:
        description = {
            "network": "gaussian-mlp",
            "hidden": list(self.network.hidden),
            "observation_size": self.observation_size,
            "action_size": self.network.action_size,
        }
        parts = {"params": self.params, "iterations": self.iterations, "regions": self.regions}
        arrays = flatten_dict(parts | {"scaling": self.scaling._asdict()}, sep="/")
        return SavedPolicy(description, {name: np.asarray(x) for name, x in arrays.items()})

    @classmethod
    def unpack(cls, saved: SavedPolicy) -> "MamlModels":
        about, arrays = saved.description, unflatten_dict(dict(saved.arrays), sep="/")
        network = GaussianPolicy(about["action_size"], tuple(about["hidden"]))
        size, scaling = about["observation_size"], arrays.pop("scaling", None)
        return cls(
            network, size, **arrays, scaling=Scaling(**scaling) if scaling else Scaling.none(size)
        )

    @property
    def base(self) -> Params:
        return jax.tree.map(lambda x: x[0], self.params)

    @property
    def spaces(self) -> dict[str, Any]:
        size = self.network.action_size
        actions = {"low": [-1.0] * size, "high": [1.0] * size}
        seen = [self.observation_size]
        return {"observations": seen, "actions": actions, "screen": False, "raw": {}}


class GoalPolicy(NamedTuple):
    """The policy of a `goal-search` run, which takes a goal's code after each observation."""

    layers: list[folded.Layer]
    goals: GoalSpace
    spaces: dict[str, Any]
    """Of an environment that shows no code."""

    @staticmethod
    def pack(policy: SavedPolicy, goals: GoalSpace) -> SavedPolicy:
        """It has no "spaces", because it must adapt before it can act."""
        description = dict(policy.description)
        description["conditioned"] = description.pop("spaces")
        arrays = {f"goals/{name}": value for name, value in goals._asdict().items()}
        return SavedPolicy(description, {**policy.arrays, **arrays})

    @classmethod
    def unpack(cls, saved: SavedPolicy) -> "GoalPolicy":
        env = Environment.of_spaces(saved.description["conditioned"])
        policy = Policy(PolicySettings.pick(saved.description), env)
        layers = policy.layers(*policy.load(saved))
        goals = GoalSpace(*(saved.arrays[f"goals/{name}"] for name in GoalSpace._fields))
        size = len(layers[0].kernel) - goals.size
        return cls(layers, goals, env.spaces() | {"observations": [size]})

    @property
    def observation_size(self) -> int:
        return self.spaces["observations"][0]

    @property
    def network(self) -> GaussianPolicy:
        *hidden, outputs = (len(layer.bias) for layer in self.layers)
        return GaussianPolicy(outputs, tuple(hidden), squashed=True)

    @property
    def base(self) -> Params:
        return self.at(jnp.zeros(self.goals.size))

    def at(self, code: jax.Array) -> Params:
        """The weights for `network`, with a code folded into the first biases and no spread."""
        (kernel, bias, _), *rest = self.layers
        own, of_code = jnp.split(kernel, [self.observation_size])
        first = folded.Layer(own, bias + jnp.dot(code, of_code, precision="highest"))
        params: Params = {
            name: {"kernel": layer.kernel, "bias": layer.bias}
            for name, layer in zip(_layer_names(self.network), [first, *rest], strict=True)
        }
        return params | {"log_std": jnp.full(self.network.action_size, _NO_SPREAD)}


def open_models(saved: SavedPolicy, family: TaskFamily | None, source: object) -> Any:
    """The models in the policy.npz of the run `source`, if they fit `family`."""
    models = (GoalPolicy if "conditioned" in saved.description else MamlModels).unpack(saved)
    if family is None:
        return models
    # A Gymnasium factory's spaces are checked as it plays.
    if not isinstance(family.simulator, GymnasiumTasks):
        has = (models.observation_size, models.network.action_size)
        if has != (needs := (family.observation_size, family.action_size)):
            raise InputError(
                f"the models in {source} map {has[0]} observations to {has[1]} actions, but "
                f"{family.name} has {needs[0]} and {needs[1]}. Use a run on the same body."
            )
    if isinstance(models, GoalPolicy) and (size := GoalSpace.of(family).size) != models.goals.size:
        raise InputError(
            f"the goals of {source} have {models.goals.size} numbers, but those of "
            f"{family.name} have {size}. Give the family that it was trained on."
        )
    return models


def _layer_names(network: GaussianPolicy) -> list[str]:
    return [*(f"hidden_{index}" for index in range(len(network.hidden))), "mean"]


def as_plain_policy(network: GaussianPolicy, params: Params, spaces: dict[str, Any]) -> SavedPolicy:
    """One model's mean action, as `load_policy` reads it."""
    settings = PolicySettings(
        network="mlp", hidden=network.hidden, activation="relu", normalise_observations=False
    )
    arrays = {
        f"params/layer{index}/{part}": np.asarray(array)
        for index, name in enumerate(_layer_names(network))
        for part, array in params[name].items()
    }
    raw = spaces["raw"] | ({} if network.squashed else {"clipped": True})
    return SavedPolicy(flatten(settings) | {"spaces": spaces | {"raw": raw}}, arrays)


class Adapted(NamedTuple):
    """A method's result on T tasks. Rollouts that only measure it are not counted as its cost."""

    params: dict[int, Params]
    """By step, the policies among which `adapt` may choose."""
    fresh: list[Summary]
    """After 0, 1, ... steps, on rollouts that chose nothing."""
    episodes: list[int]
    """That a task had taken by each step."""
    frames: np.ndarray  # [T]
    gradient_steps: int
    notes: dict[str, Any]
    """The method's own part of a test's result."""

    def noting(self, **notes: Any) -> "Adapted":
        return self._replace(notes=self.notes | notes)


@dataclass(frozen=True, eq=False)
class AdaptedPolicy:
    """A policy for one task. Call it on observations [..., O] for actions [..., A]."""

    network: GaussianPolicy
    params: Params
    returns: list[float]
    """The mean return on fresh rollouts after 0, 1, 2, ... gradient steps, or episodes."""
    gradient_steps: int
    frames: int
    episodes: int
    """Like `frames`, those that adapting spent."""
    step: int
    """This policy's place in `returns`. It is the best that adapting saw, not the last."""
    spaces: dict[str, Any]

    def __call__(self, observations: ArrayLike, key: jax.Array | None = None) -> jax.Array:
        """The mean action, or with `key` a sample, which is how `returns` were played."""
        drawn = self.network.distribution(self.params, jnp.asarray(observations, float))
        noise = None if key is None else jax.random.normal(key, drawn.mean.shape)
        actions = jnp.clip(drawn.mean if noise is None else drawn.shift(noise), -1, 1)
        space = Box(*map(tuple, self.spaces["actions"].values()))
        return space.from_unit(actions.reshape(-1, space.size)).reshape(actions.shape)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write its mean action as a .npz file, for `load_policy` and `export`."""
        save_policy(path, as_plain_policy(self.network, self.params, self.spaces))
