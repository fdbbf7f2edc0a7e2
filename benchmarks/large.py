"""A simulated log in which a million items are clicked: the cost of training and of the export.

    python benchmarks/large.py WORK [--items 1000000] [--shelf 100] [--release CHECKOUT]

The run and its export stay in WORK, for exports.py and serving.py. The table goes into
docs/benchmarks.md.
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from measuring import Measured, dsan, released, write_table

AISLE = 1000  # items
SESSION_CLICKS = 5


def simulate(items: int, shelf: int) -> pd.DataFrame:
    """Each item is met once in a tour of its shelf. As many sessions again favour popular shelves,
    and now and then stray within the aisle.
    """
    random = np.random.default_rng(0)
    tours = random.permuted(np.arange(items).reshape(-1, shelf), axis=1).reshape(-1, SESSION_CLICKS)
    shelves = (items // shelf * random.random((len(tours), 1)) ** 3).astype(int)
    visits = shelves * shelf + (shelf * random.random(tours.shape) ** 2).astype(int)
    strays = visits // AISLE * AISLE + random.integers(AISLE, size=tours.shape)
    visits = np.where(random.random(tours.shape) < 0.2, strays, visits)
    later = len(visits) // 8  # so that no tour falls into the validation or the test split
    sessions = np.vstack([random.permutation(np.vstack([tours, visits[later:]])), visits[:later]])
    return pd.DataFrame(
        {
            "session_id": np.repeat(np.arange(len(sessions)), SESSION_CLICKS),
            "item_id": random.permutation(items)[sessions.ravel()],
            "timestamp": 1_700_000_000 + np.arange(sessions.size),
        }
    )


def commands(run: Callable[..., Measured], log: Path, work: Path) -> list[Measured]:
    data, trained = work / "data", work / "run"
    return [
        run("prepare", log, "--out", data, "--test-share", 0.01, "--overwrite"),
        run("train", data, "--out", trained, "--epochs", 1, "--overwrite"),
        run("export", trained, "--out", work / "models"),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("work", type=Path)
    parser.add_argument("--items", type=int, default=1_000_000, help=f"a multiple of {AISLE}")
    parser.add_argument("--shelf", type=int, default=100, help="items that are clicked together")
    parser.add_argument("--release", type=Path, help="a checkout of 0.1.0, to measure beside it")
    given = parser.parse_args()
    given.work.mkdir(parents=True, exist_ok=True)
    simulate(given.items, given.shelf).to_csv(log := given.work / "log.csv", index=False)
    columns = {"": ["`prepare`", "`train --epochs 1`", "`export`"]}
    columns[f"{given.items:,} items"] = commands(dsan, log, given.work)
    if given.release:
        earlier = partial(released, given.release)
        columns["Release 0.1.0"] = commands(earlier, log, given.work / "release")
    write_table("large", list(columns), zip(*columns.values(), strict=True))


if __name__ == "__main__":
    main()
