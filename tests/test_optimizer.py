import math

import numpy as np
import pytest
import tensorflow as tf
from pytest import approx

from tests.helpers import *
from tftrain import schedules

pytestmark = pytest.mark.core


def two_layers():
    return keras.Sequential([keras.Input((1,)), toy(), toy()])


def plateau(**options):
    """It halves the rate after every epoch but the first."""
    return keras.callbacks.ReduceLROnPlateau("loss", factor=0.5, patience=1, min_delta=1e9, **options)


def test_schedule_values():
    decay = schedules.exponential(0.01, 0.98) * schedules.piecewise({0: 1, 31: 0.4})
    assert [decay(30), decay(31)] == approx([0.01 * 0.98**30, 0.01 * 0.98**31 / 2.5])
    assert [schedules.exponential(0.001, 0.9, every=10)(e) for e in (9, 10, 20)] == approx([0.001, 0.0009, 0.00081])
    assert [schedules.cosine(1, 10, 0.2)(e) for e in (0, 5, 10, 99)] == approx([1, 0.6, 0.2, 0.2])
    assert [(2 * schedules.warmup(4, start=0))(e) for e in (0, 1, 4, 9)] == approx([0, 0.5, 2, 2])
    assert [schedules.one_cycle(1, 10)(e) for e in (0, 1.5, 3, 10)] == approx([0.04, 0.52, 1, 1e-4])
    assert (schedules.per_step(lambda epoch: epoch) * schedules.constant(3)).every_step


@pytest.mark.parametrize(
    "make",
    [
        lambda: schedules.piecewise({5: 1}),
        lambda: schedules.cosine(0.1, 0),
        lambda: schedules.exponential(-1, 0.9),
        lambda: schedules.one_cycle(0.1, 10, peak=1),
        lambda: schedules.warmup(math.nan),
    ],
)
def test_a_bad_schedule_is_refused(make):
    with pytest.raises(ValueError, match="got"):
        make()


def test_the_rate_goes_by_epoch_and_is_logged_as_used():
    fit = trainer(schedule=schedules.exponential(0.1, 0.5, every=2))
    assert fit.fit([TOY] * 2, epochs=3).history["learning_rate"] == approx([0.1, 0.1, 0.05])
    assert weight(fit.model) == approx(0.8**4 * 0.9**2)


@pytest.mark.parametrize("jit", [False, "auto"])
def test_a_schedule_by_step(jit):
    fit = trainer(schedule=schedules.per_step(lambda epoch: 0.1 + epoch / 10), jit=jit)
    assert fit.fit([TOY] * 2, epochs=2).history["learning_rate"] == approx([0.15, 0.25])
    assert weight(fit.model) == approx(0.8 * 0.7 * 0.6 * 0.5)


@pytest.mark.parametrize("by_step", [False, True])
def test_a_schedule_and_a_plateau_compose(by_step):
    schedule = schedules.exponential(0.1, 0.9)
    fit = trainer(schedule=schedules.per_step(schedule) if by_step else schedule, callbacks=[plateau()])
    assert fit.fit(TOY, epochs=4).history["learning_rate"] == approx([0.1, 0.09, 0.081 / 2, 0.0729 / 4])


def test_without_a_schedule_a_write_stands():
    fit = trainer()
    fit.fit_one_epoch(TOY)
    fit.optimizer.learning_rate.assign(0.25)
    assert fit.fit_one_epoch(TOY)["learning_rate"] == 0.25


def test_a_keras_schedule_in_the_optimizer():
    def optimizer():
        return sgd(keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.5))

    assert trainer(optimizer=optimizer()).fit([TOY] * 2, epochs=2).history["learning_rate"] == approx([0.05, 0.0125])
    for options in ({"schedule": lambda epoch: 0.1}, {"callbacks": [plateau()]}):
        with pytest.raises(ValueError, match="cannot be set"):
            trainer(optimizer=optimizer(), **options)


def test_freezing_and_unfreezing_with_one_optimizer():
    model = two_layers()
    model.layers[0].trainable = False
    fit = trainer(model, optimizer=sgd(momentum=0.5))
    fit.fit_one_epoch(TOY)
    assert [weight(layer) for layer in model.layers] == approx([1, 0.8])
    model.layers[0].trainable = True
    fit.fit_one_epoch(TOY)
    assert [weight(layer) for layer in model.layers] == approx([1 - 0.128, 0.8 - 0.1 - 0.16])


def test_a_late_layers_first_adam_step_has_the_normal_size():
    model = two_layers()
    fit = trainer(model, optimizer=keras.optimizers.Adam(1e-4), freeze={model.layers[0]: 1})
    fit.fit_one_epoch([TOY] * 500)
    assert weight(model.layers[0]) == 1
    fit.fit_one_epoch(TOY)
    assert 1 - weight(model.layers[0]) == approx(1e-4, rel=0.01)


