"""Runs the code samples of the README and the manual."""

import functools
import inspect
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import tftrain
from docs import make_reference
from tests.helpers import ROOT, SPARSE, keras, layers, net, python, same_bits, samples, sgd, trainer
from tftrain.engine import plan

pytestmark = pytest.mark.once
MirroredStrategy, CPUS = tf.distribute.MirroredStrategy, ["CPU:0", "CPU:1"]
PAGES = [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/*.md"))]
SAMPLES = [
    pytest.param(code, page.stem == "README", id=f"{page.stem}-{number}")
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
]


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("done")
    return folder, trainer(net(0, False), SPARSE, run_dir=folder).fit(samples(), samples(), epochs=2)


def given(history):
    """What the manual says that its samples take as given."""
    inputs, model = keras.Input((4,)), net(0, False)
    x = samples(8)[0]
    return {
        **{"tftrain": tftrain, "tf": tf, "keras": keras, "fit_one_epoch": tftrain.fit_one_epoch},
        **{"model": model, "loss": SPARSE, "train": samples(32), "val": samples(16, 1), "optimizer": sgd()},
        **{"trainer": tftrain.Trainer(model, SPARSE, "sgd", run_dir="runs/new"), "history": history},
        "net": keras.Model(inputs, [layers.Dense(1)(inputs) for _ in range(3)]),
        "gen": [(x, x[:, :1], x[:, 1:2], x[:, 2:3])] * 2,
        "head_loss": lambda y, output: tf.square(y - output)[:, 0],
    }


@pytest.mark.slow
@pytest.mark.parametrize(("code", "stands_alone"), SAMPLES)
def test_a_sample_runs(code, stands_alone, finished_run, monkeypatch):
    if not stands_alone:  # XLA would take most of the time, and has tests of its own.
        monkeypatch.setattr(plan, "choose", lambda *_: (plan.GRAPH, "a sample"))
    # Two strategies in one process would use the same keys for their collectives, so this one uses none.
    plain = functools.partialmethod(MirroredStrategy.__init__, CPUS, tf.distribute.ReductionToOneDevice())
    monkeypatch.setattr(MirroredStrategy, "__init__", plain)
    shutil.copytree(finished_run[0], "runs/done")
    Path("sample.py").write_text(code)  # AutoGraph reads the source.
    names = {} if stands_alone else given(finished_run[1])
    before = {name: (names[name], names[name].get_weights()) for name in ("model", "net") if name in names}
    exec(compile(code, "sample.py", "exec"), names)
    for name, (model, weights) in before.items():
        if names[name] is model and re.search(rf"\(\s*{name},", code) and re.search(r"\bfit(_one_epoch)?\(", code):
            assert not same_bits(model, weights)
    if stands_alone and "history" in names:
        losses = names["history"].history["val_loss"]
        assert losses[-1] < losses[0] / 2
    assert all(np.isfinite(value).all() for value in names["model"].get_weights())


def test_the_reference_is_current():
    assert make_reference.PAGE.read_text("utf-8") == make_reference.page(), "Run `make reference`."


def test_every_public_name_describes_its_arguments_and_has_an_example():
    lacking = []
    for name, value in make_reference.public_names():
        text, _, example = (inspect.getdoc(value) or "").partition("Example:")
        wanted = [parameter.name for parameter in make_reference.parameters(value) or ()]
        lacking += [f"{name}: {word}" for word in wanted if not re.search(rf"\b{word}[:`]", text)]
        lacking += [name] * (not text or not (example or isinstance(value, property)))
    assert lacking == []


def test_links_between_pages_lead_somewhere():
    links = [(page, target) for page in PAGES for target in re.findall(r"\]\(([\w./-]+)", page.read_text("utf-8"))]
    assert [target for page, target in links if not (page.parent / target).exists()] == []


@pytest.mark.slow
def test_the_demo_reaches_97_percent():
    output = python(ROOT / "examples/demo.py")
    assert float(re.search(r"held-out digits: (\d\.\d+)", output)[1]) >= 0.97
    assert len(list(Path("logs").glob("ep*.h5"))) == 20
    assert list(Path("logs").glob("loss_*/epoch_loss.png"))
