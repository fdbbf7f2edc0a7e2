"""Keeping a process that stays up from growing."""

import ctypes
import gc


def return_memory() -> None:
    """A graph is full of reference cycles, and glibc keeps what is freed between lasting blocks."""
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
