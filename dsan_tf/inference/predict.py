"""`predict`: recommendations for every session of a log, on one machine."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from rich.console import Console
from rich.progress import Progress

from dsan_tf.client.contract import MAX_SECONDS_AGO, check_k
from dsan_tf.client.inputs import Where, shared_inputs
from dsan_tf.client.plans import Recommendation
from dsan_tf.core.columns import EVENT, ROLES, SECONDS_AGO, Role, event_code, role_of
from dsan_tf.core.errors import DsanError
from dsan_tf.core.folders import PathLike
from dsan_tf.core.threads import CORES, map_ahead
from dsan_tf.data.cleaning import basic_cleaning, check_order
from dsan_tf.data.partitions import count_parts, spill_clicks, spill_in
from dsan_tf.data.sessionizing import build_sessions
from dsan_tf.exporting.labels import labelled_folder
from dsan_tf.inference.results import check_output, result_table, write_results
from dsan_tf.logs.audit import Audit
from dsan_tf.logs.log import Logs, open_log
from dsan_tf.logs.options import LogOptions

_SESSIONS_AT_ONCE = 16_384
_BATCH = 48  # a Recommender would split a larger one over threads of its own, which costs more
_THREADS = CORES + 1  # the spare one runs while another waits for Python


@dataclass(frozen=True)
class Predictions:
    path: Path
    sessions: int
    fallbacks: int  # sessions with no known click, which got the popular items
    audit: Audit
    version: int


def predict(
    models: PathLike,
    logs: Logs,
    out: PathLike,
    *,
    k: int | None = None,
    exclude_seen: bool = False,
    goal: str | None = None,
    where: Where | None = None,
    max_per: Mapping[str, int] | None = None,
    version: int | None = None,
    label: str | None = None,
    overwrite: bool = False,
    progress: bool = False,
    **options: Any,
) -> Predictions:
    """Write the best next items after each session of a log, given its event types and times too.

    Args:
        models: A folder from `export`.
        logs: Whatever `prepare` reads. No session is too short or too long here.
        out: A file ending in .parquet, .jsonl or .csv.
        k: Items for each session, by default as many as the export was made for.
        exclude_seen: Leave out the session's own items.
        goal, where, max_per: As for `Recommender.recommend`.
        version, label: The export to use, by default the newest.
        overwrite: Replace `out`.
        progress: Show a bar on standard error.
        **options: The fields of `LogOptions`.
    """
    out, reading = Path(out), LogOptions.checked(**options)
    if k is not None:
        check_k(k)
    asked: dict[str, Any] = {"goal": goal, "where": where, "max_per": max_per}
    shared_inputs(**asked)
    folder = labelled_folder(Path(models), version, label)
    log = open_log(logs, reading)
    if log.lies_in(out):
        raise DsanError(f"{out} is part of the log itself. Choose another file.")
    check_output(out, overwrite)

    from dsan_tf.inference.recommender import Recommender  # imports TensorFlow

    model = Recommender(folder)
    recommend: Callable = partial(model.recommend_many, k=k, exclude_seen=exclude_seen, **asked)
    if any(asked.values()):
        recommend([[]])  # a goal or column that the model lacks is refused before the log is read
    out.parent.mkdir(parents=True, exist_ok=True)
    with (
        spill_in(out.parent) as spill,
        Progress(console=Console(stderr=True), disable=not progress) as bar,
    ):
        tally = spill_clicks(log, count_parts(log.estimated_rows), spill)
        cleaning = basic_cleaning(tally, log, reading)
        names = _event_names(tally.event_types(), model.manifest.event_types)
        task = bar.add_task("Recommending", total=tally.clicks)
        fallbacks = 0

        def results() -> Iterator[pa.Table]:
            nonlocal fallbacks
            for _, clicks in spill.drain():
                sessions, dropped = build_sessions(clicks, cleaning)
                tally.add(dropped)
                bar.advance(task, dropped.dropped.total())
                for chunk in in_log_order(sessions, _SESSIONS_AT_ONCE):
                    found = _recommend_all(chunk, recommend, names, log.timed)
                    fallbacks += int(np.sum(found["known"].to_numpy() == 0))
                    bar.advance(task, len(pc.list_flatten(chunk["items"])))
                    yield found
            check_order(tally)  # before the file appears

        write_results(out, results())
    audit = tally.audit(log.notes)
    return Predictions(out, tally.sessions, fallbacks, audit, model.version)


def in_log_order(sessions: pa.Table, size: int) -> Iterator[pa.Table]:
    """Chunks of `size` sessions, by where each first appears in the log."""
    order = np.argsort(sessions["position"].to_numpy())
    return (sessions.take(order[start : start + size]) for start in range(0, len(order), size))


def _event_names(logged: Mapping[str, Role], learned: Mapping[str, Role]) -> dict[int, str]:
    """By code, the types to ask with by name. Any other is given as its role."""
    known = {name.lower(): role for name, role in learned.items()}
    named = ((name, role) for name, role in logged.items() if known.get(name.lower()) == role)
    return {event_code(role, name): name for name, role in named}


def _event_columns(sessions: pa.Table, names: Mapping[int, str]) -> dict[str, list]:
    """The arguments `events` and `seconds_ago`, for those that the log has."""
    found = {}
    codes, ages = (sessions[column.name].to_pylist() for column in (EVENT, SECONDS_AGO))
    if any(map(any, codes)):
        roles = [None, *ROLES]
        found["events"] = [[names.get(c) or roles[role_of(c)] for c in own] for own in codes]
    if any(age != SECONDS_AGO.missing for own in ages for age in own):
        found["seconds_ago"] = [
            [None if age == SECONDS_AGO.missing else min(age, MAX_SECONDS_AGO) for age in own]
            for own in ages
        ]
    return found


def _recommend_all(
    sessions: pa.Table,
    recommend: Callable[..., list[Recommendation]],
    event_names: Mapping[int, str],
    timed: bool,
) -> pa.Table:
    def answer(batch: pa.Table) -> pa.Table:
        found = recommend(batch["items"].to_pylist(), **_event_columns(batch, event_names))
        # Into Arrow at once, or the garbage collector would go through the lists again and again.
        return result_table(batch, found, timed)

    # A batch is padded to its longest session, so like lengths go together.
    order = np.argsort(pc.list_value_length(sessions["items"]).to_numpy(), kind="stable")
    by_length = sessions.take(order)
    batches = (by_length.slice(start, _BATCH) for start in range(0, len(order), _BATCH))
    return pa.concat_tables(map_ahead(answer, batches, _THREADS)).take(np.argsort(order))
