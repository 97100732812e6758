"""A distributed run: the first process keeps the folder and the clock, and the others follow it."""

import io
import json
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from typing import Any

import numpy as np

from jaxsaerl import hosts
from jaxsaerl.errors import InputError
from jaxsaerl.runs import checkpoint, files, job
from jaxsaerl.runs.signals import Watch
from jaxsaerl.settings import own
from jaxsaerl.trainer import Limit, SavedPolicy, Trainer


def _order(verb: str, **details: Any) -> None:
    hosts.announce(files.to_json({"verb": verb, **details}).encode())


class _Leader:
    """A `Trainer` whose every call that plays is repeated by the other processes."""

    def __init__(self, trainer: Trainer, config: Mapping[str, Any]) -> None:
        self._trainer, self._config, self._shared = trainer, config, None

    def init(self) -> Any:
        _order("init", algorithm=self._config["algorithm"], settings=self._config["settings"])
        return self._trainer.init()

    def _share(self, state: Any) -> None:
        """The others need no folder: a state that they have not computed is sent, once."""
        if state is not self._shared:
            np.savez(buffer := io.BytesIO(), **checkpoint.named_leaves(state))
            _order("load")
            hosts.announce(buffer.getvalue())

    def advance(self, state: Any, step: int, limit: Limit) -> Any:
        self._share(state)
        _order("advance", step=step, limit=limit)
        self._shared, records = self._trainer.advance(state, step, limit)
        return self._shared, records

    def test(self, state: Any) -> float:
        self._share(state)
        _order("test")
        return self._trainer.test(state)

    def policy(self, state: Any) -> SavedPolicy:
        return self._trainer.policy(state)

    def close(self) -> None:
        self._trainer.close()


def leading(trainer: Trainer, config: Mapping[str, Any]) -> Any:
    return trainer if hosts.count() == 1 else _Leader(trainer, config)


def _follow(given: Mapping[str, Any], stack: ExitStack) -> Any:
    parts = {k: v for k, v in own.adopt(given).items() if isinstance(v, own.Own)}
    free = {name: given[name] for name in job.FREE if name in given}
    trainer: Any = None
    while (order := json.loads(hosts.announce(None)))["verb"] != "end":
        if order["verb"] == "init":
            stack.close()
            made = job.prepare(order["algorithm"], own.supply(order["settings"], parts) | free)
            trainer = stack.enter_context(closing(made)).trainer
            state = trainer.init()
        elif order["verb"] == "load":
            state = checkpoint.from_leaves(state, np.load(io.BytesIO(hosts.announce(None))))
        elif order["verb"] == "advance":
            state = trainer.advance(state, order["step"], Limit(*order["limit"]))[0]
        else:
            trainer.test(state)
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
