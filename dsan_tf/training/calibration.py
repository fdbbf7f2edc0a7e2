"""Fitting on validation data what training cannot: the terms' weights, and the second stage.

On its training data a network knows the next item better than it ever will again, so it leans too
much on the cosine and too little on repeats; and it knows nothing of counts, which would give the
targets away. So all that is fitted on sessions that neither the network nor its counts have seen.
"""

import logging
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from scipy import optimize, special

from dsan_tf.core.columns import GOALS
from dsan_tf.core.errors import DsanError
from dsan_tf.data.counts import ItemStats
from dsan_tf.data.prefixes import Prefixes
from dsan_tf.data.prepared import PreparedData
from dsan_tf.data.sessions import UNKNOWN, Sessions
from dsan_tf.evaluation.metrics import TopLists, metrics, quality
from dsan_tf.evaluation.predictor import Predictor
from dsan_tf.evaluation.task import Task
from dsan_tf.model.encoding import Encoding
from dsan_tf.model.ops import take_rows
from dsan_tf.model.reranker import NEVER
from dsan_tf.retrieval.ranker import Ranker
from dsan_tf.training.second_stage import MIN_LISTS, Lists, fit_second_stage

log = logging.getLogger(__name__)

# Examples of the validation split that are read: fewer where each has very many items to score.
_EXAMPLES, _MAX_SCORES = (5000, 50_000), 1.5e10
_CALIBRATION_EXAMPLES, _BEST, _TRENDING = 8000, 64, 24
_PRIOR_STRENGTH = 5.0  # keeps a small validation split from moving the weights far
_MAX_PERIODS, _PAIRS_IN_ALL_PERIODS = 32, 16_000_000


class Outcome(NamedTuple):
    validation: dict[str, float]  # the metrics, by lists that the second stage had not seen
    second_stage: str  # what it gained, or why it stepped aside


class Calibrate(keras.callbacks.Callback):
    """Fits the terms' weights and the second stage on the validation split, as training ends.

    The last epoch's `val_` metrics become those of the calibrated model, in a way that is fair:
    each list is re-ranked by a second stage that was fitted on other sessions.
    """

    def __init__(self, data: PreparedData) -> None:
        super().__init__()
        self.data = data
        self.outcome: Outcome | None = None

    def on_train_begin(self, logs: Any = None) -> None:
        if not getattr(self.model, "counts", None):
            raise DsanError("Call model.adapt(data) before a fit that calibrates.")
        self.outcome = None
        self.model.reranker.set_fit(None)
        self.model.set_calibration({})
        self.model.make_test_function(force=True)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if epoch + 1 == self.params["epochs"]:
            found = self._calibrate().validation
            logs.update({f"val_{name}": found[name] for name in found if f"val_{name}" in logs})

    def on_train_end(self, logs: Any = None) -> None:
        if self.outcome is None or self.model.stop_training:  # when other weights may be restored
            self._calibrate()

    def _calibrate(self) -> Outcome:
        sessions = validation_sessions(self.data)
        self.outcome = Calibration(
            Predictor(self.model), sessions, self.data.manifest.min_prefix
        ).fit()
        self.model.make_test_function(force=True)
        self.model.make_predict_function(force=True)
        return self.outcome


def validation_sessions(data: PreparedData, chosen: np.ndarray | None = None) -> Sessions:
    """The validation sessions that are `chosen`, thinned evenly if they are many."""
    sessions = data.read("validation")
    rows = np.flatnonzero(np.ones(len(sessions), bool) if chosen is None else chosen)
    most = np.clip(_MAX_SCORES / data.manifest.items, *_EXAMPLES)
    share = min(most / max((sessions.lengths[rows] - 1).sum(), 1), 1)
    return sessions.select(rows[np.diff(np.floor(np.arange(len(rows) + 1) * share)) > 0])


