"""Runs the code samples of the README and the manual."""

import inspect
import re
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import tftrain
from tests.helpers import ROOT, SPARSE, keras, layers, net, python, same_bits, samples, sgd

pytestmark = pytest.mark.once
PAGES = [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/*.md"))]
SAMPLES = [
    pytest.param(code, page.stem == "README", id=f"{page.stem}-{number}")
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
]


def given():
    """What the manual says that its samples take as given."""
    inputs = keras.Input((4,))
    x = samples(8)[0]
    return {
        **{"tftrain": tftrain, "tf": tf, "keras": keras, "fit_one_epoch": tftrain.fit_one_epoch},
        **{"model": net(), "loss": SPARSE, "train": samples(32), "val": samples(16, 1), "optimizer": sgd()},
        "net": keras.Model(inputs, [layers.Dense(1)(inputs) for _ in range(3)]),
        "gen": [(x, x[:, :1], x[:, 1:2], x[:, 2:3])] * 2,
        "head_loss": lambda y, output: tf.square(y - output)[:, 0],
    }


@pytest.mark.parametrize(("code", "stands_alone"), SAMPLES)
def test_a_sample_runs(code, stands_alone):
    Path("sample.py").write_text(code)  # AutoGraph reads the source.
    names = {} if stands_alone else given()
    before = {name: (names[name], names[name].get_weights()) for name in ("model", "net") if name in names}
    exec(compile(code, "sample.py", "exec"), names)
    for name, (model, weights) in before.items():
        if names[name] is model and re.search(rf"\(\s*{name},", code) and re.search(r"\bfit(_one_epoch)?\(", code):
            assert not same_bits(model, weights)
    if stands_alone and "history" in names:
        losses = names["history"].history["val_loss"]
        assert losses[-1] < losses[0] / 2
    assert all(np.isfinite(value).all() for value in names["model"].get_weights())


def test_the_reference_has_every_public_name():
    text = (ROOT / "docs/reference.md").read_text("utf-8")
    names = [*tftrain.__all__, *tftrain.schedules.__all__, *inspect.signature(tftrain.Trainer).parameters]
    for holder in (tftrain.Trainer, tftrain.History(), tftrain.Saving()):
        names += [name for name in dir(holder) if not name.startswith("_")]
    assert [name for name in names if not re.search(rf"\b{name}\b", text)] == []


def test_links_between_pages_lead_somewhere():
    links = [(page, target) for page in PAGES for target in re.findall(r"\]\(([\w./-]+)", page.read_text("utf-8"))]
    assert [target for page, target in links if not (page.parent / target).exists()] == []


@pytest.mark.slow
def test_the_demo_reaches_97_percent():
    output = python(ROOT / "examples/demo.py")
    assert float(re.search(r"held-out digits: (\d\.\d+)", output)[1]) >= 0.97
    assert len(list(Path("logs").glob("ep*.h5"))) == 20
    assert list(Path("logs").glob("loss_*/epoch_loss.png"))
