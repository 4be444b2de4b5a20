"""A user's subclass of each base class. Each has constructor arguments, and none has `get_config`."""

import tensorflow as tf

from tftrain.compat import KERAS_3, keras


class UserLoss(keras.losses.Loss):
    def __init__(self, factor, power=4.0, reduction="sum_over_batch_size"):
        super().__init__(reduction=reduction)
        self.factor, self.power = factor, power

    def call(self, y_true, y_pred):
        return self.factor * tf.reduce_mean(tf.abs(y_true - y_pred) ** self.power, axis=-1)


class UserMetric(keras.metrics.Metric):
    """The largest error, which no mean over batches can stand in for."""

    def __init__(self, factor, squared=False, name=None):
        super().__init__(name=name)
        self.factor, self.squared = factor, squared
        self.largest = self.add_weight(name="largest", shape=(), initializer="zeros")

    def update_state(self, y_true, y_pred, sample_weight=None):
        weights = 1.0 if sample_weight is None else tf.reshape(sample_weight, [-1])
        errors = weights * tf.reduce_max(tf.abs(y_true - y_pred), axis=-1)
        self.largest.assign(tf.maximum(self.largest, tf.reduce_max(errors)))

    def result(self):
        return self.factor * self.largest ** (2 if self.squared else 1)


class UserOptimizer(keras.optimizers.Optimizer):
    """Steps along a squashed running sum of the gradients."""

    def __init__(self, factor, learning_rate=0.1, fading=0.8, clipnorm=None, use_ema=False):
        shared = {"name": "user", "clipnorm": clipnorm, "use_ema": use_ema}
        if KERAS_3:
            super().__init__(learning_rate=learning_rate, **shared)
        else:
            super().__init__(**shared)
            self._learning_rate = self._build_learning_rate(learning_rate)
        self.factor, self.fading = factor, fading

    def build(self, variables):
        if hasattr(self, "sums"):
            return
        super().build(variables)
        self.sums = [self.add_variable_from_reference(variable, "sum") for variable in variables]
        self._built = True

    def update_step(self, gradient, variable, learning_rate=None):
        index = self._get_variable_index(variable) if KERAS_3 else self._index_dict[self._var_key(variable)]
        total = self.sums[index]
        total.assign(self.fading * total + tf.convert_to_tensor(gradient))
        variable.assign_sub(self.factor * tf.convert_to_tensor(self.learning_rate) * tf.tanh(total))


class UserOptimizerWithGradients(UserOptimizer):
    """Only Keras 2 asks an optimizer for the gradients."""

    def compute_gradients(self, loss, var_list, tape=None):
        return [
            (tf.sin(self.factor * tf.convert_to_tensor(g)), v)
            for g, v in super().compute_gradients(loss, var_list, tape)
        ]


class UserOptimizerWithNorm(UserOptimizer):
    def apply_gradients(self, pairs, **options):
        gradients, variables = zip(*pairs, strict=True)
        clipped, _ = tf.clip_by_global_norm([tf.convert_to_tensor(g) for g in gradients], 0.1)
        return super().apply_gradients(zip(clipped, variables, strict=True), **options)


class UserOptimizerWithMinimize(UserOptimizer):
    def minimize(self, loss, var_list, tape=None):
        super().minimize(loss, var_list[1:], tape)


class UserSchedule(keras.optimizers.schedules.LearningRateSchedule):
    def __init__(self, factor, power=1.0):
        self.factor, self.power = factor, power

    def __call__(self, step):
        return self.factor / (3 + tf.cast(step, "float32")) ** self.power


class UserRegularizer(keras.regularizers.Regularizer):
    def __init__(self, factor, center=0.5):
        self.factor, self.center = factor, center

    def __call__(self, values):
        return self.factor * tf.reduce_mean(tf.square(values - self.center))


class UserConstraint(keras.constraints.Constraint):
    def __init__(self, factor, limit=0.2):
        self.factor, self.limit = factor, limit

    def __call__(self, values):
        # Applying it twice is not applying it once, so an extra call shows.
        return values - self.factor * tf.clip_by_value(values, -self.limit, self.limit)


class UserInitializer(keras.initializers.Initializer):
    def __init__(self, factor, shift=0.2):
        self.factor, self.shift = factor, shift

    def __call__(self, shape, dtype=None, **_):
        return self.factor * tf.random.stateless_normal(shape, (1, 2), dtype=dtype) + self.shift


class UserLayer(keras.layers.Layer):
    """Has a weight that trains, one that it updates itself, and a loss of its own."""

    def __init__(self, factor, name=None):
        super().__init__(name=name)
        self.factor = factor

    def build(self, shape):
        self.gain = self.add_weight(name="gain", shape=(shape[-1],), initializer="ones")
        self.level = self.add_weight(name="level", shape=(), initializer="zeros", trainable=False)

    def call(self, x, training=False):
        if training:
            self.level.assign_add(self.factor * tf.reduce_mean(x))
        outputs = x * self.gain - self.level
        self.add_loss(self.factor * tf.reduce_mean(tf.square(outputs)))
        return outputs


class UserModel(keras.Model):
    def __init__(self, factor, width):
        super().__init__()
        self.factor = factor
        self.first = keras.layers.Dense(4, activation="tanh", name="first")
        self.last = keras.layers.Dense(width, name="last")

    def call(self, x):
        return self.factor * self.last(self.first(x))


class UserModelWithLoss(UserModel):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
        return super().compute_loss(x, y, self.factor * y_pred, sample_weight)


class UserModelWithPenalty(UserModel):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
        return super().compute_loss(x, y, y_pred, sample_weight) + tf.reduce_mean(tf.abs(y_pred))


class UserModelWithStep(UserModel):
    def train_step(self, data):
        x, *rest = data
        return {**super().train_step((self.factor * x, *rest)), "input_level": tf.reduce_mean(x)}
