"""The export's answers, against a plain sort of the Keras model's scores."""

import time

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from dsan_tf import DsanError
from dsan_tf.exporting.servable import AS_TF_SERVING, Servable
from dsan_tf.exporting.tensors import as_lists
from dsan_tf.model.terms import CompanionTerm
from tests.helpers import ODD_IDS, SIGNATURES, assert_same_reply, example, joined

quick = settings(max_examples=25, deadline=None, derandomize=True, database=None)
clicks = st.lists(st.sampled_from([*ODD_IDS, *"abcdef", "NEW", "Mug", ""]), max_size=60)


@pytest.fixture(scope="module")
def expected(odd_run):
    """Every item and its score, best first."""
    ids = odd_run.vocabulary.ids
    model = tf.function(odd_run.model, input_signature=[tf.TensorSpec([1, None], tf.int32)])

    def ranking(session):
        rows = [ids.index(item) for item in session if item in ids]
        clicks = odd_run.popularity + 1e-3
        scores = model([rows]).numpy()[0] if rows else np.log(clicks / clicks.sum())
        return {ids[row]: scores[row] for row in np.argsort(-scores, kind="stable")}

    return ranking


@pytest.fixture(scope="module")
def stock(odd):
    return Servable(odd.folder, config=AS_TF_SERVING)


def assert_lists(found, ranking):
    assert found.items == list(ranking)
    assert found.scores == pytest.approx(list(ranking.values()), abs=1e-4)


@quick
@given(session=clicks, k=st.integers(1, 40), exclude=clicks, exclude_seen=st.booleans())
def test_lists_are_the_models_with_filters_applied_first(
    odd, expected, session, k, exclude, exclude_seen
):
    ranking = expected(session)
    plain = odd.recommend(session)
    assert_lists(plain, ranking)
    assert plain.known == sum(item in ranking for item in session)

    banned = {*exclude, *(session if exclude_seen else ())}
    allowed = [(item, score) for item, score in ranking.items() if item not in banned]
    filtered = odd.recommend(session, k, exclude=exclude, exclude_seen=exclude_seen)
    assert_lists(filtered, dict(allowed[:k]))

    candidates = {item: score for item, score in ranking.items() if item in exclude}
    assert_lists(odd.rank(session, exclude), candidates)


def inputs_for(signature, sessions):
    """Each row's inputs follow from its own session alone."""
    if signature == "examples":
        return {"examples": [example(session) for session in sessions]}
    others = [joined(session[::2]) for session in sessions]
    extra = {
        "rank": {"candidates": others},
        "filtered": {
            "k": [len(session) - 2 for session in sessions],
            "exclude": others,
            "exclude_seen": [len(session) % 2 == 0 for session in sessions],
        },
    }
    return {"session": [joined(session) for session in sessions]} | extra.get(signature, {})


@pytest.mark.parametrize("signature", SIGNATURES)
@settings(quick, max_examples=5)
@given(sessions=st.lists(clicks, min_size=7, max_size=7))
def test_a_row_does_not_depend_on_its_batch(odd, signature, sessions):
    together = odd.call(signature, **inputs_for(signature, sessions))
    for rows in (slice(0, 1), slice(1, 3), slice(6, 7)):
        alone = odd.call(signature, **inputs_for(signature, sessions[rows]))
        assert_same_reply(alone, {name: column[rows] for name, column in together.items()})
    assert all(len(column) == 7 for column in together.values())


@pytest.mark.parametrize("signature", ["serving_default", "filtered"])
def test_tf_servings_executor_gives_the_same_answers(odd, stock, signature):
    for rows in (1, 2, 7, 9):
        inputs = inputs_for(signature, [ODD_IDS[:row] for row in range(rows, 0, -1)])
        reply = {name: as_lists(values) for name, values in stock.run(signature, inputs).items()}
        assert_same_reply(reply, odd.call(signature, **inputs))


@quick
@given(rows=st.lists(st.binary() | st.sampled_from([b",", b"7,,\xff,7,", b"%2C"]), min_size=1))
def test_no_bytes_raise_or_give_a_score_that_is_not_finite(odd, rows):
    flags = {"k": [-(2**31)] * len(rows), "exclude_seen": [True] * len(rows)}
    for signature, inputs in {
        "serving_default": {},
        "filtered": {"exclude": rows} | flags,
        "rank": {"candidates": rows},
        "explain": {},
        "embed": {},
    }.items():
        reply = odd.call(signature, session=rows, **inputs)
        assert all(np.isfinite(reply[name]).all() for name in reply.keys() - {"items", "clicks"})


def test_unknown_clicks_are_ignored_and_none_known_is_a_marked_fallback(odd, odd_run):
    mixed, unknown, empty = odd.recommend_many([["a", "NEW"], ["NEW"], []])
    assert (mixed.items, mixed.known, mixed.fallback) == (odd.recommend(["a"]).items, 1, False)
    for found in (unknown, empty):
        assert (found.items, found.fallback) == (list(odd_run.vocabulary.ids[::-1]), True)


