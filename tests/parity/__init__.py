"""tftrain against `Model.fit`, on everything that Keras ships.

A *subject* is a class or function found in one of Keras's namespaces, or a user's subclass. A *case* is a subject with
one option set. A *pack* trains many independent cases in one run, because tracing is what costs. Each pack trains once
with `Model.fit`, and once for each of its *ways* through tftrain.

| To                                   | Edit             |
|--------------------------------------|------------------|
| Give a new option a value            | `options.py`     |
| Give a new loss or metric its data   | `tasks.py`       |
| Leave something out, with a reason   | `skips.py`       |
| Allow a difference from `Model.fit`  | `differences.py` |
| Add a way into tftrain               | `runs.py`        |

`python -m tests.parity` counts the subjects and cases, and lists the skips.
"""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
