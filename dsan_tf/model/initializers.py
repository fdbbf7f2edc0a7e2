"""Starting item vectors from what was clicked together, in place of noise.

A few rounds of averaging over neighbours do in a second what takes gradient descent several epochs,
and they do it for rare items too, which it hardly reaches.
"""

import numpy as np
from scipy import sparse

from dsan_tf.data.counts import PairCounts

_OWN_SHARE = 0.1  # keeps an item with no neighbours in place


def cluster_vectors(vectors: np.ndarray, pairs: PairCounts, seen: np.ndarray, rounds: int) -> None:
    """Draw the `seen` of some random unit vectors [items, width] towards their neighbours."""
    links = neighbour_shares(pairs, len(vectors))[seen][:, seen]
    links += sparse.diags_array(np.full(seen.sum(), _OWN_SHARE, np.float32))
    moving = vectors[seen]
    for _ in range(rounds):
        normalise(moving := links @ moving)
        # Whitening stops all items from drifting to one point.
        moving -= moving.mean(axis=0)
        variances, axes = np.linalg.eigh(moving.T @ moving)
        axes /= np.sqrt(np.maximum(variances, 1e-4 * variances[-1] + 1e-9))
        normalise(moving := moving @ axes)
    vectors[seen] = moving


def place_new_items(directions: np.ndarray, new: np.ndarray, pairs: PairCounts) -> None:
    """Point the `new` [items] of unit vectors [items, width] at their learned neighbours."""
    neighbours = neighbour_shares(pairs, len(directions))[np.flatnonzero(new)]
    own, directions[new] = directions[new], 0
    for _ in range(2):  # the second round reaches items whose neighbours are all new
        directions[new] = normalise(neighbours @ directions + _OWN_SHARE * own)


def follow_pairs(
    directions: np.ndarray, items: np.ndarray, before: PairCounts, after: PairCounts
) -> np.ndarray:
    """How far some `items` of unit vectors [all items, width] would have started elsewhere, had
    `after` been known: [items, width].
    """
    old, new = (neighbour_shares(p, len(directions))[items] @ directions for p in (before, after))
    return np.where(old.any(axis=1, keepdims=True), normalise(new) - normalise(old), 0)


def token_means(matrix: sparse.csr_array, vectors: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The weighted mean vector of each token's items, shrunk if they are few: [tokens, width]."""
    members = (matrix * weights[:, None]).T
    return members @ vectors / (members.sum(axis=1) + matrix.max() + 1e-9)[:, None]


def neighbour_shares(pairs: PairCounts, num_items: int) -> sparse.csr_array:
    """[items, items], with rows that sum to one. Items that go with everything count for less."""
    links = pairs.matrix(num_items, backward=1).sqrt()
    links = links * (links.sum(axis=0) + 1e-9) ** -0.5
    return (links / (links.sum(axis=1)[:, None] + 1e-9)).astype(np.float32).tocsr()


def normalise(vectors: np.ndarray) -> np.ndarray:
    """Scale each row to length one. It works in place, since a table may take gigabytes."""
    vectors /= np.sqrt(np.einsum("nd,nd->n", vectors, vectors))[:, None] + 1e-9
    return vectors
