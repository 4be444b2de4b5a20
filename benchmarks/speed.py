"""Steps a second against Model.fit and hand-written loops, on Fashion-MNIST with batches of 32.

python -m benchmarks.speed [--models dense mlp ...] [--rounds 5] [--no-jax]

Each round runs one epoch of every contender in turn, on the same batches from the same start. The table at the end
is Markdown, and names the device. If yours is a GPU, please send it to us.
"""

import argparse
import contextlib
import functools
import os
import platform
import re
import statistics
import time

import tensorflow as tf

import tftrain
from benchmarks import models, on_jax
from examples import fashion_data
from tftrain import compat

BATCH, FIRST_EPOCH, WARM_UP = 32, 200, 20
# Steps of a timed epoch: enough that a call's fixed cost does not count, as in a real epoch.
STEPS = {"resnet": 40, "unet": 40, "transformer": 60, "text_lstm": 140, "recommender": 140, "mobilenet": 40}
STEPS |= {"dense": 1800, "mlp": 600, "lstm": 200, "attention": 100, "convolutions": 100}
CONVOLVING = "resnet", "unet", "mobilenet", "convolutions"
# MobileNet's BatchNorm on 1x1 maps amplifies rounding. On TensorFlow, `fit` squares an embedding's repeated rows apart.
DRIFTING = "mobilenet", "transformer", "text_lstm", "recommender"
HEADLINE = "fit", "tftrain"
# The ratios of the table, each against the fastest of these contenders.
COLUMNS = {
    "Default `fit`": "fit$",
    "Tuned `fit`": "fit",
    "`fit` on JAX": "JAX",
    "Plain loop": "plain",
    "Bare loop": "bare",
}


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


def with_fit(model, fit=tf.keras.Model.fit, **tuning):
    model.compile("adam", models.loss(), **tuning)
    return lambda x, y: fit(model, x, y, BATCH, shuffle=False, verbose=0).history["loss"][0]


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
    xla_suits = name not in CONVOLVING or bool(tf.config.list_physical_devices("GPU"))
    found = {
        "fit": with_fit,
        "tftrain": with_tftrain,
        "fit, 20 steps a call": lambda model: with_fit(model, steps_per_execution=20, jit_compile=False),
        "fit, XLA": lambda model: with_fit(model, jit_compile=True),
        "fit, XLA, 20 steps a call": lambda model: with_fit(model, steps_per_execution=20, jit_compile=True),
    }
    if not xla_suits:  # On a CPU, convolutions within XLA's loop take many times as long.
        del found["fit, XLA, 20 steps a call"]
    if name == "mobilenet" and not xla_suits:  # XLA makes it four times slower, and compiles for minutes.
        del found["fit, XLA"]
    if name not in models.REALISTIC:
        found |= {"plain loop": with_plain_loop, "bare loop": lambda model: with_bare_loop(model, xla_suits)}
    if name in ("mlp", "text_lstm"):  # Each round is a further call.
        found["tftrain.fit"] = lambda model: with_fit(model, tftrain.fit)
    if name == "mlp":
        found["classic, tf.data"] = lambda model: with_tftrain(model, "tf.data", classic=True)
        found["classic, generator"] = lambda model: with_tftrain(model, "generator", classic=True)
    return {label: functools.partial(seconds, make(models.build(name))) for label, make in found.items()}


def measure(name, images, labels, rounds, with_jax):
    """The first epoch, with its set-up, is timed for the two headline contenders. The others need only warm up."""
    data = models.data(name, *(part[: max(STEPS[name], FIRST_EPOCH) * BATCH] for part in (images, labels)))

    def epoch(label, steps):
        return racers[label](*(part[: steps * BATCH] for part in data))

    with contextlib.ExitStack() as processes:
        racers = contenders(name)
        if with_jax:
            racers["JAX"] = processes.enter_context(on_jax.contender(name, models.build(name).get_weights(), BATCH))
        first = {label: epoch(label, FIRST_EPOCH if label in HEADLINE else WARM_UP) for label in racers}
        for is_headline in (True, False):
            losses = [loss for label, (_, loss) in first.items() if (label in HEADLINE) == is_headline]
            assert max(losses) / min(losses) < (1.1 if name in DRIFTING else 1.02), f"The losses differ: {first}"
        times = [{label: epoch(label, STEPS[name])[0] for label in racers} for _ in range(rounds)]
    pace = {label: statistics.median(row[label] for row in times) / STEPS[name] * 1e3 for label in racers}
    print(f"\n{name}: ms a step, and the seconds of a first epoch of {FIRST_EPOCH} steps")
    for label in racers:
        print(f"  {label:27}{pace[label]:8.2f}", f"{first[label][0]:8.2f}" * (label in HEADLINE), flush=True)
    rivals = {title: [ms for label, ms in pace.items() if re.match(which, label)] for title, which in COLUMNS.items()}
    ratios = {title: min(paces) / pace["tftrain"] for title, paces in rivals.items() if paces}
    return {"ms a step": pace["tftrain"], **ratios, "First epoch": first["fit"][0] / first["tftrain"][0]}


def machine():
    details = map(tf.config.experimental.get_device_details, tf.config.list_physical_devices("GPU"))
    device = ", ".join(gpu.get("device_name", "GPU") for gpu in details) or "no GPU"
    versions = f"TensorFlow {tf.__version__}, Keras {compat.KERAS_VERSION}, tftrain {tftrain.__version__}"
    return f"Device: {device}; {os.cpu_count()} cores of {platform.machine()}, {platform.system()}. {versions}."


def table(rows):
    columns = ["ms a step", *COLUMNS, "First epoch"]
    for title, names in (("Realistic six", models.REALISTIC), ("Small five and MobileNetV2", models.SMALL)):
        if set(names) <= set(rows):
            whole = [column for column in columns[1:] if all(column in rows[name] for name in names)]
            means = {column: statistics.geometric_mean(rows[name][column] for name in names) for column in whole}
            rows = {**rows, f"**{title}, geometric mean**": means}
    lines = [["Model", *columns], ["---"] * (1 + len(columns))]
    lines += [[name, *(f"{row[c]:.2f}" if c in row else "" for c in columns)] for name, row in rows.items()]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=STEPS, default=list(STEPS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--no-jax", action="store_true", help="leave out Keras on JAX, even if that is installed")
    options = parser.parse_args()
    tftrain.enable_memory_growth()  # JAX needs some of the GPU too.
    (images, labels), _ = fashion_data.load()
    for warm_up in contenders("dense").values():  # So that no contender pays for TensorFlow's own start.
        warm_up(*models.data("dense", images[:640], labels[:640]))
    with_jax = on_jax.IS_INSTALLED and not options.no_jax
    rows = {name: measure(name, images, labels, options.rounds, with_jax) for name in options.models}
    print(f"\n{machine()}\nAfter its own time, each figure says how many times as fast tftrain is.\n\n{table(rows)}")


if __name__ == "__main__":
    main()
