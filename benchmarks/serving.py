"""Latency and throughput of an export, in process and through `dsan serve`, on loopback (Linux).

    python benchmarks/serving.py MODELS [--parts latency batch grpc rest publish overload ...]
    python benchmarks/serving.py MODELS --events --where 'price<100' --max-per brand=3

With --untrained N, it first exports a model of N items and random weights to MODELS. With --peer
DSAN ITS_MODELS, another installation's `dsan serve` gets the grpc and rest loads too, without
events or rules. The parts `labels`, `swaps`, `idle` and `metrics` run only when they are named.

Sessions are random items, with geometric lengths that average 4.5 clicks. MODELS is left as it is:
the server gets a copy of its newest version.
"""

import argparse
import asyncio
import gc
import resource
import socket
import tempfile
import time
import timeit
from contextlib import ExitStack
from itertools import cycle
from pathlib import Path

import numpy as np
from load import Ask, Call, Served, closed_loop, over_grpc, over_rest, percentiles, serving

from dsan_tf import DSAN, AsyncClient, Client, Recommender, Run, export, label
from dsan_tf.client import plans
from dsan_tf.client.endpoint import Endpoint
from dsan_tf.data.vocabulary import Vocabulary
from dsan_tf.server.metrics import ServerMetrics
from dsan_tf.server.model_manager import ModelManager

PARTS = ["latency", "batch", "grpc", "rest", "publish", "overload"]
SLOW_PARTS = ["labels", "swaps", "idle", "metrics"]


def described(session: list[str], options: argparse.Namespace) -> dict:
    """The arguments of `recommend` beside the session."""
    caps = {column: int(most) for column, most in (cap.split("=") for cap in options.max_per)}
    found = {"where": options.where, "max_per": caps}
    if options.events:
        found["events"] = ["view"] * (len(session) - 1) + ["cart"]
        found["seconds_ago"] = range(30 * len(session), 0, -30)
    return found


def first_call(session: list[str], events=None, seconds_ago=None, **options) -> Call:
    (plan,) = plans.recommend([session], None, [events], [seconds_ago], options, 1)
    return next(plan)


def one_at_a_time(
    name: str, endpoint: Endpoint, sessions: list[list[str]], options: argparse.Namespace
) -> None:
    seconds = []
    for session in [*sessions, sessions[0][:1] * 100_000]:
        arguments, began = described(session, options), time.perf_counter()
        endpoint.recommend(session, **arguments)
        seconds.append(time.perf_counter() - began)
    long = 1000 * seconds.pop()
    print(f"{name}, one at a time: {percentiles(seconds[10:])}; 100,000 clicks in {long:.0f} ms")


async def throughput(served: Served, calls: list[Call], options: argparse.Namespace) -> None:
    for name, connect in [("grpc", over_grpc), ("rest", over_rest)]:
        if name in options.parts:
            async with connect(served, calls) as ask:
                await closed_loop(ask, options.callers, asyncio.sleep(1))
                before = served.cpu_seconds()
                tally = await closed_loop(ask, options.callers, asyncio.sleep(options.seconds))
                each = 1e6 * (served.cpu_seconds() - before) / len(tally.seconds)
                print(f"{name}: {tally}; server {served.megabytes()} MB, {each:.0f} µs of CPU each")


async def publish(served: Served) -> None:
    """A good version, then a broken one, each until the server has tried it."""
    for whole, state in [(True, "AVAILABLE"), (False, "END")]:
        await served.until(await asyncio.to_thread(served.add_version, whole), state)


async def move_a_label(served: Served, session: list[str], callers: int) -> None:
    old, canary, new = (served.add_version() for _ in range(3))
    await served.until(new, "AVAILABLE")
    label(served.models, {"stable": old, "canary": canary})
    await served.until(old, "AVAILABLE")
    await served.until(canary, "AVAILABLE")
    split, visitors, seen = {"stable": 0.9, "canary": 0.1}, cycle(range(1000)), set()

    async def move() -> None:
        await asyncio.sleep(2)
        label(served.models, {"stable": 1})
        await served.until(old, "END")
        await asyncio.sleep(2)

    async with (
        AsyncClient(served.grpc, split=split) as over_one,
        AsyncClient(served.rest, split=split) as over_other,
    ):
        clients = cycle([over_one, over_one, over_other])

        async def ask() -> str:  # a failure ends the benchmark
            own = next(clients).for_visitor(visitor := next(visitors))
            seen.add((visitor, own.label))
            return f"{own.label}={(await own.recommend(session)).version}"

        tally = await closed_loop(ask, callers, move())
    print(f"stable from {old} to 1: {tally}; {len(seen):,} pairs of 1,000 visitors and a label")


async def swap_versions(served: Served, ask: Ask) -> None:
    memory = []
    for _ in range(30):
        await closed_loop(ask, 4, asyncio.sleep(0.2))
        version = served.add_version()
        await served.until(version, "AVAILABLE")
        await asyncio.sleep(1)
        memory.append(served.megabytes())
    print(f"server MB after each of 30 swaps: {memory}")


