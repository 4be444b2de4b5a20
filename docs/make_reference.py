"""Writes reference.md from the docstrings of the public names: make reference."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tftrain

PAGE = Path(__file__).with_name("reference.md")
INTRODUCTION = """# Reference

<!-- `make reference` writes this page from the docstrings. Edit those. -->

The names on this page are the public interface. Modules other than `tftrain` and `tftrain.schedules` are internal.
In a notebook, `tftrain.Trainer?` shows the same text.

The examples take as given what [the manual's](training.md) do, and also an `optimizer`, a new `trainer` with a
`run_dir`, and the `history` of a finished run in `runs/done`."""
# Their members are part of the interface. Those of the other classes are for Keras to call.
WITH_MEMBERS = ("Trainer", "History")
TABLES = {"Args": "Argument", "Attributes": "Attribute"}


def public_names() -> Iterator[tuple[str, Any]]:
    for name in tftrain.__all__:
        value = getattr(tftrain, name)
        yield name, value
        if inspect.ismodule(value):
            yield from ((f"{name}.{member}", getattr(value, member)) for member in value.__all__)
        elif name in WITH_MEMBERS:
            members = (member for kind in value.__mro__ for member in vars(kind) if not member.startswith("_"))
            yield from ((f"{name}.{member}", getattr(value, member)) for member in members)
        elif inspect.isclass(value):
            yield from ((f"{name}.{key}", v) for key, v in vars(value).items() if isinstance(v, property))


def parameters(value: Any) -> list[inspect.Parameter] | None:
    """None for what users do not call."""
    if not callable(value) or value is tftrain.schedules.Schedule:
        return None
    if inspect.isclass(value) and not inspect.isfunction(value.__init__):
        return None
    found = inspect.signature(value).parameters.values()
    return [parameter.replace(annotation=parameter.empty) for parameter in found if parameter.name != "self"]


def section(name: str, value: Any) -> Iterator[str]:
    yield f"{'###' if '.' in name else '##'} `{name}`"
    if (known := parameters(value)) is not None:
        call = name + str(inspect.Signature(known)).replace(repr(tftrain.Saving()), "Saving()")
        yield "```text\n" + textwrap.fill(call, 116, subsequent_indent="    ") + "\n```"
    text, *blocks = re.split(r"^(Args|Attributes|Example):\n", inspect.getdoc(value) or "", flags=re.MULTILINE)
    yield text.strip()
    bodies = {title: textwrap.dedent(body).strip() for title, body in zip(blocks[::2], blocks[1::2], strict=True)}
    if "Example" in bodies:
        yield f"```python\n{bodies['Example']}\n```"
    for title in (title for title in TABLES if title in bodies):
        rows = (row.split(": ", 1) for row in re.sub(r"\n +", " ", bodies[title]).splitlines())
        yield "\n".join([f"| {TABLES[title]} | Meaning |", "|---|---|", *(f"| `{a}` | {b} |" for a, b in rows)])


def page() -> str:
    return "\n\n".join([INTRODUCTION, *(part for entry in public_names() for part in section(*entry))]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
