"""The job on a real log as it grows, and under SIGKILL. For accuracy, see `dsan replay`.

python -m benchmarks.nightly updates LOG    # a CSV with a `timestamp` in epoch seconds
python -m benchmarks.nightly kill
"""

import multiprocessing
import shutil
import subprocess
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import typer

from dsan_tf import Client, Recommender, Run, run_nightly, versions
from dsan_tf.core.memory import forget_models
from dsan_tf.nightly.running import Runner
from tests.nightly.helpers import QUICK, append, day, days

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command()
def updates(
    log: Path,
    count: int = 144,
    minutes: int = 10,
    first_days: float = 2,
    commands: bool = typer.Option(False, help="Run each as `dsan run`, and not in this process."),
    port: int = typer.Option(0, help="Also serve the home here, and send it requests."),
) -> None:
    """A first run, and then updates as the file is appended to: time, memory and disk of each."""
    clicks = pd.read_csv(log)
    slots = np.maximum((clicks.timestamp - clicks.timestamp.min() - first_days * 86_400), -1)
    slots = slots // (60 * minutes)
    with TemporaryDirectory() as scratch:
        path, home = Path(scratch, "clicks.csv"), Path(scratch, "home")
        runner = Runner.of(path, home)

        def update(slot: int) -> tuple[float, float]:
            append(path, clicks[slots == slot])
            started, used = time.monotonic(), _cpu_seconds("self", children=True)
            if commands:
                subprocess.run(["dsan", "run", path, "--out", home], capture_output=True)
            else:
                runner.run()
                forget_models()  # as `run_every` does
            taken = time.monotonic() - started, _cpu_seconds("self", children=True) - used
            live = versions(home).versions[-1]
            disk = sum(file.stat().st_size for file in home.rglob("*") if file.is_file())
            memory = int(Path("/proc/self/statm").read_text().split()[1]) * 4096
            print(
                f"{slot + 1}: version {live.version} of network {live.network}; {taken[0]:.1f} s, "
                f"{taken[1]:.1f} s of CPU; {memory / 1e6:.0f} MB memory, {disk / 1e6:.0f} MB disk",
                flush=True,
            )
            return taken

        first = update(-1)
        with _under_load(home, port, lambda: clicks.item_id.sample(3).tolist()):
            median = np.median([update(slot) for slot in range(count)], axis=0)
        print(
            "The median update takes {:.1%} of the first run, {:.1%} in CPU.".format(
                *median / first
            )
        )


@contextmanager
def _under_load(home: Path, port: int, session: Callable[[], list]) -> Iterator[None]:
    """`dsan serve` on loopback, with one client that asks ten times a second."""
    if not port:
        yield
        return
    stop, answers, sessions = threading.Event(), Counter(), [session() for _ in range(100)]

    def ask() -> None:
        client = Client(f"http://127.0.0.1:{port}")
        while not stop.wait(0.1):
            try:
                answers[client.recommend(sessions[answers.total() % 100]).version] += 1
            except ValueError:
                answers["failed"] += bool(answers.total())  # not while it is starting

    options = ["--port", str(port + 1), "--rest-api-port", str(port)]
    with subprocess.Popen(["dsan", "serve", home / "models", *options]) as server:
        (load := threading.Thread(target=ask)).start()
        try:
            yield
        finally:
            stop.set()
            load.join()
            server.terminate()
    failed = answers.pop("failed", 0)
    print(f"{answers.total():,} answers from {len(answers)} versions, and {failed} failures.")


@app.command()
def kill(kills: int = 20, seed: int = 0) -> None:
    """Kill an update at random moments. After each, ask the live version and run it again."""
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["dsan_tf.nightly.candidate", "dsan_tf.exporting.export"])
    rng, clicks = np.random.default_rng(seed), pd.concat([days(1, 3), day(4)])
    with TemporaryDirectory() as scratch:
        run_nightly(days(1, 3), before := Path(scratch, "before"), **QUICK)

        def start(home: Path) -> multiprocessing.process.BaseProcess:
            job = processes.Process(
                target=run_nightly, args=(clicks, shutil.copytree(before, home))
            )
            job.start()
            return job

        job = start(Path(scratch, "whole"))
        length = 0.0  # in the job's own CPU time, which a busy machine does not stretch
        while job.is_alive():
            length = max(length, _cpu_seconds(job.pid))
            time.sleep(0.01)

        for number in range(kills):
            home, moment = Path(scratch, str(number)), (number + rng.random()) / kills
            job = start(home)
            while job.is_alive() and _cpu_seconds(job.pid) < moment * length:
                time.sleep(0.01)
            job.kill()
            job.join()
            live = Recommender(home / "models")
            assert len(live.recommend(["i1"]).items) == 20
            night = run_nightly(clicks, home)
            assert night.outcome == ("published" if live.folder.name == "1" else "nothing new")
            assert Run(home / "runs" / str(night.version)).items.clicks.sum() == len(clicks)
            print(
                f"at {moment:.0%}: exit code {job.exitcode}, version {live.folder.name} answers, "
                f"next run: {night.outcome}",
                flush=True,
            )


def _cpu_seconds(pid: int | str | None, children: bool = False) -> float:
    """On Linux; 0 for a process that has ended."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return 0.0
    return sum(map(int, fields[11 : 15 if children else 13])) / 100


if __name__ == "__main__":
    app()
