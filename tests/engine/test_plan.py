import warnings

import numpy as np
import pytest
import tensorflow as tf
from pytest import approx

import tftrain
from tests.helpers import SPARSE, TOY, assert_close, keras, layers, net, same_bits, samples, toy, trainer, weight
from tftrain.engine import plan
from tftrain.loop import evaluation as passes

on_cpu = pytest.mark.skipif(bool(tf.config.list_physical_devices("GPU")), reason="the plans for a CPU")


def ending_in_one_value(shape, layer):
    keras.utils.set_random_seed(0)
    return keras.Sequential([keras.Input(shape), layer(), layers.Flatten(), layers.Dense(1)])


@pytest.mark.core
@on_cpu
@pytest.mark.parametrize(
    ("shape", "layer", "expected"),
    [
        ((4,), lambda: layers.Dense(3), "xla_loop"),
        ((4, 2), lambda: layers.GRU(3), "xla_loop"),
        ((4, 2), lambda: layers.Conv1D(2, 3), "graph: convolutions"),
        ((4, 4, 2), lambda: layers.DepthwiseConv2D(3), "graph: depthwise"),
        ((4,), lambda: layers.Embedding(3, 2), "graph: XLA hides embedding ids"),
    ],
)
def test_the_plan_follows_the_graph_and_gives_the_plain_graphs_result(shape, layer, expected):
    data = np.random.RandomState(0).randint(0, 3, (10, *shape)).astype("float32"), np.ones((10, 1))
    fits = [trainer(ending_in_one_value(shape, layer), jit=jit, seed=0) for jit in ("auto", False)]
    for fit in fits:
        fit.fit(data, epochs=2, batch_size=4)
    assert fits[0].plan.startswith(expected)
    assert_close(fits[0].model, fits[1].model)


def test_forced_xla_runs_a_convolution_before_a_recurrent_layer():
    data = np.random.RandomState(0).rand(10, 4, 2), np.ones((10, 1))

    def both():
        return keras.Sequential([layers.Conv1D(2, 2), layers.LSTM(3)])

    fits = [trainer(ending_in_one_value((4, 2), both), jit=jit, seed=0) for jit in (True, False)]
    for fit in fits:
        fit.fit(data, epochs=1, batch_size=4)
    assert fits[0].plan.startswith("xla_step")
    assert_close(fits[0].model, fits[1].model)


@pytest.mark.parametrize(
    "effect", [lambda p: tf.debugging.assert_less(p, 0.0), lambda p: tf.debugging.check_numerics(p / 0, "")]
)
def test_a_check_that_xla_would_drop_still_fires(effect):
    with pytest.raises(tf.errors.InvalidArgumentError):
        trainer(loss=lambda y, p: [effect(p), tf.square(p)][1], jit="auto").fit(TOY, epochs=1)


def test_falling_back_loses_no_step_and_is_remembered():
    def loss(y, prediction):
        return tf.square(prediction - tf.strings.to_number(tf.as_string(y)))

    def run(epochs):
        fit = trainer(loss=loss, jit="auto", run_dir="run")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            fit.fit([TOY] * 2, epochs=epochs)
        assert weight(fit.model) == approx(0.64**epochs)
        return sum("XLA could not compile" in str(warning.message) for warning in caught)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plan, "_NOT_IN_XLA", ())
        assert [run(2), run(3)] == [1, 0]


@pytest.mark.parametrize("mode", [plan.GRAPH, plan.XLA_LOOP, plan.XLA_STEP])
def test_how_steps_fall_into_calls_never_changes_the_result(mode, monkeypatch):
    """XLA_STEP is the plan for a GPU."""

    def run(seconds):
        monkeypatch.setattr(passes, "SECONDS_A_CALL", seconds)
        fit = trainer(net(), SPARSE, "adam", metrics=["accuracy"], seed=0, jit="auto", accumulate=2, on_nan="skip")
        return fit.model, fit.fit((x, y), epochs=2, batch_size=2).history

    monkeypatch.setattr(plan, "choose", lambda *_: (mode, ""))
    x, y = samples(300)
    x[7] = np.nan
    (one_model, one), (many_model, many) = run(0), run(100)
    assert one == many
    assert many["skipped_batches"] == [1, 1]
    assert same_bits(one_model, many_model)


@pytest.mark.gpu
@pytest.mark.parametrize("policy", ["float32", "mixed_float16", "mixed_bfloat16"])
def test_on_a_gpu(policy):
    fit = trainer(toy(dtype=policy), jit="auto")
    fit.fit([TOY] * 30, epochs=2)
    assert "GPU" in tftrain.compat.tf_variable(fit.model.weights[0]).device
    assert fit.plan.startswith("xla_step")
    assert weight(fit.model) == approx(0, abs=0.01)


@on_cpu
def test_memory_growth_is_harmless_without_a_gpu():
    tftrain.enable_memory_growth()
    assert trainer().fit_one_epoch(TOY)["loss"] == 1
