"""What a log says of items and of pairs of items, kept as running counts.

Counts fade with the clicks that follow them and not with the clock, so that a quiet night forgets
nothing and a log needs no times.
"""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
from scipy import sparse

from dsan_tf.core.columns import ROLES, UNDO
from dsan_tf.data.sessions import UNKNOWN, Sessions

NOT_SEEN = np.iinfo(np.int64).min
SPEEDS = 4
PAIR_STRIDE = 2**24  # a pair's key is its lower row times this, plus its higher row
NEAR, TOGETHER = 1, 4  # two of the kinds of `PairCounts`
_SLOW_SHARES, _FASTEST_SHARE, _FEWEST_CLICKS = (1 / 4, 1 / 24), 1 / 900, 200
_NEAR_STEPS, _WINDOW = 10, 20  # steps; clicks further apart than the window are not a pair
_MAX_PAIRS = 4_000_000


def fading_spans(clicks: int, clicks_per_update: float = np.inf) -> np.ndarray:
    """The numbers of later clicks over which a count fades by a factor of e: [SPEEDS]."""
    slow, middle = (max(clicks, 1) * share for share in _SLOW_SHARES)
    fastest = max(min(clicks * _FASTEST_SHARE, clicks_per_update), _FEWEST_CLICKS)
    return np.append(slow, np.geomspace(middle, min(fastest, middle), SPEEDS - 1))


@dataclass(frozen=True)
class ItemStats:
    clicks: np.ndarray  # [items]
    visits: np.ndarray  # [items], the sessions that clicked it, so that no one session sets a trend
    recent_visits: np.ndarray  # [items, SPEEDS], faded
    recent_follows: np.ndarray  # likewise, of the visits that followed another click
    roles: np.ndarray  # [items, ROLES], its events of each role
    idle: np.ndarray  # [items], the clicks on others since its last
    learned_clicks: np.ndarray  # [items], those that the network has been trained on
    last_seen: np.ndarray  # int64 [items], as `Sessions.times`, or NOT_SEEN

    @classmethod
    def empty(cls, num_items: int) -> Self:
        shapes = ((), (), (SPEEDS,), (SPEEDS,), (len(ROLES),), (), ())
        clicks, *others = (np.zeros((num_items, *shape)) for shape in shapes)
        return cls(clicks.astype(np.int64), *others, np.full(num_items, NOT_SEEN))  # type: ignore

    @classmethod
    def of_popularity(cls, popularity: np.ndarray) -> Self:
        """For a model that was trained by other means, and so counts as knowing every item."""
        recent = np.repeat(np.asarray(popularity, float)[:, None], SPEEDS, axis=1)
        known = dict.fromkeys(("clicks", "visits", "learned_clicks"), np.asarray(popularity))
        seen = np.zeros(len(recent), np.int64)
        return replace(cls.empty(len(recent)), recent_visits=recent, last_seen=seen, **known)

    @classmethod
    def read(cls, path: Path) -> Self:
        with np.load(path) as arrays:
            return cls(**arrays)

    def write(self, path: Path) -> None:
        np.savez(path, **vars(self))

    def add(self, sessions: Sessions, new: np.ndarray, spans: np.ndarray) -> Self:
        size, items, roles = len(self.clicks), sessions.items, sessions.roles
        ages, counted = new.sum() - np.cumsum(new), _are_clicks(sessions) & new
        visits = np.flatnonzero(_are_visits(sessions) & new)
        follows = np.setdiff1d(visits, sessions.starts, assume_unique=True)

        def faded(old: np.ndarray, places: np.ndarray) -> np.ndarray:
            recent = [np.bincount(items[places], np.exp(-ages[places] / s), size) for s in spans]
            return old * np.exp(-new.sum() / spans) + np.stack(recent, axis=1)

        typed = new & (items != UNKNOWN) & (roles > 0)
        cells = items[typed] * len(ROLES) + roles[typed] - 1
        idle, last_seen = self.idle + new.sum(), self.last_seen.copy()
        np.minimum.at(idle, items[counted], ages[counted].astype(float))
        np.maximum.at(last_seen, items[counted], sessions.times[sessions.owners][counted])
        return type(self)(
            self.clicks + np.bincount(items[counted], minlength=size),
            self.visits + np.bincount(items[visits], minlength=size),
            faded(self.recent_visits, visits),
            faded(self.recent_follows, follows),
            self.roles + np.bincount(cells, minlength=self.roles.size).reshape(size, -1),
            idle,
            self.learned_clicks,
            last_seen,
        )

    @property
    def seen(self) -> np.ndarray:
        return self.last_seen != NOT_SEEN

    @property
    def known_clicks(self) -> np.ndarray:
        """Those counted, or those learned if a rolling window of the log has let some go."""
        return np.maximum(self.clicks, self.learned_clicks)

    @property
    def popularity(self) -> np.ndarray:
        """Visits, with the recent ones counting for more: [items]."""
        return self.recent_visits[:, 0]

    @property
    def trends(self) -> np.ndarray:
        """The log of recent visits over those expected, with one added to each: [items, SPEEDS]."""
        recent = self.recent_visits
        expected = self.visits[:, None] * recent.sum(axis=0) / max(self.visits.sum(), 1)
        return np.log((recent + 1) / (expected + 1))


