"""A next-item model around any encoder: what it takes from data, and how it is copied and saved."""

from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, Self

import keras
import numpy as np

from dsan_tf.core.columns import Role
from dsan_tf.core.errors import DsanError
from dsan_tf.core.validation import override
from dsan_tf.data.catalog import Catalog
from dsan_tf.data.counts import Counts, fading_spans
from dsan_tf.data.prepared import PreparedData
from dsan_tf.model.catalog import CatalogFeatures, ColdStartTerm
from dsan_tf.model.initializers import cluster_vectors, normalise, place_new_items
from dsan_tf.model.ops import Table, serializable
from dsan_tf.model.reranker import ItemFeatures
from dsan_tf.model.scorer import Scorer
from dsan_tf.model.settings import USUAL_SCALE, Settings
from dsan_tf.model.tower import ROWS, TOKEN_ROWS, merge_rows

# A lower w_k cannot learn single examples by heart, which suits items that have few of them.
_EXAMPLES_PER_ITEM, _SCALES = (8, 12, 16), (8.0, 11.0, USUAL_SCALE)


@serializable
class SessionModel(Scorer):
    """Scores every item as the next click of a session, with an encoder of your own.

    Takes int [batch, length], with item rows from 0, oldest first, and -1 as padding anywhere; or
    a dict of such columns by name, as `PreparedData.dataset` yields. Returns float32 logits
    [batch, num_items].

    Args:
        num_items: The size of the catalogue.
        preset: "default", "paper" or a `Settings`.
        encoder: A layer from item vectors [batch, length, width] and a mask to [batch, any].
        terms: More terms of the score, after the preset's own.
        **options: Any field of `Architecture`, to change the preset, or of `keras.Model`.
    """

    # These three are from `adapt`, and a run stores them beside the model.
    catalog: Catalog | None = None
    counts: Counts | None = None
    event_types: Mapping[str, Role] = MappingProxyType({})

    def adapt(self, data: PreparedData, counts: Counts | None = None) -> None:
        """Take from the training split all that is counted: the terms' statistics, the starting
        vectors, the negatives' chances and, unless it was given, w_k.
        """
        if data.manifest.items != self.num_items:
            raise DsanError(
                f"{data.folder} has {data.manifest.items:,} items, not {self.num_items:,}."
            )
        spans = fading_spans(data.manifest.train.clicks + data.manifest.validation.clicks)
        counts = counts or Counts.empty(self.num_items, spans).add(data.stream("train"))
        counts = counts.as_learned()
        self.reranker.reads_events = self.architecture.events and bool(data.manifest.columns)
        self.event_types = MappingProxyType(data.manifest.event_types)
        self.origins |= {(data.folder.absolute(), split) for split in ("train", "validation")}
        directions = normalise(self.tower.ids.numpy())
        if rounds := self.settings.clustering_rounds:
            cluster_vectors(directions, counts.pairs, counts.items.seen, rounds)
            self.tower.ids.assign(directions)
        self._set_catalog(data.catalog, self, counts, directions)
        del directions
        self.set_counts(counts)
        self.set_calibration({})
        if self.architecture.scale is None:
            density = counts.items.clicks.sum() - data.manifest.train.sessions
            density /= max(counts.items.seen.sum(), 1)
            self.head.scale = round(float(np.interp(density, _EXAMPLES_PER_ITEM, _SCALES)), 1)
            self.settings = override(self.settings, {"model": {"scale": self.head.scale}})

    def _set_catalog(
        self, catalog: Catalog | None, like: Self, counts: Counts | None, directions: np.ndarray
    ) -> None:
        """Read the columns that `like` reads; with `counts`, any others that they bear out too."""
        self.catalog, columns = catalog, self.tower.columns
        if catalog is None or not self.architecture.catalog:
            return
        if counts is None:
            columns.copy(catalog, like.tower.columns)
        else:
            columns.adapt(catalog, counts, directions, like.tower.columns)
            self.tower.set_clicks(counts.items.known_clicks)  # it may be read before `set_counts`
        for features in self.reranker.features:
            if isinstance(features, CatalogFeatures) and self.reranker.size:
                features.set_columns(columns)

    @property
    def listed(self) -> np.ndarray:
        """The items that a catalogue offers, which need no click to be served: bool [items]."""
        if self.catalog is None or not self.architecture.catalog:
            return np.zeros(self.num_items, bool)
        return self.catalog.listed & self.catalog.available

    def set_counts(self, counts: Counts) -> None:
        """Bring all that is counted up to date. It makes every clicked or listed item servable,
        and places those that the network has hardly learned near the ones they were clicked with.
        """
        # An item that takes off just after a training has been learned as one that nobody wants.
        new = counts.items.seen & (2 * counts.items.learned_clicks <= counts.items.clicks)
        self.counts = counts
        self.tower.set_clicks(counts.items.known_clicks)
        if self.settings.clustering_rounds and new.any():
            rows, directions = np.flatnonzero(new), self.tower.directions()
            place_new_items(directions, new, counts.pairs)
            lengths = np.linalg.norm(self.tower(rows), axis=1, keepdims=True)
            self.tower.set_rows(rows, directions[rows] * lengths)
        self.place_unclicked()
        self.servable.assign(servable := counts.items.seen | self.listed)
        if self.listed.any():
            self.term(ColdStartTerm).set_items(counts.items, servable, self.tower.described)
        for term in self.terms:
            term.adapt(counts)
        if self.reranker.size:
            self.reranker.adapt(counts)
        self.set_negatives(self.rival_clicks())

    def rival_clicks(self) -> np.ndarray:
        """The clicks by which negatives are drawn. -1 spares a catalogue's unclicked items, or
        training would teach that whatever is new is unwanted.
        """
        if not self.counts:
            return np.zeros(self.num_items)
        items = self.counts.items
        return items.clicks if self.catalog is None else np.where(items.seen, items.clicks, -1)

    def place_unclicked(self) -> None:
        """Bring the vectors of a catalogue's unclicked items up to date with the others."""
        if self.counts and self.listed.any():
            self.tower.place_unclicked(self.counts.items.known_clicks)

    def set_learned(self) -> None:
        """Note that the network is trained on all that has been counted."""
        assert self.counts
        self.counts = self.counts.as_learned()
        if self.reranker.size:
            for features in self.reranker.features:
                if isinstance(features, ItemFeatures):
                    features.adapt(self.counts)

    def resized(
        self,
        num_items: int,
        rows: np.ndarray,
        settings: Settings | None = None,
        catalog: Catalog | None = None,
        counts: Counts | None = None,
    ) -> Self:
        """A copy of what was learned, for another vocabulary. It has no counts or calibration yet.

        `rows` [this model's items] is the new row of each item, or -1 to leave it out. A copy that
        is to be trained takes up the columns and values of `catalog` that `counts` bear out.
        """
        settings = settings or self.settings
        changes = {"num_items": num_items, "preset": settings.model_dump(), "dtype": settings.dtype}
        model = self.from_config(self.get_config() | changes)
        learned = [weight for weight in self.trainable_weights if weight.name != TOKEN_ROWS]
        for weight, old in zip(model.trainable_weights, learned, strict=True):
            weight.assign(merge_rows(weight, old, rows) if weight.name == ROWS else old)
        if catalog is not None:
            blank = np.zeros(model.tower.ids.shape, np.float32)
            directions = merge_rows(blank, self.tower.directions(), rows)
            model._set_catalog(catalog, self, counts, directions)
        elif self.tower.columns.used:
            raise DsanError("This model was trained with a catalogue, and cannot do without one.")
        model.reranker.set_fit(None)
        model.set_calibration({})
        return model

    def copy_fit(self, other: "SessionModel") -> None:
        """Take over what calibration fitted for another model."""
        self.set_calibration(other.calibration)
        own, others = ([c.name for c in m.tower.columns.used] for m in (self, other))
        fits = self.reranker.size and own == others
        self.reranker.set_fit(other.reranker.get_fit() if fits else None)

    def save_for_serving(self, path: Path) -> None:
        """Save as `.keras`, without the optimiser, and to compute in float32 as servers do."""
        model = self
        if self.compiled or self.compute_dtype != "float32":
            model = self.from_config(self.get_config() | {"dtype": "float32"})
            model.tower.columns.used = self.tower.columns.used
            for ours, theirs in zip(Table.within(self), Table.within(model), strict=True):
                if ours.values is not None:
                    theirs.assign(ours.values.numpy())
            for weight, copy in zip(self.weights, model.weights, strict=True):
                copy.assign(weight)
        model.save(path)

    def export(self, filepath: Any, *args: Any, **options: Any) -> Any:
        """Keras's export, which takes item rows. `dsan_tf.export` writes one that takes ids."""
        self(np.zeros((1, 1), np.int32))
        rows = [keras.InputSpec(shape=(None, None), dtype="int32")]
        return super().export(filepath, *args, **{"input_signature": rows} | options)

    def get_config(self) -> dict[str, Any]:
        serialize = keras.saving.serialize_keras_object
        return {
            "name": self.name,
            "trainable": self.trainable,
            "dtype": keras.dtype_policies.serialize(self.dtype_policy),
            "num_items": self.num_items,
            "preset": self.settings.model_dump(),
            "encoder": serialize(self.encoder),
            "terms": [serialize(term) for term in self.own_terms],
            "reranker": {name: getattr(self.reranker, name) for name in ("active", "reads_events")},
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        config, deserialize = dict(config), keras.saving.deserialize_keras_object
        state = config.pop("reranker")
        parts = {
            "preset": Settings(**config["preset"]),
            "encoder": deserialize(config["encoder"]),
            "terms": [deserialize(term) for term in config["terms"]],
        }
        model = cls(**config | parts)
        model.reranker.active, model.reranker.reads_events = state["active"], state["reads_events"]
        return model
