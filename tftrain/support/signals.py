"""Turns Ctrl-C and SIGTERM into a request that the loop honours at its next consistent point."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any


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
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    earlier[int(number)] = signal.signal(number, self._note)
        try:
            yield
        except Requested:
            pass
        finally:
            for known, handler in earlier.items():
                signal.signal(known, handler)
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
