"""The deliberate differences from `Model.fit`, by their names in docs/differences.md.

Nothing is waved through. Each allowance changes the reference run so that Keras works out the value that the manual
promises, and tftrain must then match that. It does nothing where its difference does not apply.
"""

import contextlib
import functools
import inspect

import numpy as np
import tensorflow as tf

from tftrain.compat import KERAS_3, keras


def is_users(value):
    return not value.__module__.startswith(("keras.", "tf_keras."))


def is_users_function(value):
    return inspect.isfunction(value) and is_users(value)


class Allowance(keras.callbacks.Callback):
    """Changes the setup when it is made, and the run through its hooks. The run is eager."""

    def __init__(self, setup):
        super().__init__()
        self.setup = setup
        self.prepare(setup)

    def prepare(self, setup):
        pass

    @staticmethod
    def while_building():
        return contextlib.nullcontext()


class LoggedLoss(Allowance):
    """Weights each batch's value of a part by what that part counts, where Keras takes its samples."""

    def on_train_begin(self, logs=None):
        self.parts = [part for part in self.setup.parts if part.loss.reduction != "sum"]
        compute_loss = self.model.compute_loss

        def watched(x, y, y_pred, sample_weight=None, **rest):
            for part in self.parts:
                self.seen[self.prefix, part].append(self.measure(part, x, y, y_pred, sample_weight))
            return compute_loss(x, y, y_pred, sample_weight, **rest)

        self.model.compute_loss = watched

    def on_epoch_begin(self, epoch, logs=None):
        self.prefix, self.seen = "", {(prefix, part): [] for prefix in ("", "val_") for part in self.parts}

    def on_test_begin(self, logs=None):
        self.prefix = "val_"

    def on_epoch_end(self, epoch, logs=None):
        for (prefix, part), batches in self.seen.items():
            values, counts, input_rows, target_rows = zip(*batches, strict=True)
            right = np.average(values, weights=counts)
            in_total = np.average(values, weights=input_rows if KERAS_3 else target_rows)
            logs[f"{prefix}loss"] += part.factor * (right - in_total)
            if f"{prefix}{part.name}_loss" in logs:
                logs[f"{prefix}{part.name}_loss"] = right

    @staticmethod
    def measure(part, x, *per_output):
        y, prediction, weights = (each if part.key is None or each is None else each[part.key] for each in per_output)
        counted = np.asarray(part.counted(x, y), "float64")
        if part.loss.reduction == "mean_with_sample_weight" and weights is not None:
            counted = counted * np.asarray(weights)
        return float(part.loss(y, prediction, weights)), counted.sum(), len(tf.nest.flatten(x)[0]), len(y)


class OwnLoss(Allowance):
    """Logs the mean of what `compute_loss` has returned."""

    def on_train_begin(self, logs=None):
        compute_loss = self.model.compute_loss

        def watched(x, y, *rest, **named):
            value = compute_loss(x, y, *rest, **named)
            self.seen.setdefault(self.name, []).append((float(value), len(y)))
            return value

        if not KERAS_3 and is_users(type(self.model).compute_loss):
            self.model.compute_loss = watched

    def on_epoch_begin(self, epoch, logs=None):
        self.name, self.seen = "loss", {}

    def on_test_begin(self, logs=None):
        self.name = "val_loss"

    def on_epoch_end(self, epoch, logs=None):
        for name, batches in self.seen.items():
            values, rows = zip(*batches, strict=True)
            logs[name] = np.average(values, weights=rows)


class UnreducedLosses(Allowance):
    """Takes the mean."""

    def prepare(self, setup):
        for loss in tf.nest.flatten(setup.loss):
            if isinstance(loss, keras.losses.Loss) and loss.reduction in (None, "none"):
                loss.reduction = "sum_over_batch_size"


class Shapes(Allowance):
    """Gives the targets and the weights the shapes that they are meant to have."""

    def prepare(self, setup):
        if isinstance(setup.loss, keras.losses.Loss) and is_users(setup.loss):
            setup.train, setup.val = ([self.lined_up(*batch) for batch in each] for each in (setup.train, setup.val))

    @staticmethod
    def lined_up(x, y, *weights):
        y = y[:, None] if y.ndim == 1 else y
        return x, y, *(np.broadcast_to(each.T, y.shape[:-1][::-1]).T for each in weights)


