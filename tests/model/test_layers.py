"""The layers and the model, as a researcher uses them with plain Keras."""

import json

import keras
import numpy as np
import pytest
from keras import ops

import dsan_tf
from dsan_tf import DSAN, DsanError
from dsan_tf.data.counts import Counts, fading_spans
from dsan_tf.data.sessions import Sessions
from dsan_tf.model.ops import BankDropout
from dsan_tf.model.terms import CompanionTerm, NeighbourTerm
from tests.model.autodiff import to_numpy

SMALL = {"width": 16, "position_width": 4, "max_length": 6}
LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
SESSIONS = np.array([[-1, -1, 3, 4], [1, 2, 1, 5], [-1, -1, -1, 7]], np.int32)


def counting(examples=256):
    """Sessions that count upwards, and the number that comes next."""
    sessions = (np.random.default_rng(0).integers(12, size=(examples, 1)) + np.arange(4)) % 12
    return sessions[:, :3].astype(np.int32), sessions[:, 3]


def unsettled(**options):
    """A model with no weight left at a neutral starting value."""
    keras.utils.set_random_seed(0)
    model, rng = DSAN(12, **SMALL | options), np.random.default_rng(0)
    for weight in model.trainable_weights:
        weight.assign(weight.numpy() + rng.normal(0, 0.2, weight.shape))
    return model


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_fit_evaluate_predict_save_and_load(preset, tmp_path):
    keras.utils.set_random_seed(0)
    model, (sessions, targets), epochs = DSAN(12, preset, **SMALL), counting(), []
    model.compile(keras.optimizers.Adam(0.02), LOSS, metrics=["accuracy"])
    watcher = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: epochs.append(epoch))
    model.fit(sessions, targets, epochs=12, verbose=0, callbacks=[watcher])
    assert epochs == list(range(12))
    assert model.evaluate(sessions, targets, verbose=0)[1] > 0.9
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.architecture == model.architecture
    np.testing.assert_allclose(
        to_numpy(loaded(sessions)), model.predict(sessions, verbose=0), atol=1e-4
    )


def test_the_layers_make_a_functional_model_that_masks_and_saves(tmp_path):
    sessions = keras.Input((None,), dtype="int32")
    inputs = dsan_tf.SessionEmbedding(12, 8, 4, max_length=6, input_dropout=0.1)(sessions)
    encoded = dsan_tf.SparseSelfAttention(dropout=0.1)(inputs)
    fixed = dsan_tf.LearnedEntmax(alpha=1.5)
    pooled = dsan_tf.TargetAttention(biased_positions=6, entmax=fixed)(encoded, inputs)
    weights = dsan_tf.LearnedEntmax(min_alpha=1.2)(keras.layers.Dense(5)(pooled), pooled)
    model = keras.Model(sessions, weights)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    for ours, restored in zip(model.layers[-5:], loaded.layers[-5:], strict=True):
        assert json.dumps(restored.get_config()) == json.dumps(ours.get_config())
    padded, alone = to_numpy(model(SESSIONS)), to_numpy(loaded(SESSIONS[:1, 2:]))
    np.testing.assert_allclose(padded[:1], alone, atol=1e-5)


def test_the_head_is_scale_times_cosine():
    head = dsan_tf.ScoringHead.from_config(dsan_tf.ScoringHead(scale=10).get_config())
    scores = head(np.float32([[3, 4]]), np.float32([[6, 8], [2, 0], [0, 0]]))
    np.testing.assert_allclose(to_numpy(scores), [[10, 6, 0]], atol=1e-5)


@pytest.mark.parametrize("options", [{}, {"query": "last_click"}, {"preset": "paper"}])
def test_a_session_scores_the_same_alone_padded_or_cut_to_its_latest_clicks(options):
    model = unsettled(**options)
    together = model(np.int32([[-1, 3, -1, 4, -1, -1, -1, -1], [9, 8, 1, 2, 1, 5, 6, 7]]))
    alone = [model(np.int32([session]))[0] for session in ([3, 4], [1, 2, 1, 5, 6, 7])]
    np.testing.assert_allclose(to_numpy(together), to_numpy(ops.stack(alone)), atol=1e-4)


