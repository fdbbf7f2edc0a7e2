"""One exported version, loaded into a graph-mode session as TF Serving loads it."""

import inspect
import math
import os
import weakref
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError
from grpc import StatusCode
from tensorflow.core.protobuf.config_pb2 import CallableOptions, ConfigProto
from tensorflow.core.protobuf.meta_graph_pb2 import SignatureDef
from tensorflow_serving.apis.predict_pb2 import PredictRequest
from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog, PredictLog

from dsan_tf.client.contract import DEFAULT, MODEL_NAME
from dsan_tf.client.status import ServingError
from dsan_tf.core.errors import DsanError
from dsan_tf.exporting.tensors import as_array, count_rows, predict_request, read_column
from dsan_tf.exporting.versions import ExportManifest

# Requests that servers replay before a version takes traffic.
WARMUP_FILE = "assets.extra/tf_serving_warmup_requests"
# What TensorFlow raises for a version with a file missing, cut short or overwritten.
DAMAGE = (tf.errors.OpError, OSError, DecodeError, ValueError, KeyError, RuntimeError)
# Without its deprecation notice: the advised `tf.saved_model.load` hides faults that servers meet.
_load_graph = inspect.unwrap(tf.compat.v1.saved_model.load)
# Likewise: the advised `tf.data` starts eager execution, which takes a GPU's memory.
_read_records = inspect.unwrap(tf.compat.v1.io.tf_record_iterator)
# Past this, a run's [rows, items] scores outgrow the cache and each row costs more.
_ROWS_AT_ONCE = 48
# Each session then has its own threads for an op. Otherwise the first to start sets them for all.
os.environ.setdefault("TF_OVERRIDE_GLOBAL_THREADPOOL", "true")
_SCAN_WORTH_SHARING = 200_000  # items in an exact index
# TF Serving's default executor has the graph optimised differently, so exports are checked on it.
AS_TF_SERVING = ConfigProto(graph_options={"place_pruned_graph": True}, device_count={"GPU": 0})


def low_latency(all_cores: bool) -> ConfigProto:
    """The graph is a chain of tiny ops, and scheduling them costs more than they do. This runs
    them in order in the caller's thread, on the CPU.

    To share a scan among `all_cores` answers one caller sooner, but many callers later.
    """
    return ConfigProto(
        graph_options={"place_pruned_graph": True},
        inter_op_parallelism_threads=-1,
        intra_op_parallelism_threads=0 if all_cores else 1,
        device_count={"GPU": 0},
        experimental={"executor_type": "SINGLE_THREADED_EXECUTOR"},
    )


def write_warmup(folder: Path, inputs: Mapping[str, Mapping[str, list]]) -> None:
    """From the inputs of one request for each signature."""
    path = folder / WARMUP_FILE
    path.parent.mkdir()
    with tf.io.TFRecordWriter(str(path)) as writer:
        for signature, columns in inputs.items():
            log = PredictLog(request=predict_request(MODEL_NAME, signature, columns))
            writer.write(PredictionLog(predict_log=log).SerializeToString())


def read_warmup(folder: Path) -> list[PredictRequest]:
    records = _read_records(str(folder / WARMUP_FILE))
    return [PredictionLog.FromString(record).predict_log.request for record in records]


def direct_call(session: tf.compat.v1.Session, feeds: list[str], fetches: list[str]) -> Callable:
    """The C++ session's own entry point, and the one private name of TensorFlow's that we use.

    `Session.run`, and the public `make_callable` on top of it, add a fifth to a request's time.
    """
    return session._make_callable_from_options(CallableOptions(feed=feeds, fetch=fetches))


