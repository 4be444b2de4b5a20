"""Trains on several worker processes of this machine: python examples/local_workers.py 2

TensorFlow's workers listen on every interface without authentication. Use this on a trusted network only.
"""

import json
import os
import socket
import subprocess
import sys


def launch(count, command):
    """Start `command` once for each worker, with its TF_CONFIG."""
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    cluster = {"worker": [f"127.0.0.1:{reserved.getsockname()[1]}" for reserved in sockets]}
    for reserved in sockets:
        reserved.close()
    configs = [json.dumps({"cluster": cluster, "task": {"type": "worker", "index": i}}) for i in range(count)]
    return [subprocess.Popen(command, env={**os.environ, "TF_CONFIG": config}) for config in configs]


def wait(workers, seconds=None):
    try:
        return [worker.wait(seconds) for worker in workers]
    finally:
        for worker in workers:
            worker.kill()


def train():
    import tensorflow as tf
    from sklearn.datasets import load_digits

    import tftrain

    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    x, y = load_digits(return_X_y=True)
    with strategy.scope():
        layers = [tf.keras.Input((64,)), tf.keras.layers.Dense(64, "relu"), tf.keras.layers.Dense(10, "softmax")]
        model = tf.keras.Sequential(layers)
    trainer = tftrain.Trainer(
        model, "sparse_categorical_crossentropy", "adam", metrics=["accuracy"], run_dir="runs/workers"
    )
    trainer.fit((x[:1500] / 16, y[:1500]), (x[1500:] / 16, y[1500:]), epochs=10, batch_size=64)


if __name__ == "__main__":
    if "TF_CONFIG" in os.environ:
        train()
    else:
        sys.exit(any(wait(launch(int(sys.argv[1]) if sys.argv[1:] else 2, [sys.executable, __file__]))))
