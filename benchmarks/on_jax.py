"""`Model.fit` on Keras's JAX backend. A process has one backend, so it runs in its own."""

import contextlib
import importlib.util
import os
import pickle
import subprocess
import sys
import time

IS_INSTALLED = importlib.util.find_spec("jax") is not None


@contextlib.contextmanager
def contender(name, weights, batch_size):
    """Gives a function that trains one epoch, and returns its seconds and loss."""
    settings = {**os.environ, "KERAS_BACKEND": "jax", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-m", __name__], env=settings, **pipes) as process:

        def ask(*message):
            pickle.dump(message, process.stdin)
            process.stdin.flush()
            return pickle.load(process.stdout)

        ask(name, weights)
        yield lambda x, y: ask(x, y, batch_size)


def serve():
    from benchmarks import models

    def answer(value):
        pickle.dump(value, sys.stdout.buffer)
        sys.stdout.flush()

    name, weights = pickle.load(sys.stdin.buffer)
    model = models.build(name)
    model.set_weights(weights)
    model.compile("adam", models.loss())
    answer(None)
    with contextlib.suppress(EOFError):
        while True:
            given, began = pickle.load(sys.stdin.buffer), time.perf_counter()
            loss = model.fit(*given, shuffle=False, verbose=0).history["loss"][0]
            answer((time.perf_counter() - began, loss))


if __name__ == "__main__":
    serve()
