"""A run: the folder that training leaves, and that evaluation and export read."""

import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from pydantic import BaseModel, Field

from dsan_tf.core.columns import GOALS, PURCHASE, Goal, Role
from dsan_tf.core.devices import expect_items
from dsan_tf.core.errors import DsanError, NotFiniteError
from dsan_tf.core.folders import Manifest, PathLike
from dsan_tf.data.catalog import Catalog
from dsan_tf.data.counts import Counts, ItemStats, PairCounts
from dsan_tf.data.fingerprints import Fingerprints
from dsan_tf.data.prepared import SPLITS, PreparedData
from dsan_tf.data.vocabulary import Vocabulary
from dsan_tf.model.settings import Settings

if TYPE_CHECKING:  # a run's manifest and counts are read without TensorFlow
    from dsan_tf.model.session_model import SessionModel

MODEL_FILE, ITEMS_FILE, PAIRS_FILE = "model.keras", "items.npz", "pairs.npz"
MOMENTS_FILE, TENSORBOARD = "row_moments.npy", "tensorboard"
HELD_OUT_FILE = "held_out.npy"


class Trial(BaseModel):
    """One training on the training split, with Keras's logs for each epoch."""

    epochs: int
    history: list[dict[str, float]]
    validation: dict[str, float] = Field(default_factory=dict)  # the first stage's, on a sample


class RunManifest(Manifest):
    kind = "a trained run"

    settings: Settings  # with all that follows from the data filled in
    vocabulary: str  # its fingerprint
    data_vocabulary: str  # the prepared data's, which a warm start extends with older items
    timed: bool = False
    last_time: int | None = None  # of the latest session learned, as `Sessions.times`
    last_sessions: str | None = None  # a digest that finds those sessions in a log with no times
    warm_started: bool = False
    event_types: dict[str, Role] = Field(default_factory=dict)  # as in the data that it learned
    goals: list[Goal] = Field(default_factory=lambda: [GOALS[0]])  # that it has learned
    trials: list[Trial] = Field(default_factory=list)
    calibration: dict[str, float] = Field(default_factory=dict)
    second_stage: str = ""  # what it gained, or why it stepped aside
    validation: dict[str, float] = Field(default_factory=dict)  # before those sessions were learned

    @property
    def learned_until(self) -> datetime | None:
        if not self.timed or self.last_time is None:
            return None
        return datetime.fromtimestamp(self.last_time / 1000, UTC)


