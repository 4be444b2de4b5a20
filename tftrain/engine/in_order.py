"""Updates that a step applies itself, so that what follows sees them.

The guard has no part in that. It sees which variables the step has written, and puts them back if one is not finite.
"""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tftrain import compat
from tftrain.compat.types import Tensor
from tftrain.engine import updates
from tftrain.engine.context import StepContext, Update, current
from tftrain.engine.learner import Learner
from tftrain.engine.outputs import probe


def require_the_steps_own_graph(context: StepContext) -> None:
    if not context.counting.can_note():
        raise ValueError(
            "An update cannot stand under an `if` or a loop that depends on a tensor, nor in a tf.function. Pass the "
            "condition as when=, and repeat with Python's range."
        )


def condition(context: StepContext, when: Tensor | None) -> Tensor | None:
    """The replicas go by their majority, so that their weights stay equal."""
    require_the_steps_own_graph(context)
    if when is None:
        return None
    when = tf.convert_to_tensor(when)
    if when.dtype != tf.bool or when.shape.rank:
        raise TypeError(f"when must be one boolean; got {when.dtype.name} of shape {when.shape}.")
    return context.shard.total(context.shard.weigh(tf.cast(when, tf.float32))) > 0.5 if context.shard.split else when


def hand_over(learner: Learner, context: StepContext, update: Update, now: bool) -> None:
    if not context.training:
        raise ValueError("val_step must not hand over gradients.")
    if now:
        _apply(learner, context, update)
    else:
        context.updates.append(update)


def finish(learner: Learner, context: StepContext) -> None:
    """If something is to come after the step's updates, those that wait cannot be left to the guard."""
    if not context.afterwards:
        return
    waiting, context.updates = context.updates, []
    for update in waiting:
        _apply(learner, context, update)

    def call_all() -> None:
        earlier, current.context = current.context, context  # A strategy calls it in another thread.
        try:
            for function in context.afterwards:
                compat.autograph(function)()
        finally:
            current.context = earlier
        if context.shard.split and _has_read(context.batch):
            raise ValueError(
                "Under a strategy, after_update's function runs once for all replicas, so it cannot read a value of "
                "one replica's batch. Assign that in the step itself, to a variable with an aggregation."
            )

    def if_any(passed: Tensor) -> None:
        tf.cond(learner.replicas.first(passed), call_all, lambda: None)

    learner.replicas.together(if_any, tf.reduce_any(tf.convert_to_tensor(context.have_passed, tf.bool)))


def _has_read(leaves: Sequence[Any]) -> bool:
    """Whether the branch that is being traced has taken a tensor that depends on these."""
    taken = [outer for outer, _ in tf.compat.v1.get_default_graph().captures]
    pending, reached = [tensor.op for tensor in taken if not hasattr(tensor, "numpy")], set()
    while pending:
        if (operation := pending.pop()) not in reached:
            reached.add(operation)
            pending += [tensor.op for tensor in operation.inputs]
    return any(leaf.op in reached for leaf in tf.nest.flatten(leaves, expand_composites=True))


def _apply(learner: Learner, context: StepContext, update: Update) -> None:
    if learner.accumulates:
        raise ValueError("now=True and after_update act within one step, so they cannot go with accumulate=.")
    if not update.reached():
        raise ValueError("An update has no gradient: its loss does not depend on its variables.")
    updater, variables = update.updater, [variable for _, variable in update.reached()]
    gradients = context.shard.total([gradient for gradient, _ in update.reached()])
    wanted = passes = tf.constant(True) if update.when is None else update.when
    finite = tf.math.is_finite(probe(gradients))
    if updater.loss_scale.variables:
        passes &= finite | ~updater.loss_scale.may_overflow()

    def apply(own: list[Tensor], *flags: Tensor) -> None:
        is_wanted, is_finite, has_passed = learner.replicas.first(flags)
        with tf.init_scope():
            learner.build_optimizer(updater, update.variables)
        if update.when is None and not updater.loss_scale.variables:
            updater.apply(own, variables, dense=True)
        else:
            tf.cond(has_passed, lambda: updater.apply(own, variables, dense=True), lambda: None)
        updater.loss_scale.adjust(is_wanted, is_finite)

    learner.replicas.together(apply, gradients, wanted, finite, passes)
    context.applied.append(update)
    context.have_passed.append(passes)
    if updater is learner.updaters.get(""):
        context.norm = updates.gradient_norm(list(zip(gradients, variables, strict=True)), True, {})
