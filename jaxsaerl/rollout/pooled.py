"""The collector of environments that run on the host: EnvPool and Gymnasium."""

import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsaerl.envs.base import PooledEnvironment
from jaxsaerl.rollout.base import Envs, Episodes, Request, Steps, Stream, refuse_endless
from jaxsaerl.rollout.lanes import LANES_A_CORE, Lanes, Programs
from jaxsaerl.rollout.restarting import RestartingPool, unstarted

_logger = logging.getLogger("jaxsaerl")


@dataclass
class Shared:
    """What the collectors of seeds that train together have in common."""

    cores: int
    programs: dict[Request, Programs] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # With one set of places, a seed's last episodes leave no core idle.
        self.places = threading.Semaphore(LANES_A_CORE * self.cores)


class PooledCollector:
    """A `Collector` that builds its pools when they are first needed, and keeps them."""

    compiled = False

    def __init__(self, env: PooledEnvironment, seed: Any, shared: Shared) -> None:
        self.env, self.seed, self._shared, self._stop = env, seed, shared, threading.Event()
        self._lanes: dict[Request, Lanes] = {}
        self._restarting = RestartingPool(env, int(seed), shared.cores, self._stop)
        self._has_trained = False

    def _note_training(self, needs_earlier_play: bool) -> None:
        """Training that begins past its first episodes has been resumed, on new instances."""
        if not self._has_trained and needs_earlier_play and self.env.keeps_state():
            _logger.warning(
                "This environment keeps state between episodes, which a checkpoint cannot hold. "
                "So the resumed run will not repeat exactly."
            )
        self._has_trained = True

    def episodes(
        self, request: Request, members: Any, context: Any, round_: Any, playing: Any = None
    ) -> Episodes:
        if request.stream == Stream.TRAIN:
            self._note_training(self.env.shares_instances and round_ > 0)
        if (lanes := self._lanes.get(request)) is None:
            shared, seed = self._shared, int(self.seed)
            programs = shared.programs.setdefault(request, Programs.of(request.actor))
            lanes = Lanes(
                self.env, request, seed, programs, shared.cores, shared.places, self._stop
            )
            self._lanes[request] = lanes
        playing = np.ones(request.members, bool) if playing is None else np.asarray(playing)
        try:
            return refuse_endless(self.env, lanes.play(members, context, int(round_), playing))
        except BaseException:
            self.close()
            raise

    def start(self, key: jax.Array, count: int) -> Envs:
        return unstarted(self.env, count)

    def steps(self, envs: Envs, act: Callable, length: int, key: Any) -> tuple[Envs, Steps]:
        self._note_training(not self._has_trained and envs.states.resets.any())
        return self._restarting.steps(envs, act, length)

    def repeat(self, body: Callable, carry: Any, times: int) -> tuple[Any, Any]:
        # The caller's arrays are what a signal saves, so `body` gets copies to donate.
        carry = jax.tree.map(lambda x: jnp.copy(x) if isinstance(x, jax.Array) else x, carry)
        outputs = []
        for _ in range(times):
            carry, output = body(carry)
            outputs.append(output)
        return carry, jax.tree.map(lambda *leaves: np.stack(leaves), *outputs)

    def for_seed(self, seed: Any) -> "PooledCollector":
        return PooledCollector(self.env, seed, self._shared)

    def close(self) -> None:
        self._stop.set()
        while self._lanes:
            self._lanes.popitem()[1].close()
        self._restarting.close()
