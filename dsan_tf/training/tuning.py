"""`tune`: search on the validation split for better settings, within a budget of time."""

import logging
import math
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import keras
import optuna
import yaml
from optuna.distributions import BaseDistribution, FloatDistribution, IntDistribution
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock, JournalStorage
from optuna.trial import TrialState
from pydantic import BaseModel
from rich.console import Console
from rich.progress import Progress

from dsan_tf.core.errors import DsanError, NotFiniteError
from dsan_tf.core.folders import PathLike, scratch
from dsan_tf.core.memory import forget_models
from dsan_tf.core.validation import override
from dsan_tf.data.prepared import PreparedData
from dsan_tf.evaluation.metrics import quality
from dsan_tf.model.settings import Architecture, Settings
from dsan_tf.runs.run import Run, RunManifest
from dsan_tf.runs.settings import load_settings, read_config
from dsan_tf.training.distribution import default_strategy, is_multi_worker
from dsan_tf.training.pipeline import TrainingPipeline
from dsan_tf.training.train import workspace

log = logging.getLogger(__name__)

SETTINGS_FILE = "settings.yaml"
_RANDOM_TRIALS = 4  # before the sampler and the pruner have anything to go by


class TuningTrial(BaseModel):
    settings: dict[str, float | int]  # those that are searched
    quality: float | None  # validation HR@20 + MRR@20; None if the trial was stopped early
    seconds: float


class Tuning(BaseModel):
    run: Path
    settings_file: Path  # for `train --config`
    trials: list[TuningTrial]  # the default first
    best_trial: int
    validation: dict[str, float]


def tune(
    data: PreparedData | PathLike,
    out: PathLike,
    *,
    minutes: float = 10,
    trials: int | None = None,
    preset: str | None = None,
    config: PathLike | Mapping[str, Any] | None = None,
    seed: int | None = None,
    overwrite: bool = False,
) -> Tuning:
    """Write the best run found to `out`, with its settings. The same call resumes a killed one.

    Args:
        minutes: The budget, over all resumptions. The first trial, the default, always finishes.
        trials: Stop after this many, if the budget lasts that long.
        config: Settings to change, as for `train`. Those that it names are not searched.
    """
    if not 0 < minutes < math.inf or (trials is not None and trials < 1):
        raise DsanError("The minutes and the trials must be above zero.")
    data = data if isinstance(data, PreparedData) else PreparedData(data)
    given = read_config(config)
    settings, out = load_settings(preset or "default", given, seed=seed), Path(out)
    if not data.manifest.validation.examples:
        raise DsanError(f"{data.folder} has no validation examples to tune on.")
    RunManifest.check_free(out, overwrite)

    fixed = {*given, *given.get("model", ())}
    job = f"tune {sorted(fixed)}\n{settings.model_dump_json()}\n{data.manifest.model_dump_json()}"
    with workspace(out, job) as folder, _only_our_progress():
        search = _Search(data, settings, fixed, folder, 60 * minutes)
        with search.bar:
            search.explore(trials or math.inf)
            best = search.confirm()
        with RunManifest.staged(out, overwrite) as draft:
            shutil.copytree(search.run_of(best), draft, dirs_exist_ok=True)
            (draft / SETTINGS_FILE).write_text(
                yaml.safe_dump(search.settings_of(best).model_dump())
            )
        found = [
            TuningTrial(
                settings=trial.params,
                quality=trial.value if trial.state == TrialState.COMPLETE else None,
                seconds=trial.user_attrs["seconds"],
            )
            for trial in search.trials
        ]
        return Tuning(
            run=out,
            settings_file=out / SETTINGS_FILE,
            trials=found,
            best_trial=[trial.number for trial in search.trials].index(best.number),
            validation=Run(out).manifest.validation,
        )


