import json
import shutil

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import dsan_tf
from dsan_tf import DsanError, Run, Vocabulary
from dsan_tf.core import devices
from dsan_tf.core.errors import NotFiniteError
from dsan_tf.data.prefixes import Prefixes
from dsan_tf.data.prepared import write_prepared
from dsan_tf.data.sessions import Sessions, counting_within
from dsan_tf.evaluation.predictor import Predictor
from dsan_tf.training import distribution

TINY = {"model": {"width": 16, "position_width": 4, "max_length": 3}, "batch_size": 32}


def at_epoch(number, action):
    callback = keras.callbacks.Callback()
    callback.on_epoch_begin = lambda epoch, logs=None: epoch == number and action(callback.model)
    return callback


def interrupt(model):
    raise KeyboardInterrupt


def walks(rng, count, first, last):
    """Sessions that count upwards within a range of items."""
    starts = rng.integers(first, last - 2, count)
    return [[start, start + 1, start + 2] for start in starts]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Items 20 to 29 appear only in the validation split."""
    rng, folder = np.random.default_rng(0), tmp_path_factory.mktemp("walks") / "data"
    validation = Sessions.from_lists(walks(rng, 50, 0, 20) + walks(rng, 150, 20, 30))
    validation.times[:] += 400
    vocabulary = Vocabulary(tuple(f"item {number}" for number in range(30)))
    return write_prepared(
        folder, vocabulary, Sessions.from_lists(walks(rng, 400, 0, 20)), validation
    )


@pytest.fixture(scope="module")
def run(data):
    return dsan_tf.train(data, data.folder.with_name("run"), config=TINY, epochs=3, seed=7)


def test_validation_is_measured_first_and_learned_afterwards(run):
    assert run.manifest.validation["hr@20"] == 0.25  # the rest were unknown until then
    assert np.argmax(run.model(np.int32([[4, 5], [24, 25]])), axis=1).tolist() == [6, 26]


def test_a_trained_paper_model_scores_by_the_cosine_alone(data, tmp_path):
    model = dsan_tf.train(data, tmp_path / "run", preset="paper", config=TINY, epochs=1).model
    sessions, vectors = np.int32([[4, 5, 4]]), model.embedding.items.numpy()
    cosines = model.encode(sessions).query.numpy() @ vectors.T / np.linalg.norm(vectors, axis=1)
    np.testing.assert_allclose(model(sessions), cosines, atol=1e-4)


def test_a_killed_training_resumes_to_the_very_same_model(run, data, tmp_path):
    options = {"config": TINY, "epochs": 3, "seed": 7}
    with pytest.raises(KeyboardInterrupt):
        dsan_tf.train(data, tmp_path / "run", callbacks=[at_epoch(2, interrupt)], **options)
    assert not (tmp_path / "run").exists()
    begun = []
    watcher = keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, logs: begun.append(epoch))
    resumed = dsan_tf.train(data, tmp_path / "run", callbacks=[watcher], **options)
    assert begun[0] == 2
    for ours, uninterrupted in zip(resumed.model.weights, run.model.weights, strict=True):
        np.testing.assert_array_equal(ours.numpy(), uninterrupted.numpy())
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_a_warm_start_keeps_vectors_by_id_and_learns_new_items(run, tmp_path):
    ids = ("new", "item 9", "item 8", "item 7")
    data = write_prepared(
        tmp_path / "data", Vocabulary(ids), Sessions.from_lists([[3, 2, 0]] * 300)
    )
    starts = []
    watcher = at_epoch(0, lambda model: starts.append(model.embedding.items.numpy()))
    warm = dsan_tf.train(data, tmp_path / "run", start_from=run, callbacks=[watcher])
    rows = warm.vocabulary.rows(run.vocabulary.ids)
    assert rows.min() >= 0
    np.testing.assert_array_equal(starts[0][rows], run.model.embedding.items.numpy())
    assert np.argmax(warm.model(np.int32([[3, 2]]))) == 0


def test_a_warm_start_refuses_old_data_and_another_network(run, data, tmp_path):
    with pytest.raises(DsanError, match="no session that the run has not learned"):
        dsan_tf.train(data, tmp_path / "run", start_from=run)
    with pytest.raises(DsanError, match="these settings differ: width"):
        dsan_tf.train(data, tmp_path / "run", start_from=run, config={"model": {"width": 8}})


def test_nan_stops_training_and_leaves_nothing(data, tmp_path):
    def poison(model):
        model.combine.bias.assign(np.full(16, np.nan))

    with pytest.raises(NotFiniteError):
        dsan_tf.train(data, tmp_path / "run", config=TINY, callbacks=[at_epoch(0, poison)])
    assert not list(tmp_path.iterdir())


def test_the_paper_preset_keeps_its_best_epoch_and_its_norm_cap(data, tmp_path):
    config = TINY | {"learning_rate": 0.02, "mixed_precision": True}
    run = dsan_tf.train(data, tmp_path / "run", preset="paper", config=config)
    qualities = [epoch["val_mrr@20"] for epoch in run.manifest.trials[0].history]
    assert len(qualities) == np.argmax(qualities) + 3 < 14
    assert run.manifest.validation["mrr@20"] == pytest.approx(max(qualities))
    assert np.linalg.norm(run.model.embedding.items.numpy(), axis=1).max() < 1.5001
    assert run.model.compute_dtype == "float32"


def test_tensorboard_gets_the_scalars(run):
    events = EventAccumulator(str(run.folder / "tensorboard/3-epochs/validation")).Reload()
    assert {"epoch_hr@20", "epoch_target_alpha", "epoch_zero_attention"} <= {
        *events.Tags()["tensors"]
    }
    assert [event.step for event in events.Tensors("epoch_hr@20")] == [0, 1, 2]


def test_stray_clicks_get_a_zero_three_times_as_often(shop, shop_run):
    """On the latest sessions, which are the test split."""
    sessions = shop.sessions
    items = shop_run.vocabulary.rows(shop.vocabulary.ids)[sessions.items]
    prefixes = Prefixes.of(Sessions(items, sessions.lengths, sessions.times))
    prefixes = prefixes.select(prefixes.sessions >= 0.93 * len(sessions))
    attention = Predictor(shop_run.model).attention(prefixes)
    lengths = (attention.clicks >= 0).sum(axis=1)
    strays = shop.strays[np.repeat(prefixes.ends - lengths, lengths) + counting_within(lengths)]
    zero = attention.weights[attention.clicks >= 0] == 0
    assert zero[strays].mean() > 3 * zero[~strays].mean() > 0


def test_a_warm_start_on_three_new_sessions_ends(run, data, tmp_path):
    train = Sessions.concatenate([data.read("train"), data.read("validation")])
    train = Sessions.concatenate([train, Sessions.from_lists([[1, 2, 3]] * 3)])
    train.times[:] = np.arange(len(train))
    more = write_prepared(tmp_path / "data", data.vocabulary, train)
    warm = dsan_tf.train(more, tmp_path / "run", start_from=run)
    assert warm.manifest.last_time == run.manifest.last_time + 3
    assert len(warm.manifest.trials[0].history) == 2


def test_training_says_why_a_card_is_not_used(tmp_path, monkeypatch):
    strategy = tf.distribute.get_strategy()
    monkeypatch.setattr(devices, "NVIDIA_DEVICES", tmp_path)
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda kind: [])
    assert distribution.describe_devices(strategy) == "Training on the CPU."
    (tmp_path / "nvidia0").touch()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert "cannot load CUDA" in distribution.describe_devices(strategy)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    assert "hides it" in distribution.describe_devices(strategy)


def test_other_work_is_never_overwritten(run, data, tmp_path):
    (tmp_path / "thesis.txt").write_text("years of work")
    with pytest.raises(DsanError, match="holds other work"):
        dsan_tf.train(data, tmp_path, overwrite=True)
    with pytest.raises(DsanError, match="already holds a trained run"):
        dsan_tf.train(data, run.folder)
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.txt"]


def test_damaged_or_newer_folders_are_named(run, data, tmp_path):
    shard = shutil.copytree(data.folder, tmp_path / "data") / data.shards("train")[0].name
    shard.write_bytes(shard.read_bytes()[:-9])
    with pytest.raises(DsanError, match=shard.name):
        dsan_tf.train(tmp_path / "data", tmp_path / "out")

    copy = shutil.copytree(run.folder, tmp_path / "run")
    (copy / "model.keras").write_bytes(b"not a model")
    with pytest.raises(DsanError, match=r"model\.keras is missing or damaged"):
        Run(copy).model  # noqa: B018
    manifest = json.loads((copy / "manifest.json").read_text())
    (copy / "manifest.json").write_text(json.dumps(manifest | {"format_version": 99}))
    with pytest.raises(DsanError, match="format version 99"):
        Run(copy)
