"""Keeping a process that stays up from growing."""

import ctypes
import gc
import sys


def return_memory() -> None:
    """A graph is full of reference cycles, and glibc keeps what is freed between lasting blocks."""
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def forget_models() -> None:
    """TensorFlow caches kernels for each model that it has held: megabytes that are never freed."""
    if keras := sys.modules.get("keras"):  # a job with nothing new has not imported it
        keras.backend.clear_session(free_memory=False)
        return_memory()