class MasksInMetrics(Allowance):
    """Hands the metrics only the positions that are not masked."""

    def on_train_begin(self, logs=None):
        compute_metrics = self.model.compute_metrics

        def unmasked(x, y, prediction, sample_weight=None):
            mask = getattr(prediction, "_keras_mask", None)
            given = y, prediction, sample_weight
            return compute_metrics(x, *(each if mask is None or each is None else each[mask] for each in given))

        self.model.compute_metrics = unmasked


class ScalarMetrics(Allowance):
    """Repeats a function's one value for each sample."""

    def prepare(self, setup):
        if isinstance(setup.metrics, list):
            setup.metrics = [self.by_sample(each) if is_users_function(each) else each for each in setup.metrics]

    @staticmethod
    def by_sample(function):
        @functools.wraps(function)
        def repeated(y, prediction):
            return function(y, prediction) + tf.zeros(len(tf.nest.flatten(y)[0]))

        return repeated


class ValuesOfOwnStep(Allowance):
    """Averages over the samples what a model's own step returns beside its metrics."""

    def on_epoch_begin(self, epoch, logs=None):
        self.returned = []

    def on_train_batch_end(self, batch, logs=None):
        if is_users(type(self.model).train_step):
            self.returned.append({name: logs[name] for name in logs.keys() - self.model.get_metrics_result().keys()})

    def on_epoch_end(self, epoch, logs=None):
        for name in self.returned[0] if self.returned else ():
            sizes = [len(batch[0]) for batch in self.setup.train]
            logs[name] = np.average([each[name] for each in self.returned], weights=sizes)


class NamesOfOutputs(Allowance):
    """Renames the parts of the loss."""

    def on_epoch_end(self, epoch, logs=None):
        for old, new in self.setup.renamed.items():
            for prefix in ("", "val_"):
                logs[f"{prefix}{new}_loss"] = logs.pop(f"{prefix}{old}_loss")


class ValuesByClass(Allowance):
    """Logs an array value by value."""

    def on_train_batch_end(self, batch, logs=None):
        # The training array that Keras 3 logs for an epoch can share its memory with the metric, and so end up with
        # the values of the validation.
        self.arrays = {name: np.array(value) for name, value in logs.items() if np.ndim(value)}

    def on_epoch_end(self, epoch, logs=None):
        logs.update(self.arrays)
        for name in [name for name, value in logs.items() if np.size(value) > 1]:
            logs.update({f"{name}_{index}": value for index, value in enumerate(np.ravel(logs.pop(name)))})


class StateInValidation(Allowance):
    """Puts back the seeds and a stateful layer's memory."""

    def on_test_begin(self, logs=None):
        memories = [layer.states for layer in self.model.layers if getattr(layer, "stateful", False)]
        variables = tf.nest.flatten(memories) + (self.model.non_trainable_variables if KERAS_3 else [])
        self.before = [(variable, variable.numpy()) for variable in variables]

    def on_test_end(self, logs=None):
        for variable, value in self.before:
            variable.assign(value)


class RandomLayersOnKeras2(Allowance):
    """Builds the model under Keras's own switch for generators."""

    @staticmethod
    @contextlib.contextmanager
    def while_building():
        with contextlib.ExitStack() as stack:
            if not KERAS_3:
                keras.backend.experimental.enable_tf_random_generator()
                stack.callback(keras.backend.experimental.disable_tf_random_generator)
            yield


class SparseGradients(Allowance):
    """Adds up repeated rows before the optimizer sees them."""

    def on_train_begin(self, logs=None):
        apply = self.model.optimizer.apply_gradients
        self.model.optimizer.apply_gradients = lambda pairs, **options: apply(
            [(self.summed(gradient), variable) for gradient, variable in pairs], **options
        )

    @staticmethod
    def summed(gradient):
        if not isinstance(gradient, tf.IndexedSlices):
            return gradient
        rows = np.unique(gradient.indices)
        return tf.IndexedSlices(
            tf.gather(tf.convert_to_tensor(gradient), rows), tf.constant(rows), gradient.dense_shape
        )


class AveragedWeights(Allowance):
    """Validates with the averages, and trains on without them."""

    def on_test_begin(self, logs=None):
        if self.setup.averaged:
            self.trained = self.model.get_weights()
            self.model.optimizer.finalize_variable_values(self.model.trainable_variables)

    def on_test_end(self, logs=None):
        if self.setup.averaged:
            self.model.set_weights(self.trained)


class LearningRate(Allowance):
    """Logs the rate of the epoch's last step. Of several optimizers, that is the first one's."""

    def on_train_batch_begin(self, batch, logs=None):
        optimizer, schedule = self.setup.optimizer, self.setup.schedule
        optimizer = getattr(optimizer, "optimizers", [optimizer])[0]
        self.rate = np.asarray(optimizer.learning_rate if schedule is None else schedule(optimizer.iterations)).item()

    def on_epoch_end(self, epoch, logs=None):
        logs["learning_rate"] = self.rate


