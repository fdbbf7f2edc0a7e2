"""`dsan predict` and `dsan similar`, which write many lists to a file."""

from pathlib import Path
from typing import Annotated, Any

import typer

from dsan_tf.cli.common import AsJson, ModelsFolder, Overwrite, console, print_json
from dsan_tf.cli.options import LogFiles, with_options
from dsan_tf.cli.prepare import print_audit
from dsan_tf.cli.recommend import (
    Caps,
    Conditions,
    ExcludeSeen,
    Goal,
    Label,
    ListLength,
    Version,
    read_caps,
)
from dsan_tf.logs.options import LogOptions

ResultFile = Annotated[Path, typer.Option(metavar="FILE", help="A .parquet, .jsonl or .csv file.")]


@with_options(LogOptions)
def predict(
    models: ModelsFolder,
    logs: LogFiles,
    out: ResultFile,
    k: ListLength = None,
    exclude_seen: ExcludeSeen = False,
    goal: Goal = None,
    where: Conditions = None,
    max_per: Caps = None,
    version: Version = None,
    label: Label = None,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Recommend the next items for every session of a log."""
    from dsan_tf.inference.predict import predict

    done = predict(
        models,
        logs,
        out,
        k=k,
        exclude_seen=exclude_seen,
        goal=goal,
        where=where,
        max_per=read_caps(max_per),
        version=version,
        label=label,
        overwrite=overwrite,
        progress=True,
        **options,
    )
    if as_json:
        print_json(vars(done) | {"audit": done.audit.model_dump()})
        return
    print_audit(done.audit)
    console.print(f"\nWrote recommendations for {done.sessions:,} sessions to {done.path}.")
    if done.fallbacks:
        console.print(f"{done.fallbacks:,} of them had no known item, and got the popular ones.")


def similar(
    models: ModelsFolder,
    out: ResultFile,
    k: ListLength = None,
    goal: Goal = None,
    where: Conditions = None,
    max_per: Caps = None,
    version: Version = None,
    label: Label = None,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Write, for every item, the other items to show on its page."""
    from dsan_tf.inference.similar import similar

    done = similar(
        models,
        out,
        k=k,
        goal=goal,
        where=where,
        max_per=read_caps(max_per),
        version=version,
        label=label,
        overwrite=overwrite,
    )
    if as_json:
        print_json(vars(done))
    else:
        console.print(f"Wrote similar items for {done.items:,} items to {done.path}.")
