from collections import Counter

import numpy as np
import pytest

from dsan_tf.data import counts
from dsan_tf.data.counts import PAIR_STRIDE, Counts, fading_spans
from dsan_tf.data.sessions import Sessions, counting_within

SPANS = np.array([400.0, 90, 30, 10])


def count(*shards, items=12):
    return Counts.empty(items, SPANS).add(map(Sessions.from_lists, shards))


def assert_same(one, other):
    for part in ("items", "pairs"):
        for name, values in vars(getattr(one, part)).items():
            if name != "last_seen":  # which numbers the sessions of each shard anew
                expected = getattr(getattr(other, part), name)
                np.testing.assert_allclose(values, expected, rtol=1e-4, err_msg=name)


@pytest.mark.parametrize("seed", range(3))
def test_pairs_are_those_of_a_plain_loop_however_the_log_is_sharded(seed):
    rng = np.random.default_rng(seed)
    lists = [rng.integers(12, size=rng.integers(1, 25)).tolist() for _ in range(30)]
    expected, later = Counter(), sum(map(len, lists))
    for session in lists:
        for place, second in enumerate(session):
            later -= 1
            for steps, first in enumerate(session[:place][::-1][:20], 1):
                if first != second:
                    (slow, fast), near = np.exp(-later / SPANS[[0, 2]]), (steps <= 10) / steps
                    both_new = (
                        first not in session[: place - steps] and second not in session[:place]
                    )
                    once = both_new / len({*session[: place + 1]}) ** 0.5
                    expected[first, second] += np.array([steps == 1, near, slow, near * fast, once])
    whole = count(lists)
    assert len(whole.pairs.keys) == len({frozenset(pair) for pair in expected})
    for (first, second), amounts in expected.items():
        key = min(first, second) * PAIR_STRIDE + max(first, second)
        found = whole.pairs.counts[whole.pairs.keys == key][0, int(first > second)]
        np.testing.assert_allclose(found, amounts, rtol=1e-4)
    assert_same(count(lists[:7], [], lists[7:]), whole)


def test_a_session_that_comes_again_counts_only_what_it_gained():
    grown = Sessions.from_lists([[1, 2, 1, 3]])
    twice = count([[1, 2]]).add([grown], new=counting_within(grown.lengths) >= 2)
    assert_same(twice, count([[1, 2, 1, 3]]))


def test_trends_follow_recent_visits_and_no_one_session_sets_one():
    early, late, bot = [[0, 1]] * 100, [[2, 1]] * 100, [[3] * 40]
    items = count(early + late + bot, items=5).items
    assert (items.trends[0, 1:3] < -1).all() and (items.trends[2, :2] > 0).all()
    assert items.popularity[3] <= 1 and items.clicks[3] == 40
    assert items.seen.tolist() == [True, True, True, True, False]


def test_past_the_limit_the_rarest_pairs_are_forgotten(monkeypatch):
    monkeypatch.setattr(counts, "_MAX_PAIRS", 2)
    pairs = count([[0, 1]] * 3 + [[2, 3]] + [[5, 4]] * 2).pairs
    assert pairs.keys.tolist() == [1, 4 * PAIR_STRIDE + 5]


def test_the_fastest_fading_follows_the_updates():
    assert fading_spans(9_000_000)[-1] == pytest.approx(10_000)
    assert fading_spans(9_000_000, clicks_per_update=700)[-1] == pytest.approx(700)
