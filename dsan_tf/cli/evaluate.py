"""`dsan evaluate` and `dsan report`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich import box
from rich.table import Column, Table

from dsan_tf.cli.common import AsJson, DataFolder, RunFolder, console, one_thread_an_op, print_json
from dsan_tf.core.columns import Goal

if TYPE_CHECKING:
    from dsan_tf.evaluation.results import Difference, Evaluation

GoalOption = Annotated[
    Goal, typer.Option(help="What to find: the next item, or what the session goes on to buy.")
]
ExcludeSeen = Annotated[
    bool,
    typer.Option(
        "--exclude-seen",
        help="Measure lists without the session's own items, on the targets that are new to it.",
    ),
]
LastOnly = Annotated[
    bool, typer.Option("--last-only", help="Score only each session's last item (leave-one-out).")
]


def evaluate(
    run: RunFolder,
    data: DataFolder,
    baselines: Annotated[bool, typer.Option(help="Score the baselines too.")] = True,
    goal: GoalOption = "click",
    exclude_seen: ExcludeSeen = False,
    last_only: LastOnly = False,
    against: Annotated[
        Path | None, typer.Option(metavar="RUN", help="Compare with this run, example by example.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Measure a run on the test split, ranking all items."""
    one_thread_an_op()
    from dsan_tf.evaluation.evaluate import evaluate

    result = evaluate(
        run,
        data,
        baselines,
        goal=goal,
        exclude_seen=exclude_seen,
        last_only=last_only,
        against=against,
    )
    if as_json:
        print_json(result.metrics | result.model_dump())
        return
    print_comparison(result)
    _print_details(result)
    if result.difference:
        _print_difference(result.difference, f"Against {against}")


def report(
    run: RunFolder,
    data: DataFolder,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="By default, RUN/report.html.")
    ] = None,
    goal: GoalOption = "click",
    exclude_seen: ExcludeSeen = False,
    last_only: LastOnly = False,
    as_json: AsJson = False,
) -> None:
    """Write one HTML page on a run: baselines, attention, learning curves, slices and the log."""
    one_thread_an_op()
    from dsan_tf.reporting.report import report

    path = report(run, data, out, goal=goal, exclude_seen=exclude_seen, last_only=last_only)
    if as_json:
        print_json({"report": path})
    else:
        console.print(f"Wrote {path}.")


def print_comparison(result: "Evaluation") -> None:
    console.print(
        f"{result.task}\n{result.examples:,} test examples from {result.sessions:,} sessions. "
        f"{result.unseen_targets:.1%} have a target never seen in training, and count as misses."
    )
    table = _table("In percent", "HR@20", "95% interval", "MRR@20", "95% interval", "Coverage")
    for name, score in result.scores.items():
        cells = []
        for metric in ("hr@20", "mrr@20"):
            cells += [
                _percent(score.metrics[metric]),
                "-".join(map(_percent, score.intervals[metric])),
            ]
        table.add_row(name, *cells, _percent(score.coverage))
    console.print(table)


def _print_details(result: "Evaluation") -> None:
    from dsan_tf.evaluation.metrics import CUTOFFS

    cutoffs = _table("DSAN", *(f"@{cutoff}" for cutoff in CUTOFFS))
    for name in ("hr", "mrr", "ndcg"):
        cutoffs.add_row(name.upper(), *(_percent(result.metrics[f"{name}@{k}"]) for k in CUTOFFS))
    (model, own), *rivals = result.scores.items()
    slices = _table("HR@20 by slice", "Examples", model, *(["Best other", ""] if rivals else []))
    for name, examples in result.slice_examples.items():
        cells = [f"{examples:,}", _percent(own.slices[name]["hr@20"])]
        if rivals:
            hits, rival = max((score.slices[name]["hr@20"], rival) for rival, score in rivals)
            cells += [_percent(hits), rival]
        slices.add_row(name, *cells)
    console.print(cutoffs, slices)
    console.print(f"{result.zero_attention:.1%} of clicks got an attention weight of exactly zero.")


def _print_difference(difference: "Difference", title: str) -> None:
    table = _table(title, "Points", "95% interval", "")
    for metric in ("hr@20", "mrr@20"):
        low, high = difference.intervals[metric]
        table.add_row(
            metric.upper(),
            f"{100 * difference[metric]:+.2f}",
            f"{100 * low:+.2f} to {100 * high:+.2f}",
            "better" if low > 0 else "worse" if high < 0 else "within noise",
        )
    console.print(table)


def _table(title: str, *headers: str) -> Table:
    columns = (Column(header, justify="right") for header in headers)
    return Table(Column(title, no_wrap=True), *columns, box=box.SIMPLE_HEAD, padding=0)


def _percent(fraction: float) -> str:
    return f"{100 * fraction:.2f}"
