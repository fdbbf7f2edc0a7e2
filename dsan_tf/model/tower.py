"""The item tower: the one place that says what an item's vector is."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from keras import ops
from scipy import sparse

from dsan_tf.data.catalog import Catalog
from dsan_tf.data.counts import Counts
from dsan_tf.data.item_tokens import TokenColumn, choose_columns, read_columns, write_columns
from dsan_tf.data.sessions import counting_within
from dsan_tf.model.entmax import Tensor
from dsan_tf.model.initializers import neighbour_shares, normalise, token_means
from dsan_tf.model.ops import Float32Layer, Table, add_vectors, gather, look_up, serializable

ROWS = "item_rows"  # the name of a table with a row an item, of which a step moves only a few
TOKEN_ROWS = "token_rows"  # likewise, with a row for each token of the catalogue
_HALFWAY_CLICKS = 5.0  # at which an item's own row counts as much as its columns
_FULL_STRENGTH, _FULL_EVIDENCE = 4.0, 0.4


class ColumnEmbedding(Float32Layer):
    """The part of an item's vector that is a sum of learned rows, one for each of its tokens."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.used: Sequence[TokenColumn] = ()
        self.rows = Table(learned_as=TOKEN_ROWS)  # [tokens, width]
        # [items, 2, slots]: rows, as floats, which every device can gather; and their weights.
        self.tokens = Table()
        self.built = True

    def adapt(
        self, catalog: Catalog, counts: Counts, directions: np.ndarray, previous: "ColumnEmbedding"
    ) -> None:
        """Choose the columns, and start each new token near the `directions` of its items."""
        clicks, learned = counts.items.clicks, previous.rows_by_column()
        links = neighbour_shares(counts.pairs, len(clicks)) * _certainty(clicks)[:, None]
        kept = [column for column in previous.used if len(column.tokens(catalog).items)]
        self.used = tuple(choose_columns(catalog, clicks, links.tocsr(), kept))
        if not self.used:
            return
        self.describe(catalog)
        start = []
        for column, matrix, share in zip(self.used, self.matrices(), self._shares(), strict=True):
            rows = token_means(matrix, directions, _certainty(clicks)).astype(np.float32)
            length = np.linalg.norm(matrix[clicks > 0] @ rows, axis=1).mean()
            rows *= np.sqrt(column.agreement * share) / (length + 1e-9)
            old = learned[column.name] if column.name in {c.name for c in kept} else rows[:0]
            start += [old, rows[len(old) :]]
        self.rows.assign(np.concatenate(start))

    def copy(self, catalog: Catalog, previous: "ColumnEmbedding") -> None:
        """Apply what another has learned to the items of `catalog`."""
        self.used = previous.used
        if self.used:
            self.describe(catalog)
            self.rows.assign(previous.rows.values.numpy())

    def describe(self, catalog: Catalog) -> None:
        table = np.zeros((len(catalog), 2, sum(column.slots for column in self.used)), np.float32)
        for column, weight, (row, slot) in zip(
            self.used, self.column_weights(), self._starts(), strict=False
        ):
            matrix = column.matrix(column.tokens(catalog), len(catalog))
            sizes = np.diff(matrix.indptr)
            items, slots = np.repeat(np.arange(len(sizes)), sizes), slot + counting_within(sizes)
            table[items, 0, slots] = row + matrix.indices
            table[items, 1, slots] = weight * matrix.data
        self.tokens.assign(table)

    def column_weights(self) -> np.ndarray:
        """Each column counts by its evidence. All count for less if that is faint, or if items are
        so seldom clicked across a column's groups that the clicks alone reveal them.
        """
        agreements = np.array([column.agreement for column in self.used])
        strength = _FULL_STRENGTH * min(np.sqrt(agreements).sum() / _FULL_EVIDENCE, 1)
        return strength * np.sqrt(max(1 - agreements.max(), 0.2) * self._shares())

    def matrices(self) -> list[sparse.csr_array]:
        """Each column's part of `tokens`: [items, values]."""
        table, found = self.tokens.values.numpy(), []
        for column, (row, slot) in zip(self.used, self._starts(), strict=False):
            part = table[:, :, slot : slot + column.slots]
            items, slots = np.nonzero(part[:, 1])
            cells = items, part[items, 0, slots].astype(int) - row
            shape = len(table), len(column.values)
            found.append(sparse.csr_array((part[items, 1, slots], cells), shape))
        return found

    def rows_by_column(self) -> dict[str, np.ndarray]:
        if not self.used:
            return {}
        parts = np.split(self.rows.values.numpy(), self._starts()[1:, 0])
        return {c.name: rows for c, rows in zip(self.used, parts, strict=False)}

    def _shares(self) -> np.ndarray:
        evidence = np.sqrt([column.agreement for column in self.used])
        return evidence / evidence.sum()

    def _starts(self) -> np.ndarray:
        """Each column's first row and first slot, and then the ends: [columns + 1, 2]."""
        return np.cumsum([(0, 0), *((len(c.values), c.slots) for c in self.used)], axis=0)

    def sum_rows(self, tokens: Tensor) -> Tensor:
        """[..., 2, slots] -> [..., width]. A slot at a time, so that any number of items fit."""
        rows, weights = ops.cast(tokens[..., 0, :], "int32"), tokens[..., 1, :]
        slots = zip(ops.unstack(rows, axis=-1), ops.unstack(weights, axis=-1), strict=True)
        return sum(gather(self.rows.values, row) * weight[..., None] for row, weight in slots)

    def save_assets(self, dir_path: str) -> None:
        if self.used:
            write_columns(self.used, Path(dir_path))

    def load_assets(self, dir_path: str | None) -> None:
        self.used = tuple(read_columns(Path(dir_path))) if dir_path else ()


