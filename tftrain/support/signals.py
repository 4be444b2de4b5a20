"""Turns a signal into a request that the loop honours at its next consistent point."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any

_STOPS = signal.SIGINT, signal.SIGTERM
# A closed terminal, and Slurm's notice of its time limit. A handler for these may mean something else than a stop.
_STOPS_BY_DEFAULT = tuple(getattr(signal, name) for name in ("SIGHUP", "SIGUSR1") if hasattr(signal, name))
_replaced: list[dict[int, Any]] = []  # The earlier handlers, for each call under way.
_forking = threading.local()


class SecondInterrupt(KeyboardInterrupt):
    """Ctrl-C came twice: stop now, and save nothing."""


class Requested(BaseException):
    """Unwinds the loop, which saves its state on the way out."""


class Signals:
    def __init__(self) -> None:
        self.received = 0

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """On exit, put the earlier handlers back and let a signal that came have its usual effect."""
        earlier = {}
        if threading.current_thread() is threading.main_thread():  # No other thread gets signals.
            wanted = [number for number in _STOPS if signal.getsignal(number) not in (signal.SIG_IGN, None)]
            wanted += [number for number in _STOPS_BY_DEFAULT if signal.getsignal(number) == signal.SIG_DFL]
            earlier = {int(number): signal.signal(number, self._note) for number in wanted}
        _replaced.append(earlier)
        try:
            yield
        except Requested:
            pass
        finally:
            _put_back(earlier)
            _replaced[:] = [handlers for handlers in _replaced if handlers is not earlier]
            received, self.received = self.received, 0
        if received:
            try:
                if callable(handler := earlier.get(received)):
                    handler(received, None)
            except BaseException as error:
                raise error from None  # `Requested` means nothing to the user.
            raise (KeyboardInterrupt() if received == signal.SIGINT else SystemExit(128 + received)) from None

    def _note(self, number: int, frame: Any) -> None:
        if self.received and number == signal.SIGINT:
            raise SecondInterrupt
        self.received = number


def _put_back(handlers: dict[int, Any]) -> None:
    for number, handler in handlers.items():
        signal.signal(number, handler)


def _before_fork() -> None:
    """A signal that reaches the child before it has its own handlers must wait, not get lost."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, {number for held in _replaced for number in held})


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _in_child() -> None:
    """With our handlers, the workers of a loader's `multiprocessing.Pool` could not be ended."""
    while _replaced:
        _put_back(_replaced.pop())
    _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