def test_odd_ids_stay_distinct_and_come_back_as_typed(odd):
    found = odd.recommend_many([[item] for item in ODD_IDS])
    assert len({tuple(one.scores) for one in found}) == len(ODD_IDS)
    assert all(one.known == 1 and set(ODD_IDS) < set(one.items) for one in found)
    assert odd.recommend([7, np.int64(0)]) == odd.recommend(["7", "0"])
    assert odd.recommend(["\udcff"]).fallback


@pytest.mark.parametrize("signature", ["serving_default", "explain", "embed", "examples"])
def test_sixty_clicks_answer_as_their_latest_fifty(odd, signature):
    session = [*"abcdefghij", *np.random.default_rng(0).choice(ODD_IDS, 50).tolist()]
    whole, latest = (
        odd.call(signature, **inputs_for(signature, [s])) for s in (session, session[10:])
    )
    assert (whole.pop("known"), latest.pop("known")) == ([60], [50])
    assert whole == latest


def test_each_row_has_its_own_k_up_to_the_catalogue(odd):
    rows = {"session": ["a"] * 3, "exclude": [""] * 3, "exclude_seen": [False] * 3}
    reply = odd.call("filtered", k=[1, 7, 500], **rows)
    assert reply["count"] == [len(set(items) - {""}) for items in reply["items"]] == [1, 7, 30]
    assert [len(odd.recommend(["a"], k).items) for k in (1, 7, 500)] == [1, 7, 30]


def test_excluding_the_top_ten_leaves_a_full_list(odd):
    items = odd.recommend(["a"]).items
    assert odd.recommend(["a"], 5, exclude=[*items[:10], "NEW"]).items == items[10:15]


def test_explanations_are_the_models_attention_with_its_zeros(odd, odd_run):
    session = [*"abcdefgh", "Mug, blue"]
    attention = odd_run.model.encode(odd_run.vocabulary.rows(session)[None])
    weights = attention.attention.numpy()[0]
    found = odd.explain(["NEW", *session, "NEW"])
    assert found.clicks == session
    assert found.weights == pytest.approx(weights, abs=1e-5)
    assert 0 < found.weights.count(0) == np.sum(weights == 0)
    assert found.alpha == pytest.approx(attention.alpha.numpy().item())
    assert odd.explain(["NEW"]).clicks == []


def test_session_and_item_vectors_give_the_scores_that_no_term_touches(odd, odd_run, expected):
    vector, nothing = odd.embed([["a", "b"], ["NEW"]])
    items, vectors, bias = odd.item_vectors()
    scores = odd_run.model.head.scale * vectors @ vector + bias
    ranking = expected(["a", "b"])
    assert items == list(odd_run.vocabulary.ids) and not nothing.any()
    rows = odd_run.vocabulary.rows(["a", "b"])
    touched = {*rows, *odd_run.model.term(CompanionTerm).table.numpy()[rows, 0, :3].ravel()}
    for row in set(range(len(items))) - touched:
        assert scores[row] == pytest.approx(ranking[items[row]], abs=1e-4)


def test_any_example_is_answered(odd):
    def message(**features):
        return tf.train.Example(features={"feature": features}).SerializeToString()

    numbers, text = {"int64_list": {"value": [7]}}, {"bytes_list": {"value": [b"7", b"\xff"]}}
    rows = [
        example(ODD_IDS),
        message(session=text, other=numbers),
        message(session=numbers, other=text),
        message(session={"float_list": {"value": [7.0]}}),
        message(session={"int64_list": {}}),
        message(session={}),
        message(other=text),
        b"",
    ]
    sessions = [joined(ODD_IDS), "7", *[""] * 6]
    assert_same_reply(
        odd.call("examples", examples=rows), odd.call("serving_default", session=sessions)
    )


@pytest.mark.parametrize(
    ("session", "options"),
    [("abc", {}), ([1.5], {}), (None, {}), (["a"], {"k": 0}), (["a"], {"exclude": "abc"})],
)
def test_a_misuse_is_refused(odd, session, options):
    with pytest.raises(DsanError):
        odd.recommend(session, **options)


def test_ids_are_trimmed_as_a_logs_are(odd):
    spaced = odd.call("serving_default", session=["b, c,\N{NO-BREAK SPACE}d\t", " a "])
    assert spaced == odd.call("serving_default", session=["b,c,d", " a "])
    assert spaced["known"] == [3, 1]


def test_one_huge_example_costs_its_neighbours_nothing(odd):
    huge = tf.train.Example.FromString(example(["a"]))
    for number in range(50_000):
        huge.features.feature[str(number)].int64_list.value.append(1)
    numeric = tf.train.Example(features=huge.features)
    numeric.features.feature["session"].int64_list.value.append(7)
    large = [message.SerializeToString() for message in (huge, numeric)]
    assert odd.call("examples", examples=large)["known"] == [1, 0]

    def seconds(rows):
        start = time.process_time()
        assert odd.call("examples", examples=rows)["known"] == [1] * len(rows)
        return time.process_time() - start

    small = [example(["b"])] * 47
    assert seconds([large[0], *small]) < 4 * (seconds(large[:1]) + seconds(small))
