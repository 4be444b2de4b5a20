"""Grain's and torchdata's loaders go on from their own state."""

import grain
import numpy as np
import pytest
import torch
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.helpers import At, Stop, sgd, trainer

pytestmark = pytest.mark.filterwarnings("error:The run goes on", "error:The state of")


class Rows:
    """Counts what is read."""

    def __init__(self):
        self.reads = 0

    def __repr__(self):  # Grain compares it with the saved one.
        return "Rows"

    def __len__(self):
        return 24

    def __getitem__(self, index):
        self.reads += 1
        return np.float32([index]), np.float32([0])


def shuffled(rows):
    return grain.MapDataset.source(rows).shuffle(seed=1)


def in_turn(dataset):
    return dataset.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))


def grain_loader(rows):
    sampler = grain.samplers.IndexSampler(len(rows), shuffle=True, seed=1)
    options = {"operations": [grain.transforms.Batch(2)], "read_options": grain.ReadOptions(0, 0)}
    return grain.DataLoader(data_source=rows, sampler=sampler, **options)


def torch_loader(rows, **options):
    torch.manual_seed(0)
    return StatefulDataLoader(rows, batch_size=2, shuffle=True, **options)


LOADERS = {
    "Grain's dataset": (lambda rows: in_turn(shuffled(rows).batch(2)), None),
    "Grain's endless dataset": (lambda rows: in_turn(shuffled(rows).repeat().batch(2)), 12),
    "Grain's iterator": (lambda rows: iter(in_turn(shuffled(rows).repeat().batch(2))), 12),
    "Grain's MapDataset": (lambda rows: shuffled(rows).repeat().batch(2), 12),
    "Grain's loader": (grain_loader, 12),
    "torchdata": (torch_loader, None),
    "torchdata with workers": (lambda rows: torch_loader(rows, num_workers=2), None),
    "torchdata with fewer steps": (torch_loader, 10),
}


@pytest.mark.parametrize("name", LOADERS)
def test_a_resume_needs_no_replay(name, capsys):
    def run(folder, stop=-1, epochs=4):
        (make, steps), rows = LOADERS[name], Rows()
        fit = trainer(optimizer=sgd(0.001), run_dir=folder, seed=0, callbacks=[At(stop)], verbose=2)
        return fit.fit(make(rows), epochs=epochs, steps=steps).history["loss"], rows.reads

    with pytest.raises(Stop):
        run("run", stop=17)
    run("run", epochs=2)
    with pytest.raises(Stop):
        run("run", stop=15)
    resumed, reads = run("run")
    assert resumed == run(None)[0]
    assert "Replaying" not in capsys.readouterr().out
    assert reads <= 2 * 9 or name == "Grain's MapDataset"  # That one reads 500 rows ahead.
