"""`Trainer.from_config`."""

import json
import re
from pathlib import Path

import pytest
from pytest import approx

import tftrain
from tests.helpers import TOY, toy
from tftrain import Trainer

SETTINGS = json.loads("""{
    "loss": "mse", "verbose": 0, "jit": false, "parent_dir": "runs", "name": "first try", "pretrained": "start.h5",
    "optimizer": {"name": "sgd", "momentum": 0.0, "learning_rate": "1e-3"},
    "schedule": [{"name": "exponential", "lr": 0.1, "rate": 0.5}, {"name": "piecewise", "values": {"0": 1, "1": 5}}],
    "saving": {"keep_last": 1}
}""")


def test_from_config_uses_pretrained_weights_only_without_a_state():
    tftrain.save_weights(toy(2.0), "start.h5")
    Trainer.from_config(toy(), SETTINGS).fit(TOY, epochs=1)
    Path("start.h5").unlink()
    history = Trainer.from_config(toy(), SETTINGS).fit(TOY, epochs=2).history
    assert history == {"loss": approx([4, 1.6**2]), "learning_rate": approx([0.1, 0.25])}
    assert len(list(Path("runs/first try").glob("ep*"))) == 1


def test_experiments_without_a_name_get_a_timestamp_each():
    for _ in range(2):
        Trainer.from_config(toy(), {"loss": "mse", "optimizer": "sgd", "parent_dir": "runs"})
    assert [bool(re.match(r"\d{4}(_\d\d){5}", path.name)) for path in Path("runs").iterdir()] == [True, True]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"optimiser": "adam"}, "Did you mean 'optimizer'"),
        ({"optimizer": {"name": "Adm"}}, "Did you mean 'adam'"),
        ({"optimizer": {"name": "Adam", "params": {"beta1": 0.9}}}, "Did you mean 'beta_1'"),
        ({"schedule": {"name": "cosine", "lr": 1, "epoch": 3}}, "Did you mean 'epochs'"),
        ({"saving": {"keep_lats": 1}}, "Did you mean 'keep_last'"),
        ({"name": "../up"}, "one folder name"),
    ],
)
def test_from_config_refuses_with_the_nearest_key(change, message):
    with pytest.raises(ValueError, match=message):
        Trainer.from_config(toy(), {**SETTINGS, **change})
