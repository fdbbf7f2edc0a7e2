"""A parallel map for work that runs inside Arrow, DuckDB or NumPy, outside Python's lock."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

CORES = min(os.cpu_count() or 1, 8)  # Python could not feed more
Input = TypeVar("Input")
Output = TypeVar("Output")


def map_ahead(
    work: Callable[[Input], Output], inputs: Iterable[Input], threads: int = 2
) -> Iterator[Output]:
    """`map`, in order. Unlike `Executor.map`, it holds only a few inputs at a time."""
    pending: deque[Future[Output]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for value in inputs:
            pending.append(pool.submit(work, value))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
