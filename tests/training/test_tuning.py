"""The search, with a pipeline whose quality is a known function of its settings; then for real."""

import json
import math
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

import dsan_tf
from dsan_tf import DsanError, Run
from dsan_tf.cli.main import app
from dsan_tf.core.validation import override
from dsan_tf.data.prepared import write_prepared
from dsan_tf.runs.run import RunManifest, Trial
from dsan_tf.runs.settings import load_settings
from dsan_tf.training import tuning


@pytest.fixture
def world(monkeypatch):
    """An epoch takes ten seconds of a made-up clock. `quality` and `killed_at` may be changed."""
    world = SimpleNamespace(now=0.0, started=[], epochs=0, killed_at=None)
    world.quality = lambda settings: 0.8 - abs(settings.model.dropout - 0.4)

    class Pipeline:
        def __init__(self, data, settings, folder, callbacks, strategy):
            if len(world.started) == world.killed_at:
                raise KeyboardInterrupt
            world.started.append(settings)
            filled = {"batch_size": 64, "model": {"scale": settings.model.scale or 12.0}}
            self.settings, self.callbacks = override(settings, filled), callbacks

        def fit(self):
            epochs, found = self.settings.epochs or 4, world.quality(self.settings)
            for epoch in range(epochs):
                world.now, world.epochs = world.now + 10, world.epochs + 1
                for callback in self.callbacks:
                    callback.set_params({"epochs": epochs})
                    callback.on_train_batch_end(0)
                    callback.on_epoch_end(epoch, {"val_hr@20": found, "val_mrr@20": 0})
            self.outcome = SimpleNamespace(validation={"hr@20": found, "mrr@20": 0})
            self.trials = [Trial(epochs=epochs, history=[{}] * epochs, **vars(self.outcome))]

        def update(self, split):
            assert split == "validation"

        def save(self, folder):
            names = {"vocabulary": "", "data_vocabulary": ""}
            RunManifest(settings=self.settings, **names, **vars(self.outcome)).write(folder)

    monkeypatch.setattr(tuning, "TrainingPipeline", Pipeline)
    monkeypatch.setattr(tuning, "time", SimpleNamespace(monotonic=lambda: world.now))
    monkeypatch.setattr(tuning, "forget_models", lambda: None)
    return world


def command(data, out, *options):
    arguments = ["tune", data.folder, "--out", out, "--json", *options]
    result = CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)
    return json.loads(result.stdout)


def test_it_finds_a_better_setting_in_its_budget_and_stops_poor_trials(world, shop_data, tmp_path):
    found = command(shop_data, tmp_path / "run", "--minutes", 20)
    assert world.started[0] == load_settings()
    assert 18 * 60 < world.now <= 20 * 60 + 10
    assert (
        load_settings(config=found["settings_file"]).model
        == Run(tmp_path / "run").manifest.settings.model
    )
    assert Run(tmp_path / "run").manifest.settings.model.dropout == pytest.approx(0.4, abs=0.05)
    assert found["trials"][found["best_trial"]]["quality"] == found["validation"]["hr@20"]
    assert world.epochs < 0.9 * sum(settings.epochs or 4 for settings in world.started)
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_a_trial_that_was_only_lucky_does_not_replace_the_default(world, shop_data, tmp_path):
    world.quality = lambda s: 0.5 if s.epochs is None else 0.6 if s.seed == 7 else 0.4
    found = command(shop_data, tmp_path / "run", "--trials", 3, "--seed", 7)
    assert [trial["quality"] for trial in found["trials"]] == [0.5, 0.6, 0.6]
    assert found["best_trial"] == 0
    assert load_settings(config=found["settings_file"]) == load_settings(seed=7)


def test_a_killed_search_resumes_with_the_time_that_is_left(world, shop_data, tmp_path):
    world.killed_at = 5
    with pytest.raises(KeyboardInterrupt):
        dsan_tf.tune(shop_data, tmp_path / "run")
    world.killed_at = None
    found = dsan_tf.tune(shop_data, tmp_path / "run")
    assert world.started.count(load_settings()) == 1
    assert len(set(map(str, world.started))) == len(world.started) > 8
    assert len(found.trials) >= len(world.started) - 2 and world.now <= 610


def test_what_the_user_has_set_is_not_searched(world, shop_data, tmp_path):
    (config := tmp_path / "settings.yaml").write_text("model: {dropout: 0.5}\nepochs: 2")
    options = ["--trials", 4, "--preset", "paper", "--config", config]
    command(shop_data, tmp_path / "run", *options)
    assert {(s.model.dropout, s.epochs, s.amsgrad) for s in world.started} == {(0.5, 2, True)}
    assert len({settings.learning_rate for settings in world.started}) == 4
    with pytest.raises(DsanError, match="--overwrite"):
        command(shop_data, tmp_path / "run", *options)
    command(shop_data, tmp_path / "run", *options, "--overwrite")


@pytest.mark.parametrize("options", [{"minutes": 0}, {"minutes": math.nan}, {"trials": 0}])
def test_an_empty_budget_is_refused(shop_data, tmp_path, options):
    with pytest.raises(DsanError, match="above zero"):
        dsan_tf.tune(shop_data, tmp_path / "run", **options)


def test_the_real_pipeline_leaves_a_run_with_its_settings(shop, tmp_path, monkeypatch):
    monkeypatch.setattr(tuning._Search, "confirm", lambda search: search.study.best_trial)
    monkeypatch.setattr(tuning.TrainingPipeline, "_fit", lambda *_: [])
    monkeypatch.setattr("dsan_tf.training.callbacks.Checkpoint.restore_best", lambda _: None)
    splits = (shop.sessions.select(slice(start, start + 150)) for start in (0, 150))
    data = write_prepared(tmp_path / "data", shop.vocabulary, *splits)
    quick = {"epochs": 1, "batch_size": 256, "calibrate": False, "model": {"shortlist": 0}}
    found = dsan_tf.tune(data, tmp_path / "run", minutes=1e6, trials=2, config=quick)
    assert len(found.trials) == 2 and found.trials[0].settings != found.trials[1].settings
    assert found.trials[found.best_trial].quality == max(trial.quality for trial in found.trials)
    run, stored = Run(found.run), load_settings(config=found.settings_file)
    assert run.model.architecture.width == stored.model.width
    assert stored.learning_rate == found.trials[found.best_trial].settings["learning_rate"]