def test_the_neighbour_term_by_hand():
    model = unsettled(neighbours=2, companions=0)
    plain, weights = to_numpy(model(SESSIONS)), model.encode(SESSIONS).target_attention.weights
    table = np.zeros((12, 2, 2))
    table[3], table[4] = [[9, 4], [0.5, 0.2]], [[9, 0], [0.1, 0.3]]
    model.term(NeighbourTerm).table.assign(table)
    model.set_calibration({"neighbours": 2})
    on_3, on_4 = to_numpy(weights)[0, 2:4]
    expected = np.zeros((3, 12))
    for row, session in enumerate(SESSIONS):  # item 4 is a neighbour, but gains only as a click
        expected[row, session[session >= 0]] = 2 * 3.0
    expected[0, [9, 0]] = 2 * np.log1p(np.array([0.5 * on_3 + 0.1 * on_4, 0.3 * on_4]) / 0.004)
    np.testing.assert_allclose(to_numpy(model(SESSIONS)) - plain, expected, atol=1e-4)


def test_the_companion_term_by_hand():
    model, session = unsettled(), np.int32([[3, 4, 3]])
    plain, lists = to_numpy(model(session)), [[3, 9, 3], [4, 3, 9], [4, 0]]
    counts = Counts.empty(12, fading_spans(8)).add([Sessions.from_lists(lists)])
    model.term(CompanionTerm).adapt(counts)
    model.set_calibration({"companions": 2})
    on_3, on_4 = np.array([1, 0.95]) / 1.95
    # Items 3, 4 and 9 have two visits each, item 0 has one, and three more are added to all.
    with_9 = (on_3 * (2**-0.5 + 3**-0.5) + on_4 * 3**-0.5) / 5
    with_0 = on_4 * 2**-0.5 / np.sqrt(5 * 4)
    expected = np.zeros((1, 12))
    expected[0, [3, 4, 9, 0]] = 2 * np.array([3, 3, *np.log1p(np.array([with_9, with_0]) / 0.004)])
    np.testing.assert_allclose(to_numpy(model(session)) - plain, expected, atol=1e-4)


def test_the_flat_count_and_cosine_weights_of_repeats_by_hand():
    model, session = unsettled(), np.int32([[3, 7, 3, 3]])
    model.set_calibration(none := dict.fromkeys(model.calibration, 0))
    expected = to_numpy(model(session))
    expected[0, [3, 7]] = 0.75 * expected[0, [3, 7]] + 2 + 0.5 * np.log([3, 1])
    model.set_calibration(none | {"flat_repeat": 2, "repeat_count": 0.5, "repeat_cosine": -0.25})
    np.testing.assert_allclose(to_numpy(model(session)), expected, atol=1e-4)


@pytest.mark.parametrize("bias", [-100.0, 100.0])
def test_training_survives_a_saturated_alpha(bias):
    model = DSAN(12, "paper", **SMALL)
    model.self_attention.entmax.projection.bias.assign([bias])
    model.compile("adam", LOSS)
    history = model.fit(*counting(160), batch_size=8, verbose=0)
    assert np.isfinite(history.history["loss"]).all()
    assert all(np.isfinite(weights).all() for weights in model.get_weights())


@pytest.mark.parametrize(
    ("options", "named"),
    [({"alpha": 0.7}, "alpha"), ({"alpha": 8}, "alpha"), ({"widht": 3}, "widht"),
     ({"preset": "best"}, "best")],
)  # fmt: skip
def test_a_bad_setting_is_named(options, named):
    with pytest.raises(DsanError, match=named):
        DSAN(12, **options)