class NonFiniteBatches(Allowance):
    """Leaves them out, and counts them."""

    def prepare(self, setup):
        self.skips = setup.options.get("on_nan") == "skip"
        if self.skips:
            finite = [batch for batch in setup.train if all(np.isfinite(leaf).all() for leaf in tf.nest.flatten(batch))]
            self.skipped, setup.train = len(setup.train) - len(finite), finite

    def on_epoch_end(self, epoch, logs=None):
        if self.skips:
            logs["skipped_batches"] = self.skipped


class PlainFunctions(Allowance):
    """Stacks the outputs into one, which is how Keras can hand a function all of them."""

    def prepare(self, setup):
        model = setup.model
        if not is_users_function(setup.loss) or len(model.outputs) == 1:
            return
        stacked = keras.layers.Lambda(lambda outputs: tf.stack(outputs, axis=1))(model.outputs)
        setup.model = keras.Model(model.input, stacked)
        setup.loss, setup.metrics = self.unstacking(setup.loss), list(map(self.unstacking, setup.metrics))
        setup.train, setup.val = ([(x, np.stack(y, axis=1)) for x, y in each] for each in (setup.train, setup.val))

    @staticmethod
    def unstacking(function):
        @functools.wraps(function)
        def of_stacked(y, prediction):
            return function(tf.unstack(y, axis=1), tf.unstack(prediction, axis=1))

        return of_stacked


class FlatMetricLists(Allowance):
    """Repeats the list for each output."""

    def prepare(self, setup):
        count = len(tf.nest.flatten(setup.train[0][1]))
        if count > 1 and isinstance(setup.metrics, list) and not any(map(tf.nest.is_nested, setup.metrics)):
            setup.metrics = [list(setup.metrics) for _ in range(count)]


class LateLayers(Allowance):
    """Gives a layer that starts late an optimizer of its own, which first steps when the layer does."""

    def on_train_begin(self, logs=None):
        for name, first_epoch in self.setup.options.get("freeze", {}).items():
            self.hold_back(self.model.get_layer(name), first_epoch)

    def on_epoch_begin(self, epoch, logs=None):
        self.epoch = epoch

    def hold_back(self, layer, first_epoch):
        optimizer, late = self.model.optimizer, {id(variable) for variable in layer.trainable_variables}
        own, apply = self.another(optimizer), optimizer.apply_gradients

        def apply_apart(pairs, **options):
            pairs = list(pairs)
            if self.epoch >= first_epoch:
                own.apply_gradients([pair for pair in pairs if id(pair[1]) in late])
            return apply([pair for pair in pairs if id(pair[1]) not in late], **options)

        optimizer.apply_gradients = apply_apart

    @staticmethod
    def another(optimizer):
        kind = type(optimizer)
        return kind(optimizer.factor) if is_users(kind) else kind.from_config(optimizer.get_config())


class OwnMinimize(Allowance):
    """Puts Keras's own method in its place."""

    def prepare(self, setup):
        if not KERAS_3 and is_users(setup.optimizer.minimize):
            setup.optimizer.minimize = functools.partial(keras.optimizers.Optimizer.minimize, setup.optimizer)


class FiniteDataWithSteps(Allowance):
    """Keeps the batches that an epoch reaches from the start."""

    def prepare(self, setup):
        setup.train, setup.steps = setup.train[: setup.steps], None


ALLOWANCES = {
    "Logged loss": LoggedLoss,
    "A model's own loss": OwnLoss,
    "Unreduced losses": UnreducedLosses,
    "Shapes": Shapes,
    "Masks in metrics": MasksInMetrics,
    "Scalar metrics": ScalarMetrics,
    "Values of a model's own step": ValuesOfOwnStep,
    "Names of outputs": NamesOfOutputs,
    "Values by class": ValuesByClass,
    "State in validation": StateInValidation,
    "Random layers on Keras 2": RandomLayersOnKeras2,
    "Sparse gradients": SparseGradients,
    "Averaged weights": AveragedWeights,
    "Learning rate": LearningRate,
    "Non-finite batches": NonFiniteBatches,
    "Plain functions": PlainFunctions,
    "Flat metric lists": FlatMetricLists,
    "Late layers": LateLayers,
    "An optimizer's own minimize": OwnMinimize,
    "Finite data with steps": FiniteDataWithSteps,
}
