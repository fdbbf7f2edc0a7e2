"""Fitting the second stage's network on shortlists, and judging it on others."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import keras
import numpy as np
import tensorflow as tf

from dsan_tf.core.columns import GOALS
from dsan_tf.evaluation.metrics import TopLists, gains, quality
from dsan_tf.model.reranker import NEVER, Fit, run_network

MIN_LISTS = 1000  # with their target in them
_WIDTHS = (48, 24)
_BATCH, _EPOCHS, _STEPS = 256, 10, (100, 350)  # the fewest and the most, for one half
_RATE, _DECAY = 0.01, 1.0  # with less decay it learns which items were wanted in those few days
_HEAD, _THINNING = 11, 4  # a step reads the first places of a list, and one in so many after
_STRENGTHS = (0.0, 0.7, 1.0)


class Lists(NamedTuple):
    """Shortlists of k items, with the inputs of the second stage."""

    items: np.ndarray  # int [lists, k]
    scores: np.ndarray  # [lists, k], the first stage's logits
    each: np.ndarray  # float16 [lists, k, any]
    shared: np.ndarray  # float16 [lists, 1, any]
    targets: np.ndarray  # int [lists]
    goals: np.ndarray  # int [lists]
    sessions: np.ndarray  # int [lists]

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        return parts[0] if len(parts) == 1 else cls(*map(np.concatenate, zip(*parts, strict=True)))

    @property
    def is_target(self) -> np.ndarray:
        """bool [lists, k]."""
        return (self.items == self.targets[:, None]) & (self.scores > NEVER / 2)


def fit_second_stage(lists: Lists, start: Fit | None, seed: int) -> tuple[Fit | None, np.ndarray]:
    """Returns the fit, or None if it gains nothing; and scores [lists, k] that are fair to it.

    A network is fitted to each half of the sessions, and scores the other half. Those scores say
    how far to trust it for each goal. The two start alike, so their weights can be averaged.
    """
    usable = np.flatnonzero(lists.is_target.any(axis=1))
    network = _Network(lists, start, seed)
    candidates = [(network.weights, network.predict(np.arange(len(lists.items))))] * bool(start)
    if len(usable) >= MIN_LISTS:
        initial, halves = network.weights, []
        outputs = np.zeros_like(lists.scores)
        for half in (0, 1):
            halves.append(network.fit(initial, usable[lists.sessions[usable] % 2 == half]))
            others = np.flatnonzero(lists.sessions % 2 != half)
            outputs[others] = network.predict(others)
        mean = [(one + other) / 2 for one, other in zip(*halves, strict=True)]
        candidates.append((network.fit(mean, usable, finishing=True), outputs))

    best: tuple[float, Fit | None, np.ndarray] = (0.0, None, lists.scores)
    for weights, outputs in candidates:
        by_strength = np.stack([_qualities(lists, lists.scores + s * outputs) for s in _STRENGTHS])
        gain = (by_strength - by_strength[0]) @ np.eye(len(GOALS))[
            lists.goals
        ]  # [strengths, goals]
        strength = np.take(_STRENGTHS, gain.argmax(axis=0)).astype(np.float32)
        if (total := gain.max(axis=0).sum()) > best[0]:
            scores = lists.scores + strength[lists.goals, None] * outputs
            best = total, Fit(network.for_raw_inputs(weights), strength), scores
    return best[1:]


def _qualities(lists: Lists, scores: np.ndarray) -> np.ndarray:
    items = np.where(lists.scores > NEVER / 2, lists.items, -1)
    return np.asarray(quality(gains(TopLists(items, scores).ranks(lists.targets))))  # type: ignore


class _Network:
    """Works on standardised inputs."""

    def __init__(self, lists: Lists, start: Fit | None, seed: int) -> None:
        self.lists, self.random = lists, np.random.default_rng(seed)
        self.places = lists.is_target.argmax(axis=1).astype(np.int32)
        sample = self.random.integers(len(lists.items), size=2000)
        self.means, self.scales = [], []
        for inputs in (lists.each, lists.shared):
            values = inputs[sample].astype(np.float32).reshape(-1, inputs.shape[-1])
            self.means.append(values.mean(axis=0))
            # An input that never varied gets no weight, whatever it is later.
            spread = values.std(axis=0)
            self.scales.append(np.where(spread > 0, 1 / np.maximum(spread, 0.05), np.float32(0)))
        self.variables = [keras.Variable(w) for w in self._starting_weights(start)]
        self.optimizer = keras.optimizers.AdamW(_RATE, _DECAY, beta_2=0.99)
        self.optimizer.build(self.variables)
        compiles = len(lists.items) > 10 * MIN_LISTS
        self._step: Callable = tf.function(self._train_step, jit_compile=compiles, autograph=False)
        self._run: Callable = tf.function(self._output, jit_compile=compiles, autograph=False)

    def _starting_weights(self, start: Fit | None) -> list[np.ndarray]:
        if start:
            each, shared, bias, *later = start.weights
            bias = bias + self.means[0] @ each + self.means[1] @ shared
            spreads = [np.divide(1, s, np.zeros_like(s), where=s > 0)[:, None] for s in self.scales]
            return [each * spreads[0], shared * spreads[1], bias, *later]
        inputs, (first, second) = [len(mean) for mean in self.means], _WIDTHS

        def uniform(rows: int, columns: int, fan_in: int) -> np.ndarray:
            return self.random.uniform(-1, 1, (rows, columns)) / math.sqrt(fan_in)

        weights = [uniform(size, first, sum(inputs)) for size in inputs]
        weights += [np.zeros(first), uniform(first, second, first), np.zeros(second)]
        return [w.astype(np.float32) for w in (*weights, uniform(second, 1, second))]

    @property
    def weights(self) -> list[np.ndarray]:
        return [variable.numpy() for variable in self.variables]

    def for_raw_inputs(self, weights: list[np.ndarray]) -> list[np.ndarray]:
        each, shared = (w * scale[:, None] for w, scale in zip(weights, self.scales, strict=False))
        return [
            each,
            shared,
            weights[2] - self.means[0] @ each - self.means[1] @ shared,
            *weights[3:],
        ]

    def fit(
        self, weights: list[np.ndarray], chosen: np.ndarray, finishing: bool = False
    ) -> list[np.ndarray]:
        for variable, values in zip(self.variables, weights, strict=True):
            variable.assign(values)
        steps = int(np.clip(_EPOCHS * len(chosen) // _BATCH, *_STEPS)) // (1 + finishing)
        passes = math.ceil(steps * _BATCH / len(chosen))
        order = np.concatenate([self.random.permutation(chosen) for _ in range(passes)])
        rates = np.interp(range(steps), [0, steps / 5, steps], [0.1, 1, 0]).astype(np.float32)
        for step, rate in enumerate(rates * _RATE / (1 + finishing)):
            batch = self._batch(order[step * _BATCH : (step + 1) * _BATCH], step % _THINNING)
            self._step(*map(tf.constant, (*batch, rate)))
        return self.weights

    def _batch(self, rows: np.ndarray, offset: int) -> tuple[np.ndarray, ...]:
        """Each list's target, its head, and a sample of its tail that stands for all of it."""
        k, targets = self.lists.items.shape[1], self.places[rows, None]
        tail = np.arange(_HEAD, k, _THINNING) + offset
        others = np.tile(np.append(np.arange(min(_HEAD, k)), tail), (len(rows), 1))
        cells = rows[:, None] * k + np.hstack([targets, np.minimum(others, k - 1)])
        scores = self.lists.scores.take(cells)
        scores[:, 1 + _HEAD :] += math.log(_THINNING)
        scores[:, 1:][(others == targets) | (others >= k)] = NEVER
        each = self.lists.each.reshape(-1, self.lists.each.shape[-1]).take(cells, axis=0)
        return each, self.lists.shared[rows], scores

    def predict(self, chosen: np.ndarray) -> np.ndarray:
        """[chosen, k]."""
        batches = np.resize(chosen, (math.ceil(len(chosen) / 512), 512))
        found = [self._run(self.lists.each[rows], self.lists.shared[rows]) for rows in batches]
        return np.concatenate(found)[: len(chosen)]

    def _output(self, *inputs: tf.Tensor) -> tf.Tensor:
        pairs = zip(inputs, self.means, self.scales, strict=True)
        each, shared = ((tf.cast(x, tf.float32) - mean) * scale for x, mean, scale in pairs)
        return run_network(self.variables, each, shared)[:, :, 0]

    def _train_step(
        self, each: tf.Tensor, shared: tf.Tensor, scores: tf.Tensor, rate: tf.Tensor
    ) -> None:
        with tf.GradientTape() as tape:
            logits = scores + self._output(each, shared)
            loss = -tf.reduce_mean(tf.nn.log_softmax(logits)[:, 0])
        self.optimizer.learning_rate.assign(rate)
        self.optimizer.apply(tape.gradient(loss, self.variables), self.variables)