@serializable
class ItemTower(Float32Layer):
    """Takes item rows, int [...], and returns their vectors [..., width].

    Sessions, the loss, ranking and the export all get their vectors here. With a catalogue, a
    vector blends the item's own row with its columns, and leans on its own as clicks come. With
    `max_norm`, stored rows are capped at that length, as in the paper.
    """

    def __init__(
        self,
        num_items: int,
        width: int,
        initial_stddev: float,
        max_norm: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.num_items = num_items
        self.ids = add_vectors(self, ROWS, (num_items, width), initial_stddev, max_norm)
        self.columns = ColumnEmbedding()
        self.blend = Table()  # [items, 2], the weights of the own row and of the columns
        self.built = True

    def call(self, items: Tensor) -> Tensor:
        return self._compose(lambda table: look_up(table, items))

    def all_vectors(self) -> Tensor:
        """[items, width]."""
        return self._compose(ops.convert_to_tensor)

    def directions(self) -> np.ndarray:
        """A copy of all vectors, at length one: [items, width]."""
        return normalise(np.array(self.all_vectors()))

    def own_rows(self, items: np.ndarray) -> np.ndarray:
        """[items] -> [items, width]."""
        return np.asarray(gather(self.ids, items))

    def set_rows(self, items: np.ndarray, rows: np.ndarray) -> None:
        self.ids.assign(ops.scatter_update(self.ids, items[:, None], rows.astype(np.float32)))

    def _compose(self, read: Any) -> Tensor:
        if not self.columns.used:
            return read(self.ids)
        blend = read(self.blend.values)
        described = self.columns.sum_rows(read(self.columns.tokens.values))
        return blend[..., :1] * read(self.ids) + blend[..., 1:] * described

    @property
    def described(self) -> np.ndarray:
        """Whether each item has any token: bool [items]."""
        if not self.columns.used:
            return np.zeros(self.num_items, bool)
        return self.columns.tokens.values.numpy()[:, 1].any(axis=1)

    def set_clicks(self, clicks: np.ndarray) -> None:
        if self.columns.used:
            own = clicks / (clicks + _HALFWAY_CLICKS)
            blend = np.stack([np.where(clicks > 0, own, 1), 1 - own], axis=1)
            self.blend.assign(blend.astype(np.float32))

    def place_unclicked(self, clicks: np.ndarray) -> None:
        """Give each item without a click, as its own row, the mean of the items most like it.

        Token rows alone would not do: where clicks abound they learn only what own rows leave.
        """
        if not len(cold := np.flatnonzero(clicks == 0)):
            return
        vectors, matrices = self.directions(), self.columns.matrices() if self.columns.used else []
        # Failing all else it is like the average click, and so is followed by what is popular.
        guess = np.tile(1e-3 * clicks @ vectors / max(clicks.sum(), 1), (len(cold), 1))
        described = np.zeros_like(guess)
        for matrix, rows in zip(matrices, self.columns.rows_by_column().values(), strict=True):
            guess += matrix[cold] @ token_means(matrix, vectors, _certainty(clicks))
            described += matrix[cold] @ rows
        lengths = np.linalg.norm(described, axis=1, keepdims=True)
        self.set_rows(cold, normalise(guess) * np.maximum(lengths, 1))


def _certainty(clicks: np.ndarray) -> np.ndarray:
    """How far an item's clicks can be taken to show what it is like, from 0 to 1."""
    return (clicks / (clicks + 2)).astype(np.float32)


def merge_rows(fresh: Any, old: Any, rows: np.ndarray) -> np.ndarray:
    """A copy of `fresh` with row i of `old` at `rows[i]`, unless that is -1."""
    merged = np.array(fresh)
    merged[rows[rows >= 0]] = np.asarray(old)[rows >= 0]
    return merged
