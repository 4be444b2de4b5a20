"""`fit_one_epoch` and `resume`: the classic ten-argument loop, as a thin layer over `Trainer`."""

from __future__ import annotations

import inspect
import os
from pathlib import Path
from typing import Any

from tftrain import compat
from tftrain.checkpoint import state as snapshot
from tftrain.checkpoint.opening import ClassicStart
from tftrain.compat import keras
from tftrain.reporting.display import choose_display
from tftrain.run import callbacks as hooks
from tftrain.run.options import Options, Request
from tftrain.storage.folder import RunFolder
from tftrain.support import arguments
from tftrain.trainer import Trainer

_ORDER = "net, multiloss, loss_history, optimizer, epoch, epoch_step, epoch_step_val, gen, gen_val, Epoch"
_DEFAULTS = {
    name: parameter.default
    for name, parameter in inspect.signature(Trainer).parameters.items()
    if parameter.kind is parameter.KEYWORD_ONLY and name != "run_dir"
}


class _Holder:
    """Keeps a model's trainer between calls. It lives on the model, so deleting the model frees it."""

    def __init__(self) -> None:
        self.trainer: Trainer | None = None
        self.folder: Path | None = None
        self.optimizer: Any = None
        self.epochs: int | None = None
        self.resumed: tuple[Path, snapshot.State] | None = None
        self.has_weights = False

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A copy of the model has no run.


def _holder(net: Any, folder: Path | None, fresh: bool = False) -> _Holder:
    if not isinstance(net, keras.Model):
        raise TypeError(f"net must be a Keras model; got {arguments.describe(net)}. The order is {_ORDER}.")
    holder = vars(net).get("_tftrain")
    if holder is None or holder.folder != folder or fresh:
        if holder is not None and holder.trainer is not None:
            holder.trainer._loop.keeper.wait(release=True)
        holder = vars(net)["_tftrain"] = _Holder()
        holder.folder = folder
    return holder


def resume(net: Any, save_dir: str | os.PathLike[str] = "logs") -> int:
    """Restore the weights of the run in `save_dir`, and return the epoch to go on from; 0 for a new run.

    The next `fit_one_epoch` restores the rest.
    """
    folder = arguments.path("save_dir", save_dir)
    holder = _holder(net, folder, fresh=True)
    found = RunFolder(folder).newest_state()
    if found is None:
        return 0
    path, state = found
    if compat.is_built(net):
        snapshot.restore_weights(net, state, path)
        holder.has_weights = True
    holder.resumed, progress = found, state["progress"]
    if progress["ended"] and state["verbose"]:
        choose_display(2).say(
            f"The run in {folder} ended a phase after epoch {progress['epoch']}. To train more, raise Epoch; "
            "to start over, leave out resume()."
        )
    return int(progress["epoch"])


def fit_one_epoch(
    net: Any,
    multiloss: Any,
    loss_history: Any,
    optimizer: Any,
    epoch: int,
    epoch_step: int | None,
    epoch_step_val: int | None,
    gen: Any,
    gen_val: Any,
    Epoch: int,
    *,
    save_dir: str | os.PathLike[str] | None = "logs",
    save_period: int = 1,
    batch_size: int = 32,
    shuffle: bool = True,
    val_every: int | None = None,
    **options: Any,
) -> dict[str, float]:
    """Train epoch `epoch`, counted from 0, of `Epoch`; validate, save, and return the logs.

    Successive calls continue one run. `options` are those of `Trainer`, without `run_dir`.
    """
    if "run_dir" in options:
        raise TypeError("fit_one_epoch names its folder save_dir, not run_dir.")
    arguments.known_keys("option of fit_one_epoch:", options, _DEFAULTS)
    folder = None if save_dir is None else arguments.path("save_dir", save_dir)
    holder = _holder(net, folder)
    try:
        epoch, Epoch = arguments.count("epoch", epoch, 0), arguments.count("Epoch", Epoch)
        request = Request(
            train=gen,
            val=gen_val,
            steps=epoch_step,
            val_steps=None if gen_val is None else epoch_step_val,
            epochs=Epoch,
            batch_size=batch_size,
            shuffle=shuffle,
            val_every=val_every,
            save_period=save_period,
            classic=True,
        )
        first_callback = hooks.checked(loss_history)
    except TypeError as error:
        raise TypeError(f"{error} The order is {_ORDER}.") from None
    if epoch >= Epoch:
        raise ValueError(f"epoch counts from 0 and must be below Epoch, the total; got epoch={epoch}, Epoch={Epoch}.")
    options = {**_DEFAULTS, **options, "run_dir": folder}
    options["callbacks"] = [*first_callback, *hooks.checked(options["callbacks"])]

    trainer, new_optimizer = _trainer(holder, net, multiloss, optimizer, options, epoch, Epoch)
    loop = trainer._training_loop()
    was_live, run = loop.opener.is_live, loop.run
    loop.opener.classic = ClassicStart(epoch, holder.resumed, holder.has_weights)
    with loop.call(request):
        holder.resumed = loop.opener.classic = None
        skips_ahead = epoch > run.progress.epoch
        if run.progress.ended:
            changed = was_live and (new_optimizer or run.trainable != run.setup.trainable())
            run.new_phase |= changed or skips_ahead
        if skips_ahead:
            loop.skip_to(epoch)
        run.progress.stopped &= not run.new_phase
        loop.one_epoch()
    return run.last_logs()


def _trainer(
    holder: _Holder, net: Any, loss: Any, optimizer: Any, options: dict[str, Any], epoch: int, epochs: int
) -> tuple[Trainer, bool]:
    """The model's trainer, set to this call's arguments, and whether the optimizer is a new one."""
    trainer = holder.trainer
    new_optimizer = optimizer is not holder.optimizer and not (
        isinstance(optimizer, str) and optimizer == holder.optimizer
    )
    if trainer is None:
        trainer = Trainer(net, loss, optimizer, **options)
    else:
        checked, run = Options(**options), trainer._loop.run
        if epochs != holder.epochs and epoch >= run.progress.epoch and not run.progress.begun:
            trainer.close()  # The script left the last phase before its end.
        run.setup.configure(checked.objective(loss, optimizer))
        run.configure(checked)
        trainer._loop.reporter.configure(checked.verbose if run.setup.replicas.is_chief else 0, checked.log_every)
        trainer._record_settings(with_optimizer=new_optimizer)
    holder.trainer, holder.optimizer, holder.epochs = trainer, optimizer, epochs
    return trainer, new_optimizer
