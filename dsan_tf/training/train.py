"""`train`: prepared data in, a run out."""

import logging
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import keras
import tensorflow as tf

from dsan_tf.core.devices import expect_items
from dsan_tf.core.errors import DsanError
from dsan_tf.core.folders import PathLike, lock
from dsan_tf.core.validation import override
from dsan_tf.data.prepared import PreparedData
from dsan_tf.model.session_model import SessionModel
from dsan_tf.model.settings import Settings
from dsan_tf.runs.run import Run, RunManifest
from dsan_tf.runs.settings import load_settings
from dsan_tf.training.distribution import (
    default_strategy,
    describe_devices,
    is_chief,
    is_multi_worker,
)
from dsan_tf.training.pipeline import TrainingPipeline

log = logging.getLogger(__name__)
_CHANGED_SINCE_FORMAT_1 = {"attention_width", "neighbours", "companions"}


def train(
    data: PreparedData | PathLike,
    out: PathLike,
    *,
    preset: str | None = None,
    config: PathLike | Mapping[str, Any] | None = None,
    epochs: int | None = None,
    seed: int | None = None,
    start_from: Run | PathLike | None = None,
    callbacks: Sequence[keras.callbacks.Callback] = (),
    strategy: tf.distribute.Strategy | None = None,
    overwrite: bool = False,
    model: SessionModel | None = None,
) -> Run | None:
    """Train through `model.fit`, and write the run to `out`. The same call resumes a killed one.

    Args:
        preset: "default" or "paper". Left out, it is the default or the settings of `start_from`.
        config: Settings to change, as a mapping or a YAML or JSON file.
        epochs: Fixes the passes over the data, and skips the search for them.
        start_from: An earlier run, which then learns only the sessions that are new to it.
        callbacks: Passed on to each `fit`.
        strategy: One of `dsan_tf.training.distribution`'s. Left out, all GPUs or workers are used.
        model: An untrained `SessionModel`, with your own encoder or terms, and its own preset.

    Returns:
        The run; or None on a worker other than the first, which writes nothing.
    """
    if model is not None and (not isinstance(model, SessionModel) or preset or start_from):
        raise DsanError(
            "model= takes a dsan_tf.SessionModel or DSAN, and brings its own preset and weights."
        )
    data = data if isinstance(data, PreparedData) else PreparedData(data)
    expect_items(data.manifest.items)
    strategy = strategy or (model.distribute_strategy if model else default_strategy())
    previous = start_from if isinstance(start_from, Run | None) else Run(start_from)
    settings = choose_settings(model.settings if model else preset, config, epochs, seed, previous)
    if model and settings.model != model.architecture:
        raise DsanError("Give the settings under `model` to the model itself, as it is made.")
    out = Path(out)
    RunManifest.check_free(out, overwrite)

    parts = [settings, data.manifest, *([previous.manifest] if previous else [])]
    job = "\n".join(part.model_dump_json() for part in parts)
    job += model.to_json() if model else ""
    log.info(describe_devices(strategy))
    # Workers cannot agree on a checkpoint to resume from, so they always start afresh.
    with TemporaryDirectory() if is_multi_worker(strategy) else workspace(out, job) as folder:
        pipeline = TrainingPipeline(
            data,
            settings,
            Path(folder),
            previous,
            callbacks=callbacks,
            strategy=strategy,
            model=model,
        )
        pipeline.fit()
        pipeline.update("validation")
        if not is_chief(strategy):
            return None
        with RunManifest.staged(out, overwrite) as draft:
            pipeline.save(draft)
    return Run(out)


def choose_settings(
    preset: str | Settings | None,
    config: PathLike | Mapping[str, Any] | None,
    epochs: int | None,
    seed: int | None,
    previous: Run | None,
) -> Settings:
    """The settings for training from scratch, or from a `previous` run."""
    if previous is None:
        return load_settings(preset or "default", config, epochs=epochs, seed=seed)
    earlier = previous.manifest.settings
    # A preset's name also stands for the network that it had when the run was made.
    kept = {"model": earlier.model.model_dump(include=_CHANGED_SINCE_FORMAT_1)}
    start = override(load_settings(preset), kept) if preset else earlier
    settings = load_settings(start, config, update_epochs=epochs, seed=seed)
    settings = override(settings, {"model": {"scale": settings.model.scale or earlier.model.scale}})
    if changed := sorted(
        {name for name, _ in set(settings.model) - set(earlier.model)} - {"shortlist"}
    ):
        raise DsanError(
            f"A warm start keeps the network of {previous.folder}, but these settings differ: "
            f"{', '.join(changed)}. Train from scratch to change them."
        )
    return settings


@contextmanager
def workspace(out: Path, job: str) -> Iterator[Path]:
    """A hidden folder beside `out`. It outlives an interruption, for the same job to resume."""
    out = out.resolve()
    folder = out.with_name(f".{out.name}.training")
    folder.mkdir(parents=True, exist_ok=True)
    with lock(folder / "lock", busy=f"Another training is writing to {out}."):
        state, job_file = folder / "state", folder / "job.json"
        if not job_file.exists() or job_file.read_text("utf-8") != job:
            shutil.rmtree(state, ignore_errors=True)
            job_file.write_text(job, "utf-8")
        state.mkdir(exist_ok=True)
        try:
            yield state
        except DsanError:  # trying again would end the same way
            shutil.rmtree(folder, ignore_errors=True)
            raise
        shutil.rmtree(folder, ignore_errors=True)
