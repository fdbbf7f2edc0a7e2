"""The packed, chunked, hand-differentiated step against plain Keras on padded batches."""

import keras
import numpy as np
import pytest

import dsan_tf
from dsan_tf.data.counts import Counts, fading_spans
from dsan_tf.data.prefixes import Prefixes
from dsan_tf.data.sessions import Sessions
from dsan_tf.model.initializers import cluster_vectors, normalise, place_new_items
from dsan_tf.runs.settings import load_settings

if keras.backend.backend() != "tensorflow":
    pytest.skip("the sampled step is TensorFlow's", allow_module_level=True)

import tensorflow as tf

from dsan_tf.model import loss
from dsan_tf.model.optimizer import RowwiseAdam
from dsan_tf.model.packing import Packer

TINY = {"width": 8, "position_width": 4, "max_length": 5, "dropout": 0, "input_dropout": 0}


def compiled(preset="default", jit_compile=False, model=(), kind=dsan_tf.DSAN, **parts):
    keras.utils.set_random_seed(0)
    changes = {"model": TINY | dict(model), "sparsity_penalty": 0}
    changes |= {"negatives": parts.pop("negatives", "all")}
    built = kind(30, load_settings(preset, changes), **parts)
    built.compile(jit_compile=jit_compile)
    return built


@pytest.mark.parametrize(
    "make",
    [
        lambda: compiled(jit_compile=True),
        lambda: compiled("paper"),
        lambda: compiled(kind=dsan_tf.SessionModel, encoder=keras.layers.GRU(6)),
    ],
    ids=["default", "paper", "gru"],
)
def test_the_full_softmax_step_has_the_plain_loss_and_gradients(make, monkeypatch):
    monkeypatch.setattr(loss, "_SCORES_PER_CHUNK", 1)  # several chunks, the last one short
    rng, model = np.random.default_rng(0), make()
    for weight in model.trainable_weights:
        weight.assign(weight.numpy() + rng.normal(0, 0.2, weight.shape))
    sessions = Sessions.from_lists([rng.integers(10, size=rng.integers(2, 9)) for _ in range(11)])
    sessions.columns["event"] = rng.integers(0, 4, len(sessions.items), dtype=np.int32)
    sessions.columns["seconds_ago"] = np.float32(range(len(sessions.items), 0, -1))
    prefixes = Prefixes.of(sessions)
    events = prefixes.events(8) | {"goal": rng.integers(2, size=len(prefixes), dtype=np.int32)}
    weights = np.float32(rng.random(len(prefixes)))
    with tf.GradientTape() as tape:
        scores = model(events, training=True)
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(prefixes.targets, scores)
        # A model without events cannot tell the goals apart, so it learns the next click alone.
        expected = tf.reduce_mean(weights * ((events["goal"] == 0) | bool(model.events)) * losses)
    plain = tape.gradient(expected, [v.value for v in model.trainable_variables], None, "zero")

    found, _, gradients = model.sampled_step(events, prefixes.targets, weights)
    assert float(found) == pytest.approx(len(prefixes) * float(expected), rel=1e-5)
    for pair in zip(gradients, plain, strict=True):
        np.testing.assert_allclose(*map(tf.convert_to_tensor, pair), atol=1e-4)


def test_a_shared_target_is_masked_and_the_sampled_softmax_is_unbiased():
    model = compiled(model={"scale": 2}, negatives=8)
    model.set_negatives(np.arange(30))  # so that 29 is the likeliest
    batch = {
        "columns": {"item": tf.fill([4, 1], 3)},
        "targets": tf.fill([4], 29),
        "weights": tf.ones(4),
    }
    step = tf.function(lambda offset: model.sampled_step.gradients(batch | {"offset": offset})[0])
    losses = [step(tf.constant(offset)) / 4 for offset in (np.arange(300) + 0.5) / 300]
    chance = tf.nn.softmax(model(np.int32([[3]]), training=True))[0, 29]
    assert np.exp(losses).mean() == pytest.approx(1 / float(chance), rel=0.01)


def test_the_sparsity_penalty_adds_the_gradient_of_the_attentions_spread():
    model, sessions, targets = compiled(), np.int32([[1, 2, 3], [4, 5, 4]]), np.int32([6, 7])
    weight = model.target_attention.position_bias
    place = [v is weight for v in model.trainable_variables].index(True)
    with tf.GradientTape() as tape:
        attention = model.encode(sessions).attention
        spread = tf.reduce_sum(attention * (1 - attention)) / len(targets)
    plain = model.sampled_step(sessions, targets, None)[2][place]
    model.compile(loss=dsan_tf.SampledSoftmax("all", sparsity_penalty=2), jit_compile=False)
    added = model.sampled_step(sessions, targets, None)[2][place] - plain
    np.testing.assert_allclose(
        added, 2 * tf.convert_to_tensor(tape.gradient(spread, weight)), atol=1e-5
    )


