"""Steps a second against Model.fit and hand-written loops, on Fashion-MNIST with batches of 32.

python -m benchmarks.speed [--models dense mlp ...] [--rounds 5]

Each round runs one epoch of every contender in turn, on the same batches from the same start.
"""

import argparse
import statistics
import time

import tensorflow as tf

import tftrain
from benchmarks import models
from examples import fashion_data

BATCH, FIRST_EPOCH = 32, 200
# Steps of a timed epoch: enough that a call's fixed cost does not count, as in a real epoch.
STEPS = {"dense": 1800, "mlp": 600, "lstm": 200, "attention": 100, "convolutions": 100, "mobilenet": 40}


def seconds(action, *args):
    began = time.perf_counter()
    result = action(*args)
    return time.perf_counter() - began, result


def with_tftrain(model, source="arrays", classic=False):
    optimizer, loss, epochs = tf.keras.optimizers.Adam(), models.loss(), iter(range(10**6))
    trainer = None if classic else tftrain.Trainer(model, loss, optimizer, verbose=0)

    def epoch(x, y):
        data = x, y
        if source == "tf.data":
            data = tf.data.Dataset.from_tensor_slices(data).batch(BATCH).prefetch(2)
        elif source == "generator":
            data = ((x[start : start + BATCH], y[start : start + BATCH]) for start in range(0, len(x), BATCH))
        if trainer:
            return trainer.fit_one_epoch(data, shuffle=False)["loss"]
        given = loss, None, optimizer, next(epochs), None, None, data, None, 10**6
        return tftrain.fit_one_epoch(model, *given, save_dir=None, verbose=0)["loss"]

    return epoch


def with_fit(model, **tuning):
    model.compile("adam", models.loss(), **tuning)
    return lambda x, y: model.fit(x, y, BATCH, shuffle=False, verbose=0).history["loss"][0]


def step_of(model):
    optimizer, loss = tf.keras.optimizers.Adam(), models.loss()
    optimizer.build(model.trainable_weights)

    def step(x, y):
        with tf.GradientTape() as tape:
            value = loss(y, model(x, training=True))
        weights = model.trainable_weights
        optimizer.apply_gradients(zip(tape.gradient(value, weights), weights, strict=True))
        return value

    return step


def with_plain_loop(model):
    """As the scripts that fit_one_epoch replaces: a new trace each epoch, and the loss read each step."""
    step = step_of(model)

    def epoch(x, y):
        traced = tf.function(lambda x, y: step(x, y))
        return statistics.fmean(float(traced(x[i : i + BATCH], y[i : i + BATCH])) for i in range(0, len(x), BATCH))

    return epoch


def with_bare_loop(model, xla):
    """No guard, no logs, no data pipeline: one call runs 20 stacked batches, inside XLA where that is faster."""
    step = step_of(model)

    @tf.function(jit_compile=xla)
    def twenty(x, y):
        total = 0.0
        for index in tf.range(20):
            total += step(x[index], y[index])
        return total

    def epoch(x, y):
        x, y = x.reshape(-1, 20, BATCH, *x.shape[1:]), y.reshape(-1, 20, BATCH)
        return float(sum(twenty(*stacked) for stacked in zip(x, y, strict=True))) / (len(x) * 20)

    return epoch


def contenders(name):
    xla_suits = name not in ("convolutions", "mobilenet") or bool(tf.config.list_physical_devices("GPU"))
    found = {
        "fit": with_fit,
        "tftrain": with_tftrain,
        "fit, 20 steps a call": lambda model: with_fit(model, steps_per_execution=20, jit_compile=False),
        "fit, XLA": lambda model: with_fit(model, jit_compile=True),
        "fit, XLA, 20 steps a call": lambda model: with_fit(model, steps_per_execution=20, jit_compile=True),
        "plain loop": with_plain_loop,
        "bare loop": lambda model: with_bare_loop(model, xla_suits),
    }
    if name == "mobilenet" and not xla_suits:  # On a CPU, XLA makes it four times slower, and compiles for minutes.
        del found["fit, XLA"], found["fit, XLA, 20 steps a call"]
    if name == "mlp":
        found["classic, tf.data"] = lambda model: with_tftrain(model, "tf.data", classic=True)
        found["classic, generator"] = lambda model: with_tftrain(model, "generator", classic=True)
    return {label: make(models.build(name)) for label, make in found.items()}


def measure(name, images, labels, rounds):
    x, y = models.MODELS[name][1](images[: max(STEPS[name], FIRST_EPOCH) * BATCH]), labels
    racers = contenders(name)
    first = {label: seconds(run, x[: FIRST_EPOCH * BATCH], y[: FIRST_EPOCH * BATCH]) for label, run in racers.items()}
    losses = [loss for _, loss in first.values()]
    # BatchNorm on 1x1 maps amplifies rounding, so MobileNet's runs drift apart.
    assert max(losses) / min(losses) < (1.1 if name == "mobilenet" else 1.02), f"The losses differ: {first}"
    times = {label: [] for label in racers}
    for _ in range(rounds):
        for label, run in racers.items():
            times[label].append(seconds(run, x[: STEPS[name] * BATCH], y[: STEPS[name] * BATCH])[0])
    pace = {label: statistics.median(taken) / STEPS[name] * 1e3 for label, taken in times.items()}
    print(f"\n{name}: ms a step | seconds of a first epoch of {FIRST_EPOCH} steps | its loss")
    for label in racers:
        print(f"  {label:27}{pace[label]:8.2f}{first[label][0]:8.2f}{first[label][1]:9.4f}", flush=True)
    tuned = min(taken for label, taken in pace.items() if label.startswith("fit"))
    others = {"fit": pace["fit"], "best fit": tuned, "plain loop": pace["plain loop"], "bare loop": pace["bare loop"]}
    ratios = {label: taken / pace["tftrain"] for label, taken in others.items()}
    return {**ratios, "first epoch": first["fit"][0] / first["tftrain"][0]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=STEPS, default=list(STEPS))
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    (images, labels), _ = fashion_data.load()
    for warm_up in contenders("dense").values():  # So that no contender pays for TensorFlow's own start.
        warm_up(models.MODELS["dense"][1](images[:640]), labels[:640])
    ratios = {name: measure(name, images, labels, options.rounds) for name in options.models}
    columns = list(ratios[options.models[0]])
    ratios["geometric mean"] = {c: statistics.geometric_mean(row[c] for row in ratios.values()) for c in columns}
    print("\nHow many times faster tftrain is than:\n" + " " * 16 + "".join(f"{column:>13}" for column in columns))
    for name, row in ratios.items():
        print(f"{name:16}" + "".join(f"{row[column]:13.2f}" for column in columns))


if __name__ == "__main__":
    main()
