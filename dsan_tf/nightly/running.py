"""`run_nightly` and `run_every`: a log in, and a new live version out if the gate agrees."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from dsan_tf.client.contract import DEFAULT_K, Ids, check_k, id_texts
from dsan_tf.core.errors import DsanError
from dsan_tf.core.folders import MANIFEST, PathLike, scratch
from dsan_tf.core.memory import forget_models
from dsan_tf.data.catalog import Catalog
from dsan_tf.logs.cursor import Cursor
from dsan_tf.logs.files import Logs
from dsan_tf.logs.options import flag
from dsan_tf.nightly.config import SPLIT_OPTIONS, NightlyConfig, parse_interval
from dsan_tf.nightly.ingestion import Reading, open_timed_log, options_digest
from dsan_tf.nightly.job import NightlyJob
from dsan_tf.nightly.metrics import write_metrics
from dsan_tf.nightly.records import Night
from dsan_tf.nightly.registry import BusyError, FromScratch, Registry, RolledBackError
from dsan_tf.nightly.store import ClickStore
from dsan_tf.runs.settings import load_settings

log = logging.getLogger(__name__)
_REMEMBERED = {"goal", "exclude_seen", "retire_after_days", "history_days", "max_session_clicks"}


def run_nightly(
    logs: Logs,
    out: PathLike,
    *,
    accept: bool = False,
    from_scratch: bool = False,
    never_serve: Ids | None = None,
    k: int = DEFAULT_K,
    preset: str | None = None,
    config: PathLike | Mapping[str, Any] | None = None,
    epochs: int | None = None,
    seed: int | None = None,
    **options: Any,
) -> Night:
    """Learn what is new in a log, and publish to `out/models`. A refusal is returned, not raised.

    Args:
        logs: The whole history or a rolling window of it, as for `prepare`. It must have times.
        out: The job's home: a new folder, or the one that earlier updates used.
        accept: Overrule the checks on the data, and take back the ranges refused since the live
            version. The checks on the model still apply.
        from_scratch: Read the whole log again, and train a new network.
        never_serve: Ids that must not be recommended. By default, the list last given.
        k: Items in each reply.
        preset, config, epochs, seed: As for `train`.
        **options: The fields of `NightlyConfig`, among them those of `prepare` for reading a log.
    """
    runner = Runner.of(
        logs, out, k=k, preset=preset, config=config, epochs=epochs, seed=seed, **options
    )
    return runner.run(accept, from_scratch, never_serve)


def run_every(
    logs: Logs,
    out: PathLike,
    every: str | float,
    *,
    accept: bool = False,
    from_scratch: bool = False,
    never_serve: Callable[[], Ids] | None = None,
    stop: threading.Event | None = None,
    **options: Any,
) -> Iterator[Night]:
    """Update a home at each interval, until `stop` is set. A failure is logged and outlived.

    Between updates it clears Keras's global state, so that memory stays level.

    Args:
        every: Seconds, or text such as "10m".
        accept, from_scratch: These hold for the first update alone.
        never_serve: Asked before each update. Its list is applied whenever it has changed.
        **options: As for `run_nightly`.
    """
    interval, stop = parse_interval(every), stop or threading.Event()
    runner = replace(Runner.of(logs, out, **options), interval=interval)
    if from_scratch:
        runner.order_from_scratch()
    applied, due = None, time.monotonic()
    while not stop.wait(max(due - time.monotonic(), 0)):
        due = max(due, time.monotonic() - interval / 2) + interval
        try:
            ids = id_texts(never_serve()) if never_serve else None
            night = runner.run(accept, never_serve=None if ids == applied else ids)
        except Exception as error:
            log.error("The update failed: %s", error, exc_info=not isinstance(error, DsanError))
        else:
            accept, applied = False, ids
            yield night
        forget_models()


@dataclass(frozen=True)
class Runner:
    """Checked options, and the steps around an update."""

    logs: Logs | None  # None to work on what the home holds
    out: Path
    config: NightlyConfig
    k: int
    training: dict[str, Any]
    interval: float | None = None

    @classmethod
    def of(cls, logs: Logs | None, out: PathLike, k: int = DEFAULT_K, **options: Any) -> Self:
        check_k(k)
        if fixed := [flag(name) for name in SPLIT_OPTIONS if name in options]:
            raise DsanError(f"{', '.join(fixed)} cannot be used: the job makes its own split.")
        training = {
            name: options.pop(name, None) for name in ("preset", "config", "epochs", "seed")
        }
        runner = cls(logs, Path(out), NightlyConfig.checked(**options), k, training)
        if any(value is not None for value in training.values()):
            runner._new_settings()
        return runner

    @cached_property
    def registry(self) -> Registry:
        if not (self.out / MANIFEST).exists():  # so that bad input leaves no home behind
            open_timed_log(self.logs, self.config, Cursor())
            if self.config.items and not self.config.items.exists():
                raise DsanError(f"{self.config.items} does not exist.")
        return Registry.create(self.out)

    def order_from_scratch(self) -> None:
        with self.registry.editing() as manifest:
            manifest.from_scratch = FromScratch(settings=self._new_settings())

    def run(
        self, accept: bool = False, from_scratch: bool = False, never_serve: Ids | None = None
    ) -> Night:
        blocked = None if never_serve is None else id_texts(never_serve)
        registry = self.registry
        if from_scratch:
            self.order_from_scratch()
        reissued = blocked is not None and registry.block(blocked)
        try:
            with registry.job():
                night = self.update(accept)
        except BusyError:
            if not (from_scratch or reissued):
                raise
            summary = f"Another job is using {self.out}, and will keep to this order."
            night = Night(outcome="nothing new", version=registry.live, summary=summary)
        if reissued:
            night.outcome = "refused" if night.outcome == "refused" else "published"
            night.summary = f"The list of items never to serve is live. {night.summary}"
        return night

    def update(self, accept: bool = False) -> Night:
        """Update a held home, and again if it is rolled back or given an order meanwhile."""
        registry, started, night = self.registry, time.monotonic(), None
        try:
            while night is None:
                order = registry.manifest.from_scratch
                try:
                    night = self._update_once(accept)
                except RolledBackError:
                    log.info("The live model was rolled back. Starting again from the one before.")
                if registry.manifest.from_scratch not in (None, order):
                    night = None
            return night
        except (OSError, DsanError) as error:
            state = f"Version {registry.live} is live and whole." if registry.live else ""
            raise DsanError(f"{error} {state or 'Nothing is live.'}") from error
        finally:
            write_metrics(registry, night, time.monotonic() - started, self.config.goal)

    def _update_once(self, accept: bool) -> Night:
        registry, store, config = self.registry, ClickStore(self.registry.clicks), self.config
        with scratch(registry.folder / "update") as workspace:
            options = (self.k, self.training, accept, self.interval)
            job = NightlyJob(registry, store, workspace, config, *options)
            if self.logs is None:
                return job.update(Reading.empty(store.manifest.cursor))
            # Rows mean something else under other options, and a new network gets a fresh look.
            digest = options_digest(config)
            again = bool(job.orders.from_scratch) or store.manifest.options != digest
            store.manifest.options = digest
            store.manifest.config = config.model_dump(include=_REMEMBERED) | {"k": self.k}
            since = Cursor() if again else store.manifest.cursor
            reading = Reading.of(self.logs, config, since, workspace)
            catalog = self.read_catalog(job, reading)
            return job.update(replace(reading, binding=again), catalog)

    def read_catalog(self, job: NightlyJob | None, reading: Reading) -> Catalog | None:
        if not self.config.items:
            return None
        from dsan_tf.data.catalog_reading import read_catalog  # slow to import

        last, clicked = job.last_catalog if job else None, set()
        if not last:  # the log's ids tell which column holds the catalogue's
            clicked = set(reading.clicks["item"].unique().to_pylist())
            clicked.update(job.run.vocabulary.ids if job and job.run else ())
        return read_catalog(self.config.items, last, self.config, clicked)

    def _new_settings(self) -> dict[str, Any]:
        preset, config, epochs, seed = self.training.values()
        settings = load_settings(preset or "default", config, epochs=epochs, seed=seed)
        return settings.model_dump(mode="json")