class Servable:
    """Its memory is freed with the last reference, so requests in flight outlive a version swap."""

    def __init__(
        self, folder: Path, warm_up: bool = False, config: ConfigProto | None = None
    ) -> None:
        self.folder = folder
        self.manifest = ExportManifest.read(folder)
        self.version = int(folder.name) if folder.name.isdecimal() else self.manifest.version
        large = self.manifest.index == "exact" and self.manifest.items >= _SCAN_WORTH_SHARING
        config = config or low_latency(all_cores=large)
        self._session = tf.compat.v1.Session(graph=tf.Graph(), config=config)
        # Left open at exit, its calls are released after TensorFlow is gone, with a traceback.
        weakref.finalize(self, self._session.close)
        try:
            self._load()
            if warm_up:
                self._warm_up()
        except DAMAGE as error:
            unreadable = isinstance(error, tf.errors.OpError)  # whose text is a stack trace
            cause = f"TensorFlow cannot read it ({type(error).__name__})" if unreadable else error
            raise DsanError(f"{folder} is damaged or incomplete: {cause}") from error

    def _load(self) -> None:
        if not (self.folder / "variables/variables.index").exists():
            raise FileNotFoundError("it has no weights")  # TF Serving would load it without them
        with self._session.graph.as_default():
            stored = _load_graph(self._session, ["serve"], str(self.folder))
        self.signature_defs = dict(stored.signature_def)
        self._signatures = {
            name: _Signature(definition, self._session)
            for name, definition in self.signature_defs.items()
            if definition.inputs
        }

    def _warm_up(self) -> None:
        requests = read_warmup(self.folder)
        if {request.model_spec.signature_name for request in requests} != self._signatures.keys():
            raise ValueError("some of its warm-up records are missing")
        for request in requests:
            self.run(request.model_spec.signature_name, self.read_inputs(request))

    def input_types(self, signature: str) -> dict[str, tf.DType]:
        return self._signature(signature).input_types

    def output_names(self, signature: str) -> list[str]:
        return sorted({*self._signature(signature).output_names, "version"})

    def check_input_names(self, signature: str, names: Collection[str]) -> None:
        expected = self.input_types(signature)
        if expected.keys() != set(names):
            raise ServingError(f"Signature {signature!r} takes the inputs {sorted(expected)}.")

    def read_inputs(self, request: PredictRequest) -> dict[str, list]:
        signature = request.model_spec.signature_name or DEFAULT
        self.check_input_names(signature, request.inputs)
        return {
            name: read_column(name, request.inputs[name], dtype)
            for name, dtype in self.input_types(signature).items()
        }

    def run(self, signature: str, inputs: Mapping[str, list]) -> dict[str, np.ndarray]:
        """Columns of B values in, arrays [B, ...] out. Safe to call from several threads."""
        self.check_input_names(signature, inputs)
        versions = np.full(count_rows(inputs), self.version, np.int64)
        try:
            return self._signature(signature)(inputs) | {"version": versions}
        except (tf.errors.InvalidArgumentError, tf.errors.DataLossError) as error:
            # TensorFlow's own text is a stack trace that quotes the input and our file paths.
            raise ServingError(f"Signature {signature!r} could not read its input.") from error

    def _signature(self, name: str) -> "_Signature":
        if name not in self._signatures:
            raise ServingError(
                f"No signature is named {name!r:.100}. There are {sorted(self._signatures)}.",
                StatusCode.FAILED_PRECONDITION,
            )
        return self._signatures[name]


class _Signature:
    def __init__(self, definition: SignatureDef, session: tf.compat.v1.Session) -> None:
        self.input_types = {name: tf.as_dtype(i.dtype) for name, i in definition.inputs.items()}
        self.output_names = sorted(definition.outputs)
        self._session = session
        self._feeds = [definition.inputs[name].name for name in self.input_types]
        self._fetches = [definition.outputs[name].name for name in self.output_names]

    @cached_property
    def _call(self) -> Callable[..., list[np.ndarray]]:
        return direct_call(self._session, self._feeds, self._fetches)

    def __call__(self, inputs: Mapping[str, list]) -> dict[str, np.ndarray]:
        columns = {name: as_array(inputs[name]) for name in self.input_types}
        sessions = columns["session" if "session" in columns else "examples"]
        if len(sessions) <= _ROWS_AT_ONCE:
            outputs = self._call(*columns.values())
        else:
            outputs = self._in_parts(list(columns.values()), np.argsort([*map(len, sessions)]))
        return dict(zip(self.output_names, outputs, strict=True))

    def _in_parts(self, columns: list[np.ndarray], by_length: np.ndarray) -> list[np.ndarray]:
        """Sessions of like length need little padding, and two runs fill each other's gaps."""
        call = self._call
        parts = np.array_split(by_length, math.ceil(len(by_length) / _ROWS_AT_ONCE))
        with ThreadPoolExecutor(2) as threads:
            answers = threads.map(lambda rows: call(*(column[rows] for column in columns)), parts)
            places = np.argsort(by_length)
            return [np.concatenate(output)[places] for output in zip(*answers, strict=True)]
