"""Two ways to hold the items: one matrix for an exact scan, or clusters to search a few of.

Both give each item a row of width + 2: its unit vector, its norm and its bias. A query is the
session's vector, 0 and 1, so one product is the cosine term plus the bias.
"""

import math
from collections.abc import Mapping
from typing import Literal

import numpy as np
import tensorflow as tf
from scipy import sparse

from dsan_tf.model.initializers import normalise
from dsan_tf.model.session_model import SessionModel
from dsan_tf.retrieval.ops import NEVER, TableReader, is_served, padded, padded_size, top_k

_FEWEST_ROWS = 8  # on a CPU, a product of 2 to 7 rows takes a slower path than one of 8
_SMALL = 250_000  # items, whose vectors are worth holding twice
_CHUNK = 2**15  # items read at a time, so that no second copy of a large table is made
_CACHED_ROWS = 4096  # that a search copies out at a time, so that they stay in the cache
_SMALLEST = 32  # items that a cluster is meant to have
_BRANCHES, _ROUNDS, _SAMPLE = 64, 8, 256  # of k-means; the sample is for each cluster


class ExactIndex:
    """Reads `item_table` [width + 2, padded items].

    With an item a row, a small batch would spend most of its time rearranging the matrix. But to
    read one column is slow, so a small catalogue also has the transpose, `item_rows`.
    """

    def __init__(self, tables: TableReader) -> None:
        self.tables = tables

    @staticmethod
    def build(model: SessionModel) -> dict[str, np.ndarray]:
        table = _read_items(model, padded(np.arange(model.num_items), -1), "F").T
        rows = {"item_rows": table.T.copy()} if model.num_items <= _SMALL else {}
        return {"item_table": table} | rows

    def rows(self, items: tf.Tensor) -> tf.Tensor:
        """int [B, n] -> [B, n, width + 2]."""
        if "item_rows" in self.tables:
            # A gather from a variable itself would make every later read copy the whole table.
            return tf.gather(tf.convert_to_tensor(self.tables["item_rows"]), items)
        columns = tf.gather(tf.convert_to_tensor(self.tables["item_table"]), items, axis=1)
        return tf.transpose(columns, [1, 2, 0])

    def products(self, queries: tf.Tensor) -> tf.Tensor:
        """[B, width + 2] -> [B, padded items]."""
        return _multiply(queries, tf.convert_to_tensor(self.tables["item_table"]))


