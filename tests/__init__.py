"""Settings for every process that runs tests or their scripts. They have to precede TensorFlow's import."""

import gc
import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", DO_NOT_TRACK="1", DVC_NO_ANALYTICS="1")

# Importing and tracing make millions of lasting objects, which the default thresholds scan again and again.
gc.set_threshold(100_000, 10, 10)
