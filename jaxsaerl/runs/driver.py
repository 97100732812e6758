"""The one driver: it steps any algorithm for one seed. `loop` adds the budget and the folder."""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsaerl.algorithms.base import Algorithm, Inputs
from jaxsaerl.policies.saved import SavedPolicy
from jaxsaerl.rollout.base import Collector
from jaxsaerl.runtime import hardware
from jaxsaerl.runtime.loops import Blocks, Call, Limit, StepRecord, run_block


class Driver:
    """On a compiled environment many steps, and many seeds, advance in one call: see `Blocks`."""

    def __init__(
        self, algorithm: Algorithm, collector: Collector, source: Callable[[], Any] | None = None
    ) -> None:
        """`source` reads --start-from. Only the first step calls it, so resuming needs none."""
        self.algorithm, self.collector, self._source = algorithm, collector, source
        whole = collector.compiled and algorithm.traceable
        self.blocks = Blocks(self._block, algorithm.cpu_options) if whole else None
        self._constants: dict[int, Any] = {}

    def for_seed(self, seed: int) -> "Driver":
        """The driver of the same run with another seed, which compiles nothing again."""
        other = copy.copy(self)
        other.collector, other._constants = self.collector.for_seed(np.uint32(seed)), {}
        return other

    def init(self) -> Any:
        return self.algorithm.init(self.collector)

    def advance(self, state: Any, step: int, limit: Limit) -> tuple[Any, list[StepRecord]]:
        """Take one or more steps after the first `step`. How many never changes the results."""
        call = self.begin(state, step, limit)
        if self.blocks:
            (result,) = self.blocks.run([call])
            assert result
            return result
        _, _, state, constants = call.arguments
        state, metrics = self.algorithm.step(state, Inputs(self.collector, step, constants))
        return call.finish(state, [_plain(metrics)])

    def begin(self, state: Any, step: int, limit: Limit) -> Call:
        """The host's work before some steps, and the call that takes them."""
        algorithm, (phase, next_phase), spent = self.algorithm, self.algorithm.phase(step), 0
        if phase not in self._constants:
            self._constants.clear()  # Never hold two.
            self._constants[phase] = algorithm.constants(self.collector.seed, phase)
        inputs = Inputs(self.collector, step, self._constants[phase])
        if step == 0 and self._source:
            state = algorithm.starting_from(self.collector, *self._source())
        if limit.steps and (step == 0 or phase != algorithm.phase(step - 1)[0]):
            state, spent = algorithm.before(state, inputs)
        state = hardware.replicate(state) if self.blocks else state
        steps = min(limit.steps, next_phase - step) if next_phase else limit.steps
        arguments = (self.collector.seed, step, state, inputs.constants)
        return Call(
            Limit(steps, limit.frames - spent), arguments, partial(self._end, inputs, spent)
        )

    def _block(self, limit: Limit, seed: Any, first: Any, state: Any, constants: Any) -> Any:
        collector, algorithm = self.collector.for_seed(seed), self.algorithm

        def step(count: jax.Array, state: Any) -> Any:
            return algorithm.step(state, Inputs(collector, first + count, constants))

        def frames(metrics: Mapping[str, Any]) -> jax.Array:
            return jnp.hstack([metrics.get(name, 0) for name in algorithm.counted])

        return run_block(step, state, limit, frames, algorithm.needs_host)

    def _end(
        self, inputs: Inputs, spent: int, state: Any, rows: list[dict[str, Any]]
    ) -> tuple[Any, list[StepRecord]]:
        if not rows[0].keys() & self.algorithm.counted:
            raise TypeError(f"a step must return the metric {self.algorithm.counted[0]!r}.")
        frames = [sum(_total(row.get(name, 0)) for name in self.algorithm.counted) for row in rows]
        frames[0] += spent
        if self.algorithm.needs_host(state):
            last = inputs._replace(step=inputs.step + len(rows) - 1)
            state, spent, metrics = self.algorithm.after(state, last)
            frames[-1], rows[-1] = frames[-1] + spent, rows[-1] | _plain(metrics)
        for row in rows:
            row.pop("frames", None)  # The log has the total.
        return state, [StepRecord(*record) for record in zip(frames, rows, strict=True)]

    def test(self, state: Any) -> dict[str, float]:
        return self.algorithm.test(state, self.collector)

    def policy(self, state: Any) -> SavedPolicy:
        return self.algorithm.saved(state)

    def close(self) -> None:
        """Free the simulators, and make a step under way on another thread end soon."""
        self.collector.close()
        self._constants = {}


def _plain(metrics: Mapping[str, Any]) -> dict[str, Any]:
    return {name: np.asarray(value).tolist() for name, value in metrics.items()}


def _total(frames: int | list[int]) -> int:
    return sum(frames) if isinstance(frames, list) else frames
