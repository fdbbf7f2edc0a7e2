"""The two sparse attentions (equations 4 to 9), and the entmax layer that they share."""

from typing import Any, NamedTuple, Self

import keras
from keras import ops

from dsan_tf.model.entmax import Tensor, check_alpha, entmax
from dsan_tf.model.layout import Layout
from dsan_tf.model.ops import BankDropout, Shape, dense, look_up, serializable

# Cosines differ by tenths, so their learned weight needs a lever to move scores in one short run.
_AGREEMENT_GAIN = 4.0


@serializable
class LearnedEntmax(keras.Layer):
    """Entmax whose alpha is learned from a context vector (equations 5 and 8).

    Takes scores [batch, ..., n] and a context [batch, width], and returns weights shaped like the
    scores. Alpha is `min_alpha + (2 - min_alpha) * sigmoid(context W + b)`, unless `alpha` fixes
    it. It computes in float32 under any precision policy.
    """

    def __init__(self, alpha: float | None = None, min_alpha: float = 1.0, **kwargs: Any) -> None:
        super().__init__(**{"dtype": "float32"} | kwargs)
        check_alpha(min_alpha if alpha is None else alpha)
        self.fixed_alpha = alpha
        self.min_alpha = min_alpha
        self.supports_masking = True

    def build(self, scores_shape: Any, context_shape: Shape) -> None:
        if self.fixed_alpha is None:
            self.projection = dense(self, "projection", context_shape[-1], 1, activation="sigmoid")

    def alpha(self, context: Tensor) -> Tensor:
        """[batch, width] -> [batch, 1]."""
        if self.fixed_alpha is not None:
            return self.fixed_alpha * ops.ones_like(context[:, :1], self.compute_dtype)
        # Rounding must not carry a saturated sigmoid past 2.
        return ops.minimum(self.min_alpha + (2 - self.min_alpha) * self.projection(context), 2.0)

    def call(
        self, scores: Tensor, context: Tensor, mask: Tensor = None, scores_mask: Tensor = None
    ) -> Tensor:
        """Keras passes `scores_mask`, which by its convention may lack the last axis."""
        if scores_mask is not None:
            whole = len(scores_mask.shape) == len(scores.shape)
            scores_mask = ops.cast(scores_mask if whole else scores_mask[..., None], "bool")
            mask = scores_mask if mask is None else ops.logical_and(mask, scores_mask)
        alpha = ops.reshape(self.alpha(context), [-1] + [1] * (len(scores.shape) - 1))
        return entmax(scores, alpha, mask)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"alpha": self.fixed_alpha, "min_alpha": self.min_alpha}


class Attended(NamedTuple):
    output: Tensor
    weights: Tensor
    alpha: Tensor  # [sessions, 1]
    hidden: Tensor = None  # target attention's hidden layer, [rows, slots, width]


class _EntmaxAttention(keras.Layer):
    """An attention that has its own `LearnedEntmax`, or shares the one that it is given."""

    def __init__(self, entmax: LearnedEntmax | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.entmax = entmax or LearnedEntmax()

    def _build_entmax(self, width: int) -> None:
        if not self.entmax.built:
            self.entmax.build(None, (None, width))

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"entmax": keras.saving.serialize_keras_object(self.entmax)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**config | {"entmax": keras.saving.deserialize_keras_object(config["entmax"])})


@serializable
class SparseSelfAttention(_EntmaxAttention):
    """One head of entmax self-attention and a feed-forward block (equations 4 to 6).

    Takes and returns [batch, slots, width]. The last slot is the target token, which sets alpha.
    """

    def __init__(self, dropout: float = 0.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.supports_masking = True
        self.dropout = BankDropout(dropout, dtype=self.dtype_policy)

    def build(self, input_shape: Shape) -> None:
        width = input_shape[-1]
        self._build_entmax(width)
        self.query = dense(self, "query", width, width, activation="relu", bias_initializer="zeros")
        self.expand = dense(self, "expand", width, width, activation="relu")
        self.contract = dense(self, "contract", width, width)
        self.norm = keras.layers.LayerNormalization(epsilon=1e-5, dtype=self.dtype_policy)
        self.norm.build(input_shape)

    def call(self, inputs: Tensor, mask: Tensor | None = None, training: bool = False) -> Tensor:
        return self.attend(inputs, Layout.of_mask(inputs, mask), training).output

    def attend(self, inputs: Tensor, layout: Layout, training: bool = False) -> Attended:
        """c [rows, slots, width] -> E of the same shape, with weights [rows, slots, slots]."""
        queries = self.dropout(self.query(inputs), training=training)
        scores = queries @ ops.swapaxes(inputs, 1, 2) * inputs.shape[-1] ** -0.5
        alpha = self.entmax.alpha(layout.target(inputs))
        weights = entmax(scores, layout.spread(alpha), layout.pairs)
        attended = weights @ inputs
        update = self.dropout(self.contract(self.expand(attended)), training=training)
        return Attended(self.norm(attended + update), weights, alpha)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"dropout": self.dropout.rate}