class Run:
    """What `train` wrote, opened for reading."""

    def __init__(self, folder: PathLike) -> None:
        self.folder = Path(folder)
        self.manifest = RunManifest.read(self.folder)

    @classmethod
    def save(
        cls,
        folder: PathLike,
        model: "SessionModel",
        vocabulary: Vocabulary,
        popularity: np.ndarray | None = None,
        overwrite: bool = False,
        catalog: Catalog | None = None,
    ) -> Self:
        """Store a model that was trained with `fit`, so that it can be evaluated and exported.

        `popularity` [items] orders the list for sessions with no known click. By default it is
        what `adapt` counted. With neither, that list is empty.
        """
        from dsan_tf.model.session_model import SessionModel

        if not isinstance(model, SessionModel):
            raise DsanError(
                f"A run holds a DSAN or a SessionModel, not a {type(model).__name__}. Make it the "
                "encoder of one: dsan_tf.SessionModel(num_items, encoder=...)."
            )
        if len(vocabulary) != model.num_items:
            raise DsanError(f"The model has {model.num_items} items, but {len(vocabulary)} ids.")
        if popularity is not None and np.shape(popularity) != (model.num_items,):
            raise DsanError(
                f"The popularity of {model.num_items} items cannot be {np.shape(popularity)}."
            )
        items = None
        if popularity is not None or not model.counts:
            items = ItemStats.of_popularity(
                np.zeros(len(vocabulary)) if popularity is None else popularity
            )
        with RunManifest.staged(Path(folder), overwrite) as draft:
            catalog = catalog.aligned(vocabulary.ids) if catalog else model.catalog
            write_run(draft, model, vocabulary, items, catalog, event_types=model.event_types)
            _learned_by(model, vocabulary).write(draft)
        return cls(folder)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary.read(self.folder, self.manifest.vocabulary)

    @cached_property
    def catalog(self) -> Catalog | None:
        """With a row for each item of the vocabulary."""
        return Catalog.read(self.folder)

    @cached_property
    def model(self) -> "SessionModel":
        import keras

        from dsan_tf.runs import version_1  # which also registers our classes with Keras

        expect_items(len(self.vocabulary))
        with self._reading(MODEL_FILE) as path:
            try:
                if self.manifest.stored_version == 1:
                    model: SessionModel = version_1.read_model(path, self.manifest.settings)
                else:
                    model = keras.saving.load_model(path, compile=False)
            except TypeError as error:
                raise DsanError(
                    f"{path} holds a class that this program has not registered with Keras. Use it "
                    "from Python, after importing the module that defines the class."
                ) from error
        model.origins |= {(self.folder.absolute(), None)}
        return model

    @cached_property
    def items(self) -> ItemStats:
        with self._reading(ITEMS_FILE) as path:
            if self.manifest.stored_version > 1:
                return ItemStats.read(path)
            from dsan_tf.runs import version_1

            return version_1.read_items(path)

    @cached_property
    def counts(self) -> Counts | None:
        """What later sessions can be added to, if the run has it."""
        with self._reading(PAIRS_FILE) as path:
            if not path.exists():
                return None
            with np.load(path) as pairs:
                return Counts(
                    pairs["spans"], self.items, PairCounts(pairs["keys"], pairs["counts"])
                )

    @cached_property
    def row_moments(self) -> np.ndarray | None:
        """The optimiser's state for the item rows, which a warm start takes up."""
        with self._reading(MOMENTS_FILE) as path:
            return np.load(path) if path.exists() else None

    @cached_property
    def held_out(self) -> np.ndarray | None:
        """Some validation prefixes, to measure an index on: int [examples, length], padded."""
        with self._reading(HELD_OUT_FILE) as path:
            return np.load(path) if path.exists() else None

    @cached_property
    def learned(self) -> Fingerprints:
        """The sessions that it has learned, and so cannot be tested on."""
        until = int(self.items.last_seen.max()) if self.manifest.timed else None
        return Fingerprints.read(self.folder, until)

    @property
    def popularity(self) -> np.ndarray:
        return self.items.popularity

    @contextmanager
    def _reading(self, name: str) -> Iterator[Path]:
        try:
            yield self.folder / name
        except DsanError:
            raise
        except (OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile) as error:
            raise DsanError(f"{self.folder / name} is missing or damaged.") from error


def _learned_by(model: "SessionModel", vocabulary: Vocabulary) -> Fingerprints:
    """What a model has learned through `fit`.

    Plain arrays leave no trace, so it also counts as having learned the source of its vocabulary.
    """
    origins = model.origins | {(vocabulary.folder, split) for split in SPLITS[:2]}
    learned = Fingerprints()
    for folder in {folder for folder, _ in origins if folder and folder.exists()}:
        if (folder / MODEL_FILE).exists():
            learned |= Run(folder).learned
        else:
            data = PreparedData(folder)
            shards = data.stream(*(split for split in SPLITS if (folder, split) in origins))
            learned |= Fingerprints.of(shards, data.vocabulary, data.manifest.timed)
    return learned


def write_run(
    folder: Path,
    model: "SessionModel",
    vocabulary: Vocabulary,
    /,
    items: ItemStats | None = None,
    catalog: Catalog | None = None,
    row_moments: np.ndarray | None = None,
    **manifest: Any,
) -> None:
    """Fill `folder`. `items` stand in for the model's counts; `manifest` is `RunManifest`'s."""
    if not all(np.isfinite(weight.value.read_value()).all() for weight in model.trainable_weights):
        raise NotFiniteError
    model.save_for_serving(folder / MODEL_FILE)
    vocabulary.write(folder)
    if items is None:
        assert model.counts
        items = model.counts.items
        np.savez(folder / PAIRS_FILE, spans=model.counts.spans, **vars(model.counts.pairs))
    items.write(folder / ITEMS_FILE)
    if catalog:
        catalog.write(folder)
    if row_moments is not None:
        np.save(folder / MOMENTS_FILE, row_moments)
    bought = model.reranker.reads_events and items.roles[:, PURCHASE - 1].any()
    known = {
        "settings": model.settings,
        "vocabulary": vocabulary.fingerprint,
        "goals": list(GOALS if bought else GOALS[:1]),
        "calibration": model.calibration,
    }
    RunManifest(**{"data_vocabulary": vocabulary.fingerprint} | manifest | known).write(folder)
