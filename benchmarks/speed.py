"""Training and ranking speed, written into docs/benchmarks.md. Run nothing else meanwhile.

    python benchmarks/speed.py SOURCE WORK [--parts whole steady catalogue warm]

docs/benchmarks.md says what SOURCE holds. The runs of `whole` stay in WORK for accuracy.py.
"""

import argparse
import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
from measuring import SPLITS, dsan, pair, prepared, released, write_table


def seconds_each(action: Callable[[], object], calls: int) -> float:
    """The mean time of a call, after two that compile and warm up."""
    action(), action()
    start = time.perf_counter()
    for _ in range(calls):
        action()
    return (time.perf_counter() - start) / calls


def time_steps(folder: Path, preset: str, steps: int, items: int | None = None) -> dict[str, float]:
    """Time the parts of training, on the given data or on its sessions with `items` made up."""
    from keras.callbacks import LambdaCallback
    from keras.ops import take

    from dsan_tf import DSAN, PreparedData

    data = PreparedData(folder)
    model = DSAN(items or data.manifest.items, preset)
    model.compile(jit_compile=True)
    batches = data.dataset(
        "train", model.settings.batch_size, max_length=model.architecture.max_length
    )
    if items:
        drawn = np.random.default_rng(0).integers(items, size=data.manifest.items)
        rows = np.append(-1, drawn).astype(np.int32)
        batches = batches.map(lambda x, y: (take(rows, x["item"] + 1), take(rows, y + 1)))
    ends: list[float] = []
    clock = LambdaCallback(on_train_batch_end=lambda *_, **__: ends.append(time.perf_counter()))
    model.fit(batches, steps_per_epoch=steps, callbacks=[clock], verbose=0)
    return {
        "step": np.diff(ends)[steps // 4 :].mean(),  # the first ones compile
        "examples": len(next(iter(batches))[1]),
        "input": seconds_each(iter(batches).get_next, len(batches) - 2),
        "gigabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20,
    }


def time_ranking(run_folder: Path, folder: Path) -> tuple[float, float]:
    """Test prefixes ranked a second, and the GFLOP/s of a float32 matrix product."""
    import tensorflow as tf

    from dsan_tf import PreparedData, Run
    from dsan_tf.data.prefixes import Prefixes
    from dsan_tf.evaluation.predictor import Predictor

    run, prefixes = Run(run_folder), Prefixes.of(PreparedData(folder).read("test"))
    predictor = Predictor(run.model)
    predictor.top(prefixes.sample(500), run.popularity)
    start = time.perf_counter()
    predictor.top(prefixes, run.popularity)
    rate = len(prefixes) / (time.perf_counter() - start)
    square = tf.ones((2000, 2000))
    return rate, 16 / seconds_each(lambda: square @ square, 5)


def alone(function: Callable, *arguments: object) -> Any:
    """Call a function in a fresh process."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def whole(source: Path, work: Path, release: Path | None = None) -> None:
    jobs = [(name, "seed-0", []) for name in SPLITS] + [("diginetica", "quick", ["--epochs", 1])]
    rows = []
    for name, tag, options in jobs:
        data, run = prepared(source, work, name), work / "runs" / f"{name}-{tag}"
        cost = dsan("train", data, "--out", run, "--overwrite", *options)
        rows.append([name, f"`{' '.join(map(str, ['dsan train', *options]))}`", cost, ""])
        if release and not options:
            earlier = partial(released, release)
            old_data = prepared(source, work / "release", name, earlier)
            old = earlier("train", old_data, "--out", work / "release" / name, "--overwrite")
            rows[-1][-1] = f"{old}; {cost.seconds / old.seconds:.2f} times that"
    found = dsan("evaluate", run, data, "--no-baselines").found
    rows[-1][1] += f", which reaches {pair(found)}"
    write_table("whole", ["Split", "Command", "Whole process", "Release 0.1.0"], rows)


def steady(source: Path, work: Path) -> None:
    data, rows = prepared(source, work, "diginetica"), []
    for preset, steps in (("default", 300), ("paper", 40)):
        found = alone(time_steps, data, preset, steps)
        for title, part in (
            (f"Training `{preset}`", "step"),
            ("Its input pipeline alone", "input"),
        ):
            rows.append([title, f"{found['examples'] / found[part]:,.0f} examples/s"])
    rate, gflops = alone(time_ranking, work / "runs/diginetica-quick", data)
    rows.append(["Ranking all items", f"{rate:,.0f} sessions/s"])
    rows.append(["A matrix product, for scale", f"{gflops:.0f} GFLOP/s"])
    write_table("steady", ["On Diginetica", "Rate"], rows)


def catalogue(source: Path, work: Path) -> None:
    rows = []
    for items in (40_000, 1_000_000):
        found = alone(time_steps, prepared(source, work, "diginetica"), "default", 100, items)
        rows.append(
            [f"{items:,}", f"{1000 * found['step']:.1f} ms", f"{found['gigabytes']:.1f} GB"]
        )
    write_table("catalogue", ["Items", "A training step", "Peak memory"], rows)


def without_validation(folder: Path, out: Path) -> None:
    """Store the first 95% of the training sessions as data of their own."""
    from dsan_tf.data.prepared import PreparedData, write_prepared

    data = PreparedData(folder)
    sessions = data.read("train")
    earlier = np.arange(len(sessions)) < 0.95 * len(sessions)
    write_prepared(out, data.vocabulary, sessions.select(earlier), sessions.select(~earlier))


def warm(source: Path, work: Path) -> None:
    data, earlier = prepared(source, work, "diginetica"), work / "data/diginetica-earlier"
    start, run = work / "runs/diginetica-earlier", work / "runs/diginetica-warm"
    if not earlier.exists():
        alone(without_validation, data, earlier)
    if not start.exists():
        dsan("train", earlier, "--out", start)
    cost = dsan("train", data, "--out", run, "--from", start, "--overwrite")
    found = dsan("evaluate", run, data, "--no-baselines").found
    write_table("warm", ["Whole process", "HR@20 / MRR@20"], [[cost, pair(found)]])


def main() -> None:
    parts = {part.__name__: part for part in (whole, steady, catalogue, warm)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--release", type=Path, help="a checkout of 0.1.0, to time beside `whole`")
    given = parser.parse_args()
    parts["whole"] = partial(whole, release=given.release)
    for name in given.parts:
        parts[name](given.source, given.work)


if __name__ == "__main__":
    main()