def search_space(start: Mapping[str, Any]) -> dict[str, BaseDistribution]:
    """Ranges around the values that the default settled on."""

    def around(name: str, factor: float, most: float = math.inf) -> BaseDistribution:
        low, high = start[name] / factor, max(min(start[name] * factor, most), start[name])
        if isinstance(start[name], int):
            return IntDistribution(math.ceil(low), int(high), log=True)
        return FloatDistribution(low, high, log=True)

    space = {
        name: FloatDistribution(0, max(0.5, start[name])) for name in ("dropout", "input_dropout")
    }
    ranges: dict[str, tuple] = {
        "epochs": (2.5,),
        "batch_size": (2,),
        "learning_rate": (3,),
        "row_learning_rate": (2.5,),
        "scale": (1.4, 50),
        "width": (1.6,),
    }
    return space | {name: around(name, *limits) for name, limits in ranges.items() if start[name]}


class _Search:
    """An Optuna study in a folder, with a finished run for the default and for the leader."""

    def __init__(
        self, data: PreparedData, settings: Settings, fixed: set[str], folder: Path, seconds: float
    ) -> None:
        self.data, self.settings, self.fixed, self.folder = data, settings, fixed, folder
        self.strategy = default_strategy()
        if is_multi_worker(self.strategy):
            raise DsanError("Tuning runs on one machine. Unset TF_CONFIG.")
        journal = folder / "study.log"
        journal.with_suffix(".log.lock").unlink(missing_ok=True)  # a killed process's
        backend = JournalFileBackend(str(journal), JournalFileOpenLock(str(journal)))
        self.study = optuna.create_study(
            storage=JournalStorage(backend),
            study_name="tune",
            direction="maximize",
            pruner=optuna.pruners.MedianPruner(_RANDOM_TRIALS),
            load_if_exists=True,
        )
        self.study.sampler = optuna.samplers.TPESampler(
            n_startup_trials=_RANDOM_TRIALS, seed=settings.seed + len(self.study.trials)
        )
        for killed in self.study.get_trials(states=[TrialState.RUNNING]):
            self.study.tell(killed.number, state=TrialState.FAIL)
        if self.trials:
            log.info("Resuming after %d trials.", len(self.trials))

        self.budget = seconds
        self._began = time.monotonic() - sum(trial.user_attrs["seconds"] for trial in self.trials)
        console = Console(stderr=True)
        self.bar = Progress(console=console, transient=True, disable=not console.is_terminal)
        self._task = self.bar.add_task("Tuning", total=seconds)

    @property
    def trials(self) -> list[optuna.trial.FrozenTrial]:
        return self.study.get_trials(False, [TrialState.COMPLETE, TrialState.PRUNED])

    @property
    def spent(self) -> float:
        return time.monotonic() - self._began

    def run_of(self, trial: optuna.trial.FrozenTrial | optuna.Trial) -> Path:
        return self.folder / f"run-{trial.number}"

    def settings_of(self, trial: optuna.trial.FrozenTrial | optuna.Trial) -> Settings:
        if trial.number == 0:
            return self.settings
        model = {k: v for k, v in trial.params.items() if k in Architecture.model_fields}
        others = {k: v for k, v in trial.params.items() if k not in model}
        if "batch_size" in others:  # so that it divides between replicas
            others["batch_size"] = math.ceil(others["batch_size"] / 8) * 8
        return override(self.settings, others | {"model": model})

    def explore(self, most: float) -> None:
        if not self.trials:
            self._try_default()
        default = self.trials[0]
        while len(self.trials) < most and default.distributions:
            # What is left once there is time to train the default and the leader again.
            reserve = sum(trial.user_attrs["seconds"] for trial in (default, self.study.best_trial))
            if self.spent + default.user_attrs["seconds"] / 2 > self.budget - reserve:
                break
            self._try(self.study.ask(default.distributions), self.budget - reserve)

    def confirm(self) -> optuna.trial.FrozenTrial:
        """The best of many trials is partly the luckiest, so it must win under a new seed too."""
        default, best = self.trials[0], self.study.best_trial
        if best.number == default.number:
            return default
        found, seed = [], {"seed": (self.settings.seed + 1) % 2**31}
        for trial in (default, best):
            with self._fitted(override(self.settings_of(trial), seed)) as pipeline:
                found.append(quality(pipeline.outcome.validation))
        log.info("Under another seed: %.2f by default, %.2f tuned.", *(100 * q for q in found))
        return best if found[1] > found[0] else default

    def _try_default(self) -> None:
        began = self.spent
        with self._fitted(self.settings) as pipeline:
            self._save(pipeline, self.folder / "run-0")
            best = max(pipeline.trials, key=lambda trial: quality(trial.validation))
            start = dict(pipeline.settings) | dict(pipeline.settings.model)
        start["epochs"] = len(best.history)
        space = {k: v for k, v in search_space(start).items() if k not in self.fixed}
        self.study.add_trial(
            optuna.trial.create_trial(
                params={name: start[name] for name in space},
                distributions=space,
                value=quality(best.validation),
                user_attrs={"seconds": self.spent - began},
            )
        )
        log.info("Trial 1, the default: HR@20 + MRR@20 of %.2f.", 100 * quality(best.validation))

    def _try(self, trial: optuna.Trial, deadline: float) -> None:
        began, leader, value = self.spent, self.study.best_trial, None
        try:
            with self._fitted(self.settings_of(trial), _Pruning(trial, self, deadline)) as pipeline:
                value = quality(pipeline.outcome.validation)
                if value > self.study.best_value:
                    pipeline.callbacks.clear()
                    self._save(pipeline, self.run_of(trial))
        except (optuna.TrialPruned, NotFiniteError):
            value = None
        trial.set_user_attr("seconds", self.spent - began)
        self.study.tell(trial, value, TrialState.PRUNED if value is None else TrialState.COMPLETE)
        if leader.number not in (0, self.study.best_trial.number):
            shutil.rmtree(self.run_of(leader))
        result = "stopped early" if value is None else f"{100 * value:.2f}"
        log.info("Trial %d: %s (best %.2f).", len(self.trials), result, 100 * self.study.best_value)

    @contextmanager
    def _fitted(
        self, settings: Settings, *callbacks: keras.callbacks.Callback
    ) -> Iterator[TrainingPipeline]:
        forget_models()
        advance = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda batch, logs=None: self.bar.update(
                self._task, completed=self.spent
            )
        )
        with scratch(self.folder / "trial") as folder:
            pipeline = TrainingPipeline(
                self.data, settings, folder, callbacks=[advance, *callbacks], strategy=self.strategy
            )
            pipeline.fit()
            yield pipeline

    def _save(self, pipeline: TrainingPipeline, folder: Path) -> None:
        pipeline.update("validation")
        with RunManifest.staged(folder, overwrite=True) as draft:
            pipeline.save(draft)


class _Pruning(keras.callbacks.Callback):
    """Stops a trial that is below the median halfway through or at its end, or is out of time."""

    def __init__(self, trial: optuna.Trial, search: _Search, deadline: float) -> None:
        super().__init__()
        self.trial, self.search, self.deadline = trial, search, deadline

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self.search.spent > self.deadline:
            raise optuna.TrialPruned

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        before, halves = (2 * done // self.params["epochs"] for done in (epoch, epoch + 1))
        if halves > before and "val_hr@20" in logs:
            self.trial.report(quality(logs, "val_"), halves)
            if self.trial.should_prune():
                raise optuna.TrialPruned


@contextmanager
def _only_our_progress() -> Iterator[None]:
    """Quieten Optuna, and each trial's own bar and lines."""
    names = (f"dsan_tf.training.{name}" for name in ("callbacks", "calibration", "pipeline"))
    loggers, verbosity = [logging.getLogger(name) for name in names], optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    for logger in loggers:
        logger.disabled = True
    try:
        yield
    finally:
        optuna.logging.set_verbosity(verbosity)
        for logger in loggers:
            logger.disabled = False
