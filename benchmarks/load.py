"""A `dsan serve` on loopback, and callers that put it under load (Linux)."""

import asyncio
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from itertools import cycle
from pathlib import Path

import aiohttp
import grpc
import numpy as np
from tensorflow_serving.apis.predict_pb2 import PredictResponse

from dsan_tf.exporting.tensors import predict_request

DSAN_COMMAND = Path(sys.executable).with_name("dsan")
Call = tuple[str, dict[str, list]]  # a signature and its inputs
Ask = Callable[[], Awaitable[str]]  # sends the next session, and says how that ended


@dataclass
class Served:
    models: Path
    pid: int
    grpc: str
    rest: str

    def megabytes(self) -> int:
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(status.partition("VmRSS:")[2].split()[0]) // 1024

    def cpu_seconds(self) -> float:
        user, system = Path(f"/proc/{self.pid}/stat").read_text().split()[13:15]
        return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")

    def add_version(self, whole: bool = True) -> int:
        """A copy of the first, or one whose weights are cut short."""
        version = max(int(path.name) for path in self.models.glob("[0-9]*")) + 1
        draft = shutil.copytree(self.models / "1", self.models / "draft")
        if not whole:
            next(draft.glob("variables/*.data*")).write_bytes(b"cut short")
        draft.rename(self.models / str(version))
        return version

    async def until(self, version: int, state: str) -> None:
        async with aiohttp.ClientSession(self.rest) as client:
            status = ""
            while state not in status:
                await asyncio.sleep(0.5)
                async with client.get(f"/v1/models/dsan/versions/{version}") as reply:
                    status = await reply.text()


@dataclass
class Tally:
    began: float = field(default_factory=time.perf_counter)
    seconds: list[float] = field(default_factory=list)
    outcomes: Counter[str] = field(default_factory=Counter)

    async def time(self, ask: Ask) -> None:
        sent = time.perf_counter()
        outcome = await ask()
        self.outcomes[outcome] += 1
        self.seconds.append(time.perf_counter() - sent)

    def __str__(self) -> str:
        rate = len(self.seconds) / (time.perf_counter() - self.began)
        return f"{rate:,.0f} requests/s, {percentiles(self.seconds)}, {dict(self.outcomes)}"


def percentiles(seconds: list[float]) -> str:
    median, p99, worst = 1000 * np.percentile(seconds, [50, 99, 100])
    return f"median {median:.2f} ms, p99 {p99:.1f} ms, worst {worst:.0f} ms"


@contextmanager
def serving(version: Path, dsan: Path = DSAN_COMMAND) -> Iterator[Served]:
    with tempfile.TemporaryDirectory() as models:
        shutil.copytree(version, Path(models, "1"))
        command = [dsan, "serve", models, "--port=0", "--rest-api-port=0", "--json"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
            try:
                urls = json.loads(server.stdout.readline())
                yield Served(Path(models), server.pid, urls["grpc"], urls["rest"])
            finally:
                server.terminate()


@asynccontextmanager
async def over_grpc(served: Served, calls: list[Call]) -> AsyncIterator[Ask]:
    requests = (predict_request("dsan", *call) for call in calls)
    bodies = cycle([request.SerializeToString() for request in requests])
    async with grpc.aio.insecure_channel(served.grpc.removeprefix("grpc://")) as channel:
        predict = channel.unary_unary(
            "/tensorflow.serving.PredictionService/Predict",
            response_deserializer=PredictResponse.FromString,
        )

        async def ask() -> str:
            try:
                reply = await predict(next(bodies), timeout=30)
            except grpc.RpcError as error:
                return error.code().name
            return f"version {reply.model_spec.version.value}"

        yield ask


@asynccontextmanager
async def over_rest(served: Served, calls: list[Call]) -> AsyncIterator[Ask]:
    requests = ({"signature_name": signature, "inputs": inputs} for signature, inputs in calls)
    bodies = cycle([json.dumps(request).encode() for request in requests])
    async with aiohttp.ClientSession(served.rest) as client:

        async def ask() -> str:
            async with client.post("/v1/models/dsan:predict", data=next(bodies)) as reply:
                await reply.read()
                return f"HTTP {reply.status}"

        yield ask


async def closed_loop(ask: Ask, callers: int, until: Coroutine) -> Tally:
    """Each caller sends its next request when its last is answered."""
    tally, end = Tally(), asyncio.create_task(until)

    async def caller() -> None:
        while not end.done():
            await tally.time(ask)

    await asyncio.gather(end, *(caller() for _ in range(callers)))
    return tally