async def beside_idle_connections(version: Path, calls: list[Call], callers: int) -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, most))  # which the server inherits
    with serving(version) as served, ExitStack() as idle:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(4096, most), most))
        address = ("127.0.0.1", int(served.rest.rpartition(":")[2]))
        for number in range(1100):
            idle.enter_context(socket.create_connection(address)).sendall(b"POST /" * (number % 2))
        for name, connect in [("rest", over_rest), ("grpc", over_grpc)]:
            async with connect(served, calls) as ask:
                tally = await closed_loop(ask, callers, asyncio.sleep(2))
            print(f"{name}, beside 1,100 idle connections with 1,024 descriptors: {tally}")


def time_metrics(local: Recommender, calls: list[Call], rows: int = 16) -> None:
    """What the server records for a batch, which is less than the noise between two loads."""
    signature, first = calls[0]
    inputs = {name: [call[1][name][0] for call in calls[:rows]] for name in first}
    outputs = {name: np.array(column) for name, column in local.call(signature, **inputs).items()}
    metrics = ServerMetrics(ModelManager(local.folder.parent))

    def record() -> None:
        for _ in range(rows):
            with metrics.request("GRPC", "dsan"):
                metrics.queue_microseconds.observe(3000)
        metrics.run_microseconds.observe(3000)
        metrics.batch_rows.observe(rows)
        metrics.lists.record(None, signature, inputs, outputs)

    each = 1e6 * min(timeit.repeat(record, number=100)) / 100 / rows
    print(f"metrics: {each:.1f} µs of CPU for each request")


async def under_load(
    served: Served, sessions: list[list[str]], calls: list[Call], options: argparse.Namespace
) -> None:
    await throughput(served, calls, options)
    async with over_grpc(served, calls) as ask:
        if "publish" in options.parts:
            tally = await closed_loop(ask, options.callers, publish(served))
            print(f"grpc, while publishing: {tally}; server MB {served.megabytes()}")
        if "overload" in options.parts:
            tally = await closed_loop(ask, 5000, asyncio.sleep(5))
            print(f"grpc, 5,000 callers: {tally}; server MB {served.megabytes()}")
        if "swaps" in options.parts:
            await swap_versions(served, ask)
    if "labels" in options.parts:
        await move_a_label(served, sessions[0], options.callers)


def random_sessions(local: Recommender) -> list[list[str]]:
    items = local.item_vectors().items
    print(f"{local.folder}: {len(items):,} items")
    random = np.random.default_rng(0)
    lengths = random.geometric(1 / 4.5, 5000)
    return [[items[row] for row in random.integers(len(items), size=n)] for n in lengths]


def export_untrained(items: int, models: Path) -> None:
    with tempfile.TemporaryDirectory() as run:
        export(Run.save(run, DSAN(items), Vocabulary(tuple(map(str, range(items))))), models)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path)
    parser.add_argument("--parts", nargs="+", choices=PARTS + SLOW_PARTS, default=PARTS)
    parser.add_argument("--seconds", type=float, default=20, help="of load on each protocol")
    parser.add_argument("--callers", type=int, default=32)
    parser.add_argument("--requests", type=int, default=1000, help="sent one at a time")
    parser.add_argument("--untrained", type=int, metavar="N")
    parser.add_argument("--events", action="store_true", help="send event types and ages")
    parser.add_argument("--where", action="append", default=[], metavar="CONDITION")
    parser.add_argument("--max-per", action="append", default=[], metavar="COLUMN=N")
    parser.add_argument("--peer", nargs=2, type=Path, metavar=("DSAN", "ITS_MODELS"))
    options = parser.parse_args()
    if options.untrained:
        export_untrained(options.untrained, options.models)

    local = Recommender(options.models)
    sessions = random_sessions(local)
    calls = [first_call(session, **described(session, options)) for session in sessions]
    gc.freeze()  # or the load generator's own collections would count against the server
    with serving(local.folder) as served:
        if "latency" in options.parts:
            few = sessions[: options.requests]
            one_at_a_time("in process", local, few, options)
            for name, url in {"grpc": served.grpc, "rest": served.rest}.items():
                with Client(url) as client:
                    one_at_a_time(name, client, few, options)
        if "batch" in options.parts:
            began = time.perf_counter()
            local.recommend_many(sessions)
            rate = len(sessions) / (time.perf_counter() - began)
            print(f"in process, in batches: {rate:,.0f} sessions/s")
        asyncio.run(under_load(served, sessions, calls, options))
    if "idle" in options.parts:
        asyncio.run(beside_idle_connections(local.folder, calls, options.callers))
    if "metrics" in options.parts:
        time_metrics(local, calls)
    if options.peer:
        dsan, peer = options.peer[0], Recommender(options.peer[1])
        plain = list(map(first_call, random_sessions(peer)))
        with serving(peer.folder, dsan) as served:
            asyncio.run(throughput(served, plain, options))


if __name__ == "__main__":
    main()
