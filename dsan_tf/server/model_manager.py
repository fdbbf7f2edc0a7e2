"""Which versions of a models folder are loaded, and which of them answers a request."""

import logging
from pathlib import Path
from typing import NamedTuple

from grpc import StatusCode
from tensorflow_serving.apis.get_model_metadata_pb2 import SignatureDefMap
from tensorflow_serving.apis.get_model_status_pb2 import GetModelStatusResponse, ModelVersionStatus
from tensorflow_serving.apis.model_pb2 import ModelSpec

from dsan_tf.client.contract import Target, check_name
from dsan_tf.client.status import ServingError
from dsan_tf.core.errors import DsanError
from dsan_tf.core.memory import return_memory
from dsan_tf.exporting.labels import read_config
from dsan_tf.exporting.servable import Servable
from dsan_tf.exporting.versions import check_servable_folder, list_versions

log = logging.getLogger(__name__)

_ENDED_VERSIONS_LISTED = 100
_COLLECTIONS = 2  # one after a change, and one at the next refresh, when its last requests are done


class Loaded(NamedTuple):
    """Replaced as a whole, so that no request finds a label without its version."""

    servables: dict[int, Servable]
    labels: dict[str, int]  # "" is the version for requests that name none


class ModelManager:
    """Follows the folder and its config. One thread calls `refresh`; any may ask questions."""

    def __init__(self, models: Path, name: str | None = None) -> None:
        check_servable_folder(models)
        self.models = models
        self._config = read_config(models)
        self.name = self._config.name if name is None else name
        check_name(self.name, "model name")
        self.loaded = Loaded({}, {})
        self.problems: set[str] = set()  # why what is served is not what the folder asks for
        self._statuses: dict[int, ModelVersionStatus] = {}
        self._broken: dict[int, set[tuple[Path, int, int]]] = {}  # their files when they failed
        self._collections_due = 0
        self.refresh()
        if self.version is None and self._broken:
            raise DsanError(f"No version in {models} can be loaded.")
        if self.version is None:
            log.warning("Waiting for a version in %s.", models)

    @property
    def version(self) -> int | None:
        return self.loaded.labels.get("")

    def refresh(self) -> None:
        """Versions are warmed up before they replace those that are serving."""
        problems: set[str] = set()
        try:
            self._config = read_config(self.models)
        except (DsanError, OSError) as error:
            problems.add(f"The earlier config still holds. {error}")
        try:
            self.models.stat()
            self._switch(self._choose(list_versions(self.models), problems))
        except Exception as error:  # a lost mount, say, is no reason to stop answering
            problems.add(f"Could not read {self.models}: {error}")
        for problem in sorted(problems - self.problems):
            log.error("%s", problem)
        self.problems = problems
        if self._collections_due:
            self._collections_due -= 1
            return_memory()

    def _choose(self, folders: dict[int, Path], problems: set[str]) -> Loaded:
        """The versions of the config's policy, and those with a label."""
        servables: dict[int, Servable] = {}

        def load(version: int) -> bool:
            if version not in folders:
                return False
            known = servables.get(version) or self.loaded.servables.get(version)
            if servable := known or self._load(version, folders[version]):
                servables[version] = servable
            else:
                cause = self._statuses[version].status.error_message
                problems.add(f"Version {version} was not loaded. {cause}")
            return servable is not None

        policy = self._config.model_version_policy
        several = policy.HasField("all") or policy.HasField("specific")
        for version in sorted(policy.specific.versions or folders, reverse=True):
            if several or len(servables) < max(policy.latest.num_versions, 1):
                load(version)
        labels = {"": max(servables)} if servables else {}
        for label, version in self._config.version_labels.items():
            if load(version):
                labels[label] = version
            else:
                problems.add(f"Label {label!r} cannot move to version {version}: it does not load.")
        if folders:  # whatever found no version stays on the one that it had
            for label in {"", *self._config.version_labels} & self.loaded.labels.keys():
                version = labels.setdefault(label, self.loaded.labels[label])
                servables[version] = servables.get(version) or self.loaded.servables[version]
        return Loaded(servables, labels)

    def _load(self, version: int, folder: Path) -> Servable | None:
        stats = ((path, path.stat()) for path in folder.rglob("*"))
        files = {(path, stat.st_size, stat.st_mtime_ns) for path, stat in stats}
        if self._broken.get(version) == files:  # a copy in progress is tried again as it grows
            return None
        self._report(version, "LOADING")
        self._collections_due = _COLLECTIONS
        try:
            servable = Servable(folder, warm_up=True)
        except (DsanError, OSError) as error:
            self._broken[version] = files
            self._report(version, "END", error_code="DATA_LOSS", error_message=str(error))
            return None
        self._broken.pop(version, None)
        return servable

    def _switch(self, loaded: Loaded) -> None:
        earlier, self.loaded = self.loaded, loaded  # held, as freeing it would delay the reports
        for version in loaded.servables.keys() - earlier.servables.keys():
            self._report(version, "AVAILABLE")
        for label, version in sorted(loaded.labels.items() - earlier.labels.items()):
            log.info("Version %d is %s.", version, f"labelled {label!r}" if label else "live")
        for version in earlier.servables.keys() - loaded.servables.keys():
            self._report(version, "END")
            self._collections_due = _COLLECTIONS
            log.info("Version %d is unloaded.", version)

    def _report(self, version: int, state: str, **error: str) -> None:
        listed = {*sorted(self._statuses)[-_ENDED_VERSIONS_LISTED:], *self.loaded.servables}
        statuses = {v: status for v, status in self._statuses.items() if v in listed}
        statuses[version] = ModelVersionStatus(version=version, state=state, status=error)
        self._statuses = statuses  # readers keep the dict they began with

    def find(self, target: Target) -> Servable:
        self._check_name(target.name)
        servables, labels = self.loaded
        if target.label and target.label not in labels:
            raise ServingError(
                f"No version has the label {target.label!r:.100}. "
                f"The labels are {sorted(filter(None, labels))}."
            )
        version = labels.get(target.label or "") if target.version is None else target.version
        if version is None or version not in servables:
            problem = "No version is loaded." if version is None else "That version is not loaded."
            raise ServingError(problem, StatusCode.NOT_FOUND)
        return servables[version]

    def signatures(self, target: Target) -> tuple[ModelSpec, SignatureDefMap]:
        servable = self.find(target)
        found = ModelSpec(name=self.name, version={"value": servable.version})
        return found, SignatureDefMap(signature_def=servable.signature_defs)

    def status(self, target: Target) -> GetModelStatusResponse:
        """Like TF Serving, this ignores a label."""
        self._check_name(target.name)
        statuses = [
            status
            for version, status in sorted(self._statuses.items(), reverse=True)
            if target.version in (None, version)
        ]
        if not statuses:
            raise ServingError("No such version has been seen.", StatusCode.NOT_FOUND)
        return GetModelStatusResponse(model_version_status=statuses)

    def _check_name(self, name: str) -> None:
        if not name:
            raise ServingError("The request names no model.")
        if name != self.name:
            raise ServingError(
                f"No model is named {name!r:.100}. This server has {self.name!r}.",
                StatusCode.NOT_FOUND,
            )
