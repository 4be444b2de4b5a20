"""A run on S3, through s3fs, against a server that the test starts."""

import fsspec
import pytest
from moto import settings
from pytest import approx

import tftrain
from benchmarks import s3
from tests.helpers import TOY, python, sgd, toy, trainer, weight


@pytest.fixture
def bucket():
    with s3.bucket() as url:
        yield url


def test_another_machine_goes_on_and_retention_applies(bucket):
    for total in (2, 4):
        model = toy()
        for epoch in range(tftrain.resume(model, f"{bucket}/run"), total):
            options = {"save_dir": f"{bucket}/run", "saving": tftrain.Saving(keep_last=1), "jit": False}
            tftrain.fit_one_epoch(model, "mse", None, sgd(), epoch, None, None, TOY, None, total, **options)
    assert weight(model) == approx(0.8**4)
    assert tftrain.History.read(f"{bucket}/run").history["loss"] == approx([0.64**n for n in range(4)])
    files = fsspec.filesystem("s3", use_listings_cache=False)
    assert (len(files.glob(f"{bucket}/run/ep*")), len(files.glob(f"{bucket}/run/state/*.state"))) == (1, 2)


def test_a_missing_bucket_or_permission_is_an_error_before_step_1(bucket, monkeypatch):
    with pytest.raises(tftrain.CheckpointError, match=r"Cannot use s3://missing/run.*does not exist"):
        (fit := trainer(run_dir="s3://missing/run")).fit(TOY, epochs=1)
    assert weight(fit.model) == 1
    monkeypatch.setattr(settings, "INITIAL_NO_AUTH_ACTION_COUNT", 0)  # The server now checks the keys.
    with pytest.raises(tftrain.CheckpointError, match="PermissionError"):
        (fit := trainer(run_dir=f"{bucket}/denied")).fit(TOY, epochs=1)
    assert weight(fit.model) == 1


def test_stops_on_a_machine_that_loses_its_disk():
    output = python("-m", "benchmarks.kills", "--store", "--scripts", 1, "--stops-a-run", 2, "--keras-runs", 0)
    assert "'runs': 1, 'same bits': 1" in output
