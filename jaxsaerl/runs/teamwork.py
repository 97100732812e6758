"""A distributed run: the first process keeps the folder and the clock, and the others follow it."""

import io
import json
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from typing import Any

import numpy as np

from jaxsaerl.base import files
from jaxsaerl.base.errors import InputError
from jaxsaerl.base.storage import from_arrays, to_arrays
from jaxsaerl.policies.saved import SavedPolicy
from jaxsaerl.runs import job
from jaxsaerl.runs.driver import Driver
from jaxsaerl.runs.signals import Watch
from jaxsaerl.runtime import hosts
from jaxsaerl.runtime.loops import Limit
from jaxsaerl.settings import own


def _order(verb: str, **details: Any) -> None:
    hosts.announce(files.to_json({"verb": verb, **details}).encode())


class _Leader:
    """A `Driver` whose every call that plays is repeated by the other processes."""

    def __init__(self, driver: Driver, config: Mapping[str, Any]) -> None:
        self._driver, self._config, self._shared = driver, config, None

    def init(self) -> Any:
        _order("init", algorithm=self._config["algorithm"], settings=self._config["settings"])
        return self._driver.init()

    def _share(self, state: Any) -> None:
        """The others need no folder: a state that they have not computed is sent, once."""
        if state is not self._shared:
            np.savez(buffer := io.BytesIO(), **to_arrays(state))
            _order("load")
            hosts.announce(buffer.getvalue())

    def advance(self, state: Any, step: int, limit: Limit) -> Any:
        self._share(state)
        _order("advance", step=step, limit=limit)
        self._shared, records = self._driver.advance(state, step, limit)
        return self._shared, records

    def test(self, state: Any) -> dict[str, float]:
        self._share(state)
        _order("test")
        return self._driver.test(state)

    def policy(self, state: Any) -> SavedPolicy:
        return self._driver.policy(state)

    def close(self) -> None:
        self._driver.close()


def leading(driver: Driver, config: Mapping[str, Any]) -> Any:
    return driver if hosts.count() == 1 else _Leader(driver, config)


def _follow(given: Mapping[str, Any], stack: ExitStack) -> Any:
    parts = {k: v for k, v in own.adopt(given).items() if isinstance(v, own.Own)}
    free = {name: given[name] for name in job.FREE if name in given}
    driver: Any = None
    while (order := json.loads(hosts.announce(None)))["verb"] != "end":
        if order["verb"] == "init":
            stack.close()
            made = job.prepare(order["algorithm"], own.supply(order["settings"], parts) | free)
            driver = stack.enter_context(closing(made)).driver
            state = driver.init()
        elif order["verb"] == "load":
            state = from_arrays(state, np.load(io.BytesIO(hosts.announce(None))))
        elif order["verb"] == "advance":
            state = driver.advance(state, order["step"], Limit(*order["limit"]))[0]
        else:
            driver.test(state)
    if "error" in order:
        raise InputError(order["error"])
    return order["result"]


def share(lead: Callable[[], Any], given: Mapping[str, Any]) -> Any:
    """The result of `lead()`, in every process. `given` holds this one's own parts.

    Bad input is passed on. After any other failure a process just ends, which the others notice.
    """
    if hosts.count() == 1:
        return lead()
    if not hosts.leads():
        with Watch() as watch, ExitStack() as stack:
            return watch.call(_follow, given, stack)
    try:
        result = lead()
    except InputError as error:
        _order("end", error=str(error))
        raise
    _order("end", result=result)
    return result
