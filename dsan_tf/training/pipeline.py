"""What `dsan train` runs: fit on the training split, choose on validation, then learn the rest."""

import logging
import math
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from dsan_tf.core.errors import DsanError
from dsan_tf.core.validation import override
from dsan_tf.data.counts import NOT_SEEN, Counts, ItemStats, fading_spans
from dsan_tf.data.dataset import PrefixDataset
from dsan_tf.data.fingerprints import Fingerprints
from dsan_tf.data.prefixes import Prefixes
from dsan_tf.data.prepared import SPLITS, PreparedData, Split
from dsan_tf.evaluation.metrics import quality
from dsan_tf.evaluation.predictor import Predictor
from dsan_tf.model.dsan import DSAN
from dsan_tf.model.initializers import follow_pairs
from dsan_tf.model.metrics import MRR, HitRate
from dsan_tf.model.session_model import SessionModel
from dsan_tf.model.settings import Settings
from dsan_tf.model.trainer import EXAMPLES_WORTH_COMPILING
from dsan_tf.retrieval.recall import RECALL_SESSIONS
from dsan_tf.runs.run import HELD_OUT_FILE, TENSORBOARD, Run, Trial, write_run
from dsan_tf.training.calibration import Calibration, Outcome, validation_sessions
from dsan_tf.training.callbacks import AttentionLogs, Checkpoint, Logs, ProgressBar
from dsan_tf.training.distribution import from_chief, is_multi_worker
from dsan_tf.training.tensorboard import write_projector, write_summaries
from dsan_tf.training.warm_start import WarmStart, digest

log = logging.getLogger(__name__)

DAY = 86_400_000  # ms
_EPOCH_VALIDATION_EXAMPLES = 5000
_FIRST_EPOCHS, _MAX_EPOCHS, _MAX_EARLY_STOPPED_EPOCHS = 2, 16, 14
_SEARCH_EXAMPLES = 1_500_000  # the work that all trials together may take: about a minute
_MIN_GAIN = 0.002
_RECENCIES = (1 / 8, 1 / 32)


