"""Values for constructor options, by the option's name or by `Class.option`."""

from tests.parity.records import New
from tftrain.compat import KERAS_3, keras

layers, optimizers = keras.layers, keras.optimizers


class Unknown:
    def __repr__(self):
        return "?"


UNKNOWN = Unknown()  # A case with this value fails, and names the option.


def two_optimizers(**options):
    head = {".*head/kernel": optimizers.Adam(0.05, **options)}
    return optimizers.OptimizerMap(optimizers.SGD(0.05, momentum=0.5, **options), head)


LOSSES_AND_METRICS = {
    "average": ["micro", "macro", "weighted"],
    "axis": [1],
    "class_aggregation": [None, "variance_weighted_average"],
    "class_id": [1],
    "curve": ["PR"],
    "fn": [New("mae", lambda: keras.losses.mean_absolute_error)],
    "Huber.delta": [0.1],
    "ignore_class": [1],
    "k": [2],
    "label_smoothing": [0.2],
    "label_weights": [[1.0, 2.0, 4.0]],
    "MeanSquaredError.dtype": ["float64"],
    "normalizer": [[1.0, 2.0, 4.0]],
    "num_classes": [3],
    "num_labels": [3],
    "num_regressors": [2],
    "num_thresholds": [5],
    "precision": [0.4],
    "recall": [0.6],
    "reduction": ["sum", "none", *["mean_with_sample_weight"] * KERAS_3],
    "sensitivity": [0.6],
    "specificity": [0.4],
    "summation_method": ["minoring", "majoring"],
    "target_class_ids": [[1]],
    "threshold": [0.4],
    "thresholds": [[0.4], [0.3, 0.6]],
    "top_k": [2],
}

OPTIMIZERS = {
    "adam_lr_ratio": [0.5],
    "beta": [0.3],
    "clip_threshold": [0.5],
    "clipnorm": [0.1],
    "clipvalue": [0.03],
    "dynamic_growth_steps": [2],
    "ema_overwrite_frequency": [3],
    "epsilon": [0.01],
    "epsilon_1": [0.01],
    "epsilon_2": [1.0],
    "exclude_layers": [["head"]],
    "global_clipnorm": [0.1],
    "gradient_accumulation_steps": [2],
    "initial_scale": [8.0],
    "inner_optimizer": [New("SGD", lambda: optimizers.SGD(0.05, momentum=0.5, clipnorm=0.3))],
    "l1_regularization_strength": [0.01],
    "l2_regularization_strength": [0.1],
    "l2_shrinkage_regularization_strength": [0.1],
    "learning_rate": [0.03],
    "loss_scale_factor": [128.0],
    "momentum": [0.6],
    "muon_b": [-4.5],
    "ns_steps": [2],
    "optimizer_map": [
        New("two", two_optimizers),
        New("two with use_ema", lambda: two_optimizers(use_ema=True, ema_momentum=0.5)),
    ],
    "warmup_steps": [2],
    "weight_decay": [0.3],
}

SCHEDULES = {
    "boundaries": [[0, 2]],
    "CosineDecay.alpha": [0.2],
    "CosineDecayRestarts.alpha": [0.2],
    "decay_rate": [0.5],
    "decay_steps": [2],
    "end_learning_rate": [0.02],
    "first_decay_steps": [2],
    "initial_learning_rate": [0.1],
    "values": [[0.1, 0.05, 0.02]],
    "warmup_target": [0.2],
}

WEIGHT_RULES = {
    "factor": [0.3],
    "l1": [0.05],
    "l2": [0.05],
    "max_value": [0.3],
    "min_value": [0.9],
    "mode": ["columns"],
}

LAYERS = {
    "cell": [New("GRUCell", lambda: layers.GRUCell(2))],
    "cells": [New("two cells", lambda: [layers.GRUCell(2), layers.SimpleRNNCell(2)])],
    "Bidirectional.layer": [New("GRU", lambda: layers.GRU(2))],
    "equation": ["abcd,de->abce"],
    "filters": [2],
    "head_dim": [2],
    "height": [3],
    "height_factor": [0.3],
    "input_dim": [6],
    "kernel_size": [2],
    "key_dim": [2],
    "layer": [New("Dense", lambda: layers.Dense(2))],
    "layers": [New("two layers", lambda: [layers.GaussianNoise(0.3, seed=1), layers.Rescaling(2.0)])],
    "num_heads": [2],
    "num_key_value_heads": [1],
    "num_query_heads": [2],
    "output_dim": [2],
    "output_shape": [(4, 4, 2)],
    "RandomPosterization.factor": [3],
    "rate": [0.3],
    "stddev": [0.3],
    "units": [2],
    "width": [3],
    "width_factor": [0.3],
}

VALUES = LOSSES_AND_METRICS | OPTIMIZERS | SCHEDULES | WEIGHT_RULES | LAYERS

# What an option needs beside it to have an effect.
COMPANIONS = {
    "alpha": {"apply_class_balancing": True},
    "ema_momentum": {"use_ema": True},
    "ema_overwrite_frequency": {"use_ema": True},
    "nesterov": {"momentum": 0.6},
    "num_labels": {"multi_label": True},
    "warmup_steps": {"warmup_target": 0.2},
}

# Options that Keras refuses together.
EXCLUSIVE = ("clipnorm", "clipvalue", "global_clipnorm")


def values(subject, parameter):
    """The values to try for an option: from the table, or else a flag flipped or a number halved."""
    default = parameter.default
    for key in (f"{subject.__name__}.{parameter.name}", parameter.name):
        if key in VALUES:
            return VALUES[key]
    if isinstance(default, bool):
        return [not default]
    if isinstance(default, float) and default:
        return [default / 2]
    return [UNKNOWN]