@dataclass(frozen=True)
class PairCounts:
    """How often one item was clicked after another, for a bounded number of pairs.

    The five counts are: directly after; n steps after and near, which counts 1 / n; anywhere in
    the window, faded slowly; the second again, faded fast; and once for each session, over the
    root of the items that it had by then. Each pair has them from its lower row to its higher,
    and then the other way.
    """

    keys: np.ndarray  # int64 [pairs], ascending
    counts: np.ndarray  # float32 [pairs, 2, 5]

    @classmethod
    def empty(cls) -> Self:
        return cls(np.zeros(0, np.int64), np.zeros((0, 2, 5), np.float32))

    def add(self, sessions: Sessions, new: np.ndarray, spans: np.ndarray) -> Self:
        items, owners = np.where(_are_clicks(sessions), sessions.items, UNKNOWN), sessions.owners
        ends = [np.flatnonzero(owners[n:] == owners[:-n]) + n for n in range(1, _WINDOW + 1)]
        steps = np.repeat(np.arange(1, _WINDOW + 1), [len(found) for found in ends])
        places = np.concatenate(ends)
        first, second = items[places - steps], items[places]
        real = new[places] & (first != second) & (first != UNKNOWN) & (second != UNKNOWN)
        first, second, steps, places = first[real], second[real], steps[real], places[real]

        keys, pairs = np.unique(_keys(first, second), return_inverse=True)
        cells, spans = 2 * pairs + (first > second), spans[[0, 2]]
        faded = np.exp((np.cumsum(new) - new.sum()) / spans[:, None])
        near = (steps <= _NEAR_STEPS) / steps
        visits = _are_visits(sessions)
        so_far = np.cumsum(visits)
        so_far -= np.append(0, so_far)[sessions.starts][owners]
        once = (visits[places] & visits[places - steps]) / np.sqrt(so_far[places])
        amounts = (steps == 1, near, faded[0, places], near * faded[1, places], once)
        counts = np.stack([np.bincount(cells, amount, 2 * len(keys)) for amount in amounts], 1)

        old = self.counts * np.array([1, 1, *np.exp(-new.sum() / spans), 1], np.float32)
        merged = np.concatenate([self.keys, keys])
        merged.sort(kind="stable")  # which only has to merge the two runs
        merged = merged[np.diff(merged, prepend=-1) > 0]
        total = np.zeros((len(merged), 2, 5), np.float32)
        total[np.searchsorted(merged, keys)] = counts.reshape(-1, 2, 5)
        total[np.searchsorted(merged, self.keys)] += old
        return type(self)(merged, total).strongest(_MAX_PAIRS)

    def strongest(self, most: int) -> Self:
        """Forget the pairs that are least likely to matter: the rare and the old."""
        if len(self.keys) <= most:
            return self
        strength = self.counts[:, :, 1:].sum(axis=(1, 2))
        kept = np.sort(np.argpartition(-strength, most)[:most])
        return type(self)(self.keys[kept], self.counts[kept])

    def matrix(self, num_items: int, backward: float, kind: int = NEAR) -> sparse.csr_array:
        """[items, items]: one kind of count after an item, plus `backward` times that before it."""
        low, high = np.divmod(self.keys, PAIR_STRIDE)
        up, down = self.counts[:, :, kind].T
        starts, shape = np.searchsorted(low, np.arange(num_items + 1)), (num_items, num_items)
        upper = sparse.csr_array((up + backward * down, high, starts), shape)
        return upper + sparse.csr_array((down + backward * up, high, starts), shape).T


@dataclass(frozen=True)
class Counts:
    """All that the score reads of the log beside the network's weights."""

    spans: np.ndarray  # as from `fading_spans`
    items: ItemStats
    pairs: PairCounts

    @classmethod
    def empty(cls, num_items: int, spans: np.ndarray) -> Self:
        return cls(spans, ItemStats.empty(num_items), PairCounts.empty())

    def add(self, shards: Iterable[Sessions], new: np.ndarray | None = None) -> Self:
        """With later sessions counted too, which come oldest first.

        A session that has grown since it was counted comes whole, in a shard whose `new` clicks
        are marked: bool [clicks].
        """
        items, pairs = self.items, self.pairs
        for shard in shards:
            marks = np.ones(len(shard.items), bool) if new is None else new
            items, pairs = items.add(shard, marks, self.spans), pairs.add(shard, marks, self.spans)
        return type(self)(self.spans, items, pairs)

    def as_learned(self) -> Self:
        """For a network that is trained on all that has been counted."""
        learned = np.maximum(self.items.clicks, self.items.seen)
        return replace(self, items=replace(self.items, learned_clicks=learned))

    def extended(self, num_items: int) -> Self:
        """With rows appended for new items."""
        more = asdict(ItemStats.empty(num_items - len(self.items.clicks)))
        grown = {name: np.concatenate([old, more[name]]) for name, old in vars(self.items).items()}
        return replace(self, items=ItemStats(**grown))


def _are_clicks(sessions: Sessions) -> np.ndarray:
    return (sessions.items != UNKNOWN) & (sessions.roles != UNDO)


def _are_visits(sessions: Sessions) -> np.ndarray:
    """Each session's first click on each item: bool [clicks]."""
    places, visits = np.flatnonzero(_are_clicks(sessions)), np.zeros(len(sessions.items), bool)
    keys = sessions.owners[places].astype(np.int64) * PAIR_STRIDE + sessions.items[places]
    visits[places[np.unique(keys, return_index=True)[1]]] = True
    return visits


def _keys(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.minimum(first, second).astype(np.int64) * PAIR_STRIDE + np.maximum(first, second)