def test_freeze_keeps_frozen_batchnorm_frozen_and_the_batch_size_may_change():
    backbone = net(dropout=0)
    backbone.layers[1].trainable = False
    model = keras.Sequential([keras.Input((4,)), backbone, layers.Dense(3, "softmax")])
    norm, first = backbone.layers[1].get_weights(), backbone.layers[0].get_weights()
    trainer(model, SPARSE, freeze={backbone.name: 1}).fit(samples(), epochs=1)
    assert same_bits(backbone.layers[0], first)
    fit = trainer(model, SPARSE, freeze={backbone.name: 1})  # As when a notebook's cell runs again.
    fit.fit(samples(), epochs=2, batch_size={0: 20, 1: 10})
    assert fit.step == 2 + 4
    assert same_bits(backbone.layers[1], norm)
    assert not same_bits(backbone.layers[0], first)


@pytest.mark.parametrize("jit", [False, "auto"])
def test_loss_scale_optimizer(jit):
    fit = trainer(optimizer=keras.mixed_precision.LossScaleOptimizer(sgd()), jit=jit)
    assert fit.fit_one_epoch(TOY)["loss"] == 1
    assert weight(fit.model) == approx(0.8)


def test_mixed_float16_gets_loss_scaling_and_an_overflow_is_no_fault():
    # Unscaled, the gradient 2e-8 is 0 in float16.
    fit = trainer(toy(dtype="mixed_float16"), lambda y, p: 1e-8 * tf.square(p), sgd(1e7))
    fit.fit_one_epoch(TOY)
    assert weight(fit.model) == approx(0.8, abs=0.01)
    # Scaled by 2**15, the gradient 2 overflows once.
    fit = trainer(toy(dtype="mixed_float16"))
    assert fit.fit_one_epoch([TOY] * 2)["loss"] == 1
    assert weight(fit.model) == approx(0.8, abs=0.01)


def test_mixed_bfloat16():
    fit = trainer(toy(dtype="mixed_bfloat16"), run_dir="run")
    assert fit.fit_one_epoch(TOY)["loss"] == 1
    assert weight(fit.model) == approx(0.8, abs=0.01)


@pytest.mark.parametrize("jit", [False, "auto"])
def test_accumulation_weighs_batches_by_their_samples(jit):
    x, y = column(1, 1, 1, 1), column(1, 1, 1, 5)
    fit = trainer(toy(0.0), accumulate=2, jit=jit)
    fit.fit_one_epoch(in_batches((x, y), 3))
    assert weight(fit.model) == approx(0.4)


def embedder(mask_zero):
    keras.utils.set_random_seed(0)
    return keras.Sequential([keras.Input((3,)), layers.Embedding(4, 2, mask_zero=mask_zero), layers.Dense(1)])


@pytest.mark.parametrize(
    ("clipping", "mask_zero"), [({}, True), ({"clipnorm": 0.01}, False), ({"global_clipnorm": 0.01}, False)]
)
def test_accumulation_equals_large_batches_with_sparse_gradients_and_a_short_last_group(clipping, mask_zero):
    random = np.random.RandomState(0)
    data = random.randint(0, 4, (22, 3)), random.randn(22, 3, 1)
    small, large = embedder(mask_zero), embedder(mask_zero)
    for model, size, accumulate in ((small, 3, 3), (large, 9, 1)):
        fit = trainer(model, optimizer=keras.optimizers.Adam(0.05, **clipping), accumulate=accumulate)
        fit.fit(iter(in_batches(data, size)), epochs=1)
    assert_close(small, large)
    assert not same_bits(small, embedder(mask_zero))


def test_clipping_adds_up_repeated_rows_first():
    model = keras.Sequential([keras.Input((4,)), layers.Embedding(1, 1, "zeros")])
    trainer(model, lambda y, p: tf.reduce_sum(p), sgd(1.0, clipnorm=1.0)).fit_one_epoch([(np.zeros((1, 4), int), [0])])
    assert weight(model) == approx(-1)


@new_optimizers
def test_ema_serves_validation_callbacks_and_files_but_not_training():
    reference, model, seen = toy(), toy(), []
    reference.compile(sgd(use_ema=True, ema_momentum=0.5), "mse")
    reference.fit(*TOY, epochs=3, verbose=0)
    watch = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: seen.append(weight(model)))
    fit = trainer(model, optimizer=sgd(use_ema=True, ema_momentum=0.5), callbacks=[watch], run_dir="run")
    fit.fit(TOY, TOY, epochs=2)
    history = fit.fit(TOY, TOY, epochs=3).history
    assert history["loss"] == approx([1, 0.8**2, 0.8**4])
    assert history["val_loss"] == approx(np.square(seen))
    assert seen[-1] == weight(model) == approx(weight(reference))
    reference.load_weights("run/last_epoch_weights.h5")
    assert same_bits(reference, model)
