"""Running a model over many prefixes: its lists, and what its attention did."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from dsan_tf.core.columns import GOAL, GOALS, ITEM
from dsan_tf.core.errors import NotFiniteError
from dsan_tf.core.threads import CORES, map_ahead
from dsan_tf.data.dataset import scoring_batch_size
from dsan_tf.data.prefixes import Prefixes
from dsan_tf.evaluation.metrics import LIST_LENGTH, TopLists
from dsan_tf.model.encoding import Encoding, ItemValues
from dsan_tf.model.ops import take_rows
from dsan_tf.model.reranker import NEVER
from dsan_tf.model.session_model import SessionModel
from dsan_tf.retrieval.ranker import Ranker

# From a batch's encoding, and some items for each of its examples, to arrays [batch, ...].
Answer = Callable[..., tuple[tf.Tensor, ...]]


class Attention(NamedTuple):
    clicks: np.ndarray  # int [examples, length], padded in front with -1
    weights: np.ndarray  # [examples, length], the target attention on each click

    @property
    def zero_share(self) -> float:
        """The share of the clicks that the model read and gave a weight of exactly zero."""
        return float(np.mean(self.weights[self.clicks >= 0] == 0))


class Predictor:
    """Answers for prefixes as an export would. Call `refresh` after the model has changed."""

    def __init__(self, model: SessionModel) -> None:
        self.model = model
        self.ranker = Ranker(model)
        self._graphs: dict[Any, Any] = {}
        self._stale = False

    def refresh(self) -> None:
        """Drop the copy of the item vectors. It is made again when it is next needed."""
        self.ranker.release()
        self._stale = True

    def top(
        self,
        prefixes: Prefixes,
        popularity: np.ndarray,
        k: int = LIST_LENGTH,
        exclude_seen: bool = False,
    ) -> TopLists:
        """The k best items. A prefix with no known click gets the most popular ones."""
        reranker, hidden = self.model.reranker, Prefixes.seen if exclude_seen else None
        if reranker.active and not exclude_seen and k <= reranker.size - reranker.own_places:
            scores, items = self.map(_top_of_shortlist, prefixes, k)
        else:
            scores, items = self.map(_top, prefixes, k, reranker.active, items=hidden)
        return self.with_fallback(prefixes, items, scores, popularity)

    def with_fallback(
        self, prefixes: Prefixes, items: np.ndarray, scores: np.ndarray, popularity: np.ndarray
    ) -> TopLists:
        if (empty := prefixes.lengths == 0).any():
            fallback = np.where(self.ranker.servable & (popularity > 0), popularity, NEVER)
            items[empty] = popular = np.argsort(-fallback, kind="stable")[: items.shape[1]]
            scores[empty] = fallback[popular]
        return TopLists(np.where(scores < NEVER / 2, -1, items), scores)

    def attention(self, prefixes: Prefixes) -> Attention:
        clicks = prefixes.padded(self.ranker.max_length)
        (weights,) = self.map(_attention, prefixes)
        return Attention(clicks, weights[:, -clicks.shape[1] :])

    def map(
        self,
        answer: Answer,
        prefixes: Prefixes,
        *constants: Any,
        items: Callable[[Prefixes], np.ndarray] | None = None,
    ) -> list[np.ndarray]:
        """Run `answer(ranker, encoding, items, *constants)` as a graph on batches of like length.

        `items` gives int32 [examples, any] for a batch.
        """
        if not all(
            np.isfinite(v.read_value()).all() for v in self.ranker.variables if v.dtype == "float32"
        ):
            raise NotFiniteError
        if self._stale:
            self.ranker.refresh()
            self._stale = False

        def inputs(batch: Prefixes) -> tuple[dict[str, np.ndarray], np.ndarray]:
            events = batch.events(self.ranker.max_length)
            if self.model.reranker.reads_events or batch.goal != GOALS[0]:
                events[GOAL] = np.full(len(batch), GOALS.index(batch.goal), np.int32)
            return events, items(batch) if items else np.full(
                (len(batch), 1), ITEM.missing, "int32"
            )

        batches = list(prefixes.by_length(scoring_batch_size(self.ranker.num_items)))
        graph = self._graph(answer, constants, inputs(prefixes.select(batches[0]))[0])
        # Several at a time, because much of the graph runs on one core.
        given = (inputs(prefixes.select(batch)) for batch in batches)
        outputs = map_ahead(lambda pair: graph(*pair), given, CORES)
        found: list[np.ndarray] = []
        for batch, parts in zip(batches, outputs, strict=True):
            found = found or [
                np.empty((len(prefixes), *p.shape[1:]), p.dtype.as_numpy_dtype) for p in parts
            ]
            for whole, part in zip(found, parts, strict=True):
                whole[batch] = part
        return found

    def _graph(self, answer: Answer, constants: tuple, events: dict[str, np.ndarray]) -> Callable:
        """One graph for sessions of any number and length, all of which share the encoder's."""
        specs = {name: tf.TensorSpec([None] * v.ndim, v.dtype) for name, v in events.items()}
        if (names := tuple(events)) not in self._graphs:
            self._graphs[names] = tf.function(self.ranker.encode, [specs], autograph=False)
        if (key := (answer, constants, names)) not in self._graphs:
            encode = self._graphs[names]
            self._graphs[key] = tf.function(
                lambda events, items: answer(self.ranker, encode(events), items, *constants),
                [specs, tf.TensorSpec([None, None], tf.int32)],
                autograph=False,
            )
            self._graphs[key].get_concrete_function()  # traced now, and not by two threads at once
        return self._graphs[key]


def _top(ranker: Ranker, encoding: Encoding, hidden: tf.Tensor, k: int, _reranks: bool) -> tuple:
    hide = ItemValues(hidden, tf.where(hidden >= 0, NEVER, 0.0)[:, :, None])
    return ranker.top_k(hide.add_to(ranker.scores(encoding)), k)


def _top_of_shortlist(ranker: Ranker, encoding: Encoding, _items: tf.Tensor, k: int) -> tuple:
    """The second stage lowers no score, so this saves a second pass over all items."""
    shortlist = ranker.shortlist(encoding, ranker.first_scores(encoding))
    lifts = ranker.model.reranker.corrections(encoding, shortlist).values[:, :, 0]
    scores, places = tf.math.top_k(shortlist.scores + lifts, k)
    return scores, tf.cast(take_rows(shortlist.items, places), tf.int64)


def _attention(ranker: Ranker, encoding: Encoding, _items: tf.Tensor) -> tuple:
    front = ranker.max_length - tf.shape(encoding.attention)[1]
    return (tf.pad(encoding.attention, [[0, 0], [front, 0]]),)
