"""The gradients of one training step under the sampled softmax."""

import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from dsan_tf.core.columns import GOAL, ITEM
from dsan_tf.model.encoding import Clicks
from dsan_tf.model.layout import Layout, PackedLayout
from dsan_tf.model.loss import NegativeSampler, softmax_loss
from dsan_tf.model.ops import look_up, unit
from dsan_tf.model.packing import Packer, replica_variable
from dsan_tf.model.tower import ItemTower
from dsan_tf.model.trainer import EXAMPLES_WORTH_COMPILING, SampledSoftmax

Batch = dict[str, Any]
_MAX_PENALTY = 0.5
_PENALTY_RISE, _PENALTY_FALL = 0.03, 0.4  # zeros lag behind the penalty, and would overshoot


class SampledStep:
    """XLA compiles the forward and backward pass, which see only the item rows of one batch.

    Reading and updating those rows stays outside it, where the table is never copied.
    """

    def __init__(self, model: Any, loss: SampledSoftmax, jit_compile: bool | str) -> None:
        self.model = model
        self.loss = loss
        self.penalty = replica_variable(loss.sparsity_penalty)
        clicks = model.rival_clicks()
        self.sampler = NegativeSampler(
            clicks, len(clicks) if loss.negatives == "all" else int(loss.negatives)
        )
        self.packer = Packer(model.architecture.max_length)
        self.item_vectors: tf.Variable | None = None
        self._jit_compile = jit_compile
        self._compiled = tf.function(self._gradients_of_rows, jit_compile=True, autograph=False)

    def hold_item_vectors(self) -> None:
        """Compose the vectors of a catalogue's items, for all the batches of one evaluation."""
        if self.model.tower.columns.used:
            vectors = self.model.tower.all_vectors()
            if self.item_vectors is None:
                with self.model.distribute_strategy.scope():
                    self.item_vectors = tf.Variable(vectors, trainable=False)
            self.item_vectors.assign(vectors)

    def __call__(self, events: Any, targets: tf.Tensor, weights: tf.Tensor | None) -> tuple:
        """The summed loss, the examples' total weight, and the mean loss's gradients."""
        model = self.model
        targets = tf.cast(tf.reshape(targets, [-1]), tf.int32)
        weights = 1.0 if weights is None else tf.cast(tf.reshape(weights, [-1]), tf.float32)
        weights *= tf.cast((targets >= 0) & (targets < model.num_items), tf.float32)
        replica = tf.distribute.get_replica_context().replica_id_in_sync_group
        step = tf.cast(model.optimizer.iterations, tf.int64)
        seed = tf.stack([step, model.settings.seed * 1024 + tf.cast(replica, tf.int64)])
        offset = tf.random.stateless_uniform([], seed, dtype=tf.float64)
        columns, goals = model.read_events(events)
        if goals is None and isinstance(events, dict) and GOAL in events:
            weights *= tf.cast(events[GOAL] == 0, tf.float32)  # it knows only the next click
        batch = {"columns": columns, "targets": targets, "weights": weights, "offset": offset}
        batch |= {} if goals is None else {"goals": goals}
        loss, gradients = self.gradients(batch)
        return loss, tf.reduce_sum(weights), gradients

    def gradients(self, batch: Batch) -> tuple[tf.Tensor, list]:
        model = self.model
        grid = self._lay_out(batch)
        negatives, grid["negative_weights"] = self.sampler.draw(batch["offset"])
        exact = tf.concat([tf.reshape(grid["columns"][ITEM.name], [-1]), grid["targets"]], axis=0)
        # Searched out here, because XLA would compare every item with every negative.
        places = tf.searchsorted(negatives[:-1], exact)
        grid["places"] = tf.where(tf.equal(tf.gather(negatives, places), exact), places, -1)
        # Spare slots read some negative's row, and add nothing to its gradient.
        grid["rows"] = tf.concat([tf.where(exact >= 0, exact, negatives[0]), negatives], axis=0)
        grid["vectors"], to_tables = _read_tower(model.tower, grid["rows"])

        compiles = self._jit_compile
        if compiles == "auto":
            clicks = model.counts.items.clicks.sum() if model.counts else 0
            compiles = bool(model.packs_sessions and clicks >= EXAMPLES_WORTH_COMPILING)
        grid["penalty"] = self.penalty.read_value()
        loss, by_row, others, zeros = (self._compiled if compiles else self._gradients_of_rows)(
            grid
        )
        if model.architecture.alpha != 1:  # softmax has no zeros to give
            least = self.loss.sparsity_penalty
            short = self.loss.zero_attention - zeros
            moved = grid["penalty"] * tf.exp(
                tf.minimum(_PENALTY_RISE * short, _PENALTY_FALL * short)
            )
            self.penalty.assign(tf.clip_by_value(moved, least, max(least, _MAX_PENALTY)))
        tables, others = iter(to_tables(by_row)), iter(others)
        return loss, [
            next(tables if self._in_tower(v) else others) for v in model.trainable_variables
        ]

    def _in_tower(self, variable: Any) -> bool:
        return any(variable is own for own in self.model.tower.trainable_variables)

    def _lay_out(self, batch: Batch) -> Batch:
        """The batch in a grid, with a slot for each target token, and spare examples at the end."""
        columns, num_items = dict(batch["columns"]), self.model.num_items
        items = columns[ITEM.name] = tf.where(
            columns[ITEM.name] < num_items, columns[ITEM.name], -1
        )
        per_example = {
            name: batch[name] for name in ("targets", "weights", "goals") if name in batch
        }
        per_example["targets"] = tf.clip_by_value(batch["targets"], 0, num_items - 1)
        if not self.model.packs_sessions:
            spare = [[0, 0], [0, 1]]
            grid = {
                name: tf.pad(values, spare, constant_values=-1) for name, values in columns.items()
            }
            return per_example | {"columns": grid}
        grid, owners, target_slots = self.packer.pack(columns, items >= 0)
        spare = [[0, tf.size(target_slots) - tf.size(batch["targets"])]]
        per_example = {name: tf.pad(values, spare) for name, values in per_example.items()}
        return per_example | {"columns": grid, "owners": owners, "target_slots": target_slots}

    def _gradients_of_rows(self, grid: Batch) -> tuple:
        """`vectors` are the slots', targets' and negatives' in turn; `places` the first two's."""
        model, items = self.model, grid["columns"][ITEM.name]
        examples, width = tf.size(grid["targets"]), model.architecture.width
        sizes = [tf.size(items), examples, self.sampler.count]
        if "owners" in grid:
            layout: Layout = PackedLayout(grid["owners"], grid["target_slots"])
        else:
            layout = Layout.of_sessions(items[:, :-1], model.architecture.max_length)
        slot_places, target_places = tf.split(grid["places"], sizes[:2])
        parts, rows = tf.split(grid["vectors"], sizes), tf.split(grid["rows"], sizes)
        with tf.GradientTape() as tape:
            tape.watch(parts)
            clicked, targets, negatives = parts
            clicked = tf.reshape(clicked, [tf.shape(items)[0], tf.shape(items)[1], width])
            encoding = model.encode_grid(grid["columns"], grid.get("goals"), clicked, layout, True)
            queries, own = encoding.query, encoding.clicks.distinct
            negatives = unit(tf.reshape(negatives, [self.sampler.count, width]))

            target = grid["targets"][:, None]
            exact = tf.concat([target, tf.where(tf.equal(own, target), -1, own)], axis=1)
            cosines = tf.reduce_sum(queries * unit(targets), axis=-1, keepdims=True)
            scores = tf.concat([cosines, encoding.clicks.cosines], axis=1)
            scores += model.session_scores(encoding, training=True).at(exact)[:, :, 0]
            if any(term.learned and term.of_items() is not None for term in model.terms):
                biases = model.item_scores(training=True)
                scores += look_up(biases, exact)
                negatives = tf.concat([negatives, tf.gather(biases, rows[2])[:, None]], axis=1)
                negatives = tf.ensure_shape(negatives, [self.sampler.count, width + 1])
                queries = tf.pad(queries, [[0, 0], [0, 1]], constant_values=1)

            own_places = layout.by_session(tf.reshape(slot_places, tf.shape(items)))
            loss = softmax_loss(
                queries,
                grid["weights"],
                tf.where(exact >= 0, scores, -math.inf),
                tf.where(exact >= 0, tf.concat([target_places[:, None], own_places], axis=1), -1),
                negatives,
                grid["negative_weights"],
            )
            spread = encoding.clicks.attention * (1 - encoding.clicks.attention)
            penalty = grid["penalty"] * tf.reduce_sum(grid["weights"][:, None] * spread)
            replicas = model.distribute_strategy.num_replicas_in_sync
            objective = (loss + penalty) / tf.cast(examples * replicas, tf.float32)
        network = [v.value for v in model.trainable_variables if not self._in_tower(v)]
        by_part, by_variable = tape.gradient(objective, [parts, network], None, "zero")
        gradients = tf.concat(by_part, axis=0), [tf.convert_to_tensor(g) for g in by_variable]
        return loss, *gradients, _zero_share(encoding.clicks)


