"""The Trainer's methods other than `fit`."""

from pathlib import Path

import numpy as np
from pytest import approx

from tests.helpers import SPARSE, net, samples, trainer
from tftrain import Saving, Trainer


def test_evaluation_alone():
    fit = trainer(net(), SPARSE, metrics=["top1"], run_dir="run", saving=Saving(monitor="val_top1"))
    history = fit.fit(samples(), samples(30, 1), epochs=3).history
    best = np.argmax(history["val_top1"])
    for source in ("run", "run/best_epoch_weights.h5", next(Path("run").glob(f"ep00{best + 1}*"))):
        alone = Trainer(net(seed=5), SPARSE, metrics=["top1", "top5"], verbose=0)
        alone.restore(source)
        expected = {"loss": history["val_loss"][best], "top1": history["val_top1"][best], "top5": 1}
        assert alone.evaluate(samples(30, 1)) == approx(expected)
