"""The examples on pretrained models, briefly, and a real KerasHub task. They download their models."""

import os
import re
from pathlib import Path

import numpy as np
import pytest
from pytest import approx

import tftrain
from examples import fashion_data
from tests.helpers import ROOT, assert_close, keras, python, sgd

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
pytestmark = pytest.mark.timeout(900)


def require(data, model):
    import huggingface_hub

    if not Path(data).exists():
        pytest.skip(f"{data} is missing. It comes from Debian's dataset-fashion-mnist or dict-devil.")
    try:
        huggingface_hub.hf_hub_download(model, "model.safetensors")
    except OSError as error:
        pytest.skip(f"{model} cannot be downloaded: {error}")


def test_the_resnet_example():
    require(fashion_data.DEBIAN, "timm/resnet18.a1_in1k")
    output = python(ROOT / "examples/fine_tune_resnet.py", "--images", 160, "--only-pretrained", timeout=800)
    logs = tftrain.History.read("runs/pretrained").history
    assert f"15 steps, macro F1 {logs['val_clean_f1'][-1]:.3f} clean and {logs['val_noisy_f1'][-1]:.3f} noisy" in output
    assert logs["loss"][-1] < 0.8 * logs["loss"][0]


def test_the_language_model_example_learns_and_writes_its_base_once():
    require("/usr/share/dictd/devil.dict.dz", "distilbert/distilgpt2")
    output = python(ROOT / "examples/tune_gpt2.py", "--steps", 4, timeout=800)
    before, after, megabytes = map(float, re.search(r"(\S+) before, (\S+) after\nFolder: (\d+)", output).groups())
    assert after < before
    assert megabytes < 1.1 * 328  # The base's size.


def test_a_task_with_its_preprocessor_trains_as_in_its_own_fit():
    import keras_hub

    def task():
        keras.utils.set_random_seed(0)
        words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "very", "film"]
        tokenizer = keras_hub.models.BertTokenizer(vocabulary=words)
        backbone = keras_hub.models.BertBackbone(len(words), 1, 1, 8, 8, dropout=0.0, max_sequence_length=6)
        preprocessor = keras_hub.models.BertTextClassifierPreprocessor(tokenizer, sequence_length=6)
        model = keras_hub.models.BertTextClassifier(backbone, 2, preprocessor=preprocessor, dropout=0.0)
        model.compile(optimizer=sgd())
        return model

    x, y = ["very good film", "bad", "good", "very very bad film", "film"], np.array([1, 0, 1, 0, 1])
    given = {"batch_size": 2, "epochs": 2, "validation_data": (x[:3], y[:3]), "shuffle": False, "verbose": 0}
    expected = (theirs := task()).fit(x, y, **given).history
    logs = tftrain.fit(ours := task(), x, y, **given).history
    assert_close(ours, theirs)
    assert {name: logs[name] for name in expected} == {name: approx(values) for name, values in expected.items()}
