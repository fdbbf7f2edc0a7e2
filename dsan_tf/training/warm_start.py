"""Carrying an earlier run over to new data, whose vocabulary differs."""

import hashlib
import math
from dataclasses import replace

import numpy as np

from dsan_tf.core.errors import DsanError
from dsan_tf.data.counts import Counts
from dsan_tf.data.prepared import PreparedData
from dsan_tf.data.sessions import UNKNOWN, Sessions
from dsan_tf.data.vocabulary import Vocabulary
from dsan_tf.model.session_model import SessionModel
from dsan_tf.model.settings import Settings
from dsan_tf.model.tower import merge_rows
from dsan_tf.runs.run import Run

_DIGEST_SESSIONS = 20


class WarmStart:
    """Matches the items of a `previous` run to those of new data, by id.

    The joint vocabulary is the data's, followed by the items that only the run knows. Of those,
    any that was last seen before `forget_before` is left out.
    """

    def __init__(self, previous: Run, data: PreparedData, forget_before: float) -> None:
        self.previous, self.data = previous, data
        ids, current = previous.vocabulary.ids, data.vocabulary
        # Data without a catalogue goes on with the run's.
        catalog = data.catalog.replacing(previous.catalog) if data.catalog else previous.catalog
        kept = previous.items.last_seen >= forget_before
        kept |= catalog.aligned(ids).listed if catalog else False
        absent = (current.rows(ids) == UNKNOWN) & kept
        self.vocabulary = Vocabulary(current.ids + tuple(ids[i] for i in np.flatnonzero(absent)))
        self.catalog = catalog and catalog.aligned(self.vocabulary.ids)
        self._rows = np.where(previous.items.seen, self.vocabulary.rows(ids), UNKNOWN)

    def model(self, settings: Settings, counts: Counts) -> SessionModel:
        old = self.previous.model
        model = old.resized(len(self.vocabulary), self._rows, settings, self.catalog, counts)
        reads_events = bool(model.events and self.data.manifest.columns)
        if (
            reads_events == model.reranker.reads_events
            and self.previous.manifest.stored_version > 1
        ):
            model.copy_fit(old)
        model.reranker.reads_events = reads_events
        return model

    def copy_moments(self, model: SessionModel) -> None:
        moments, old = model.optimizer.row_moments, self.previous.row_moments
        if moments is not None and old is not None:
            moments.assign(merge_rows(moments, old, self._rows))

    def remember(self, counts: Counts, new_share: float) -> Counts:
        """Add what a rolling window of the log no longer shows: last sightings, and learning.

        `new_share` of the counted sessions are new, which is as long as a new product has waited.
        """
        names, old = ("last_seen", "learned_clicks"), self.previous.items
        own = {name: getattr(counts.items, name) for name in names}
        earlier = {
            n: np.maximum(v, merge_rows(v, getattr(old, n), self._rows)) for n, v in own.items()
        }
        # A vector that was learned at all is trained on from where it is, and not placed anew.
        learned = earlier["learned_clicks"]
        earlier["learned_clicks"] = np.maximum(learned, counts.items.clicks * (learned > 0))
        rows = self.vocabulary.rows(self.previous.vocabulary.ids)
        idle = counts.items.idle
        waited = merge_rows(np.zeros(len(idle)), old.idle, rows) + new_share * idle
        unseen = ~counts.items.seen & (self.catalog is not None)
        earlier["idle"] = np.where(unseen, np.minimum(idle, waited), idle)
        return replace(counts, items=replace(counts.items, **earlier))

    def learned_until(self) -> float:
        """The time in the new data up to which the run has already learned the sessions."""
        learned, timed = self.previous.manifest, self.data.manifest.timed
        if learned.last_time is None:
            return -math.inf
        if learned.timed != timed:
            raise DsanError(
                f"{self.previous.folder} and {self.data.folder} cannot be lined up, because only "
                "one of them comes from a log with times. Train from scratch."
            )
        # With no times, the data is either the run's own, extended, or all new.
        if timed or digest(self.data, learned.last_time) == learned.last_sessions:
            return learned.last_time
        return -math.inf


def digest(data: PreparedData, last_time: int) -> str:
    """Identify the last few sessions up to a rank, by their item ids."""
    last = Sessions.concatenate(
        shard.select((shard.times <= last_time) & (shard.times > last_time - _DIGEST_SESSIONS))
        for shard in data.stream("train", "validation")
    )
    ids = data.vocabulary.ids
    return hashlib.sha256(repr([ids[item] for item in last.items]).encode()).hexdigest()
