"""A trained model, frozen for ranking. Evaluation and the export both score through it."""

from typing import NamedTuple, cast

import numpy as np
import tensorflow as tf

from dsan_tf.core.columns import GOAL, ITEM
from dsan_tf.model.encoding import Encoding, ItemValues
from dsan_tf.model.reranker import Shortlist
from dsan_tf.model.scorer import MAX_ITEMS, Events
from dsan_tf.model.session_model import SessionModel
from dsan_tf.retrieval.index import ApproximateIndex, ExactIndex
from dsan_tf.retrieval.ops import BLOCK, NEVER, padded_size, row_numbers, top_k

_ITEM_AXES = {"item_table": 1, "item_rows": 0}


def search_depth(k: int) -> int:
    """How many items an approximate search finds for lists of `k`, which filters may thin."""
    return padded_size(max(128, 2 * k))


class Search(NamedTuple):
    """The top of each session's ranking, and what it takes to score any other item."""

    scores: tf.Tensor  # [sessions, depth], best first
    items: tf.Tensor  # int64 [sessions, depth]
    queries: tf.Tensor  # [sessions, width + 2], for the index
    additions: ItemValues  # to the index's products: the terms and the second stage


class Ranker:
    """Scores sessions against an index, by default an exact one of the model's items."""

    def __init__(
        self, model: SessionModel, index: ExactIndex | ApproximateIndex | None = None
    ) -> None:
        self.model = model
        self.num_items = model.num_items
        self.max_length = model.architecture.max_length
        self.index = index or ExactIndex({})
        if not index:
            self.refresh()

    def refresh(self) -> None:
        """Copy the model's item vectors and biases into its exact index."""
        tables = cast(dict[str, tf.Variable], self.index.tables)
        for name, table in ExactIndex.build(self.model).items():
            if name in tables:
                tables[name].assign(table)
            else:
                shape = [
                    None if axis == _ITEM_AXES[name] else n for axis, n in enumerate(table.shape)
                ]
                tables[name] = tf.Variable(table, trainable=False, shape=shape)

    def release(self) -> None:
        """Free that copy until the next `refresh`."""
        for table in cast(dict[str, tf.Variable], self.index.tables).values():
            table.assign(tf.zeros([size or 0 for size in table.shape]))

    @property
    def servable(self) -> np.ndarray:
        """Which items may be recommended: bool [items]."""
        return np.asarray(self.model.item_scores()) > NEVER / 2

    @property
    def variables(self) -> list[tf.Variable]:
        return [weight.value for weight in self.model.weights]

    def encode(self, events: Events, goals: tf.Tensor | None = None) -> Encoding:
        """Takes what the model does. `goals` is int32 [sessions], indexing GOALS."""
        events = dict(events) if isinstance(events, dict) else {ITEM.name: events}
        rows = self.index.rows(tf.maximum(events[ITEM.name], 0))
        events |= {} if goals is None else {GOAL: goals}
        return self.model.encode(events, vectors=rows[..., :-2] * rows[..., -2:-1])

    def first_scores(self, encoding: Encoding) -> tf.Tensor:
        """[sessions, padded items]."""
        return self.model.session_scores(encoding).add_to(self.index.products(_queries(encoding)))

    def scores(self, encoding: Encoding) -> tf.Tensor:
        """The whole ranking, with the second stage: [sessions, padded items]."""
        scores = self.first_scores(encoding)
        if not self.model.reranker.active:
            return scores
        shortlist = self.shortlist(encoding, scores)
        return self.model.reranker.corrections(encoding, shortlist).add_to(scores)

    def shortlist(self, encoding: Encoding, first_scores: tf.Tensor) -> Shortlist:
        return self.model.shortlist(encoding, first_scores, self.unit_vectors, top_k)

    def unit_vectors(self, items: tf.Tensor) -> tf.Tensor:
        """Unit vectors: int [sessions, n] -> [sessions, n, width]."""
        return self.index.rows(tf.maximum(items, 0))[..., :-2]

    top_k = staticmethod(top_k)

    def search(self, encoding: Encoding, depth: int) -> Search:
        """`scores` among candidates: the session's items, the index's, and those its terms name."""
        assert isinstance(self.index, ApproximateIndex)
        queries, additions = _queries(encoding), self.model.session_scores(encoding)
        own, amounts = encoding.clicks.distinct, additions.values[:, :, 0]
        named = tf.where(tf.not_equal(amounts, 0), additions.items, -1)
        sources = [own, self.index.nearest(queries, depth), named]
        items = tf.concat([tf.cast(source, tf.int64) for source in sources], axis=1)
        width = tf.shape(items)[1]
        spare = tf.maximum(-width % BLOCK, depth - width)
        amounts = tf.pad(amounts, [[0, 0], [width - tf.shape(amounts)[1], spare]])
        items = tf.concat([items, tf.fill([tf.shape(items)[0], spare], np.int64(-1))], axis=1)
        scores, items = self._score_once(queries, items, amounts), tf.maximum(items, 0)

        if self.model.reranker.active:
            # To the model the candidates are the catalogue, and its own items the first of them.
            places = tf.where(own >= 0, tf.range(tf.shape(own)[1]), -1)
            local = encoding._replace(clicks=encoding.clicks._replace(distinct=places))
            shortlist = self.shortlist(local, scores)
            chosen = tf.cast(tf.gather(items, shortlist.items, batch_dims=1), tf.int32)
            found = self.model.reranker.corrections(encoding, shortlist._replace(items=chosen))
            scores = found._replace(items=shortlist.items).add_to(scores)
            additions = ItemValues.join([additions, found])
        scores, places = (tf.reshape(part, [-1, depth]) for part in top_k(scores, depth))
        return Search(scores, tf.gather(items, places, batch_dims=1), queries, additions)

    def _score_once(self, queries: tf.Tensor, items: tf.Tensor, amounts: tf.Tensor) -> tf.Tensor:
        """Each item's product and all its amounts, at its first place in `items` [sessions, n]."""
        cells = tf.where(items >= 0)
        keys, numbers = tf.unique(cells[:, 0] * MAX_ITEMS + tf.gather_nd(items, cells))
        firsts = tf.math.unsorted_segment_min(row_numbers(cells), numbers, tf.size(keys))
        totals = tf.math.unsorted_segment_sum(tf.gather_nd(amounts, cells), numbers, tf.size(keys))
        products = self.index.rows(keys % MAX_ITEMS) * tf.gather(queries, keys // MAX_ITEMS)
        scores = tf.reduce_sum(products, axis=1) + totals
        nothing = tf.fill(tf.shape(items), NEVER)
        return tf.tensor_scatter_nd_update(nothing, tf.gather(cells, firsts), scores)


def _queries(encoding: Encoding) -> tf.Tensor:
    """With none of an item's norm, and all of its bias."""
    return tf.pad(tf.pad(encoding.query, [[0, 0], [0, 1]]), [[0, 0], [0, 1]], constant_values=1.0)
