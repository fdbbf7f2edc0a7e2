"""The second stage: a small network that corrects the scores of each session's shortlist."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from dsan_tf.core.columns import EVENT, GOALS, ROLES, SECONDS_AGO, role_of
from dsan_tf.data.counts import PAIR_STRIDE, TOGETHER, Counts
from dsan_tf.model.encoding import Encoding, ItemValues
from dsan_tf.model.entmax import Tensor
from dsan_tf.model.ops import Float32Layer, Table, gather, look_up, take_rows

NEVER = -1e9  # the score shown for an item that is not served. Finite, as JSON has no infinity.
_RECENT_ITEMS = 8  # of a session, that each candidate is compared with
_DECAY = 0.7  # of a click's weight, with each step back


class Shortlist(NamedTuple):
    """Each session's best candidates by the first stage, best first."""

    items: Tensor  # int32 [sessions, k]
    scores: Tensor  # [sessions, k], NEVER where the list has run out
    vectors_of: Callable[[Tensor], Tensor]  # item rows [...] -> unit vectors [..., width]
    vectors: Tensor = None  # those of `items`, which `Reranker.describe` looks up once


class Fit(NamedTuple):
    weights: list[np.ndarray]  # as `run_network` takes them
    strength: np.ndarray  # [GOALS], the share of the network's output that counts


class Features(Float32Layer):
    """Some inputs of the second stage."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.built = True

    def adapt(self, counts: Counts) -> None:
        """Read what it needs of the log. This is called again whenever the counts change."""

    def describe(self, encoding: Encoding, shortlist: Shortlist) -> list[Tensor]:
        """Each is [sessions, k, any], or [sessions, 1, any] if it is the same for all of them."""
        raise NotImplementedError


class ScoreFeatures(Features):
    """What the first stage made of the candidate."""

    def describe(self, encoding: Encoding, shortlist: Shortlist) -> list[Tensor]:
        scores = ops.maximum(shortlist.scores, shortlist.scores[:, :1] - 30)
        chances = ops.log_softmax(scores)
        ranks = ops.log(ops.cumsum(ops.ones_like(scores), axis=1))
        own = ops.stack([scores, chances, ops.exp(chances), ranks], axis=-1)
        cosines = shortlist.vectors @ encoding.query[:, :, None]
        return [own, cosines, own[:, :1, :2]]


class ItemFeatures(Features):
    """How often, how lately and to what end the candidate and the last item were clicked."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.table = Table()

    def adapt(self, counts: Counts) -> None:
        items = counts.items
        # As shares of the log, so that they keep their meaning while it grows.
        usual = items.recent_visits.sum(axis=0) / counts.spans + 1e-9
        roles = np.log((items.roles[:, 1:] + 0.1) / (items.clicks[:, None] + 5))
        parts = [
            np.log1p(items.visits),
            np.log((items.learned_clicks + 1) / (items.clicks + 1)),
            np.log((items.clicks + 1) / (items.visits + 1)),
            np.log(np.minimum(items.idle, 4 * counts.spans[0]) + counts.spans[-1] / 10),
            np.log(items.recent_visits / usual + 0.05),
            np.log((items.recent_follows + 0.5) / (items.recent_visits + 1)),
            items.trends[:, :2],
            roles * items.roles.any(),
        ]
        self.table.assign(np.column_stack(parts).astype(np.float32))

    def describe(self, encoding: Encoding, shortlist: Shortlist) -> list[Tensor]:
        clicks = encoding.clicks
        last = ops.max(ops.where(ops.equal(clicks.distance, 1), clicks.items, 0), 1, keepdims=True)
        return [look_up(self.table.values, items) for items in (shortlist.items, last)]


class SessionFeatures(Features):
    """Where and how the session itself has met the candidate, and what kind of session it is."""

    def describe(self, encoding: Encoding, shortlist: Shortlist) -> list[Tensor]:
        clicks = encoding.clicks
        real, latest = (ops.cast(i >= 0, "float32") for i in (clicks.items, clicks.distinct))
        steps = ops.cast(clicks.distance, "float32")
        last, previous = (real * ops.cast(ops.equal(steps, n), "float32") for n in (1, 2))
        parts = [real, latest, latest * steps, real * _DECAY**steps, last, previous]
        values = ops.stack([*parts, clicks.attention, ops.square(clicks.attention)], axis=-1)
        return _met_and_in_all(clicks.items, values, shortlist)