class Calibration:
    """Starts from what the model has, which a small validation split changes little or not at all.

    With `interval_seconds`, the counts are brought up to date that often as the sessions go by,
    as they will be in service.
    """

    def __init__(
        self,
        predictor: Predictor,
        sessions: Sessions,
        min_prefix: int = 1,
        interval_seconds: float | None = None,
    ) -> None:
        self.predictor, self.model = predictor, predictor.model
        self.sessions = sessions
        self.min_prefix = min_prefix
        self.interval_seconds = interval_seconds

    def fit(self) -> Outcome:
        self.fit_terms()
        return self.finish()

    def finish(self) -> Outcome:
        """Fit the second stage, if the model has one, and measure the model."""
        model = self.model
        if not self.sessions.count_examples(self.min_prefix):
            return Outcome({}, "There is no validation example to fit it on.")
        if model.reranker.size > 1:
            return self._fit_second_stage()
        ranks = [
            self.predictor.top(prefixes, stats.popularity).ranks(prefixes.targets)
            for _, prefixes, stats in self._periods()
        ]
        return Outcome(metrics(np.concatenate(ranks)), "")

    def _periods(self) -> Iterator[tuple[Sessions, Prefixes, ItemStats]]:
        """Sessions, their examples and the items' counts, with the model as it stood then."""
        model, sessions, counts = self.model, self.sessions, self.model.counts
        assert counts
        model.place_unclicked()
        periods = np.zeros(len(sessions), int)
        if self.interval_seconds:
            most = np.clip(_PAIRS_IN_ALL_PERIODS // (len(counts.pairs.keys) + 1), 2, _MAX_PERIODS)
            elapsed = sessions.times - sessions.times.min()
            periods = elapsed // max(self.interval_seconds * 1000, (elapsed.max() + 1) / most)
        # Later counts move these, and they are put back.
        moved = np.flatnonzero(np.bincount(sessions.items[sessions.items != UNKNOWN]))
        moved = np.union1d(moved, np.flatnonzero(~counts.items.seen))
        rows, servable = model.tower.own_rows(moved), model.servable.numpy()
        earlier, current = None, counts
        for period in np.unique(periods):
            if earlier is not None:
                model.set_counts(current := current.add([earlier]))
            self.predictor.refresh()
            earlier, items = sessions.select(periods == period), current.items
            known = items.seen | model.servable.numpy()
            visible = replace(earlier, items=np.where(known[earlier.items], earlier.items, UNKNOWN))
            # Every line of an order is an example here, where a test holds out only one.
            if len(prefixes := Prefixes.of(visible, self.min_prefix)):
                yield visible, prefixes, items
        if current is not counts:
            model.set_counts(counts)
            model.tower.set_rows(moved, rows)
            model.servable.assign(servable)
            self.predictor.refresh()

    def fit_terms(self) -> dict[str, float]:
        """Softmax regression of the target on the terms, among the best and the trending items.

        Returns the first stage's metrics on a sample, which are cheap enough to choose models by.
        """
        model, found = self.model, []
        share = _CALIBRATION_EXAMPLES / max(self.sessions.count_examples(self.min_prefix), 1)
        for _, prefixes, stats in self._periods():
            prefixes = prefixes.select(prefixes.lengths > 0)
            if len(prefixes := prefixes.sample(int(share * len(prefixes)) + 1)):
                trending = np.argsort(-stats.recent_visits[:, -1])[:_TRENDING].astype(np.int32)
                lists = self.predictor.map(_terms, prefixes, items=partial(_for_each, trending))
                found.append([*lists, prefixes.targets])
        if not found:
            return {}
        items, scores, terms, targets = map(np.concatenate, zip(*found, strict=True))
        *weights, temperature = model.calibration.values()
        start = np.array([1, *weights], np.float32) / temperature
        cosines = np.where(items >= 0, scores - terms @ np.array(weights, np.float32), -1e4)
        parts, is_target = np.dstack([cosines, terms]), (items == targets[:, None]) & (items >= 0)
        tried = [start]
        if model.settings.calibrate and (reached := is_target.any(axis=1)).any():
            tried.append(_likeliest_weights(parts[reached], is_target[reached], start))
        results = [metrics(TopLists(items, parts @ weights).ranks(targets)) for weights in tried]
        best = int(np.argmax([quality(result) for result in results]))
        chosen = np.append(tried[best][1:], 1) / tried[best][0]  # the cosine's weight stays one
        model.set_calibration(dict(zip(model.calibration, chosen, strict=True)))
        self.predictor.refresh()
        return results[best]

    def _fit_second_stage(self) -> Outcome:
        reranker, parts, judged, fallback_ranks = self.model.reranker, [], [], []
        for sessions, prefixes, stats in self._periods():
            empty = prefixes.select(prefixes.lengths == 0)
            blank = np.zeros((len(empty), reranker.size))
            popular = self.predictor.with_fallback(
                empty, blank.astype(int), blank, stats.popularity
            )
            fallback_ranks.append(popular.ranks(empty.targets))
            kinds = [prefixes, *self._other_examples(sessions, prefixes)]
            for number, examples in enumerate(kinds):
                if len(examples := examples.select(examples.lengths > 0)):
                    goals = np.full(len(examples), GOALS.index(examples.goal))
                    found = self.predictor.map(_shortlists, examples)
                    parts.append(Lists._make([*found, examples.targets, goals, examples.sessions]))
                    judged.append(np.full(len(examples), number == 0))
        if not parts:
            note = self._say("No validation session has a known click to fit it on.")
            return Outcome(metrics(np.concatenate(fallback_ranks)), note)

        lists, chosen = Lists.concatenate(parts), np.concatenate(judged)
        del parts
        fit, scores = fit_second_stage(lists, reranker.get_fit(), self.model.settings.seed)
        reranker.set_fit(fit)
        items = np.where(lists.scores > NEVER / 2, lists.items, -1)
        before, after = (
            metrics(
                np.concatenate([TopLists(items, s).ranks(lists.targets)[chosen], *fallback_ranks])
            )
            for s in (lists.scores, scores)
        )
        if fit:
            gain = " / ".join(f"{100 * (after[n] - before[n]):+.2f}" for n in ("hr@20", "mrr@20"))
            note = f"It adds {gain} to HR@20 / MRR@20 on held-out sessions."
        elif (usable := lists.is_target.any(axis=1).sum()) < MIN_LISTS:
            note = (
                f"It steps aside: it needs {MIN_LISTS:,} lists to learn from, and has {usable:,}."
            )
        else:
            note = "It steps aside: it gained nothing on held-out sessions."
        return Outcome(after, self._say(note))

    def _other_examples(self, sessions: Sessions, prefixes: Prefixes) -> list[Prefixes]:
        """For the other requests that it must serve: without events, and for purchases."""
        if not self.model.reranker.reads_events:
            return []
        purchases = Task("purchase").examples(sessions, self.min_prefix).sample(len(prefixes))
        plain = [replace(p.sample(len(p) // 3), columns={}) for p in (prefixes, purchases)]
        return [purchases, *plain]

    def _say(self, note: str) -> str:
        log.info("Second stage: %s", note[0].lower() + note[1:])
        return note


def _for_each(items: np.ndarray, examples: Prefixes) -> np.ndarray:
    return np.tile(items, (len(examples), 1))


def _terms(ranker: Ranker, encoding: Encoding, others: tf.Tensor) -> tuple[tf.Tensor, ...]:
    """The best items and then `others`, with their scores and their terms' values."""
    scores = ranker.first_scores(encoding)
    best = tf.cast(ranker.top_k(scores, _BEST)[1], tf.int32)
    again = tf.reduce_any(tf.equal(others[:, :, None], best[:, None]), axis=2)
    items = tf.concat([best, tf.where(again, -1, others)], axis=1)
    scores = take_rows(scores, tf.maximum(items, 0))
    items = tf.where(scores > NEVER / 2, items, -1)
    return items, scores, ranker.model.term_values(encoding, items)


def _shortlists(ranker: Ranker, encoding: Encoding, _items: tf.Tensor) -> tuple[tf.Tensor, ...]:
    shortlist = ranker.shortlist(encoding, ranker.first_scores(encoding))
    inputs = ranker.model.reranker.describe(encoding, shortlist)
    logits = tf.where(
        shortlist.scores > NEVER / 2, shortlist.scores / ranker.model.reranker.temperature, NEVER
    )
    return shortlist.items, logits, *(tf.cast(part, tf.float16) for part in inputs)


def _likeliest_weights(parts: np.ndarray, is_target: np.ndarray, prior: np.ndarray) -> np.ndarray:
    """Softmax regression of the target on each shortlisted item's `parts`."""
    observed, flat = parts[is_target].sum(axis=0), parts.reshape(-1, len(prior)).astype(float)

    def loss_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
        log_chances = special.log_softmax((flat @ weights).reshape(is_target.shape), axis=1)
        pull = _PRIOR_STRENGTH * (weights - prior)
        loss = pull @ (weights - prior) / 2 - log_chances[is_target].sum()
        gradient = pull + np.exp(log_chances).ravel() @ flat - observed
        return loss / len(parts), gradient / len(parts)

    bounds = [(0.05, None)] + [(None, None)] * (len(prior) - 1)
    return optimize.minimize(loss_and_gradient, prior, jac=True, bounds=bounds, tol=1e-5).x
