"""What an algorithm offers the driver.

A new one defines `init`, `step` and `reported`, and has a line in `settings/algorithms.py`. The
driver gives it budgets, tests, logs, checkpoints, signals, seeds and devices.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import numpy as np

from jaxsaerl.base.errors import RunError
from jaxsaerl.base.estimates import mean_of_known
from jaxsaerl.envs.base import Environment
from jaxsaerl.policies.module import make_policy
from jaxsaerl.policies.policy import Context, Policy
from jaxsaerl.policies.saved import SavedPolicy
from jaxsaerl.rollout.base import Collector, Request, Stream, stream_key
from jaxsaerl.settings.environment import PolicySettings
from jaxsaerl.settings.fields import flatten
from jaxsaerl.settings.run import EliteSettings

State = TypeVar("State")
Metrics = dict[str, Any]


def key_for(seed: Any, stream: Stream, use: int, index: Any) -> jax.Array:
    """The `index`-th key for one use. No key depends on call order, so resuming is exact."""
    return jax.random.fold_in(stream_key(seed, stream, use), index)


def planned_steps(settings: Mapping[str, Any], env: Environment) -> int:
    """The actions of the budget, or of the schedule if that is longer."""
    return max(settings["frames"], settings["schedule_frames"]) // env.frames_per_step


class Inputs(NamedTuple):
    """What a step is given beside its state. On a compiled environment all of it is traced."""

    collector: Collector
    step: Any
    """The steps before this one."""
    constants: Any = None

    def key(self, use: int, stream: Stream = Stream.SEARCH) -> jax.Array:
        """This step's key for one use."""
        return key_for(self.collector.seed, stream, use, self.step)


class Algorithm(ABC, Generic[State]):
    """Its state is an immutable pytree of arrays. It keeps nothing else that changes."""

    counted: tuple[str, ...] = ("frames",)
    """The metrics whose sum is the frames of a step."""
    cpu_options: Mapping[str, Any] | None = None
    """For XLA, when its steps are compiled into one program."""
    memory_share: float = 0.01
    """Of a device, for one seed."""
    traceable: bool = True
    """Whether `step` can be compiled whole. If not, it is called on the host."""
    validates: bool = False
    """Whether it plays the --validation-episodes itself. Otherwise `Validated` does."""

    def __init__(self, settings: Mapping[str, Any], env: Environment) -> None:
        """`settings` are those that `resolve` gave."""
        self.settings, self.env = dict(settings), env
        self.policy: Policy = make_policy(PolicySettings.pick(settings), env)

    @classmethod
    def resolve(cls, settings: Mapping[str, Any], env: Environment) -> dict[str, Any]:
        """`settings` with every open choice made for `env`, or an InputError."""
        steps = (settings["max_episode_frames"] or 0) // env.frames_per_step or env.max_steps
        return {
            **settings,
            **flatten(make_policy(PolicySettings.pick(settings), env).settings),
            "schedule_frames": settings["schedule_frames"] or settings["frames"],
            "max_episode_frames": None if env.open_ended else steps * env.frames_per_step,
            "validation_episodes": EliteSettings.pick(settings).resolved_episodes(
                started=bool(settings["start_from"])
            ),
        }

    @abstractmethod
    def init(self, collector: Collector) -> State:
        """The state before the first step. It uses no frames, and is the checkpoint's template."""

    @abstractmethod
    def step(self, state: State, inputs: Inputs) -> tuple[State, Metrics]:
        """Play and learn. The metrics are logged, and must include the `frames` that were played.

        It is traced on a compiled environment, and otherwise called as it is.
        """

    @abstractmethod
    def reported(self, state: State) -> tuple[Any, Context]:
        """The run's policy. The state may hold NumPy's arrays or JAX's."""

    def starting_from(self, collector: Collector, vector: jax.Array, context: Context) -> State:
        """`init`, for a run with --start-from."""
        raise NotImplementedError(f"{type(self).__name__} cannot start from another run's policy.")

    def test(self, state: State, collector: Collector) -> dict[str, float]:
        """The reported policy's metrics on episodes that training never sees."""
        vector, context = self.reported(state)
        if not np.isfinite(vector).all():
            raise RunError("the policy's weights are NaN. Train again with a lower rate or step.")
        played = jax.device_get(collector.episodes(self._test, vector[None], context, 0))
        return {
            "test_return": float(mean_of_known(played.returns)),
            "test_failed": int(np.isnan(played.returns).sum()),
            "test_episode_frames": float(np.mean(played.steps)) * self.env.frames_per_step,
        } | {
            f"test_info/{name}/{kind}": value
            for name, kinds in played.info_means().items()
            for kind, value in kinds.items()
        }

    @cached_property
    def _test(self) -> Request:
        episodes = self.settings["test_episodes"]
        return Request(actor=self.policy, stream=Stream.TEST, episodes=episodes, info=True)

    def saved(self, state: State) -> SavedPolicy:
        """Runs nothing on the device, which a dropped step may still hold."""
        return self.policy.save(*self.reported(jax.tree.map(np.asarray, self.kept(state))))

    def kept(self, state: State) -> State:
        """`state` without the large parts that `reported` does not read."""
        return state

    # The rest is for work that must be done on the host, between compiled steps.

    def phase(self, step: int) -> tuple[int, int | None]:
        """The number of this step's `constants`, and the first step that has the next ones."""
        return 0, None

    def constants(self, seed: Any, phase: int) -> Any:
        """Arrays too large to save, which follow from the seed."""
        return None

    def before(self, state: State, inputs: Inputs) -> tuple[State, int]:
        """The state with which a phase begins, and the frames that this took."""
        return state, 0

    def needs_host(self, state: State) -> Any:
        """Whether `after` must follow the step that gave this state."""
        return np.False_

    def after(self, state: State, inputs: Inputs) -> tuple[State, int, Metrics]:
        """The state, the frames and any metrics of that work."""
        return state, 0, {}
