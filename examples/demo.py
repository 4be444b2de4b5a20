"""A small convolutional net on scikit-learn's bundled digits, trained with the classic loop."""

import tensorflow as tf
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from tftrain import LossHistory, Trainer, fit_one_epoch, load_weights, resume, schedules

keras, layers = tf.keras, tf.keras.layers
SAVE_DIR, EPOCHS = "logs", 20

keras.utils.set_random_seed(0)
digits = load_digits()
x, x_test, y, y_test = train_test_split(digits.images[..., None] / 16, digits.target, test_size=0.2, random_state=0)
train, val = (x[200:], y[200:]), (x[:200], y[:200])

net = keras.Sequential(
    [
        keras.Input((8, 8, 1)),
        layers.Conv2D(32, 3, padding="same", activation="relu"),
        layers.Conv2D(32, 3, activation="relu"),
        layers.MaxPooling2D(),
        layers.Flatten(),
        layers.Dropout(0.3),
        layers.Dense(10),
    ]
)
loss, optimizer = keras.losses.SparseCategoricalCrossentropy(from_logits=True), keras.optimizers.Adam()
loss_history = LossHistory(SAVE_DIR)
options = {"save_dir": SAVE_DIR, "metrics": ["accuracy"], "schedule": schedules.cosine(0.005, EPOCHS)}

for epoch in range(resume(net, SAVE_DIR), EPOCHS):
    fit_one_epoch(net, loss, loss_history, optimizer, epoch, None, None, train, val, EPOCHS, **options)

load_weights(net, f"{SAVE_DIR}/best_epoch_weights.h5")
accuracy = Trainer(net, loss, metrics=["accuracy"]).evaluate((x_test, y_test))["accuracy"]
print(f"Accuracy on {len(y_test)} held-out digits: {accuracy:.4f}. The weights and the loss curve are in {SAVE_DIR}/.")
