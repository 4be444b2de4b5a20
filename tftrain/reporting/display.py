"""Progress on the screen: a bar in a terminal, plain lines in a file or pipe, one live panel in a notebook."""

import base64
import contextlib
import html
import sys
import time
from collections.abc import Mapping
from typing import Any

from tqdm import tqdm

from tftrain.history import History, by_panel, curves, unit
from tftrain.support import plots

_SHORT = {"learning_rate": "lr"}


def one_line(text: str) -> str:
    """Users' names must not break a line or steer the terminal."""
    return "".join(character if character.isprintable() else " " for character in text)


def format_logs(logs: Mapping[str, float]) -> str:
    def number(name: str, value: float) -> str:
        fixed = name != "learning_rate" and 1e-3 <= abs(value) < 1e5 and value % 1
        return f"{value:.4f}" if fixed else f"{value:.4g}"

    return one_line("  ".join(f"{_SHORT.get(name, name)} {number(name, v)}" for name, v in logs.items()))


def notebook_shell() -> Any:
    """The running IPython kernel's shell, or None."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    return shell if hasattr(shell, "kernel") else None


class Display:
    """Shows nothing."""

    def start(self, title: str, position: int, length: int | None) -> None:
        """A pass over the training or the validation data begins, or goes on."""

    def update(self, position: int, logs: Mapping[str, float]) -> None:
        """Steps have run."""

    def say(self, message: str) -> None:
        """Show a line that stays."""

    def summarise(self, line: str, history: History) -> None:
        """An epoch, or a validation within one, has ended."""
        self.say(line)

    def draw(self, history: History) -> None:
        """The history has got a point within an epoch."""

    def close(self, phase_ended: bool = False) -> None:
        """The call returns."""


class Lines(Display):
    _SECONDS_BETWEEN_LINES = 30

    def start(self, title: str, position: int, length: int | None) -> None:
        self._title, self._length, self._shown = title, length, time.monotonic()

    def update(self, position: int, logs: Mapping[str, float]) -> None:
        if time.monotonic() - self._shown >= self._SECONDS_BETWEEN_LINES:
            self._shown = time.monotonic()
            self.say(f"{self._title}  step {position}/{self._length or '?'}  {format_logs(logs)}")

    def say(self, message: str) -> None:
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        with contextlib.suppress(OSError):  # A terminal or pipe that has been closed must not end the run.
            print(message.encode(encoding, "backslashreplace").decode(encoding), flush=True)


class Bar(Display):
    _bar: Any = None

    def start(self, title: str, position: int, length: int | None) -> None:
        self.close()
        self._bar = tqdm(
            desc=title, total=length, initial=position, unit="step", file=sys.stdout, leave=False, dynamic_ncols=True
        )

    def update(self, position: int, logs: Mapping[str, float]) -> None:
        if self._bar is not None:
            first_logs = not self._bar.postfix
            self._bar.set_postfix_str(format_logs(_rate_second(logs)), refresh=first_logs)
            self._bar.update(position - self._bar.n)

    def say(self, message: str) -> None:
        with contextlib.suppress(OSError):
            tqdm.write(message, file=sys.stdout)

    def summarise(self, line: str, history: History) -> None:
        self.close()
        self.say(line)

    def close(self, phase_ended: bool = False) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None


class Notebook(Lines):
    """Two outputs, text and curve, that update in place and need no widgets."""

    def __init__(self) -> None:
        self._text, self._curve = Output(), Output()
        self._bar = self._summary = ""
        self._undrawn: History | None = None
        self._next_text = self._next_curve = 0.0

    def start(self, title: str, position: int, length: int | None) -> None:
        self._title, self._length, self._first, self._began = title, length, position, time.monotonic()
        self.update(position, {})

    def update(self, position: int, logs: Mapping[str, float]) -> None:
        now = time.monotonic()
        if now >= self._next_text:
            self._next_text = now + 0.25
            bar = tqdm.format_meter(
                position, self._length or 0, now - self._began, 72, self._title, unit="step", initial=self._first
            )
            self._bar = f"{bar}  {format_logs(_rate_second(logs))}"
            self._show_text()

    def summarise(self, line: str, history: History) -> None:
        self._summary = line
        self.draw(history)

    def draw(self, history: History) -> None:
        self._undrawn = history
        if time.monotonic() >= self._next_curve:
            self._show_text()
            self._draw()

    def close(self, phase_ended: bool = False) -> None:
        if self._bar or self._summary:
            self._bar = ""
            self._show_text()
        if phase_ended or time.monotonic() >= self._next_curve:
            self._draw()

    def _show_text(self) -> None:
        text = "\n".join(line for line in (self._summary, self._bar) if line)
        page = f'<pre style="white-space: pre-wrap">{html.escape(text)}</pre>'
        self._text.show({"text/plain": text, "text/html": page})

    def _draw(self) -> None:
        history, self._undrawn = self._undrawn, None
        if history is None or not plots.available():
            return
        began, named = time.monotonic(), curves(history, unit(history))
        shown = by_panel(named).get("loss") or {name: curve for name, curve in named.items() if name != "learning_rate"}
        picture = plots.png(plots.panels({"loss": shown}, unit(history)))
        self._curve.show_picture(picture, "loss curve")
        # Drawing gets a tenth of the time. The cap is for the first drawing, which also imports matplotlib.
        self._next_curve = began + min(10 * (time.monotonic() - began), 3)


class Output:
    """One output of a notebook's running cell. Showing it again replaces it, through a display id."""

    def __init__(self) -> None:
        self._cell = self._handle = None

    def show(self, bundle: dict[str, str]) -> None:
        from IPython.display import display

        cell = notebook_shell().execution_count
        if self._handle is not None and cell == self._cell:
            self._handle.update(bundle, raw=True)
        else:
            self._cell, self._handle = cell, display(bundle, raw=True, display_id=True)

    def show_picture(self, png: bytes, label: str) -> None:
        self.show({"text/plain": f"<{label}>", "image/png": base64.b64encode(png).decode()})


def _rate_second(logs: Mapping[str, float]) -> dict[str, float]:
    """A narrow screen cuts the end off."""
    return {**{name: logs[name] for name in ("loss", "learning_rate") if name in logs}, **logs}


def choose_display(verbose: int | str) -> Display:
    if verbose == 0:
        return Display()
    if verbose != 2 and notebook_shell() is not None:
        return Notebook()
    return Bar() if verbose != 2 and getattr(sys.stdout, "isatty", lambda: False)() else Lines()
