"""An MLP 256-128-100 on Fashion-MNIST with the classic loop. The data set's table lists 0.8833 for it."""

import fashion_data
import tensorflow as tf

from tftrain import LossHistory, Saving, Trainer, fit_one_epoch, resume, schedules

keras = tf.keras
SAVE_DIR, EPOCHS = "runs/fashion_mlp", 15


def build():
    hidden = [keras.layers.Dense(units, activation="relu") for units in (256, 128, 100)]
    return keras.Sequential([keras.Input((28, 28)), keras.layers.Flatten(), *hidden, keras.layers.Dense(10)])


keras.utils.set_random_seed(0)
(x, y), test = fashion_data.load()
train, val = (x[:55000], y[:55000]), (x[55000:], y[55000:])
net, loss = build(), keras.losses.SparseCategoricalCrossentropy(from_logits=True)
optimizer, loss_history = keras.optimizers.Adam(), LossHistory(SAVE_DIR)
options = {"metrics": ["accuracy"], "schedule": schedules.cosine(0.001, EPOCHS), "saving": Saving(keep_last=1)}

for epoch in range(resume(net, SAVE_DIR), EPOCHS):
    fit_one_epoch(
        net, loss, loss_history, optimizer, epoch, None, None, train, val, EPOCHS, save_dir=SAVE_DIR, **options
    )

reloaded = build()
reloaded.load_weights(f"{SAVE_DIR}/last_epoch_weights.h5")
for name, model in (("trained", net), ("reloaded", reloaded)):
    print(f"Test accuracy, {name}: {Trainer(model, loss, metrics=['accuracy']).evaluate(test)['accuracy']:.4f}")
