import _thread
import itertools
import signal
import threading

import numpy as np
import pytest
import tensorflow as tf
from pytest import approx

import tftrain
from tests.helpers import *
from tftrain import CheckpointError, NonFiniteError, compat, faults
from tftrain.storage import state_file

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX")


def everything(fit):
    setup = fit._loop.run.setup
    optimizer = compat.optimizer_variables(fit.optimizer)
    return [compat.read(v) for v in (*setup.weights(), *optimizer, *setup.random_states(), *setup.metric_variables())]


def regression_batches():
    x, y = samples()
    good = in_batches((x, np.eye(3, dtype="float32")[y]), 8)
    bad = good[0][0], good[0][1].copy()
    bad[1][2, 1] = np.nan
    return good, bad


@pytest.mark.core
@pytest.mark.parametrize("jit", [False, "auto", "eager"])
def test_one_nan_target_changes_nothing_and_the_run_can_go_on(jit):
    good, bad = regression_batches()
    options = {"metrics": ["mae"], "seed": 0, "jit": jit}
    fit, expected = trainer(net(), "mse", "adam", run_dir="run", **options), trainer(net(), "mse", "adam", **options)
    expected.fit(good, max_steps=3)
    with pytest.raises(NonFiniteError, match=r"Epoch 1, batch 4 \(step 4\).*y\[2, 1\].*on_nan='skip'") as caught:
        fit.fit([*good[:3], bad, *good[3:]], epochs=1)
    assert same_bits(everything(fit), everything(expected))
    assert (caught.value.epoch, caught.value.step) == (1, 4)
    assert np.isnan(np.load(caught.value.batch_path)["y"][2, 1])

    resumed = trainer(net(), "mse", "adam", run_dir="run", on_nan="skip", **options)
    history = resumed.fit([*good[:3], bad, *good[3:]], epochs=1).history
    assert history == {**expected.fit(good, epochs=1).history, "skipped_batches": [1]}
    assert same_bits(resumed.model, expected.model)
    assert "Skipped step 4" in Path("run/train.log").read_text()


@pytest.mark.parametrize("jit", [False, "auto"])
def test_a_finite_loss_with_a_nan_gradient(jit):
    fit = trainer(loss=lambda y, p: tf.sqrt(tf.square(y - p)), jit=jit)
    with pytest.raises(NonFiniteError, match=r"the gradient of .*kernel"):
        fit.fit((column(1), column(1)), epochs=1)
    assert weight(fit.model) == 1


def test_a_non_finite_output_is_named():
    model = keras.Sequential([keras.Input((1,)), toy(), layers.Lambda(lambda x: tf.math.log(-x))])
    with pytest.raises(NonFiniteError, match="the model's output"):
        trainer(model).fit(TOY, epochs=1)


def test_skipping_ends_after_too_many_in_a_row():
    bad = column(np.inf), column(0)
    almost = [bad] * (faults.MAX_SKIPPED_IN_A_ROW - 1)
    fit = trainer(on_nan="skip")
    with pytest.raises(NonFiniteError, match="20 batches in a row"):
        fit.fit([*almost, (column(1), column(0)), *almost, bad, *[(column(1), column(0))] * 9], epochs=1)
    assert (fit.step, weight(fit.model)) == (39, approx(0.8))


def test_a_non_finite_validation_loss_is_reported_and_never_the_best():
    fit = trainer(run_dir="run", saving=tftrain.Saving(keep_best=1))
    with pytest.warns(UserWarning, match="val_loss is nan"):
        fit.fit(TOY, lambda epoch: (column(1), column([np.nan, 0, np.nan][epoch])), epochs=3)
    fit.restore("best")
    assert weight(fit.model) == approx(0.64)
    assert [path.name[:5] for path in Path("run").glob("ep*")] == ["ep002"]


