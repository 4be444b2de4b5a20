"""Training scripts that are drawn from a seed, for the benchmark of stops."""

import functools
import operator
import random
import time
from typing import NamedTuple

import numpy as np
import tensorflow as tf

import tftrain

keras = tf.keras
On = keras.callbacks.LambdaCallback
STEPS, BATCH, ENDS = 10, 16, (14, 28, 42)  # The epochs at which the calls or phases end.
FORMS = "one call", "three calls", "three trainers", "by hand", "classic", "classic, one optimizer", "tftrain.fit"
DATA = "arrays", "list", "tf.data", "endless tf.data", "generator", "PyDataset", "workers", "function", "own state"
CHANGES = "unfreeze", "variable", "shrink", "dropout", "plateau", "best", "slow end", "LossHistory"
OPTIONS = "accumulate", "schedule", "ema", "val_every", "frozen_once", "freeze"
OPTIONS += "rate_factors", "by_update", "two sets", "scores", "class_weight"


class Script(NamedTuple):
    form: str
    data: str
    features: tuple[str, ...]

    @classmethod
    def drawn(cls, number):
        """Any 63 in a row have each form with each kind of data."""
        dice = random.Random(number)
        features = [name for name in (*CHANGES, *OPTIONS) if dice.random() < 0.4] + ["xla"] * (dice.random() < 0.1)
        return cls(FORMS[number % len(FORMS)], DATA[number % len(DATA)], tuple(features))


class Augmented(keras.utils.Sequence):
    def __init__(self, x, y, workers=1):
        super().__init__()
        self.x, self.y, self.order = x, y, np.arange(len(x))
        self.workers, self.use_multiprocessing = workers, workers > 1

    def __len__(self):
        return STEPS

    def __getitem__(self, index):
        rows = self.order[index * BATCH : (index + 1) * BATCH]
        return self.x[rows] + np.random.normal(0, 0.1, (BATCH, 20)), self.y[rows]

    def on_epoch_end(self):
        np.random.shuffle(self.order)


class Sampler:
    def __init__(self, x, y):
        self.x, self.y, self.random = x, y, np.random.default_rng(0)

    def __iter__(self):
        return self

    def __next__(self):
        rows = self.random.integers(0, len(self.x), BATCH)
        return self.x[rows], self.y[rows]

    def get_state(self):
        return self.random.bit_generator.state

    def set_state(self, state):
        self.random.bit_generator.state = state


def arrays():
    keras.utils.set_random_seed(0)
    x = np.random.randn(STEPS * BATCH + 32, 20).astype("float32")
    y = (x[:, :4] + np.random.randn(len(x), 4)).argmax(axis=1)
    return (x[:-32], y[:-32]), (x[-32:], y[-32:])


def network():
    layers = keras.layers
    hidden = [layers.Dense(32, name="base"), layers.Dense(16, "relu", name="middle"), layers.BatchNormalization()]
    return keras.Sequential([keras.Input((20,)), *hidden, layers.Dropout(0.3), layers.Dense(4, "softmax")])


def training_data(kind, x, y):
    def draws():
        while True:
            rows = np.random.randint(0, len(x), BATCH)
            yield x[rows], y[rows]

    slices = tf.data.Dataset.from_tensor_slices((x, y))
    return {
        "arrays": lambda: (x, y),
        "list": lambda: list(slices.batch(BATCH).as_numpy_iterator()),
        "tf.data": lambda: slices.shuffle(999).batch(BATCH).prefetch(2),
        "endless tf.data": lambda: slices.shuffle(50).batch(BATCH + 2).repeat().prefetch(2),
        "generator": lambda: tf.data.Dataset.from_generator(draws, (tf.float32, tf.int64)).prefetch(2),
        "PyDataset": lambda: Augmented(x, y),
        "workers": lambda: Augmented(x, y, workers=2),
        "function": lambda: draws,
        "own state": lambda: Sampler(x, y),
    }[kind]()


def callbacks(script, model, factor, side_folder):
    def shrink():
        model.layers[-1].kernel.assign(model.layers[-1].kernel * 0.9)

    def at(epoch, owner, name, value):
        return On(on_epoch_end=lambda now, _: now == epoch and setattr(owner, name, value))

    makers = {
        "unfreeze": lambda: at(5, model.get_layer("middle"), "trainable", True),
        "variable": lambda: On(on_epoch_begin=lambda *_: factor.assign(factor * 0.98)),
        "shrink": lambda: On(on_epoch_begin=lambda *_: shrink(), on_train_begin=lambda _: shrink()),
        "dropout": lambda: at(19, model.layers[-2], "rate", 0.1),
        "plateau": lambda: keras.callbacks.ReduceLROnPlateau(factor=0.8, patience=3),
        "best": lambda: keras.callbacks.EarlyStopping(patience=99, restore_best_weights=True),
        "slow end": lambda: On(on_train_end=lambda _: time.sleep(0.1)),
        "LossHistory": lambda: tftrain.LossHistory(side_folder),
    }
    return [make() for name, make in makers.items() if name in script.features]


