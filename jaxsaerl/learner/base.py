"""What an off-policy learner offers."""

from typing import Any, Protocol, TypeVar

import jax

from jaxsaerl.learner.networks import Params
from jaxsaerl.learner.replay import Batch

State = TypeVar("State")


class Learner(Protocol[State]):
    """Pure functions of standardised observations. `progress` is the share of the schedule gone."""

    @property
    def critic_steps(self) -> int:
        """The count of batches for `update` is a multiple of this."""

    def init(self, key: jax.Array) -> State: ...

    def actor(self, state: State) -> Params:
        """The weights that act in training."""

    def reported(self, state: State) -> Params:
        """Those that are tested and saved. `networks.to_vector` makes a policy of them."""

    def with_actor(self, state: State, actor: Params) -> State: ...

    def act(
        self, key: jax.Array, actor: Params, inputs: jax.Array, progress: Any, allowed: Any = None
    ) -> jax.Array:
        """Actions that explore, among those that any masks have `allowed`."""

    def value(self, state: State, inputs: jax.Array, outputs: jax.Array) -> jax.Array:
        """The mean Q(s, π(s)) of any policy π that gave `outputs`, which makes it a surrogate."""

    def update(
        self, key: jax.Array, state: State, batches: Batch, rate: jax.Array
    ) -> tuple[State, dict[str, jax.Array]]:
        """Learn from each of `batches` [updates, n, ...] in turn. Returns metrics too."""