def test_the_penalty_rises_only_while_too_few_weights_are_zero():
    sessions, targets, penalties = np.int32([[1, 2, 3], [4, 5, 4]]), np.int32([6, 7]), []
    for wanted, bias in ((0.3, 0), (0.3, 50)):
        model = compiled()
        model.target_attention.position_bias.assign(bias * np.eye(6)[1])  # all on the last click
        model.compile(loss=dsan_tf.SampledSoftmax("all", 0.03, wanted), jit_compile=False)
        model.sampled_step(sessions, targets, None)
        penalties.append(float(model.sampled_step.penalty))
    assert penalties[0] > 0.0301 > penalties[1]


def test_negatives_are_distinct_and_their_weights_count_every_item_once():
    sampler, counted = loss.NegativeSampler(np.array([10_000, 900, *range(38)]), 10), np.zeros(40)
    for offset in (np.arange(400) + 0.5) / 400:
        items, weights = map(np.array, sampler.draw(offset))
        assert (np.diff(items) > 0).all()
        counted[items] += weights / 400
    np.testing.assert_allclose(counted, 1, atol=0.1)


@pytest.mark.parametrize("seed", range(4))
def test_packing_keeps_each_prefix_whole_in_one_row_and_wastes_little(seed):
    rng, max_length = np.random.default_rng(seed), 3 + 6 * seed
    present = np.arange(40) < rng.geometric(0.2, (600, 1)) - 1
    items = np.where(rng.permuted(present, axis=1), rng.integers(99, size=present.shape), -1)
    grid, owners, ends = Packer(max_length).pack({"item": tf.constant(items)}, items >= 0)
    for example, row in enumerate(items):
        slots = np.flatnonzero(owners == example)
        assert np.ravel(grid["item"])[slots].tolist() == [*row[row >= 0][-max_length:], -1]
        assert slots[-1] == ends[example] and np.ptp(slots // owners.shape[1]) == 0
    assert np.mean(owners >= 0) > 0.9


@pytest.mark.parametrize("amsgrad", [False, True])
def test_dense_weights_follow_keras_adam(amsgrad):
    variables = [keras.Variable(np.ones(4, np.float32)) for _ in range(2)]
    adam = keras.optimizers.Adam(0.1, epsilon=1e-8, amsgrad=amsgrad)
    optimizers = RowwiseAdam(0.1, amsgrad), adam
    for gradient in np.random.default_rng(0).normal(size=(8, 4)) * 0.1 ** np.arange(8)[:, None]:
        for optimizer, variable in zip(optimizers, variables, strict=True):
            optimizer.apply([tf.constant(gradient, tf.float32)], [variable])
    np.testing.assert_allclose(*variables, atol=1e-5)


def test_only_touched_rows_move_and_repeated_rows_add_up():
    table = keras.Variable(np.zeros((3, 2), np.float32), name="rows")
    gradient = tf.IndexedSlices(tf.constant([[1.0, 0], [0, 7]]), tf.constant([2, 2]), [3, 2])
    RowwiseAdam(0.1, tables=["rows"], row_rate_ratio=2).apply([gradient], [table])
    np.testing.assert_allclose(table.numpy(), [[0, 0], [0, 0], [-0.2 / 5, -0.2 * 7 / 5]], atol=1e-6)


def test_items_clicked_together_start_together_whichever_shard_holds_them():
    rng = np.random.default_rng(0)
    lists = 10 * np.sort(rng.integers(20, size=(900, 1)), axis=0) + rng.integers(10, size=(900, 4))
    shards = map(Sessions.from_lists, np.split(lists, 9))
    pairs = Counts.empty(200, fading_spans(3600)).add(shards).pairs
    vectors = normalise(np.float32(rng.normal(size=(200, 24))))
    cluster_vectors(vectors, pairs, np.ones(200, bool), rounds=6)
    vectors[0] = rng.normal(size=24) / 5
    place_new_items(vectors, np.arange(200) == 0, pairs)
    cosines = vectors @ vectors.T - 99 * np.eye(200)
    assert (cosines.argmax(axis=1) // 10 == np.arange(200) // 10).all()
