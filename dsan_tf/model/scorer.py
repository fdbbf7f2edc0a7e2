"""From a session to a score for every item: the tower, an encoder, terms and the re-ranker."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import keras
from keras import ops

from dsan_tf.core.columns import COLUMNS, GOAL, ITEM, SECONDS_AGO
from dsan_tf.core.errors import DsanError
from dsan_tf.core.validation import choose, override
from dsan_tf.model.catalog import CatalogFeatures, ColdStartTerm
from dsan_tf.model.embedding import EventEmbedding, ScoringHead, seconds_before_last
from dsan_tf.model.encoding import Clicks, Encoding, ItemValues
from dsan_tf.model.entmax import Tensor
from dsan_tf.model.layout import Layout, count_true
from dsan_tf.model.ops import BankDropout, dense, look_up, take_rows, unit
from dsan_tf.model.reranker import (
    NEVER,
    ItemFeatures,
    PairFeatures,
    Reranker,
    ScoreFeatures,
    SessionFeatures,
    Shortlist,
)
from dsan_tf.model.settings import PRESETS, USUAL_SCALE, Architecture, Settings
from dsan_tf.model.terms import CompanionTerm, NeighbourTerm, RepeatTerm, SeenTerm, Term, TrendTerm
from dsan_tf.model.tower import ItemTower
from dsan_tf.model.trainer import ITEM_VECTORS, Trainer

TEMPERATURE = "temperature"
MAX_ITEMS = 2**24  # the neighbours' rows are stored as float32
_PROMOTION = 1000.0  # lifts a session's own items into its shortlist
_DECAY = 0.6  # of a click's weight with each step back, for an encoder without attention

Events = Tensor | Mapping[str, Tensor]
AnyTerm = TypeVar("AnyTerm", bound=Term)
TopK = Callable[[Tensor, int], tuple[Tensor, Tensor]]


class Encoded(NamedTuple):
    """An encoder's result. The other fields are as in `Encoding`."""

    session: Tensor  # [sessions, width]
    attention: Tensor  # [sessions, slots]
    session_state: Tensor
    click_states: Tensor
    self_attention: Any = None
    target_attention: Any = None


