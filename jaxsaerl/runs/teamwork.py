"""A distributed run: the first process keeps the folder and the clock, and the others follow it."""

import io
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import jax
import numpy as np

from jaxsaerl.algorithms.base import Algorithm, State
from jaxsaerl.base import files
from jaxsaerl.base.errors import InputError
from jaxsaerl.runs import job
from jaxsaerl.runs.checkpoint import from_arrays, to_arrays
from jaxsaerl.runs.signals import Watch
from jaxsaerl.runtime import hosts
from jaxsaerl.runtime.loops import Limit
from jaxsaerl.settings import own


def _order(verb: str, **details: Any) -> None:
    if hosts.count() > 1:
        hosts.announce(files.to_json({"verb": verb, **details}).encode())


class _Leader:
    """An algorithm whose every call that plays is repeated by the other processes."""

    def __init__(self, algorithm: Algorithm, name: str) -> None:
        self._algorithm, self._name = algorithm, name
        self._shared: State | None = None
        self.saved, self.close = algorithm.saved, algorithm.close

    def init(self, key: Any, source: Any = None) -> State:
        _order("init", algorithm=self._name, settings=self._algorithm.settings)
        return self._algorithm.init(key, source)

    def _share(self, state: State) -> None:
        """The others need no folder: a state that they have not computed is sent, once."""
        if state is not self._shared:
            np.savez(buffer := io.BytesIO(), **to_arrays(state))
            _order("load")
            hosts.announce(buffer.getvalue())

    def advance(self, states: Sequence[State], limits: Sequence[Limit]) -> Any:
        self._share(states[0])
        _order("advance", limit=limits[0])
        results = self._algorithm.advance(states, limits)
        self._shared = results[0][0]
        return results

    def test(self, state: State) -> dict[str, float]:
        self._share(state)
        _order("test")
        return self._algorithm.test(state)


def led(algorithm: Algorithm, name: str) -> Any:
    return algorithm if hosts.count() == 1 else _Leader(algorithm, name)


def follows() -> bool:
    return not hosts.leads()


def follow(given: Mapping[str, Any]) -> Any:
    """Repeat the first process's calls, and return its result. `given` has this one's own parts."""
    with Watch() as watch, ExitStack() as stack:
        return watch.call(_follow, given, stack)


def _follow(given: Mapping[str, Any], stack: ExitStack) -> Any:
    parts = {k: v for k, v in own.adopt(given).items() if isinstance(v, own.Own)}
    free = {name: given[name] for name in job.FREE if name in given}
    while (order := json.loads(hosts.announce(None)))["verb"] != "end":
        if order["verb"] == "init":
            stack.close()
            made = job.prepare(order["algorithm"], own.supply(order["settings"], parts) | free)
            algorithm = stack.enter_context(closing(made))
        elif order["verb"] == "load":
            arrays = np.load(io.BytesIO(hosts.announce(None)))
            state = from_arrays(algorithm.init(jax.random.key(arrays["seed"])), arrays)
        elif order["verb"] == "advance":
            ((state, _),) = algorithm.advance([state], [Limit(*order["limit"])])
        else:
            algorithm.test(state)
    if "error" in order:
        raise InputError(order["error"])
    return order["result"]


@contextmanager
def leading() -> Iterator[Callable[[Any], Any]]:
    """Yields a function that gives the result to the other processes too.

    Bad input is passed on. After any other failure a process just ends, which the others notice.
    """

    def shared(result: Any) -> Any:
        _order("end", result=result)
        return result

    try:
        yield shared
    except InputError as error:
        _order("end", error=str(error))
        raise
