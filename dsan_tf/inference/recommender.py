"""Recommendations in this process, from an export alone."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from dsan_tf.client.endpoint import Endpoint
from dsan_tf.client.plans import Columns
from dsan_tf.core.folders import PathLike
from dsan_tf.exporting.labels import labelled_folder
from dsan_tf.exporting.servable import Servable, low_latency
from dsan_tf.exporting.tensors import as_lists

if TYPE_CHECKING:
    from dsan_tf.exporting.item_vectors import ItemVectors


class Recommender(Endpoint):
    """Loads the newest version in a models folder, or another. Threads may share it.

    >>> Recommender("models").recommend(["mug", "teapot"], k=5).items
    """

    _rows_per_call = 4096  # no server limits it, and more rows sort better by length

    def __init__(
        self, models: PathLike, version: int | None = None, *, label: str | None = None
    ) -> None:
        self.folder = labelled_folder(Path(models), version, label)
        self._model = Servable(self.folder, config=low_latency(all_cores=True))
        self.manifest, self.version = self._model.manifest, self._model.version

    def _caller(self) -> Callable[[str, Columns], Columns]:
        return self._run

    def _run(self, signature: str, inputs: Columns) -> Columns:
        outputs = self._model.run(signature, inputs)
        return {name: as_lists(values) for name, values in outputs.items()}

    def item_vectors(self) -> "ItemVectors":
        """The ids, unit vectors and biases of the items that may be served."""
        from dsan_tf.exporting.item_vectors import ItemVectors  # imports the model's code

        return ItemVectors.read(self.folder)
