"""The terms that are added to the paper's score, w_k times the cosine."""

from collections.abc import Mapping
from typing import Any, ClassVar

import keras
import numpy as np
from keras import ops
from scipy import sparse

from dsan_tf.data.cooccurrence import keep_largest
from dsan_tf.data.counts import TOGETHER, Counts
from dsan_tf.data.sessions import counting_within
from dsan_tf.model.embedding import MAX_COUNT
from dsan_tf.model.encoding import Clicks, Encoding, ItemValues
from dsan_tf.model.entmax import Tensor
from dsan_tf.model.layout import Layout
from dsan_tf.model.ops import Float32Layer, Shape, dense, gather, look_up, serializable, take_rows


class Term(Float32Layer):
    """A part of the score. It has a value for each item, or for a few items of each session.

    A subclass names its `parts`, each with the weight that holds until calibration fits one, and
    defines `of_items` or `of_session`. A `learned` term is in the training loss too, where it may
    name only a session's own items. Counts would give the targets away there, so others are not.
    """

    parts: ClassVar[Mapping[str, float]]
    learned: ClassVar[bool] = False

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        start = keras.initializers.Constant([self.learned * w for w in self.parts.values()])
        self.weight = self.add_weight((len(self.parts),), start, trainable=False, name="weight")

    def build(self, num_items: int, state_shape: Shape) -> None:
        """Create any weights. The shape is that of the encoder's states."""

    def get_build_config(self) -> None:
        """Nothing, since the model that holds it builds it, perhaps for another number of items."""

    def adapt(self, counts: Counts) -> None:
        """Read what it needs of the log. This is called again whenever the counts change."""

    def of_items(self) -> Tensor | None:
        """[items, parts]."""
        return None

    def of_session(self, encoding: Encoding, layout: Layout) -> ItemValues | None:
        return None


def _on_clicked_items(encoding: Encoding, *parts: Tensor) -> ItemValues:
    items = encoding.clicks.distinct
    return ItemValues(items, ops.where(items[:, :, None] >= 0, ops.stack(parts, axis=-1), 0.0))


