import itertools

import numpy as np
import pytest
import tensorflow as tf

import tftrain
from tests.helpers import TOY, keras, sgd, toy, trainer, weight
from tftrain import Saving, Trainer, schedules

stock = keras.callbacks


def classic(model, **changes):
    given = {"net": model, "multiloss": "mse", "loss_history": None, "optimizer": sgd(), "epoch": 0, "epoch_step": 1}
    given |= {"epoch_step_val": 1, "gen": [TOY], "gen_val": [TOY], "Epoch": 2, "save_dir": None}
    tftrain.fit_one_epoch(**{**given, **changes})


def fit(model, train=TOY, val=None, call=None, **options):
    trainer(model, **options).fit(train, val, **{"epochs": 1, **(call or {})})


CASES = {
    "The order is model, loss, optimizer": lambda m: Trainer(m, sgd(), "mse"),
    "model must be a Keras model; got 'mse'": lambda m: Trainer("mse", m),
    "'mes' is not the name of a Keras loss": lambda m: Trainer(m, "mes"),
    "the class MeanSquaredError": lambda m: Trainer(m, keras.losses.MeanSquaredError),
    "not the name of a Keras optimizer": lambda m: Trainer(m, "mse", "adma"),
    "needs an optimizer": lambda m: Trainer(m, "mse").fit(TOY, epochs=1),
    "Pass a loss": lambda m: fit(m, loss=None),
    "'acuracy' is not the name": lambda m: fit(m, metrics=["acuracy"]),
    "Two logged values are named 'mae'": lambda m: fit(m, metrics=["mae", "mae"]),
    "loss has 2 entries": lambda m: fit(m, loss=["mse", "mae"]),
    "when to stop": lambda m: trainer(m).fit(TOY),
    "epochs must be a whole number of at least 1; got 0": lambda m: fit(m, call={"epochs": 0}),
    "batch_size must be a whole number of at least 1; got -1": lambda m: fit(m, call={"batch_size": -1}),
    "steps must be a whole number of at least 1; got 2.5": lambda m: fit(m, call={"steps": 2.5}),
    "max_time must be a finite number": lambda m: fit(m, call={"max_time": 0}),
    "val_every needs validation data": lambda m: fit(m, call={"val_every": 2}),
    "accumulate must be": lambda m: fit(m, accumulate=0),
    "reduction='sum'": lambda m: fit(m, loss=keras.losses.MeanSquaredError(reduction="sum"), accumulate=2),
    "on_nan must be one of": lambda m: fit(m, on_nan="ignore"),
    "jit must be one of": lambda m: fit(m, jit="xla"),
    r"lengths are \[4, 3\]": lambda m: fit(m, (TOY[0], TOY[1][:3])),
    "arrays of val must have one length": lambda m: fit(m, val=(TOY[0], TOY[1][:3])),
    "train must be a tuple of arrays": lambda m: fit(m, "data.csv"),
    "got only an object of type ndarray": lambda m: fit(m, TOY[0]),
    r"write fit\(\(x, y\)": lambda m: fit(m, *TOY),
    "got only an object of type dict. Pass unpack=": lambda m: fit(m, [{"x": TOY[0], "y": TOY[1]}]),
    r"needs .batch\(\)": lambda m: fit(m, tf.data.Dataset.from_tensor_slices(([1.0], [1.0]))),
    "train never ends, so pass steps": lambda m: fit(m, tf.data.Dataset.from_tensors(TOY).repeat()),
    "val never ends, so pass val_steps": lambda m: fit(m, val=itertools.cycle([TOY])),
    "needs the length of an epoch": lambda m: fit(m, iter([TOY]), schedule=schedules.per_step(lambda epoch: 0.1)),
    "at epoch 0 it gave nan": lambda m: fit(m, schedule=lambda epoch: float("nan")),
    "both set the rate": lambda m: fit(m, schedule=abs, callbacks=[stock.LearningRateScheduler(abs)]),
    "There is no validation data": lambda m: fit(m, callbacks=[stock.EarlyStopping()]),
    "Did you mean 'val_mae'": lambda m: fit(m, val=TOY, metrics=["mae"], saving=Saving(monitor="val_mse")),
    "should rise or fall": lambda m: fit(m, saving=Saving(monitor="score")),
    "run_dir= .* saves and resumes": lambda m: fit(m, callbacks=[stock.BackupAndRestore("backup")]),
    "A callback must be": lambda m: fit(m, callbacks=[stock.EarlyStopping]),
    "keep_states must be": lambda m: Saving(keep_states=0),
    "suffix must be one of": lambda m: Saving(suffix=".keras"),
    "tensorboard= writes into the run's folder": lambda m: fit(m, tensorboard=True),
    "freeze names 'dnese'": lambda m: fit(m, freeze={"dnese": 1}),
    "every layer is frozen": lambda m: fit(m, freeze={m: 1}),
    "local or mounted path": lambda m: fit(m, callbacks=[tftrain.LossHistory("s3://bucket/run")]),
    "got an object of type SGD. The order is net, multiloss": lambda m: classic(m, loss_history=sgd()),
    "epoch_step must be a whole number; got an object of type list": lambda m: classic(m, epoch_step=[TOY]),
    "epoch_step must be a whole number of at least 1; got 0": lambda m: classic(m, epoch_step=0),
    "must be below Epoch": lambda m: classic(m, epoch=2),
    "gen_val has 1 batches, fewer than epoch_step_val=3": lambda m: classic(m, epoch_step_val=3),
    "Did you mean 'metrics'": lambda m: classic(m, metric=["mae"]),
    "save_dir, not run_dir": lambda m: classic(m, run_dir="run"),
}


@pytest.mark.parametrize("message", CASES)
def test_it_is_refused_before_the_first_step(message):
    model = toy()
    with pytest.raises((TypeError, ValueError), match=message):
        CASES[message](model)
    assert weight(model) == 1


def test_paths_in_any_script_and_numpy_counts(tmp_path):
    folder = tmp_path / "новая папка" / "実験 [1]"
    for epochs in (np.int32(1), 2.0):
        trainer(run_dir=folder, saving=Saving(keep_last=np.int64(1))).fit(TOY, epochs=epochs, steps=np.uint8(1))
    assert [path.name for path in folder.glob("ep*")] == ["ep002-loss0.640.h5"]
