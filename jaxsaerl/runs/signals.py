"""Work that SIGINT and SIGTERM can abandon at once, even in the middle of a compilation."""

import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from types import TracebackType
from typing import Any, Self, TypeVar

from jaxsaerl.runs import progress

Result = TypeVar("Result")

_POLL_SECONDS = 0.1
_GRACE_SECONDS = 3.0
_NOTICE_SECONDS = 30
TESTING = "testing. A policy that stalls plays each episode to --max-episode-frames"


class Signalled(BaseException):
    """A signal arrived while `Watch.call` waited."""


class Watch:
    """Holds signals back inside a `with` block, so that none lands in the middle of a write.

    On leaving, SIGINT becomes KeyboardInterrupt and SIGTERM becomes SystemExit(143).
    """

    def __init__(self) -> None:
        self._received: int | None = None
        self._handlers: dict[int, Any] = {}
        self._worker: threading.Thread | None = None

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self._handlers[number] = signal.signal(number, self._receive)
        return self

    def _receive(self, number: int, _frame: object) -> None:
        self._received = self._received or number

    def call(self, function: Callable[..., Result], *args: Any, doing: str = "") -> Result:
        """`function(*args)` on another thread: Python handles no signal while XLA holds its own.

        Work that says what it is `doing` is never silent for long.
        """
        future: Future[Result] = Future()

        def work() -> None:
            try:
                future.set_result(function(*args))
            except BaseException as error:
                future.set_exception(error)

        if self._received is None:
            # No daemon: a script that exited while that thread was inside XLA would abort.
            self._worker = threading.Thread(target=work, daemon=False)
            self._worker.start()
        started, notices = time.monotonic(), 1
        while self._received is None:
            if wait([future], _POLL_SECONDS).done:
                return future.result()
            if doing and time.monotonic() - started > notices * _NOTICE_SECONDS:
                progress.notices.warning("After %g s, still %s.", notices * _NOTICE_SECONDS, doing)
                notices += 1
        raise Signalled

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if self._worker is not None:
            self._worker.join(_GRACE_SECONDS)
        for number, handler in self._handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if self._received is None or isinstance(error, Exception):
            return
        if self._received == signal.SIGINT:
            raise KeyboardInterrupt from None
        raise SystemExit(128 + self._received) from None
