"""A user's own `init`, `step` and `evaluate`, as `train` runs them."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxsaerl.algorithms.base import Algorithm, Inputs, Metrics, State
from jaxsaerl.base.errors import InputError
from jaxsaerl.base.estimates import mean_of_known
from jaxsaerl.base.files import plain, to_json
from jaxsaerl.envs.load import load
from jaxsaerl.settings.algorithms import Config, with_env
from jaxsaerl.settings.environment import EnvSettings
from jaxsaerl.settings.fields import names
from jaxsaerl.settings.run import BudgetSettings, RunSettings

_OF_THE_RUN = names(EnvSettings, BudgetSettings, RunSettings)


class Custom(Algorithm):
    """`factory(env, frames=..., **settings)` gives the functions, whose state counts its `frames`.

    Its policy is no network that this library knows, so only its checkpoints hold it.
    """

    cpu_options = None

    def __init__(self, factory: Callable, env: Any, **settings: Any) -> None:
        if settings.get("start_from"):
            raise InputError("this algorithm cannot start from a run. Leave out --start-from.")
        given = with_env({"env": env}) | settings
        self._own = {name: given.pop(name) for name in [*given] if name not in _OF_THE_RUN}
        self.config = Config.of(**given)
        try:
            to_json(self._own)
        except TypeError as error:
            raise InputError(f"config.json must hold your algorithm's settings: {error}.") from None
        self.env = load(EnvSettings.pick(vars(self.config)))
        try:
            self._functions = factory(self.env, frames=self.config.frames, **self._own)
        except TypeError as error:
            raise InputError(f"your algorithm could not be made: {error}") from error
        for name in ("init", "step", "evaluate"):
            if not callable(getattr(self._functions, name, None)):
                raise InputError(f"your algorithm has no {name!r}. It needs init, step, evaluate.")

    def start(self, inputs: Inputs) -> Any:
        state = self._functions.init(jax.random.key(inputs.collector.seed))
        if not hasattr(state, "frames"):
            raise InputError("your algorithm's state must count its `frames`.")
        return state

    def update(self, inner: Any, inputs: Inputs) -> tuple[Any, Metrics]:
        state, metrics = self._functions.step(inner)
        return state, {**metrics, "frames": state.frames - inner.frames}

    def policy_of(self, inner: Any) -> Any:
        raise InputError("use your algorithm's own `act` on `state.inner`.")

    def test(self, state: State) -> dict[str, float]:
        key, episodes = jax.random.key(state.seed), self.config.test_episodes
        returns = np.asarray(self._functions.evaluate(state.inner, key, episodes))
        return {"test_return": float(mean_of_known(returns))}

    def saved(self, state: State) -> Any:
        return None

    @cached_property
    def settings(self) -> dict[str, Any]:
        return {name: getattr(self.config, name) for name in _OF_THE_RUN} | plain(self._own)