def _zero_share(clicks: Clicks) -> tf.Tensor:
    """Among the clicks of sessions that have enough of them to leave one out; 1 if none has."""
    real = tf.cast(clicks.items >= 0, tf.float32)
    real *= tf.cast(tf.reduce_sum(real, axis=1, keepdims=True) >= 3, tf.float32)
    weighed = tf.reduce_sum(real * tf.cast(clicks.attention > 0, tf.float32))
    return 1 - tf.math.divide_no_nan(weighed, tf.reduce_sum(real))


def _read_tower(tower: ItemTower, items: tf.Tensor) -> tuple[tf.Tensor, Callable]:
    """What `tower(items)` gives, and the function from its gradient to those of the tables.

    It reads and moves only the rows that these items use, by sparse products.
    """

    def slices(values: tf.Tensor, rows: tf.Tensor, table: Any) -> tf.IndexedSlices:
        return tf.IndexedSlices(values, rows, tf.constant(list(table.shape)))

    if not tower.columns.used:
        return tf.gather(tower.ids.value, items), lambda by: [slices(by, items, tower.ids)]
    items, repeats = tf.unique(items)
    table, blend = tower.columns.rows.values, tf.gather(tower.blend.values.value, items)
    tokens = tf.gather(tower.columns.tokens.values.value, items)
    cells = tf.where(tokens[:, 1] > 0)
    used, places = tf.unique(tf.cast(tf.gather_nd(tokens[:, 0], cells), tf.int32), tf.int64)
    matrix = tf.SparseTensor(
        tf.stack([cells[:, 0], places], axis=1),
        tf.gather_nd(tokens[:, 1] * blend[:, 1:], cells),
        tf.stack([tf.size(items, tf.int64), tf.size(used, tf.int64)]),
    )
    product = tf.sparse.sparse_dense_matmul

    def to_tables(by_vector: tf.Tensor) -> list[tf.IndexedSlices]:
        by_item = tf.math.unsorted_segment_sum(by_vector, repeats, tf.size(items))
        return [
            slices(blend[:, :1] * by_item, items, tower.ids),
            slices(product(matrix, by_item, adjoint_a=True), used, table),
        ]

    vectors = blend[:, :1] * tf.gather(tower.ids.value, items)
    return tf.gather(vectors + product(matrix, tf.gather(table.value, used)), repeats), to_tables


def step_function(model: Any, step: Callable, stock: Callable) -> Callable:
    """What Keras calls for each batch. Its `stock` one is traced again for every new length."""
    strategy = model.distribute_strategy

    @tf.function(autograph=False)
    def run(iterator: Any) -> dict[str, tf.Tensor]:
        logs = strategy.run(tf.autograph.experimental.do_not_convert(step), (next(iterator),))
        return {name: strategy.reduce("MEAN", value, axis=None) for name, value in logs.items()}

    if model.run_eagerly or model.steps_per_execution > 1:
        return stock
    iterators = tf.data.Iterator, tf.distribute.DistributedIterator
    return lambda batches: (run if isinstance(batches, iterators) else stock)(batches)
