"""Errors for a call that is spelled for another loop. Each shows the call to write."""

from collections.abc import Mapping

_OURS = {
    "x": "fit((x, y), ...)",
    "y": "fit((x, y), ...)",
    "sample_weight": "fit((x, y, sample_weight), ...)",
    "validation_data": "fit(train, val, ...)",
    "validation_split": "fit(train, 0.1, ...)",
    "steps_per_epoch": "steps=",
    "validation_steps": "val_steps=",
    "validation_batch_size": "val_batch_size=",
    "validation_freq": "val_freq=",
    "callbacks": "Trainer(..., callbacks=)",
    "verbose": "Trainer(..., verbose=)",
}
CLASSIC_ORDER = "net, multiloss, loss_history, optimizer, epoch, epoch_step, epoch_step_val, gen, gen_val, Epoch"
OR_KERAS = "Or keep the arguments of Model.fit as they are, with tftrain.fit(model, x, y, ...)."


def refuse_those_of_keras(positional: tuple[object, ...], named: Mapping[str, object]) -> None:
    """For a method of `Trainer`."""
    if found := [f"{_OURS[name]} for {name}=" for name in named if name in _OURS]:
        raise TypeError(f"Trainer has its own spelling: write {', and '.join(found)}. {OR_KERAS}")
    if len(positional) > 3:
        raise TypeError(f"Trainer takes only its data by position, as in fit((x, y), val, batch_size=32). {OR_KERAS}")


def refuse_a_longer_classic_call(positional: tuple[object, ...], named: Mapping[str, object]) -> None:
    if len(positional) > 10:
        raise TypeError(
            f"fit_one_epoch takes 10 arguments by position, and got {len(positional)}. Write:\n"
            f"    fit_one_epoch({CLASSIC_ORDER},\n"
            "                  callbacks=[eval_callback], save_period=save_period, save_dir=save_dir)\n"
            "Leave strategy out, because the model knows the one that it was built under. What only the loss needs, "
            "such as anchors, goes into multiloss, a function (y, prediction)."
        )