class ApproximateIndex:
    """Clusters of like items, of which a search reads the few whose centroids score best.

    The clusters hold the only copy of the vectors, which are not quantised, so each score is exact.

    cluster_rows: [items + 1, width + 2], cluster by cluster, and then a row of padding.
    cluster_items: int32 [items + 1], the item of each, or -1.
    cluster_starts: int64 [padded clusters + 1].
    item_places: int32 [padded items], the row of each.
    centroids: [width + 2, padded clusters].
    probes: How many clusters a search reads.
    """

    LAYOUT = ("cluster_items", "cluster_starts", "centroids", "probes")

    def __init__(self, tables: TableReader) -> None:
        self.tables = tables

    @staticmethod
    def build(model: SessionModel, earlier: Mapping | None = None) -> dict[str, np.ndarray]:
        """`earlier` is the LAYOUT for a model with no more items. New ones join its clusters."""
        clusters = _cluster(model) if earlier is None else _join(model, earlier)
        items = np.append(np.argsort(clusters, kind="stable"), -1)
        rows = _read_items(model, items)
        sizes = padded(np.bincount(clusters), 0)
        starts = np.append(0, np.cumsum(sizes))
        # Items that may not be served stay out of the centroids.
        weights = is_served(rows[:-1, -1]).astype(np.float32)
        members = sparse.csr_array((weights, np.arange(len(weights)), starts))
        sums, counts = members @ rows[:-1], members.sum(axis=1)
        bias = np.where(counts, sums[:, -1] / np.maximum(counts, 1), NEVER)
        places = np.full(padded_size(model.num_items), model.num_items, np.int32)
        places[items[:-1]] = np.arange(model.num_items)
        return {
            "cluster_rows": rows,
            "cluster_items": items.astype(np.int32),
            "cluster_starts": starts,
            "item_places": places,
            "centroids": np.vstack([normalise(sums[:, :-2]).T, 0 * counts, bias], dtype=np.float32),
        }

    def rows(self, items: tf.Tensor) -> tf.Tensor:
        """int [...] -> [..., width + 2]."""
        return tf.gather(self.tables["cluster_rows"], tf.gather(self.tables["item_places"], items))

    def products(self, queries: tf.Tensor) -> tf.Tensor:
        """[B, width + 2] -> [B, padded items], by reading every cluster."""
        found = tf.matmul(self.tables["cluster_rows"], queries, transpose_b=True)
        return tf.transpose(tf.gather(found, self.tables["item_places"]))

    def nearest(self, queries: tf.Tensor, count: int) -> tf.Tensor:
        """The best items of the clusters read, or -1: int64 [B, count]. Not in order."""
        rows, items = self.tables["cluster_rows"], self.tables["cluster_items"]
        _, chosen = top_k(_multiply(queries, self.tables["centroids"]), self.tables["probes"])
        starts, ends = (tf.gather(self.tables["cluster_starts"], chosen + n) for n in (0, 1))
        padding = tf.size(items, tf.int64) - 1

        def scan(turn: tf.Tensor, found: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            _, places = tf.raw_ops.RaggedRange(
                starts=starts[turn], limits=ends[turn], deltas=np.int64(1)
            )
            size, query = tf.size(places) + count, tf.expand_dims(queries[turn], 1)
            parts = size // _CACHED_ROWS + 1
            places = tf.concat([places, tf.fill([count + -size % parts], padding)], axis=0)
            scores = tf.map_fn(
                tf.autograph.experimental.do_not_convert(lambda at: tf.gather(rows, at) @ query),
                tf.reshape(places, [parts, -1]),
                fn_output_signature=tf.float32,
                parallel_iterations=1,
            )
            best = tf.math.top_k(tf.reshape(scores, [-1]), count, sorted=False).indices
            best = tf.cast(tf.gather(items, tf.gather(places, best)), tf.int64)
            return turn + 1, tf.tensor_scatter_nd_update(found, [[turn]], [best])

        size = tf.shape(queries)[0]
        start = (0, tf.zeros([size, count], tf.int64))
        return tf.while_loop(lambda turn, _: turn < size, scan, start)[1]


def _multiply(queries: tf.Tensor, table: tf.Tensor) -> tf.Tensor:
    rows, height = tf.shape(queries)[0], queries.shape[1]

    def one_row() -> tf.Tensor:
        """Reading the table is the whole cost. A product reads it on one core, and two on two."""
        parts = math.gcd(height, 2)
        # Without the [0], graph optimisation infers from this reshape that every batch has one row.
        halves = tf.reshape(queries[0], [parts, 1, -1])
        return tf.reduce_sum(halves @ tf.reshape(table, [parts, height // parts, -1]), axis=0)

    def many_rows() -> tf.Tensor:
        return (tf.pad(queries, [[0, tf.maximum(_FEWEST_ROWS - rows, 0)], [0, 0]]) @ table)[:rows]

    return tf.cond(tf.equal(rows, 1), one_row, many_rows)


def _read_items(
    model: SessionModel, items: np.ndarray, order: Literal["C", "F"] = "C"
) -> np.ndarray:
    """The rows [n, width + 2] of items [n], where -1 is padding."""
    found = np.empty((len(items), model.architecture.width + 2), np.float32, order)
    bias = np.append(model.item_scores(), np.float32(NEVER))
    for start in range(0, len(items), _CHUNK):
        chunk, rows = items[start : start + _CHUNK], found[start : start + _CHUNK]
        vectors = np.asarray(model.tower(tf.constant(chunk, tf.int32)))
        norms = np.sqrt(np.einsum("nd,nd->n", vectors, vectors) + 1e-12)
        rows[:, :-2], rows[:, -2], rows[:, -1] = vectors / norms[:, None], norms, bias[chunk]
    return found


def _nearest(vectors: np.ndarray, items: np.ndarray, centroids: np.ndarray) -> np.ndarray:
    chunks = np.array_split(items, 1 + len(items) * len(centroids) // (_CHUNK * _BRANCHES))
    return np.concatenate([(vectors[chunk] @ centroids.T).argmax(axis=1) for chunk in chunks])


def _cluster(model: SessionModel) -> np.ndarray:
    """Each item's cluster, by spherical k-means within k-means: int [items]."""
    # Smaller clusters fit a query better, but there are more centroids to score.
    size = max(_SMALLEST, math.sqrt(model.num_items) / 16)
    vectors = _read_items(model, np.arange(model.num_items))[:, :-2]
    clusters, count = np.empty(model.num_items, np.int64), 0
    random, waiting = np.random.default_rng(0), [np.arange(model.num_items)]
    while waiting:
        items = waiting.pop()
        if len(items) <= 1.5 * size:
            clusters[items], count = count, count + 1
            continue
        parts = math.ceil(len(items) / size)
        parts = parts if parts <= _BRANCHES else min(_BRANCHES, math.ceil(math.sqrt(parts)))
        sample = vectors[random.permutation(items)[: parts * _SAMPLE]]
        centroids = sample[:parts]
        for _ in range(_ROUNDS):
            members = np.eye(parts, dtype=np.float32)[(sample @ centroids.T).argmax(axis=1)]
            centroids = normalise(members.T @ sample + 1e-3 * centroids)
        nearest = _nearest(vectors, items, centroids)
        if np.ptp(nearest) == 0:  # they are all alike
            nearest = np.arange(len(items)) % parts
        waiting += [items[nearest == part] for part in np.unique(nearest)]
    return clusters


def _join(model: SessionModel, earlier: Mapping) -> np.ndarray:
    """Each item's earlier cluster, or for a new one the nearest: int [items]."""
    known, sizes = earlier["cluster_items"][:-1], np.diff(earlier["cluster_starts"])
    clusters = np.empty(model.num_items, np.int64)
    clusters[known] = np.repeat(np.arange(len(sizes)), sizes)
    vectors = _read_items(model, np.arange(len(known), model.num_items))[:, :-2]
    clusters[len(known) :] = _nearest(vectors, np.arange(len(vectors)), earlier["centroids"][:-2].T)
    return clusters
