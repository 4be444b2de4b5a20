import json
import math
import shutil
import struct
import tempfile
import zlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

import tftrain
from tests.fixtures import format_1
from tests.helpers import SPARSE, TOY, assert_close, column, keras_3_only, same_bits, samples, toy, trainer, weight
from tftrain import CheckpointError, Saving
from tftrain.storage import atomic, saving, state_file

counts = st.none() | st.integers(1, 4)


@pytest.mark.once
@given(st.lists(st.sampled_from([0.0, 1, 2, 3, 4, math.nan]), min_size=1, max_size=15), counts, counts, counts)
def test_pruning_as_the_run_goes_keeps_the_union_of_the_rules(losses, last, best, every):
    options, kept = Saving(keep_last=last, keep_best=best, keep_every=every), set()
    for epoch in range(len(losses)):
        kept = saving.epochs_to_keep(options, [*kept, epoch], "loss", lambda _, index: losses[index])
    for epoch, loss in enumerate(losses):
        rank = sum(other < loss or (other == loss and index < epoch) for index, other in enumerate(losses))
        wanted = [
            last and epoch >= len(losses) - last,
            best and loss == loss and rank < best,
            every and (epoch + 1) % every == 0,
        ]
        assert (epoch in kept) == (any(wanted) or not (last or best or every))


@pytest.mark.once
def test_retention_deletes_only_what_the_run_wrote():
    Path("run").mkdir()
    Path("run/ep001-loss9.999.h5").write_text("the user's")
    options = Saving(keep_last=1, keep_best={"val_mae": 1}, keep_every=4, state_with_weights=True)
    for epochs in (3, 6):
        trainer(run_dir="run", saving=options, metrics=["mae"]).fit(TOY, (column(1), column(0.64)), epochs=epochs)
    assert sorted(path.name[:5] for path in Path("run").glob("ep*.h5")) == ["ep001", "ep002", "ep004", "ep006"]
    assert sorted(path.name[:5] for path in Path("run").glob("ep*.state")) == ["ep002", "ep004", "ep006"]
    assert len(list(Path("run/state").glob("*.state"))) == 2


@pytest.mark.once
@given(st.data())
def test_any_damage_to_a_state_file_is_noticed(data):
    state = {"weights": [np.arange(6.0).reshape(2, 3), np.zeros(())], "rest": {1: ("é", None, math.inf)}}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "a.state"
        atomic.write(path, state_file.encode(state))
        whole = state_file.read(path)
        assert whole["rest"] == state["rest"]
        assert same_bits(whole["weights"], state["weights"])
        content = bytearray(path.read_bytes())
        place = data.draw(st.integers(0, len(content) - 1))
        if flip := data.draw(st.integers(0, 255)):
            content[place] ^= flip
        path.write_bytes(content if flip else content[:place])
        with pytest.raises(state_file.Damaged, match=r"a\.state"):
            state_file.read(path)


def crafted(version=state_file.VERSION, arrays=()):
    header = json.dumps({"arrays": arrays, "content": {"dict": []}}).encode()
    body = struct.pack("<8sIQ", b"TFTRAIN\n", version, len(header)) + header
    Path("a.state").write_bytes(body + struct.pack("<I", zlib.crc32(body)))
    return Path("a.state")


@pytest.mark.once
def test_a_header_cannot_make_the_reader_allocate_or_unpickle():
    assert state_file.read(crafted()) == {}
    for array in (["<f8", [10**12]], ["O", [1]]):
        with pytest.raises(state_file.Damaged, match="does not fit its content"):
            state_file.read(crafted(arrays=[array]))
    with pytest.raises(CheckpointError, match="Upgrade"):
        state_file.read(crafted(version=state_file.VERSION + 1))


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:-9])])
@pytest.mark.once
def test_a_damaged_newest_state_falls_back_and_a_folder_can_move(damage):
    trainer(run_dir="run").fit(TOY, epochs=3)
    shutil.move("run", "moved")
    damage(max(Path("moved/state").glob("*.state")))
    fit = trainer(run_dir="moved")
    with pytest.warns(UserWarning, match=r"epoch003.state.*Falling back to .*epoch002"):
        assert fit.fit(TOY, epochs=4).epoch == [0, 1, 2, 3]
    assert weight(fit.model) == approx(0.8**4)


@pytest.mark.parametrize("whole_folder", [False, True])
@pytest.mark.once
def test_it_never_silently_starts_from_scratch(whole_folder):
    trainer(run_dir="run").fit(TOY, epochs=3)
    for path in Path("run/state").glob("*.state"):
        path.write_text("junk")
    if whole_folder:
        shutil.rmtree("run/state")
    for start in (lambda: trainer(run_dir="run").fit(TOY, epochs=4), lambda: tftrain.resume(toy(), "run")):
        with pytest.raises(CheckpointError, match="No usable state"):
            start()
    assert trainer(run_dir="run").fit(TOY, epochs=1, resume=False).epoch == [0]


@keras_3_only
def test_a_run_folder_of_format_1_resumes():
    shutil.copytree(format_1.FOLDER, "run")
    resumed, straight = format_1.train("run", epochs=4), format_1.train(None, epochs=4)
    assert_close(resumed.model, straight.model)
    assert resumed.history.history == {name: approx(v, abs=1e-5) for name, v in straight.history.history.items()}
    assert resumed.timings["samples"] == 13 * 8


def test_the_weights_and_history_of_format_1_open():
    model = format_1.model()
    tftrain.load_weights(model, format_1.FOLDER / "best_epoch_weights.h5")
    expected = tftrain.History.read(format_1.FOLDER).history["val_loss"][0]
    assert trainer(model, SPARSE).evaluate(samples())["loss"] == approx(expected, abs=1e-5)
