"""What all commands share: their usual options, the output streams and a quiet TensorFlow."""

import json
import logging
import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

# Item ids and paths are users' text, so Rich must not read markup or emoji codes in them.
console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)

AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object on standard output.")]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace this command's earlier output in --out.")
]
DataFolder = Annotated[Path, typer.Argument(metavar="DATA", help="A folder from `dsan prepare`.")]
HomeFolder = Annotated[Path, typer.Argument(metavar="HOME", help="A folder from `dsan run`.")]
ModelsFolder = Annotated[
    Path, typer.Argument(metavar="MODELS", help="A folder from `dsan export`.")
]
RunFolder = Annotated[Path, typer.Argument(metavar="RUN", help="A folder from `dsan train`.")]


def print_json(result: dict[str, Any]) -> None:
    print(json.dumps(result, default=str, allow_nan=False))


def one_thread_an_op() -> None:
    """For a command whose batches already fill the cores. It binds the whole process."""
    os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")


def silence_tensorflow() -> None:
    """Send native libraries' logs nowhere, unless TF_CPP_MIN_LOG_LEVEL=0 asks for them.

    TensorFlow and XLA write some lines straight to descriptor 2 whatever that variable says, so
    Python's standard error moves to a copy of the descriptor.
    """
    if os.environ.get("TF_CPP_MIN_LOG_LEVEL") == "0":
        return
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    sys.stderr = os.fdopen(os.dup(2), "w", buffering=1, errors="backslashreplace")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    for library in ("tensorflow", "absl"):
        logging.getLogger(library).addFilter(lambda record: record.levelno >= logging.ERROR)
