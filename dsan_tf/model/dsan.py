"""The Dual Sparse Attention Network (Yuan, Song, Sun, Wang and Zhao, AAAI 2021)."""

from keras import ops

from dsan_tf.core.errors import DsanError
from dsan_tf.model.attention import LearnedEntmax, SparseSelfAttention, TargetAttention
from dsan_tf.model.embedding import SessionEmbedding
from dsan_tf.model.entmax import Tensor
from dsan_tf.model.layout import Layout
from dsan_tf.model.ops import BankDropout, dense, serializable, unit
from dsan_tf.model.scorer import Encoded
from dsan_tf.model.session_model import SessionModel

_EVENT_GAIN = 8.0


@serializable
class DSAN(SessionModel):
    """The `SessionModel` whose encoder is the paper's two sparse attentions.

    >>> model = DSAN(data.manifest.items)
    >>> model.adapt(data)
    >>> model.compile(metrics=[HitRate(20)])
    >>> model.fit(data.dataset("train"), epochs=2, callbacks=[Calibrate(data)])
    """

    packs_sessions = True

    def build_encoder(self) -> tuple[int, int]:
        if self.encoder is not None:
            raise DsanError("DSAN is its own encoder. Give yours to dsan_tf.SessionModel.")
        design, policy = self.architecture, {"dtype": self.dtype_policy}
        self.embedding = SessionEmbedding(
            self.num_items,
            design.width,
            design.position_width,
            design.max_length,
            design.query,
            design.positions_from_end,
            design.unit_inputs,
            design.input_norm,
            design.initial_stddev,
            design.input_dropout,
            count_repeats=design.repeat_term,
            tower=self.tower,
            **policy,
        )
        entmax = LearnedEntmax(design.alpha, design.min_alpha)
        self.self_attention = SparseSelfAttention(design.dropout, entmax=entmax, **policy)
        biased_positions = design.max_length if design.position_bias else 0
        self.target_attention = TargetAttention(
            biased_positions, design.agreement, entmax=entmax, **policy
        )
        width = design.width + design.position_width
        inner = min(design.attention_width or width, width)
        self.embedding.build()
        # Weighing a few clicks takes far fewer features than telling all items apart.
        self.narrow = (
            dense(self, "narrow", width, inner, use_bias=False) if inner != width else None
        )
        for layer in (self.self_attention, self.target_attention):
            layer.build((None, None, inner))
        self.combine = dense(self, "combine", inner + width, design.width, activation="selu")
        self.dropout = BankDropout(design.dropout, **policy)
        return inner, design.position_width

    def run_encoder(
        self, vectors: Tensor, events: Tensor, counts: Tensor, layout: Layout, training: bool
    ) -> Encoded:
        inputs = self.embedding.embed(vectors, counts, layout, training, events)
        narrowed = self.narrow(inputs) if self.narrow else inputs
        encoded = self.self_attention.attend(narrowed, layout, training)
        # One feature of an event counts directly, so that a pause or an undo is quickly learned.
        bias = None if events is None else _EVENT_GAIN * events[..., 0]
        pooled = self.target_attention.attend(encoded.output, inputs, layout, bias)
        target = layout.target(encoded.output)

        session = self.combine(ops.concatenate([target, pooled.output], axis=-1))  # equation 10
        session = ops.cast(self.dropout(session, training=training), "float32")
        if self.architecture.direct_path:
            clicked = ops.cast(pooled.output[:, : self.architecture.width], "float32")
            session = unit(session) + unit(clicked)
        return Encoded(session, pooled.weights, target, pooled.hidden, encoded, pooled)