@serializable
class TargetAttention(_EntmaxAttention):
    """Pools the clicks by how much each matters to the target token (equations 7 to 9).

    Takes the self-attention's output and its input, both [batch, slots, width] with the target
    token last, and returns [batch, width].

    Two additions to the paper can raise or lower a click's score: a learned bias for each of the
    latest `biased_positions` clicks, and `agreement`, the click's cosine with the rest of its
    session, which is what sets a stray click apart.
    """

    def __init__(self, biased_positions: int = 0, agreement: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.biased_positions = biased_positions
        self.agreement = agreement

    def build(self, encoded_shape: Shape, inputs_shape: Any = None) -> None:
        width = encoded_shape[-1]
        self._build_entmax(width)

        def projection(name: str, outputs: int, **options: Any) -> keras.Layer:
            normal = keras.initializers.RandomNormal(stddev=0.05)
            return dense(self, name, width, outputs, kernel_initializer=normal, **options)

        self.key = projection("key", width, use_bias=False)
        self.query = projection("query", width, bias_initializer="zeros")
        self.score = projection("score", 1, use_bias=False)
        if self.biased_positions:
            shape = (self.biased_positions + 1,)
            self.position_bias = self.add_weight(shape, "zeros", name="position_bias")
        if self.agreement:
            self.agreement_weight = self.add_weight((), "zeros", name="agreement_weight")

    def call(self, encoded: Tensor, inputs: Tensor, encoded_mask: Tensor | None = None) -> Tensor:
        return self.attend(encoded, inputs, Layout.of_mask(encoded, encoded_mask)).output

    def compute_mask(self, inputs: Any, previous_mask: Any = None) -> None:
        return None

    def attend(
        self, encoded: Tensor, inputs: Tensor, layout: Layout, bias: Tensor = None
    ) -> Attended:
        """E and c [rows, slots, width] -> h_s [sessions, width], with weights [sessions, slots].

        `bias` [rows, slots] is added to the clicks' scores.
        """
        target = layout.target(encoded)
        hidden = ops.relu(self.key(encoded) + layout.spread(self.query(target)))
        scores = ops.cast(self.score(hidden)[:, :, 0], "float32")
        if bias is not None:
            scores += bias
        if self.biased_positions:
            scores += ops.cast(
                look_up(self.position_bias, layout.steps_back(self.biased_positions)), "float32"
            )
        if self.agreement:
            weight = _AGREEMENT_GAIN * ops.cast(self.agreement_weight, "float32")
            scores += weight * _agreement(ops.cast(ops.stop_gradient(inputs), "float32"), layout)
        alpha = self.entmax.alpha(target)
        weights = entmax(layout.by_session(scores), alpha, layout.own_clicks)
        pooled = layout.pool(ops.cast(weights, inputs.dtype), inputs)
        return Attended(pooled, weights, alpha, hidden)

    def get_config(self) -> dict[str, Any]:
        own = {"biased_positions": self.biased_positions, "agreement": self.agreement}
        return super().get_config() | own


def _agreement(inputs: Tensor, layout: Layout) -> Tensor:
    """Each click's cosine with the sum of its session's other clicks: [rows, slots]."""
    total = layout.pool(ops.cast(layout.own_clicks, inputs.dtype), inputs)
    # Expanded into dot products, which pass over the grid twice and not six times.
    own, with_total = (ops.sum(inputs * other, axis=-1) for other in (inputs, layout.spread(total)))
    others = (
        layout.spread(ops.sum(total * total, -1, keepdims=True))[:, :, 0] - 2 * with_total + own
    )
    return (with_total - own) * ops.rsqrt(own * ops.maximum(others, 1e-4 * own) + 1e-12)
