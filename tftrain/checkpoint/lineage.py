"""Tells by its weights where in a run a model comes from, as one does that a script has loaded from a checkpoint."""

from tftrain.checkpoint import state
from tftrain.compat.types import Model
from tftrain.run.progress import Progress
from tftrain.storage import weights
from tftrain.storage.folder import RunFolder

_returned: dict[str, int] = {}  # For each folder, the number of the latest call that has returned in this process.


def note_return(folder: RunFolder, number: int) -> None:
    _returned[_place(folder)] = number


def first_call(folder: RunFolder, model: Model) -> int:
    """The number of this model's first call. A model that the run has not trained belongs to a rerun's start."""
    if (saved := folder.newest_state()) is None:
        return 0
    progress, own = state.progress_of(saved.state), weights.checksum(model)
    if own not in progress.checksums or own == progress.bounds.get(0, [None])[0]:
        return 0
    if (latest := _returned.get(_place(folder))) is not None:
        return latest + 1
    begun_so = [number for number, (first, _) in progress.bounds.items() if first == own]
    return max(begun_so, default=len(progress.calls) - (not progress.ended))


def final_epoch(progress: Progress, epochs: list[int], number: int | None) -> int | None:
    """The one whose weights a call has ended with. After `restore_best_weights` it is not the call's last."""
    final = progress.bounds.get(number, [None, None])[1] if number is not None else None
    pairs = zip(reversed(epochs), reversed(progress.checksums), strict=False)  # A migrated run lacks the first ones.
    return next((epoch for epoch, checksum in pairs if checksum == final), None)


def _place(folder: RunFolder) -> str:
    return str(folder.path.resolve() if folder.is_shared else folder.name)  # A store's path is a temporary one.
