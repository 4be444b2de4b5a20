"""Two convolutions on Fashion-MNIST; the data set's table lists 0.916.

The best epoch is chosen on a split of the training set. The script trains in a child process, kills that
after a minute, and trains on from what the child left.
"""

import contextlib
import subprocess
import sys

import fashion_data
import tensorflow as tf

from tftrain import Saving, Trainer, schedules

keras, layers = tf.keras, tf.keras.layers
EPOCHS = 10

if "--child" not in sys.argv:
    with contextlib.suppress(subprocess.TimeoutExpired):
        subprocess.run([sys.executable, __file__, "--child"], timeout=60)
    print("The child process has ended. Running again.")

keras.utils.set_random_seed(0)
(x, y), test = fashion_data.load()
model = keras.Sequential(
    [
        keras.Input((28, 28)),
        layers.Reshape((28, 28, 1)),
        layers.Conv2D(32, 3, padding="same", activation="relu"),
        layers.MaxPooling2D(),
        layers.Conv2D(64, 3, padding="same", activation="relu"),
        layers.MaxPooling2D(),
        layers.Flatten(),
        layers.Dropout(0.25),
        layers.Dense(128, activation="relu"),
        layers.Dropout(0.25),
        layers.Dense(10),
    ]
)
trainer = Trainer(
    model,
    keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    "adam",
    metrics=["accuracy"],
    schedule=schedules.per_step(schedules.one_cycle(0.004, EPOCHS)),
    run_dir="runs/fashion_cnn",
    saving=Saving(monitor="val_accuracy", keep_best=1, every_seconds=10),
)
history = trainer.fit((x[:55000], y[:55000]), (x[55000:], y[55000:]), epochs=EPOCHS, batch_size=128)
trainer.restore("best")
print(f"Test accuracy of epoch {history.best_epoch() + 1}: {trainer.evaluate(test)['accuracy']:.4f}")
history.plot("runs/fashion_cnn/history.png")