class EventFeatures(Features):
    """The roles and ages of the session's events, on the candidate and in all; and the goal."""

    def describe(self, encoding: Encoding, shortlist: Shortlist) -> list[Tensor]:
        clicks = encoding.clicks
        none = ops.zeros_like(clicks.items)
        roles = role_of(clicks.columns.get(EVENT.name, none))
        roles = ops.cast(
            ops.equal(roles[:, :, None], np.arange(1, len(ROLES) + 1, dtype=np.int32)), "float32"
        )
        seconds = clicks.columns.get(SECONDS_AGO.name, ops.cast(none - 1, "float32"))
        timed = ops.cast(seconds >= 0, "float32")
        ages = [timed * ops.exp(-ops.abs(seconds) / span) for span in (1, 60, 600, np.inf)]
        real, latest, last = (
            ops.cast(flags, "float32")[:, :, None]
            for flags in (clicks.items >= 0, clicks.distinct >= 0, ops.equal(clicks.distance, 1))
        )
        parts = [roles, roles * latest, roles * last, ops.stack(ages, axis=-1)]
        goals = none[:, 0] if encoding.goals is None else encoding.goals
        found = _met_and_in_all(clicks.items, real * ops.concatenate(parts, axis=-1), shortlist)
        return [*found, ops.cast(goals, "float32")[:, None, None]]


def _met_and_in_all(items: Tensor, values: Tensor, shortlist: Shortlist) -> list[Tensor]:
    """Sum the clicks' values [sessions, slots, any] for each candidate, and over the session."""
    met = ItemValues(items, values).at(shortlist.items)
    return [ops.log1p(met), ops.log1p(ops.sum(values, axis=1, keepdims=True))]