def test_ctrl_c_in_epoch_3(capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    before = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)
    fit = trainer(run_dir="run", callbacks=[At(9, lambda: signal.raise_signal(signal.SIGINT))], verbose="auto")
    with pytest.raises(KeyboardInterrupt) as raised:
        fit.fit([TOY] * 4, epochs=9)
    assert raised.value.__suppress_context__  # The traceback shows no exception of ours before it.
    assert fit.history.epoch == tftrain.History.read("run").epoch == [0, 1]
    assert trainer(run_dir="run").step == 9
    assert (signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)) == before
    output = capsys.readouterr().out
    assert "Epoch 3/9:" in output
    assert "lr 0.1" in output
    assert not sys.modules["tqdm"].tqdm._instances


def test_ctrl_c_takes_effect_while_the_loader_hangs():
    release = threading.Event()

    def hanging():
        yield TOY
        threading.Timer(3, _thread.interrupt_main).start()
        release.wait(100)

    with pytest.raises(KeyboardInterrupt):
        trainer(run_dir="run").fit(hanging(), epochs=1)
    release.set()
    assert trainer(run_dir="run").step == 1


def test_a_second_ctrl_c_stops_at_once():
    def twice():
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
        pytest.fail("the second one was deferred")

    with pytest.raises(KeyboardInterrupt):
        trainer(run_dir="run", callbacks=[At(3, twice)]).fit([TOY] * 2, epochs=9)
    assert trainer(run_dir="run").step == 2


def test_sigterm_saves_and_then_reaches_the_earlier_handler():
    seen = []
    earlier = signal.signal(signal.SIGTERM, lambda *_: seen.append(trainer(run_dir="run").step))
    try:
        with pytest.raises(SystemExit, match="143"):
            trainer(run_dir="run", callbacks=[At(3, lambda: signal.raise_signal(signal.SIGTERM))]).fit(
                [TOY] * 9, epochs=1
            )
    finally:
        signal.signal(signal.SIGTERM, earlier)
    assert seen == [3]


def test_it_works_off_the_main_thread():
    fit = trainer(run_dir="run")
    thread = threading.Thread(target=lambda: fit.fit(TOY, epochs=2))
    thread.start()
    thread.join()
    assert trainer(run_dir="run").epoch == 2


def test_state_is_saved_when_the_data_raises():
    with pytest.raises(ZeroDivisionError):
        trainer(run_dir="run").fit((TOY for n in itertools.count() if 1 / (3 - n)), epochs=1)
    assert trainer(run_dir="run").step == 3


@pytest.mark.parametrize("saving", [{"every_steps": 2}, {"every_seconds": 1e-9}])
def test_state_is_saved_within_an_epoch(saving):
    trainer(run_dir="run", saving=tftrain.Saving(keep_states=9, **saving), callbacks=[At(-1)]).fit([TOY] * 5, epochs=1)
    steps = [state_file.read(path)["progress"]["step"] for path in sorted(Path("run/state").glob("*.state"))]
    assert steps == ([2, 4, 5] if "every_steps" in saving else [1, 2, 3, 4, 5])


def test_a_missing_folder_is_made_and_an_unwritable_one_fails_before_step_1():
    trainer(run_dir="a/b/c").fit(TOY, epochs=1)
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


def test_output_to_a_pipe_is_plain_lines(capsys):
    trainer(verbose="auto").fit([TOY] * 200, TOY, epochs=2)
    output = capsys.readouterr().out
    assert [line[:9] for line in output.splitlines()] == ["Epoch 1/2", "Epoch 2/2"]
    assert "\r" not in output
    trainer().fit(TOY, epochs=1)
    assert capsys.readouterr().out == ""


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


def test_a_new_run_of_the_same_process_takes_the_folder_over():
    first = trainer(run_dir="run")
    first.fit_one_epoch(TOY)
    with trainer(run_dir="run") as second:
        second.fit_one_epoch(TOY)
    with pytest.raises(CheckpointError, match="Another run has written"):
        first.fit_one_epoch(TOY)
    assert second.history.epoch == [0, 1]
