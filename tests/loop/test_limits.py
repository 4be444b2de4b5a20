"""Validation and stops that go by steps or by time."""

import numpy as np
import tensorflow as tf
from pytest import approx

import tftrain
from tests.helpers import SPARSE, TOY, column, in_batches, keras, net, samples, trainer, weight


def test_val_every_counts_the_runs_steps_and_feeds_the_best_weights():
    hooks = []
    watch = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: hooks.append("epoch"))
    watch.on_test_end = lambda logs: hooks.append("test")
    fit = trainer(run_dir="run", callbacks=[watch])
    history = fit.fit([TOY] * 3, (column(1), column(0.64)), epochs=2, val_every=2)
    assert hooks == ["test", "test", "epoch", "test", "test", "epoch"]
    assert history.validations == tftrain.History.read("run").validations
    assert history.validations["step"] == [2, 4, 6]
    assert history.validations["val_loss"] == approx([0, (0.64 - 0.8**4) ** 2, (0.64 - 0.8**6) ** 2], abs=1e-7)
    fit.restore("best")
    assert weight(fit.model) == approx(0.64)


def test_val_every_leaves_the_training_alone():
    def noisy(epoch):
        return ((x + np.random.randn(*x.shape), y) for x, y in in_batches(samples(), 8))

    def train(val_every):
        fit = trainer(net(), SPARSE, metrics=["accuracy"], seed=0)
        return fit.fit(noisy, noisy, epochs=2, val_every=val_every).history

    assert train(2) == train(None)


def test_max_steps_and_max_time_stop_cleanly_and_can_be_continued():
    endless = tf.data.Dataset.from_tensors(TOY).repeat()
    fit = trainer(run_dir="run")
    fit.fit(endless, max_steps=3)
    fit.restore("last")
    assert (fit.step, fit.epoch, weight(fit.model)) == (3, 0, approx(0.8**3))
    fit.fit(endless, max_time=0.3)
    assert trainer(run_dir="run").step == fit.step > 3
    assert trainer().fit(iter([TOY] * 2), max_steps=2).epoch == [0]