class TrainingPipeline:
    """Call `fit`, `update` and `save` in turn. After either of the first two, `model` is ready to
    rank, and `predictor` and `items` describe it.

    Args:
        workspace: A folder for checkpoints and logs. Training resumes from what it finds there.
        previous: A run to start from. Only the sessions that are new to it are then learned.
        retired: Ids that must not be recommended, though sessions may still hold them.
        retire_after_days: Retires the items with no click in that many days before the log's end.
        new: Which sessions of each split are new, bool [sessions]. By default, the later ones.
        interval_seconds: How often the run's counts will be brought up to date, if they will be.
        model: One to train in place of a new DSAN.
    """

    def __init__(
        self,
        data: PreparedData,
        settings: Settings,
        workspace: Path,
        previous: Run | None = None,
        retired: Iterable[str] = (),
        retire_after_days: float | None = None,
        callbacks: Sequence[keras.callbacks.Callback] = (),
        strategy: tf.distribute.Strategy | None = None,
        new: Mapping[Split, np.ndarray] | None = None,
        interval_seconds: float | None = None,
        model: SessionModel | None = None,
    ) -> None:
        self.data, self.workspace, self.callbacks = data, workspace, list(callbacks)
        self.interval_seconds = interval_seconds if data.manifest.timed else None
        self.strategy = strategy or tf.distribute.get_strategy()
        self.trials: list[Trial] = []
        self.outcome = Outcome({}, "")
        self._learned: list[Split] = []

        self._times = {
            split: np.concatenate([[], *(shard.times for shard in data.stream(split))])
            for split in SPLITS
        }
        self._retire_before = NOT_SEEN + 1
        if retire_after_days is not None and data.manifest.timed:
            self._retire_before = self._last_time(*SPLITS) - int(retire_after_days * DAY)
        self.warm = WarmStart(previous, data, self._retire_before) if previous else None
        after = self.warm.learned_until() if self.warm and not new else -math.inf
        self._new = {split: times > after for split, times in self._times.items()} | dict(new or {})
        if not data.manifest.train.clicks > data.manifest.train.sessions:
            raise DsanError(f"{data.folder} has no training examples: no session is long enough.")
        if not any(self._new[split].any() for split in (SPLITS if new else SPLITS[:2])):
            raise DsanError(f"{data.folder} holds no session that the run has not learned already.")
        self.vocabulary = self.warm.vocabulary if self.warm else data.vocabulary
        self._allowed = ~np.isin(np.arange(len(self.vocabulary)), self.vocabulary.rows(retired))
        self._validation = validation_sessions(data, self._new["validation"])
        self._counts = self._count_training_split()

        keras.utils.set_random_seed(settings.seed)
        batch_size = PrefixDataset.of(data, {"train": None}, settings.batch_size).batch_size
        settings = override(settings, {"batch_size": batch_size})
        with self.strategy.scope():
            if model:
                model.settings = settings
            elif self.warm:
                model = self.warm.model(settings, self._counts)
            self.model = model or DSAN(len(self.vocabulary), settings)
        self._update_epochs = settings.update_epochs

    @property
    def settings(self) -> Settings:
        return self.model.settings

    @property
    def items(self) -> ItemStats:
        assert self.model.counts
        return self.model.counts.items

    def fit(self) -> None:
        """Learn the training split, and fit to the validation split what is left open."""
        model, counts = self.model, self._counts
        del self._counts
        self._learned = ["train"]
        examples = self._first_examples = self._dataset({"train": self._new["train"]})
        compiles = examples.examples >= EXAMPLES_WORTH_COMPILING and model.packs_sessions
        with self.strategy.scope():
            if not self.warm:
                model.adapt(self.data, counts)
            model.compile(metrics=[HitRate(20), MRR(20)], jit_compile=compiles)
        self.predictor = Predictor(model)
        self.predictor.refresh()
        self._calibration = Calibration(
            self.predictor, self._validation, self.data.manifest.min_prefix, self.interval_seconds
        )
        if self.warm:
            self.warm.copy_moments(model)
            self._set_counts(self.warm.remember(counts, self._new["train"].mean()))
            history = self._learn_new(["train"], validate=True)
            self._add_trial(len(history), history)
        else:
            self._set_counts(counts.as_learned())
            self._choose_epochs(examples)
            self._choose_recency()
        self.outcome = self._calibration.finish()

    def update(self, *splits: Split) -> None:
        """Learn later splits too, after which they can no longer measure the model."""
        tower, before = self.model.tower, self.model.counts
        self.predictor.refresh()
        assert before
        after = before.add(self.data.stream(*splits))
        if self.settings.clustering_rounds:
            clicked = np.flatnonzero(after.items.clicks > before.items.clicks)
            moves = follow_pairs(tower.directions(), clicked, before.pairs, after.pairs)
            rows = tower.own_rows(clicked)
            tower.set_rows(clicked, rows + moves * np.linalg.norm(rows, axis=1, keepdims=True))
        self._set_counts(after)
        self._learned += splits
        self._learn_new(splits)

    def save(self, folder: Path) -> None:
        """Write the run into an empty folder."""
        data, model, vocabulary = self.data, self.model, self.vocabulary
        board = folder / TENSORBOARD
        if (self.workspace / TENSORBOARD).exists():
            shutil.copytree(self.workspace / TENSORBOARD, board)
        moments, timed = model.optimizer.row_moments, data.manifest.timed
        last_time = self._last_time(*self._learned)
        earlier = self.warm.previous.manifest.event_types if self.warm else {}
        write_run(
            folder,
            model,
            vocabulary,
            catalog=model.catalog,
            row_moments=None if moments is None else moments.numpy(),
            data_vocabulary=data.manifest.vocabulary,
            timed=timed,
            last_time=last_time,
            last_sessions=None if timed else digest(data, last_time),
            warm_started=self.warm is not None,
            event_types=earlier | data.manifest.event_types,
            trials=self.trials,
            **self.outcome._asdict(),
        )
        learned = Fingerprints.of(data.stream(*self._learned), data.vocabulary, timed)
        (learned | self.warm.previous.learned if self.warm else learned).write(folder)
        examples = Prefixes.of(self._validation)
        if len(examples):
            sample = examples.sample(RECALL_SESSIONS).padded(model.architecture.max_length)
            np.save(folder / HELD_OUT_FILE, sample)
        write_summaries(board, model, vocabulary, self.outcome.validation, examples)
        write_projector(board, model, vocabulary, self.items.clicks)

    def _last_time(self, *splits: Split) -> int:
        return int(max(self._times[split].max(initial=0) for split in splits))

    def _count_training_split(self) -> Counts:
        train, validation = self.data.manifest.train, self.data.manifest.validation
        clicks_per_update = math.inf
        if self.interval_seconds:
            period = np.ptp(self._times["train"]) + 1
            clicks_per_update = train.clicks * self.interval_seconds * 1000 / period
        spans = fading_spans(train.clicks + validation.clicks, clicks_per_update)
        return Counts.empty(len(self.vocabulary), spans).add(self.data.stream("train"))

    def _set_counts(self, counts: Counts) -> None:
        """Set the counts of sessions that the network is about to learn."""
        model = self.model
        if model.counts is None or model.counts.pairs is not counts.pairs:
            model.set_counts(counts)  # which places the new items
        model.set_learned()
        for table in model.tower.trainable_weights if is_multi_worker(self.strategy) else ():
            table.assign(from_chief(self.strategy, table.numpy()))
        current = self._allowed & ((self.items.last_seen >= self._retire_before) | model.listed)
        model.servable.assign(model.servable.numpy() & current)

    def _choose_epochs(self, examples: PrefixDataset) -> None:
        """Train from scratch for each number of epochs that is worth trying, and keep the best."""
        model = self.model
        outcomes: list[tuple[Logs, Checkpoint, dict[str, float]]] = []
        # At a constant learning rate any epoch may be the last, so one training tries them all.
        stops_early = not (self.settings.epochs or self.settings.linear_decay)
        start = Checkpoint(model, self.workspace)
        if not self.settings.epochs:
            start.save("start")
        for epochs in epochs_to_try(self.settings, examples.examples, self.trials):
            if outcomes:
                start.load("start")
            model.set_calibration({})
            name = f"{epochs}-epochs"
            checkpoint = Checkpoint(
                model, self.workspace / name, stops_early and len(self._validation) > 0
            )
            checkpoint.resume()
            done = epochs if checkpoint.exhausted else len(checkpoint.history)
            self._fit(examples, range(done, epochs), name, True, checkpoint)
            if checkpoint.stops_early:
                checkpoint.restore_best()
            found = self._add_trial(epochs, checkpoint.history)
            outcomes.append((found, checkpoint, model.calibration))
        if len(outcomes) > 1:
            _, checkpoint, calibration = max(outcomes, key=lambda outcome: quality(outcome[0]))
            checkpoint.restore_best()
            model.set_calibration(calibration)
        # The latest sessions get no more passes than the others had.
        self._update_epochs = min(self._update_epochs, checkpoint.best_epoch + 1)

    def _choose_recency(self) -> None:
        """Go once more over ever later shares of the training split, for as long as that pays."""
        model, given = self.model, self.settings.recency
        best = max((quality(t.validation) for t in self.trials if t.validation), default=None)
        searches = not (given or self.settings.epochs or best is None)
        kept, chosen = Checkpoint(model, self.workspace), given or 1.0
        for share in _RECENCIES if searches else [chosen] * (chosen < 1):
            kept.save("kept")
            calibration = model.calibration
            log.info("Going over the latest %.3g%% of the training split again.", 100 * share)
            self._learn_more({"train": self._latest(share)["train"]}, 1, f"latest-{share:.3g}")
            found = self._fit_terms()
            if searches and quality(found) < (best or 0) + _MIN_GAIN:
                kept.load("kept")
                model.set_calibration(calibration)
                break
            best, chosen = quality(found) if found else None, share
        model.settings = override(model.settings, {"recency": chosen})

    def _latest(self, share: float) -> dict[Split, np.ndarray]:
        """The latest share of the training split, and all that was learned after it."""
        flags = {split: np.ones(len(self._times[split]), bool) for split in self._learned}
        return flags | {
            "train": np.arange(len(flags["train"])) >= (1 - share) * len(flags["train"])
        }

    def _learn_new(self, splits: Sequence[Split], validate: bool = False) -> list[Logs]:
        """Learn the new sessions, mixed with older ones so that those are not forgotten."""
        new = {split: self._new[split] & (split in splits) for split in self._learned}
        old = {s: f & ~new[s] for s, f in self._latest(self.settings.recency or 1).items()}
        count, old_count = (sum(flags.sum() for flags in part.values()) for part in (new, old))
        if not count:
            return []
        log.info("Learning the new sessions of the %s split.", " and the ".join(splits))
        random = np.random.default_rng(self.settings.seed)
        share = self.settings.revision * count / max(old_count, 1)
        chosen = {s: new[s] | (old[s] & (random.random(len(new[s])) < share)) for s in new}
        return self._learn_more(chosen, self._update_epochs, f"update-{splits[0]}", validate)

    def _learn_more(
        self, chosen: Mapping[Split, np.ndarray], epochs: int, name: str, validate: bool = False
    ) -> list[Logs]:
        """Teach a trained model more, at a lower rate that always decays."""
        examples, first = self._dataset(chosen), self._first_examples
        if first.examples >= EXAMPLES_WORTH_COMPILING:
            # Longer prefixes come in smaller batches, which fit the grid that is already compiled.
            fitting = min(0.95 * (first.mean_length + 1) / (examples.mean_length + 1), 1)
            examples = replace(examples, batch_size=max(int(first.batch_size * fitting), 1))
        optimizer, settings = self.model.optimizer, self.settings
        optimizer.learning_rate.assign(settings.learning_rate * settings.update_rate)
        optimizer.linear_decay = True
        return self._fit(examples, range(epochs), name, validate) if examples.examples else []

    def _dataset(self, chosen: Mapping[Split, np.ndarray]) -> PrefixDataset:
        settings = self.settings
        return PrefixDataset.of(
            self.data,
            chosen,
            settings.batch_size,
            min_prefix=1 if settings.short_prefixes else self.data.manifest.min_prefix,
            max_length=settings.model.max_length,
            seed=settings.seed,
        )

    def _fit(
        self,
        examples: PrefixDataset,
        epochs: range,
        name: str,
        validate: bool,
        *last_callbacks: keras.callbacks.Callback,
    ) -> list[Logs]:
        """Run `model.fit`, and return each epoch's logs."""
        if not epochs:
            return []
        progress, length = ProgressBar(examples.examples), self.settings.model.max_length
        callbacks, validation = [progress], None
        if validate and (count := self._validation.count_examples(self.data.manifest.min_prefix)):
            new = self._new["validation"]
            stride = math.ceil(
                count * new.sum() / len(self._validation) / _EPOCH_VALIDATION_EXAMPLES
            )
            sample: dict[Split, np.ndarray] = {
                "validation": new & ((np.cumsum(new) - 1) % stride == 0)
            }
            validation = PrefixDataset.of(self.data, sample, max_length=length)
            callbacks.append(
                AttentionLogs(Prefixes.of(self._validation).sample(500).events(length))
            )
        board = keras.callbacks.TensorBoard(self.workspace / TENSORBOARD / name, write_graph=False)
        with progress.bar:
            columns = self.model.fit(
                examples.build(epochs),
                initial_epoch=epochs.start,
                epochs=epochs.stop,
                steps_per_epoch=examples.steps,
                validation_data=validation.build() if validation and validation.steps else None,
                callbacks=[*callbacks, board, *self.callbacks, *last_callbacks],
                verbose=0,
            ).history
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def _add_trial(self, epochs: int, history: list[Logs]) -> dict[str, float]:
        found = self._fit_terms()
        if epochs:
            self.trials.append(Trial(epochs=epochs, history=history, validation=found))
        return found

    def _fit_terms(self) -> dict[str, float]:
        """The first stage's validation metrics, on which all workers then decide alike."""
        found = self._calibration.fit_terms()
        return dict(zip(found, from_chief(self.strategy, np.array([*found.values()])), strict=True))


def epochs_to_try(settings: Settings, examples: int, trials: Sequence[Trial]) -> Iterator[int]:
    """Double the epochs while that pays and is cheap. The caller adds each result to `trials`."""
    if settings.epochs or not settings.linear_decay:
        yield settings.epochs or _MAX_EARLY_STOPPED_EPOCHS
        return
    yield _FIRST_EPOCHS
    while trials[-1].validation:
        epochs = 2 * trials[-1].epochs
        work = (epochs + sum(trial.epochs for trial in trials)) * examples
        found = [0.0] + [quality(trial.validation) for trial in trials]
        if epochs > _MAX_EPOCHS or work > _SEARCH_EXAMPLES or found[-1] < found[-2] + _MIN_GAIN:
            return
        yield epochs
