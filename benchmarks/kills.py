"""Kills training runs at random moments, reruns them, and compares the end with an uninterrupted run's.

python -m benchmarks.kills [--kills 120] [--keras-runs 12]
"""

import argparse
import itertools
import multiprocessing
import random
import sys
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np
import tensorflow as tf

import tftrain
from tftrain.storage import atomic, state_file

keras = tf.keras
EPOCHS = 25
LOSS = "sparse_categorical_crossentropy"
CASES = list(itertools.product(("Trainer", "classic"), ("arrays", "tf.data", "PyDataset")))


class Augmented(keras.utils.Sequence):
    def __init__(self, x, y):
        super().__init__()
        self.x, self.y, self.order = x, y, np.arange(len(x))

    def __len__(self):
        return len(self.x) // 32

    def __getitem__(self, index):
        rows = self.order[index * 32 : (index + 1) * 32]
        return self.x[rows] + np.random.normal(0, 0.1, (32, 20)), self.y[rows]

    def on_epoch_end(self):
        np.random.shuffle(self.order)


def train(form, kind, folder):
    keras.utils.set_random_seed(0)
    x = np.random.randn(840, 20).astype("float32")
    y = (x[:, :4] + np.random.randn(840, 4)).argmax(axis=1)
    data, val = (x[:640], y[:640]), (x[640:], y[640:])
    if kind == "tf.data":
        data = tf.data.Dataset.from_tensor_slices(data).shuffle(640).batch(32).prefetch(2)
    elif kind == "PyDataset":
        data = Augmented(*data)
    layers = [keras.layers.Dense(64, "relu"), keras.layers.BatchNormalization(), keras.layers.Dropout(0.3)]
    model = keras.Sequential([keras.Input((20,)), *layers, keras.layers.Dense(4, "softmax")])
    optimizer, schedule = keras.optimizers.Adam(0.004), tftrain.schedules.exponential(0.004, 0.97)
    callbacks = [
        keras.callbacks.ReduceLROnPlateau(factor=0.7, patience=2),
        keras.callbacks.EarlyStopping(patience=9, restore_best_weights=True),
    ]
    saving = tftrain.Saving(every_steps=7, keep_last=2, keep_best=1)
    options = {"metrics": ["accuracy"], "schedule": schedule, "callbacks": callbacks, "saving": saving, "verbose": 0}
    if form == "Trainer":
        tftrain.Trainer(model, LOSS, optimizer, run_dir=folder, **options).fit(data, val, epochs=EPOCHS)
    elif form == "classic":
        for epoch in range(tftrain.resume(model, folder), EPOCHS):
            arguments = optimizer, epoch, None, None, data, val, EPOCHS
            tftrain.fit_one_epoch(model, LOSS, None, *arguments, save_dir=folder, **options)
            if model.stop_training:
                break
    else:
        callbacks.append(keras.callbacks.BackupAndRestore(str(folder / "state"), save_freq=7))
        callbacks.append(keras.callbacks.ModelCheckpoint(str(folder / "best.weights.h5"), save_weights_only=True))
        model.compile(optimizer, LOSS, metrics=["accuracy"])
        model.fit(*data, validation_data=val, epochs=EPOCHS, callbacks=callbacks, verbose=0)
    atomic.write(folder / "outcome", b"".join(weight.tobytes() for weight in model.get_weights()))


def run_in_child(form, kind, folder):
    if form == "Model.fit":
        sys.stderr = open(folder.parent / "errors.txt", "a")  # noqa: SIM115
    train(form, kind, folder)


def saved_states(folder):
    try:
        return {
            (path.name, path.stat().st_mtime_ns)
            for path in folder.glob("state/*.*")
            if path.suffix in (".state", ".h5")
        }
    except FileNotFoundError:
        return None


def broken_files(folder):
    readers = {".h5": lambda path: h5py.File(path).close(), ".state": state_file.read, ".csv": tftrain.History.read}
    broken = 0
    for path in folder.rglob("*"):
        try:
            if not path.name.startswith(atomic.TEMPORARY_PREFIX):
                readers.get(path.suffix, bool)(path)
        except (OSError, tftrain.CheckpointError):
            broken += 1
    return broken


def run_to_the_end(context, case, folder, kills, dice, tally):
    """Returns the final weights and history, or None if the run could not restart."""
    while True:
        before = saved_states(folder)
        child = context.Process(target=run_in_child, args=(*case, folder))
        child.start()
        try:
            if kills and dice.random() < 0.15:  # While it starts, restores or compiles.
                child.join(dice.uniform(0, 1.5))
            elif kills:  # While it trains and writes.
                while child.is_alive() and saved_states(folder) == before:
                    time.sleep(0.002)
                child.join(dice.uniform(0, 0.15))
            else:
                child.join(120)
        finally:
            killed = child.is_alive()
            child.kill()
            child.join()
        if not killed or not kills:
            files = [folder / "outcome", *folder.glob("history.csv"), *folder.glob("*_epoch_weights.h5")]
            named = sorted(path.name for path in folder.glob("ep*.h5"))
            return None if child.exitcode else (named, [path.read_bytes() for path in sorted(files)])
        kills -= 1
        tally["kills"] += 1
        tally["during a write"] += any(folder.rglob(atomic.TEMPORARY_PREFIX + "*"))
        tally["broken files"] += broken_files(folder)


def measure(cases, root, kills_a_run, enough):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tensorflow", "tftrain.classic"])
    names = ("runs", "kills", "during a write", "bit-identical", "could not restart", "broken files")
    tally, dice, expected = dict.fromkeys(names, 0), random.Random(0), {}
    for number, case in enumerate(itertools.cycle(cases)):
        if enough(tally) and len(expected) == len(cases):
            return tally
        if case not in expected:
            expected[case] = run_to_the_end(context, case, root / f"straight{number}", 0, dice, tally)
            assert expected[case], f"The uninterrupted run of {case} failed."
        outcome = run_to_the_end(context, case, root / f"killed{number}", kills_a_run, dice, tally)
        tally["runs"] += 1
        tally["bit-identical"] += outcome == expected[case]
        tally["could not restart"] += outcome is None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=120)
    parser.add_argument("--keras-runs", type=int, default=12, help="runs of Model.fit, each killed twice")
    parser.add_argument("--short", action="store_true", help="two of the six cases, two kills each")
    options = parser.parse_args()
    cases, kills_a_run = (CASES[2:4], 2) if options.short else (CASES, 10)
    with tempfile.TemporaryDirectory() as root:
        ours = measure(cases, Path(root), kills_a_run, lambda tally: options.short or tally["kills"] >= options.kills)
    print("tftrain:", ours, flush=True)
    if options.keras_runs and not options.short:
        with tempfile.TemporaryDirectory() as root:
            theirs = measure(
                [("Model.fit", "arrays")], Path(root), 2, lambda tally: tally["runs"] >= options.keras_runs
            )
        del theirs["during a write"]
        print("Model.fit with BackupAndRestore:", theirs)
    return ours["bit-identical"] != ours["runs"] or ours["broken files"] > 0


if __name__ == "__main__":
    sys.exit(main())