class PairFeatures(Features):
    """The candidate's pair counts and cosines with the session's latest items, pooled."""

    _ROOM = 2  # for the pairs that later sessions bring

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.keys, self.counts = Table(), Table()

    def adapt(self, counts: Counts) -> None:
        size = len(counts.pairs.keys)
        room = size + min(size * self._ROOM, size // 8 + 500_000) + 2
        room = room if self.keys.values is None else self.keys.values.shape[0]
        pairs = counts.pairs.strongest(room - 1)
        keys, values = np.full(room, np.iinfo(np.int64).max), np.zeros((room, 2, 4), np.float16)
        keys[: len(pairs.keys)] = pairs.keys
        values[: len(pairs.keys)] = np.log1p(8 * pairs.counts[:, :, :TOGETHER])
        self.keys.assign(keys)
        self.counts.assign(values.reshape(-1, 4))  # the last rows, of zeros, are for no pair

    def describe(self, encoding: Encoding, shortlist: Shortlist) -> list[Tensor]:
        clicks = encoding.clicks
        nearness = ops.where(clicks.distinct >= 0, 1 / ops.cast(clicks.distance, "float32"), 0.0)
        count = ops.minimum(ops.shape(nearness)[1] - 1, _RECENT_ITEMS)
        nearness, places = ops.top_k(nearness, count)  # [sessions, recent]
        real = ops.cast(nearness > 0, "float32")
        recent = take_rows(clicks.distinct, places)

        cosines = shortlist.vectors_of(recent) @ ops.swapaxes(shortlist.vectors, 1, 2)
        others = ops.not_equal(recent[:, :, None], shortlist.items[:, None]) & (
            real[:, :, None] > 0
        )
        cosines = ops.where(others, cosines, 0.0)[..., None]
        values = ops.concatenate([self._look_up(recent, shortlist.items), cosines], axis=-1)
        values = ops.reshape(values, [ops.shape(recent)[0], count, -1])  # [.., recent, k * 9]

        order = ops.cumsum(ops.ones_like(real), axis=1)
        pools = [
            ops.cast(ops.equal(order, 1), "float32"),
            real / ops.maximum(ops.sum(real, axis=1, keepdims=True), 1),
            take_rows(clicks.attention, places),
        ]
        pooled = ops.stack(pools, axis=1) @ values
        sessions, k = ops.shape(shortlist.items)
        pooled = ops.swapaxes(ops.reshape(pooled, [sessions, len(pools), k, 9]), 1, 2)
        return [ops.reshape(pooled, [sessions, k, len(pools) * 9])]

    def _look_up(self, firsts: Tensor, seconds: Tensor) -> Tensor:
        """[sessions, n] and [sessions, k] -> counts after, then before: [sessions, n, k, 8]."""
        first, second = ops.cast(firsts, "int64")[:, :, None], ops.cast(seconds, "int64")[:, None]
        wanted = ops.minimum(first, second) * PAIR_STRIDE + ops.maximum(first, second)
        keys = ops.convert_to_tensor(self.keys.values)
        places = ops.reshape(ops.searchsorted(keys, ops.reshape(wanted, [-1])), ops.shape(wanted))
        places = ops.cast(places, "int32")
        rows = 2 * ops.where(
            ops.equal(gather(keys, places), wanted), places, ops.shape(keys)[0] - 1
        )
        flipped = ops.cast(first > second, "int32")
        found = gather(self.counts.values, ops.stack([rows + flipped, rows + 1 - flipped], axis=-1))
        return ops.reshape(ops.cast(found, "float32"), [*ops.shape(wanted), 8])


def run_network(weights: Sequence[Tensor], each: Tensor, shared: Tensor) -> Tensor:
    """From what `Reranker.describe` gives to a number for each candidate: [sessions, k, 1]."""
    first, shared_first, first_bias, second, second_bias, output = weights
    hidden = ops.relu(each @ first + (shared @ shared_first + first_bias))
    return ops.relu(hidden @ second + second_bias) @ output


class Reranker(Float32Layer):
    """Holds the second stage's inputs and its network. `Calibrate` fits the network."""

    def __init__(self, size: int, features: Sequence[Features], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.size = size
        self.own_places = size // 3  # the most that a session's own items may take from the best
        self.features = list(features)
        self.event_features = EventFeatures()
        self.network = [Table() for _ in range(6)]  # the kernels and biases of three layers
        self.strength = self.add_weight((len(GOALS),), "zeros", trainable=False, name="strength")
        self.temperature = self.add_weight((), "ones", trainable=False, name="temperature")
        self.active = False  # whether it has earned its place, for any goal
        self.reads_events = False
        self.built = True

    def adapt(self, counts: Counts) -> None:
        for features in self.features:
            features.adapt(counts)

    def describe(self, encoding: Encoding, shortlist: Shortlist) -> tuple[Tensor, Tensor]:
        """The inputs for each candidate, [sessions, k, any], and for all, [sessions, 1, any]."""
        vectors = shortlist.vectors_of(shortlist.items)
        shortlist = shortlist._replace(scores=shortlist.scores / self.temperature, vectors=vectors)
        chosen = [*self.features, *[self.event_features] * self.reads_events]
        found = [part for features in chosen for part in features.describe(encoding, shortlist)]
        each, shared = ([p for p in found if (p.shape[1] == 1) == one] for one in (False, True))
        return ops.concatenate(each, axis=-1), ops.concatenate(shared, axis=-1)

    def corrections(self, encoding: Encoding, shortlist: Shortlist) -> ItemValues:
        """What to add to the scores. None is negative, so the rest of the ranking stays behind."""
        weights = [table.values for table in self.network]
        found = run_network(weights, *self.describe(encoding, shortlist))
        listed = shortlist.scores[:, :, None] > NEVER / 2
        found -= ops.min(ops.where(listed, found, np.inf), axis=1, keepdims=True)
        goals = ops.zeros_like(shortlist.items[:, 0]) if encoding.goals is None else encoding.goals
        strength = gather(self.strength * self.temperature, goals)[:, None, None]
        return ItemValues(shortlist.items, strength * ops.where(listed, found, 0.0))

    def get_fit(self) -> Fit | None:
        if not self.active:
            return None
        return Fit([table.values.numpy() for table in self.network], self.strength.numpy())

    def set_fit(self, fit: Fit | None) -> None:
        """With None, the second stage steps aside."""
        self.active = fit is not None
        if fit:
            for table, values in zip(self.network, fit.weights, strict=True):
                table.assign(values)
            self.strength.assign(fit.strength)