@serializable
class RepeatTerm(Term):
    """Learns how much likelier a clicked item is to be clicked again than its cosine says."""

    parts: ClassVar = {"learned_repeat": 1.0}
    learned = True
    # A clicked item's cosine is drawn most of the way to a fixed value. Otherwise the attention has
    # to spread over all clicks just to keep them likely, and the vectors learn repeats by heart.
    _PULL, _COSINE = 0.7, 0.8

    def __init__(self, max_length: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.max_length = max_length

    def build(self, num_items: int, state_shape: Shape) -> None:
        zeros = {"kernel_initializer": "zeros", "bias_initializer": "zeros"}
        self.by_click = dense(self, "by_click", state_shape[-1], 1, **zeros)
        self.by_session = dense(self, "by_session", state_shape[-1], 1, **zeros)
        self.by_distance = self.add_weight((self.max_length + 1,), "zeros", name="by_distance")
        self.by_count = self.add_weight((MAX_COUNT + 1,), "zeros", name="by_count")

    def of_session(self, encoding: Encoding, layout: Layout) -> ItemValues:
        clicks = encoding.clicks
        per_slot = self.by_click(encoding.click_states)[:, :, 0]
        per_slot += gather(self.by_distance, layout.distance)
        learned = layout.by_session(per_slot) + self.by_session(encoding.session_state)
        learned += gather(self.by_count, ops.minimum(clicks.counts, MAX_COUNT))
        scale = ops.stop_gradient(ops.sqrt(ops.sum(ops.square(encoding.query), 1, keepdims=True)))
        pull = self._PULL * (self._COSINE * scale - clicks.cosines)
        return _on_clicked_items(encoding, learned + pull)


@serializable
class SeenTerm(Term):
    """Corrects a clicked item's score: by a flat amount, by its count and by its cosine."""

    parts: ClassVar = {"flat_repeat": 0.0, "repeat_count": 0.0, "repeat_cosine": 0.0}

    def of_session(self, encoding: Encoding, layout: Layout) -> ItemValues:
        clicks = encoding.clicks
        log_counts = ops.log(ops.cast(ops.maximum(clicks.counts, 1), "float32"))
        return _on_clicked_items(encoding, ops.ones_like(log_counts), log_counts, clicks.cosines)


@serializable
class NeighbourTerm(Term):
    """Favours the items that were often clicked near those the attention chose.

    Vectors blur an item with its like, and this table of counts keeps the exact pairs. A click with
    a weight of zero adds nothing.
    """

    parts: ClassVar = {"neighbours": 0.5}
    CLICKED = 3.0  # the value for the session's own items, which are left to the other terms
    _BACKWARD = 0.5  # what came before an item says less of the next click than what came after
    _PRIOR_COUNT = 3.0  # keeps the one neighbour of an item seen once from looking certain
    _FAINT = 0.004  # the share of a click's neighbourhood at which its logarithm levels off

    def __init__(self, neighbours: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.neighbours = neighbours

    def build(self, num_items: int, state_shape: Shape) -> None:
        # Each item's neighbours, and their shares. Rows are floats, which every device can gather.
        shape = (num_items, 2, self.neighbours)
        self.table = self.add_weight(shape, "zeros", trainable=False, name="table")

    def shares(self, counts: Counts) -> sparse.csr_array:
        """[items, items], each from 0 to 1."""
        near = counts.pairs.matrix(self.table.shape[0], self._BACKWARD)
        return (near / (near.sum(axis=1) + self._PRIOR_COUNT)[:, None]).tocsr()

    def click_weights(self, clicks: Clicks) -> Tensor:
        """[sessions, slots], summing to one."""
        return clicks.attention

    def adapt(self, counts: Counts) -> None:
        best = keep_largest(self.shares(counts), self.neighbours)
        sizes = np.diff(best.indptr)
        rows, places = np.repeat(np.arange(len(sizes)), sizes), counting_within(sizes)
        table = np.zeros(self.table.shape, np.float32)
        table[rows, 0, places], table[rows, 1, places] = best.indices, best.data
        self.table.assign(table)

    def of_session(self, encoding: Encoding, layout: Layout) -> ItemValues:
        clicks = encoding.clicks
        found = look_up(self.table, clicks.items)  # [sessions, slots, 2, neighbours]
        flat = (-1, ops.shape(clicks.items)[1] * self.neighbours)
        items = ops.cast(ops.reshape(found[:, :, 0], flat), "int32")
        evidence = ops.reshape(found[:, :, 1] * self.click_weights(clicks)[:, :, None], flat)
        # Evidence never sums past one, so a total below -1/2 marks a clicked item.
        items = ops.concatenate([items, clicks.distinct], axis=1)
        evidence = ops.concatenate([evidence, ops.where(clicks.distinct >= 0, -2.0, 0.0)], axis=1)
        items, totals = _sum_by_item(items, evidence)
        logs = ops.log1p(ops.maximum(totals, 0) / self._FAINT)
        values = ops.where(totals < -0.5, self.CLICKED, logs)
        return ItemValues(ops.where(values > 0, items, -1), values[:, :, None])


@serializable
class CompanionTerm(NeighbourTerm):
    """Favours the items that shared sessions with all of this one's, in whatever order."""

    parts: ClassVar = {"companions": 0.5}
    _DECAY = 0.95  # of an item's weight, with each step back

    def shares(self, counts: Counts) -> sparse.csr_array:
        together = counts.pairs.matrix(self.table.shape[0], 1, TOGETHER)
        norms = np.sqrt(counts.items.visits + self._PRIOR_COUNT)
        return (together / norms[:, None] / norms).tocsr()  # a cosine

    def click_weights(self, clicks: Clicks) -> Tensor:
        decayed = self._DECAY ** ops.cast(clicks.distance, "float32")
        weights = ops.where(clicks.distinct >= 0, decayed, 0.0)
        return weights / (ops.sum(weights, axis=1, keepdims=True) + 1e-9)


def _sum_by_item(items: Tensor, amounts: Tensor) -> tuple[Tensor, Tensor]:
    """Sort both [sessions, n] by item, and move each item's total to the first of its places."""
    items, order = ops.top_k(items, ops.shape(items)[1])
    first = ops.not_equal(items, ops.pad(items[:, :-1], [[0, 0], [1, 0]], constant_values=-2))
    runs = ops.cumsum(ops.cast(ops.reshape(first, [-1]), "int32")) - 1
    totals = ops.segment_sum(ops.reshape(take_rows(amounts, order), [-1]), runs, ops.shape(runs)[0])
    return items, ops.where(first, ops.reshape(gather(totals, runs), ops.shape(items)), 0.0)


@serializable
class TrendTerm(Term):
    """The log of an item's recent visits over those expected, at each speed of fading.

    Where items come and go within hours, the popularity that the vectors have learned is out of
    date. So the logs of its latest visits and of all of them are parts too.
    """

    parts: ClassVar = dict.fromkeys(
        ("slow_trend", "fast_trend", "faster_trend", "burst", "latest_visits", "visits"),
        0.0,
    )

    def build(self, num_items: int, state_shape: Shape) -> None:
        shape = (num_items, len(self.parts))
        self.trends = self.add_weight(shape, "zeros", trainable=False, name="trends")

    def adapt(self, counts: Counts) -> None:
        items = counts.items
        latest = np.log(items.recent_follows[:, -2:] @ [0.2, 1] + 0.1)
        self.trends.assign(np.column_stack([items.trends, latest, np.log1p(items.visits)]))

    def of_items(self) -> Tensor:
        return ops.convert_to_tensor(self.trends)