def test_mixed_precision_keeps_alpha_and_scores_in_float32():
    exact, mixed = unsettled(), unsettled(dtype="mixed_bfloat16")
    scores, encoding = mixed(SESSIONS), mixed.encode(SESSIONS)
    assert "bfloat16" in str(encoding.self_attention.output.dtype)
    for tensor in (scores, encoding.target_attention.weights, encoding.target_attention.alpha):
        assert "float32" in str(tensor.dtype)
    np.testing.assert_allclose(to_numpy(scores), to_numpy(exact(SESSIONS)), atol=0.5)


def test_dropout_keeps_the_mean_and_differs_between_calls():
    dropout, ones = BankDropout(0.25), np.ones((4000, 8), np.float32)
    first, second = (to_numpy(dropout(ones, training=True)) for _ in range(2))
    np.testing.assert_allclose((first == 0).mean(axis=0), 0.25, atol=0.03)
    np.testing.assert_allclose(first.mean(axis=0), 1, atol=0.04)
    assert (first != second).any() and (to_numpy(dropout(ones)) == 1).all()


@pytest.mark.parametrize("shape", [(2, 3), (2, 3, 3)])
def test_a_keras_mask_on_the_scores_gives_padding_no_weight(shape):
    class Scores(keras.Layer):
        def call(self, ids):
            return ops.ones(shape)

        def compute_mask(self, ids, previous_mask=None):
            return ids > 0

    ids = np.int32([[1, 0, 0], [1, 2, 3]])
    weights = to_numpy(dsan_tf.LearnedEntmax()(Scores()(ids), np.ones((2, 4), np.float32)))
    assert not weights[0, 1:].any() and weights[0, 0].sum() == pytest.approx(1)
    np.testing.assert_allclose(weights[1], 1 / 3, atol=1e-6)


@pytest.mark.parametrize(
    "given", [{"mask": np.ones((3, 3), bool)}, {"alpha": np.full((3, 3), 1.5)}]
)
def test_a_mask_or_alpha_that_would_widen_the_scores_is_refused(given):
    with pytest.raises(DsanError, match=r"\(3, 3\).*\(3, 3, 1\)"):
        dsan_tf.entmax(np.zeros((3, 3, 1), np.float32), **{"alpha": 1.5} | given)


def test_a_row_past_the_last_item_is_padding():
    embedding, model = dsan_tf.SessionEmbedding(20, 8, 4), unsettled()
    wrong, padded = np.int32([[3, 5000, 4]]), np.int32([[3, -1, 4]])
    np.testing.assert_array_equal(to_numpy(embedding(wrong)), to_numpy(embedding(padded)))
    assert to_numpy(embedding.compute_mask(wrong)).tolist() == [[True, False, True, True]]
    np.testing.assert_array_equal(to_numpy(model(wrong)), to_numpy(model(padded)))


def test_a_clone_has_the_same_weights_to_fill():
    model = unsettled(alpha=1.7)
    clone = keras.models.clone_model(model)
    clone.set_weights(model.get_weights())
    np.testing.assert_allclose(to_numpy(clone(SESSIONS)), to_numpy(model(SESSIONS)), atol=1e-6)


def test_more_items_than_a_row_number_can_hold_are_refused():
    with pytest.raises(DsanError, match="16,777,216"):
        DSAN(2**24 + 1)


def test_the_metrics_by_hand():
    scores = np.float32([[3, 2, 1, 0], [1, 1, 0, 0], [0, 1, 2, 3], [9, 0, 0, 0], [-1e9, 0, 0, 0]])
    targets = np.int32([0, 0, 0, -1, 0])  # first; tied, and so second; fourth; unknown; not served
    for metric, name, value in ((dsan_tf.HitRate(4), "hr@4", 3), (dsan_tf.MRR(3), "mrr@3", 1.5)):
        metric = type(metric).from_config(metric.get_config())
        assert (metric.name, float(metric(targets, scores))) == (name, pytest.approx(value / 5))
