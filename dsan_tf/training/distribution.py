"""Training on several GPUs or several workers, through `tf.distribute`."""

import os
from typing import Any

import numpy as np
import tensorflow as tf

from dsan_tf.core.devices import has_nvidia_card


class _KerasReduce:
    """Lets Keras 3's `fit` run under a strategy.

    Keras averages its first batch across replicas to learn its shapes, and reduces scalar logs
    along axis 0. Neither works with structured batches or with several workers.
    """

    def reduce(self: Any, reduce_op: Any, value: Any, axis: int | None) -> Any:
        local = self.experimental_local_results(value)[0]
        if tf.nest.is_nested(value):
            return local
        scalar = local.shape.rank == 0
        return tf.distribute.Strategy.reduce(self, reduce_op, value, None if scalar else axis)


class Mirrored(_KerasReduce, tf.distribute.MirroredStrategy):
    """The devices of one machine."""


class MultiWorker(_KerasReduce, tf.distribute.MultiWorkerMirroredStrategy):
    """The workers that TF_CONFIG lists."""


def default_strategy() -> tf.distribute.Strategy:
    """All the workers in TF_CONFIG, or else all the GPUs, or else the one device."""
    if "TF_CONFIG" in os.environ:
        return MultiWorker()
    if len(tf.config.list_logical_devices("GPU")) > 1:
        return Mirrored()
    return tf.distribute.get_strategy()


def is_multi_worker(strategy: tf.distribute.Strategy) -> bool:
    return isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy)


def is_chief(strategy: tf.distribute.Strategy) -> bool:
    """Whether this process is the one that writes the run."""
    return not is_multi_worker(strategy) or strategy.extended.should_checkpoint


def from_chief(strategy: tf.distribute.Strategy, values: np.ndarray) -> np.ndarray:
    """The first worker's `values`. What each computes alone can differ by rounding."""
    if not is_multi_worker(strategy):
        return values

    def contribution() -> tf.Tensor:
        first = tf.distribute.get_replica_context().replica_id_in_sync_group == 0
        return tf.constant(values) * tf.cast(first, values.dtype)

    return strategy.reduce("SUM", strategy.run(tf.function(contribution)), axis=None).numpy()


def describe_devices(strategy: tf.distribute.Strategy) -> str:
    """Where training runs, and why not on a GPU if the machine has one."""
    replicas = strategy.num_replicas_in_sync
    spread = f", in {replicas} replicas" if replicas > 1 else ""
    if gpus := tf.config.list_physical_devices("GPU"):
        name = tf.config.experimental.get_device_details(gpus[0]).get("device_name", "GPU")
        return f"Training on {len(gpus)} x {name}{spread}."
    why = ""
    if has_nvidia_card():
        why = " An NVIDIA card is present, but " + (
            "CUDA_VISIBLE_DEVICES hides it."
            if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
            else "TensorFlow cannot load CUDA. Is the gpu extra installed?"
        )
    return f"Training on the CPU{spread}.{why}"
