"""A pretrained ResNet-18 on Fashion-MNIST, beside the same net from scratch.

The backbone is frozen for an epoch, and then trains at a lower rate than the new head; its BatchNorm stays frozen. Both
nets are judged by macro F1 on clean images and on noisy ones. It needs keras-hub and scikit-learn, and downloads
timm/resnet18.a1_in1k.
"""

import argparse

import fashion_data
import keras
import keras_hub
import numpy as np
from sklearn.metrics import f1_score

import tftrain
from tftrain.schedules import by_update, cosine, warmup

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--images", type=int, default=4800, help="to train on; a fifth as many are validated on")
parser.add_argument("--only-pretrained", action="store_true")
options = parser.parse_args()
EPOCHS, BATCH = 3, 32

(x, y), (test_x, test_y) = fashion_data.load()
train = x[: options.images], y[: options.images]
clean = test_x[: options.images // 5], test_y[: options.images // 5]
noisy = np.clip(clean[0] + np.random.default_rng(0).normal(0, 0.1, clean[0].shape), 0, 1), clean[1]


def macro_f1(labels, logits):
    return f1_score(labels, logits.argmax(axis=1), average="macro")


def train_net(name, pretrained):
    keras.utils.set_random_seed(0)
    backbone = keras_hub.models.Backbone.from_preset("hf://timm/resnet18.a1_in1k", load_weights=pretrained)
    for layer in backbone.layers:
        if pretrained and isinstance(layer, keras.layers.BatchNormalization):
            layer.trainable = False  # Else it turns to each batch's statistics, which the head was not trained on.
    inputs = keras.Input((28, 28))
    gray = keras.layers.Resizing(64, 64)(keras.layers.Reshape((28, 28, 1))(inputs))
    image = keras.layers.Rescaling(1 / 0.226, -0.449 / 0.226)(keras.layers.Concatenate()([gray] * 3))  # As on ImageNet.
    model = keras.Model(inputs, keras.layers.Dense(10)(keras.layers.GlobalAveragePooling2D()(backbone(image))))

    updates = EPOCHS * options.images / BATCH
    trainer = tftrain.Trainer(
        model,
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        "adam",
        schedule=by_update(cosine(3e-3 if pretrained else 1e-3, updates) * warmup(updates / 20)),
        freeze={backbone: 1} if pretrained else None,
        rate_factors={backbone: 0.1} if pretrained else None,
        scores={"f1": macro_f1},
        saving=tftrain.Saving(monitor="val_clean_f1", keep_last=0),
        run_dir=f"runs/{name}",
        seed=0,
    )
    history = trainer.fit(train, {"clean": clean, "noisy": noisy}, epochs=EPOCHS, batch_size=BATCH)
    history.plot(f"runs/{name}/curves.png")
    f1 = {part: history.history[f"val_{part}_f1"][-1] for part in ("clean", "noisy")}
    return f"{name}: {trainer.step} steps, macro F1 {f1['clean']:.3f} clean and {f1['noisy']:.3f} noisy"


results = [train_net("pretrained", True)]
if not options.only_pretrained:
    results.append(train_net("from_scratch", False))
print(*results, sep="\n")
