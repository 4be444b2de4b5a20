"""The run's folder: failed writes and its lock."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import TOY, environment, keras, layers, posix_only, trainer, weight
from tftrain import CheckpointError, History


@pytest.mark.once
def test_a_missing_folder_is_made_and_an_unwritable_one_fails_before_step_1():
    trainer(run_dir="a/b/c").fit(TOY, epochs=1)
    assert History.read("a/b/c").history["loss"] == [1]
    fit = trainer(run_dir="a/b/c/history.csv/run")
    with pytest.raises(CheckpointError, match="Cannot write to the folder"):
        fit.fit(TOY, epochs=1)
    assert weight(fit.model) == 1


@posix_only
@pytest.mark.parametrize("limit", [20_000, 100_000])
def test_a_write_that_fails_surfaces_and_harms_no_earlier_file(limit):
    """The limit on file size stands in for a full disk: the first stops a weights file, the second a state."""
    import resource

    def run(epochs):
        model = keras.Sequential([keras.Input((1,)), layers.Dense(4000), layers.Dense(1)])
        return trainer(model, optimizer="adam", run_dir="run").fit(TOY, epochs=epochs)

    run(1)
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, before[1]))
    try:
        with pytest.raises(CheckpointError, match=r"Cannot write .* Earlier files are unharmed"):
            run(9)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert not list(Path("run").rglob(".tftrain-tmp*"))
    assert run(3).epoch == [0, 1, 2]


@pytest.mark.once
def test_a_second_process_is_refused_and_a_killed_one_leaves_no_lock():
    script = "from pathlib import Path; from tftrain.storage.folder import RunFolder; import sys\n"
    script += "folder = RunFolder(Path('run')); folder.acquire(); print(flush=True); sys.stdin.read()"
    with subprocess.Popen([sys.executable, "-c", script], stdin=-1, stdout=-1, env=environment()) as holder:
        try:
            holder.stdout.readline()
            with pytest.raises(CheckpointError, match="Another process"):
                trainer(run_dir="run").fit(TOY, epochs=1)
        finally:
            holder.kill()
    Path("run/.tftrain-tmp-left").touch()
    assert trainer(run_dir="run").fit(TOY, epochs=1).epoch == [0]
    assert not Path("run/.tftrain-tmp-left").exists()


@pytest.mark.once
def test_a_new_run_of_the_same_process_takes_the_folder_over():
    first = trainer(run_dir="run")
    first.fit_one_epoch(TOY)
    with trainer(run_dir="run") as second:
        second.fit_one_epoch(TOY)
    with pytest.raises(CheckpointError, match="Another run has written"):
        first.fit_one_epoch(TOY)
    assert second.history.epoch == [0, 1]