class Scorer(Trainer):
    """The layers and the score of a `SessionModel`, which says what it takes."""

    def __init__(
        self,
        num_items: int,
        preset: str | Settings = "default",
        *,
        encoder: keras.Layer | None = None,
        terms: Sequence[Term] = (),
        **options: Any,
    ) -> None:
        own = {key: options.pop(key) for key in {"name", "dtype", "trainable"} & {*options}}
        settings = preset if isinstance(preset, Settings) else choose(PRESETS, preset, "preset")
        super().__init__(**({"dtype": settings.dtype} if settings.mixed_precision else {}) | own)
        if not 0 < num_items <= MAX_ITEMS:
            raise DsanError(f"A model holds 1 to {MAX_ITEMS:,} items, not {num_items:,}.")
        design = override(settings.model, options)
        self.settings = settings.model_copy(update={"model": design})
        self.num_items = num_items

        max_norm = None if design.unit_inputs else design.input_norm
        self.tower = ItemTower(num_items, design.width, design.initial_stddev, max_norm)
        self.encoder: Any = encoder
        self.head = ScoringHead(design.scale or USUAL_SCALE)
        self.own_terms = list(terms)
        self.terms = [
            *([RepeatTerm(design.max_length)] if design.repeat_term else []),
            SeenTerm(),
            *([NeighbourTerm(design.neighbours)] if design.neighbours else []),
            *([CompanionTerm(design.companions)] if design.companions else []),
            TrendTerm(),
            *([ColdStartTerm()] if design.catalog else []),
            *terms,
        ]
        features = [
            ScoreFeatures(),
            ItemFeatures(),
            SessionFeatures(),
            PairFeatures(),
            CatalogFeatures(),
        ]
        self.reranker = Reranker(min(design.shortlist, num_items), features)
        self.build()

    def term(self, kind: type[AnyTerm]) -> AnyTerm:
        return next(term for term in self.terms if type(term) is kind)

    @property
    def architecture(self) -> Architecture:
        return self.settings.model

    def build(self, input_shape: Any = None) -> None:
        """Create the weights, none of whose shapes depend on the input."""
        if self.built:
            return
        state_width, event_width = self.build_encoder()
        self.events = EventEmbedding(event_width) if self.architecture.events else None
        for term in self.terms:
            term.build(self.num_items, (None, state_width))
        self.servable = self.add_weight(
            (self.num_items,), "ones", "bool", trainable=False, name="servable"
        )

    def build_encoder(self) -> tuple[int, int]:
        """Return the widths of the encoder's states, and of what it takes for an event."""
        if self.encoder is None:
            raise DsanError("Give an encoder, such as encoder=keras.layers.GRU(100).")
        width = self.architecture.width
        clicks = keras.Input((None, width))
        output = self.encoder(clicks, mask=keras.Input((None,), dtype="bool"))
        if len(output.shape) != 2:
            raise DsanError(f"An encoder returns a vector for each session, not {output.shape}.")
        self.projection = dense(self, "projection", output.shape[-1], width)
        self.dropout = BankDropout(self.architecture.input_dropout, dtype=self.dtype_policy)
        return width, width

    def run_encoder(
        self, vectors: Tensor, events: Tensor, counts: Tensor, layout: Layout, training: bool
    ) -> Encoded:
        """From item vectors and embedded events (or None), both [rows, slots, any]."""
        clicks = self.dropout(self.architecture.input_norm * unit(vectors), training=training)
        clicks = clicks if events is None else clicks + ops.cast(events, clicks.dtype)
        found = self.encoder(clicks[:, :-1], mask=layout.clicks[:, :-1], training=training)
        session = self.projection(found)
        weights = ops.where(layout.clicks, _DECAY ** ops.cast(layout.distance, "float32"), 0.0)
        weights /= ops.maximum(ops.sum(weights, axis=1, keepdims=True), 1e-9)
        return Encoded(session, weights, session, clicks)

    @property
    def calibration(self) -> dict[str, float]:
        """The weight of each part of each term, and the temperature that makes the sum a logit."""
        pairs = (zip(term.parts, term.weight.numpy().tolist(), strict=True) for term in self.terms)
        weights = {name: weight for pair in pairs for name, weight in pair}
        return weights | {TEMPERATURE: float(self.reranker.temperature.numpy())}

    def set_calibration(self, weights: Mapping[str, float]) -> None:
        """A part that is not named goes back to its usual weight."""
        for term in self.terms:
            term.weight.assign([weights.get(name, usual) for name, usual in term.parts.items()])
        self.reranker.temperature.assign(weights.get(TEMPERATURE, 1.0))

    def call(self, events: Events, training: bool = False) -> Tensor:
        events = dict(events) if isinstance(events, Mapping) else {ITEM.name: events}
        held = events.pop(ITEM_VECTORS, None)
        vectors = unit(self.tower.all_vectors() if held is None else ops.cast(held, "float32"))
        encoding = self.encode(events, training)
        scores = ops.einsum("bd,nd->bn", encoding.query, vectors) + self.item_scores(training)
        scores = self.session_scores(encoding, training).add_to(scores)
        if training or not self.reranker.active:
            return scores
        shortlist = self.shortlist(encoding, scores, lambda items: look_up(vectors, items))
        return self.reranker.corrections(encoding, shortlist).add_to(scores)

    def encode(self, events: Events, training: bool = False, vectors: Tensor = None) -> Encoding:
        """Encode what `call` takes. The attentions have length + 1 slots, the target token's last.

        A caller that holds the item vectors itself passes them: [batch, length, width].
        """
        columns, goals = self.read_events(events)
        items = columns[ITEM.name]
        if vectors is None:
            columns[ITEM.name] = items = ops.where(items < self.num_items, items, -1)
            vectors = self.tower(items)
        layout = Layout.of_sessions(items, self.architecture.max_length)
        grid = {
            name: ops.pad(values, [[0, 0], [0, 1]], constant_values=-1)
            for name, values in columns.items()
        }
        vectors = ops.pad(vectors, [[0, 0], [0, 1], [0, 0]])
        return self.encode_grid(grid, goals, vectors, layout, training)

    def read_events(self, events: Events) -> tuple[dict[str, Tensor], Tensor]:
        """The columns that this model reads, and the goals or None."""
        events = events if isinstance(events, Mapping) else {ITEM.name: events}
        if unknown := events.keys() - {ITEM.name, GOAL, *COLUMNS}:
            raise DsanError(f"No column of an event is named {sorted(unknown)}.")
        read = [ITEM, *COLUMNS.values()] if self.events else [ITEM]
        columns = {c.name: ops.cast(events[c.name], c.dtype) for c in read if c.name in events}
        if len(columns[ITEM.name].shape) != 2:
            raise DsanError(f"Sessions are [batch, length], not {columns[ITEM.name].shape}.")
        return columns, ops.cast(events[GOAL], "int32") if self.events and GOAL in events else None

    def encode_grid(
        self,
        grid: dict[str, Tensor],
        goals: Tensor,
        vectors: Tensor,
        layout: Layout,
        training: bool,
    ) -> Encoding:
        """Encode columns [rows, slots] whose item vectors [rows, slots, width] are looked up."""
        columns = dict(grid)
        items = columns.pop(ITEM.name)
        same = layout.same_item(items)
        counts = count_true(same, axis=2)
        events = self.events.embed(columns, goals, layout, training) if self.events else None
        session, attention, *states = self.run_encoder(vectors, events, counts, layout, training)

        query = self.head.query(session)
        own_items = ops.where(layout.own_clicks, layout.by_session(items), -1)
        if SECONDS_AGO.name in columns:
            columns[SECONDS_AGO.name] = seconds_before_last(columns[SECONDS_AGO.name], layout)
        clicks = Clicks(
            own_items,
            ops.where(layout.by_session(ops.any(same & layout.later, axis=2)), -1, own_items),
            layout.by_session(counts),
            layout.by_session(layout.distance),
            layout.by_session(ops.sum(layout.spread(query) * unit(vectors), axis=-1)),
            attention,
            {name: layout.by_session(values) for name, values in columns.items()},
        )
        encoding = Encoding(query, clicks, goals, *states)
        values = [
            term.of_session(encoding, layout) if term.learned or not training else None
            for term in self.terms
        ]
        return encoding._replace(terms=tuple(values))

    # The score of an item is its cosine with the query, plus these two, plus the second stage.

    def item_scores(self, training: bool = False) -> Tensor:
        """The part that is the same for every session: [items]. NEVER if it is not servable."""
        servable = ops.convert_to_tensor(self.servable)
        total = ops.zeros_like(servable, "float32")
        for term in self.terms:
            if (term.learned or not training) and (values := term.of_items()) is not None:
                total += ops.sum(values * _weight(term, training), axis=-1)
        return total if training else ops.where(servable, total, NEVER)

    def session_scores(self, encoding: Encoding, training: bool = False) -> ItemValues:
        """The part that concerns a few items of each session."""
        clicks = encoding.clicks
        weighted = [
            ItemValues(found.items, ops.sum(found.values * _weight(term, training), -1, True))
            for term, found in zip(self.terms, encoding.terms, strict=True)
            if found is not None
        ]
        none = ItemValues(clicks.items[:, :1], ops.zeros_like(clicks.cosines[:, :1, None]))
        return ItemValues.join(weighted or [none])

    def term_values(self, encoding: Encoding, items: Tensor) -> Tensor:
        """What `calibration` weighs, for each of `items`: [sessions, k] -> [sessions, k, parts]."""
        parts = [
            look_up(term.of_items(), items) if found is None else found.at(items)
            for term, found in zip(self.terms, encoding.terms, strict=True)
        ]
        return ops.concatenate(parts, axis=-1)

    def shortlist(
        self, encoding: Encoding, scores: Tensor, vectors_of: Callable, top_k: TopK = ops.top_k
    ) -> Shortlist:
        """The best by first-stage scores [sessions or more, items], and each session's own items.

        `vectors_of` gives the unit vectors of item rows.
        """
        own = encoding.clicks.distinct
        recent = (own >= 0) & (encoding.clicks.distance <= self.reranker.own_places)
        promotion = ItemValues(own, ops.where(recent, _PROMOTION, 0.0)[:, :, None])
        best, items = top_k(scores, self.reranker.size)
        sessions, items = ops.shape(own)[0], ops.cast(items, "int32")
        best, items = best[:sessions], items[:sessions]
        # Its own items that are not among the best take the places of the last ones.
        missing = recent & ~ops.any(ops.equal(own[:, :, None], items[:, None]), axis=2)
        own_scores = ops.where(missing, take_rows(scores[:sessions], ops.maximum(own, 0)), NEVER)
        best = ops.concatenate([best, own_scores], axis=1)
        items = ops.concatenate([items, ops.maximum(own, 0)], axis=1)
        _, kept = ops.top_k(best + promotion.at(items)[:, :, 0], self.reranker.size)
        best, order = ops.top_k(take_rows(best, kept), self.reranker.size)
        return Shortlist(take_rows(take_rows(items, kept), order), best, vectors_of)


def _weight(term: Term, training: bool) -> Tensor:
    return ops.convert_to_tensor([*term.parts.values()] if training else term.weight, "float32")