def run(script, folder, side_folder, watcher):
    """Returns the trained model. `watcher` is one more callback."""
    (x, y), val = arrays()
    data, model, has = training_data(script.data, x, y), network(), script.features.__contains__
    factor = tf.Variable(1.0, trainable=False)
    model.get_layer("base").trainable, model.get_layer("middle").trainable = False, not has("unfreeze")
    schedules = [tftrain.schedules.exponential(0.004, 0.97)] * has("schedule")
    if has("schedule") and has("by_update"):
        schedules.append(tftrain.schedules.by_update(tftrain.schedules.warmup(50)))
    val = {"all": val, "half": (val[0][::2], val[1][::2])} if has("two sets") else val
    options = {
        "rate_factors": {"base": 0.3} if has("rate_factors") else None,
        "scores": {"margin": lambda _, prediction: prediction.max(axis=1).mean()} if has("scores") else None,
        "metrics": ["accuracy"],
        "callbacks": [*callbacks(script, model, factor, side_folder), watcher],
        "saving": tftrain.Saving(every_steps=7, keep_last=2, keep_best=1, frozen_once=has("frozen_once")),
        "accumulate": 3 if has("accumulate") else 1,
        "schedule": functools.reduce(operator.mul, schedules) if schedules else None,
        "freeze": {"batch_normalization": 3} if has("freeze") else None,
        "jit": "auto" if has("xla") else False,
        "verbose": 0,
    }
    call = {"batch_size": BATCH, "val_every": 8 if has("val_every") else None}
    call["class_weight"] = {0: 2.0} if has("class_weight") else None

    def loss(y, prediction):
        return factor * keras.losses.sparse_categorical_crossentropy(y, prediction)

    def adam(rate=0.004):
        return keras.optimizers.Adam(rate, use_ema=has("ema"), ema_momentum=0.9)

    optimizer = adam()
    if script.form.startswith("classic"):
        start = tftrain.resume(model, folder)
        for number, (first, last) in enumerate(zip((0, *ENDS), ENDS, strict=False)):
            model.get_layer("base").trainable = number == 1
            if script.form == "classic":
                optimizer = adam(0.004 / (number + 1))
            elif number and not has("schedule"):
                optimizer.learning_rate = 0.004 / (number + 1)
            for epoch in range(max(start, first), last):
                given = optimizer, epoch, STEPS, None, data, val, last
                tftrain.fit_one_epoch(model, loss, None, *given, save_dir=folder, **call, **options)
            time.sleep(0.05)
        return model
    if script.form == "tftrain.fit":
        call |= {"steps_per_epoch": STEPS - 3, "validation_data": val, "validation_freq": 2}  # Finite data goes on.
        for number in range(len(ENDS)):
            model.get_layer("base").trainable = number == 1
            if number < 2:
                model.compile(adam(0.004 / (number + 1)), loss)
            given = data if script.data == "arrays" else [(lambda: data) if script.data == "list" else data]
            tftrain.fit(model, *given, epochs=ENDS[0], run_dir=folder, **call, **options)
            time.sleep(0.05)
        return model
    trainer = tftrain.Trainer(model, loss, optimizer, run_dir=folder, **options)
    if script.form == "by hand":
        for _ in range(trainer.epoch, ENDS[-1]):
            trainer.fit_one_epoch(data, val, steps=STEPS, **call)
    for number, last in enumerate(ENDS if "three" in script.form else ENDS[-1:]):
        if number:
            trainer.restore("best")
            model.get_layer("base").trainable = number == 1
            optimizer.learning_rate = 0.002 / number
            time.sleep(0.05)
            if script.form == "three trainers":
                trainer = tftrain.Trainer(model, loss, optimizer, run_dir=folder, **options)
        trainer.fit(data, val, epochs=last, steps=STEPS, **call)
    return model


def run_keras(folder, watcher):
    """The nearest script that `Model.fit` allows."""
    (x, y), val = arrays()
    model, stock = network(), keras.callbacks
    model.compile(keras.optimizers.Adam(0.004), "sparse_categorical_crossentropy", metrics=["accuracy"])
    backup = stock.BackupAndRestore(str(folder / "state"), save_freq=7, double_checkpoint=True)
    best = stock.ModelCheckpoint(str(folder / "best.weights.h5"), save_weights_only=True, save_best_only=True)
    hooks = [stock.ReduceLROnPlateau(factor=0.8, patience=3), backup, best, watcher]
    model.fit(x, y, BATCH, epochs=ENDS[0], validation_data=val, callbacks=hooks, verbose=0)
    return model
