"""What must be settled before TensorFlow runs its first operation."""

import ctypes
import os
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

NVIDIA_DEVICES = Path("/dev")
_LARGE_CATALOGUE = 500_000  # items
# Measured on the training step: it compiles in 60% of the time, and runs no slower.
_XLA_ON_CPU = (
    "--xla_backend_optimization_level=1 --xla_cpu_prefer_vector_width=512 "
    "--xla_disable_hlo_passes=tree_reduction_rewriter"
)


def expect_items(count: int) -> None:
    """TensorFlow's own allocators never return memory, and a large table's copies add up."""
    if count >= _LARGE_CATALOGUE:
        os.environ["TF_CPU_ALLOCATOR_USE_BFC"] = "false"
        os.environ["TF_ONEDNN_USE_SYSTEM_ALLOCATOR"] = "true"


def has_nvidia_card() -> bool:
    return any(NVIDIA_DEVICES.glob("nvidia[0-9]*"))


@cache
def configure_devices() -> None:
    # XLA asks for one large buffer at each step, which malloc would map and fault in every time.
    os.environ.setdefault("TF_CPU_ALLOCATOR_USE_BFC", "true")
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")  # or it takes all of a GPU's memory
    if not has_nvidia_card():
        os.environ.setdefault("XLA_FLAGS", _XLA_ON_CPU)
    # The TensorFlow 2.21.0 wheel looks for every library of pip's CUDA but this one. Without it,
    # no GPU is registered.
    for folder in sys.path:
        for library in Path(folder, "nvidia/cusolver/lib").glob("libcusolver.so.*"):
            with suppress(OSError):  # training then says that it cannot load CUDA
                ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
