import csv
import json
import signal
import subprocess
import sys
from collections import defaultdict

import numpy as np
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

from dsan_tf import DsanError, Recommender, predict
from dsan_tf.cli.main import app
from tests.data.logs import T0, as_csv, save

SESSIONS = {
    "long": ["007", "7"] * 400,
    "=1+1": ["Mug, blue", "new", "größe m"],
    "one click": ["NA"],
    "stranger": ["new"],
}


@pytest.fixture
def log(tmp_path):
    rows = [(name, item, T0 + k) for name, ids in SESSIONS.items() for k, item in enumerate(ids)]
    return save(tmp_path / "log.csv", as_csv(rows))


@pytest.fixture(autouse=True)
def loaded_once(odd, monkeypatch):
    monkeypatch.setattr("dsan_tf.inference.recommender.Servable", lambda *_, **__: odd._model)


def test_every_session_gets_what_it_would_get_alone(odd_models, log, tmp_path):
    done = predict(odd_models, log, tmp_path / "new/out.parquet", k=3, exclude_seen=True)
    rows, recommender = pq.read_table(done.path).to_pylist(), Recommender(odd_models)
    assert (done.sessions, done.fallbacks, done.audit.dropped) == (4, 1, {})
    assert [row["session"] for row in rows] == list(SESSIONS)
    for row, clicks in zip(rows, SESSIONS.values(), strict=True):
        alone = recommender.recommend(clicks, k=3, exclude_seen=True)
        assert (row["items"], row["known"]) == (alone.items, alone.known)
        assert row["time"].timestamp() == T0 + len(clicks) - 1
        np.testing.assert_allclose(row["scores"], alone.scores, atol=1e-4)


def test_text_formats_agree_and_csv_holds_no_formula(odd_models, log, tmp_path):
    command = [
        "predict",
        str(odd_models),
        str(log),
        "--out",
        str(tmp_path / "out.jsonl"),
        "--json",
    ]
    printed = CliRunner().invoke(app, command, catch_exceptions=False).stdout
    assert json.loads(printed)["sessions"] == 4
    lines = map(json.loads, (tmp_path / "out.jsonl").read_text("utf-8").splitlines())
    expected = [(line["session"], item) for line in lines for item in line["items"]]
    assert ("=1+1", "-50%") in expected

    with predict(odd_models, log, tmp_path / "out.CSV").path.open(encoding="utf-8") as file:
        cells = [(row["session"], row["item"]) for row in csv.DictReader(file)]
    assert not any(cell.startswith(("=", "-")) for pair in cells for cell in pair)
    assert [tuple(cell.removeprefix("'") for cell in pair) for pair in cells] == expected


@pytest.mark.parametrize(
    ("out", "options", "message"),
    [
        ("out.xlsx", {}, "must end in"),
        ("log.csv", {"overwrite": True}, "the log itself"),
        ("old.csv", {}, "--overwrite"),
        ("out.csv", {"k": 0}, "k must be"),
    ],
)
def test_refusals_touch_nothing(out, options, message, odd_models, log, tmp_path):
    save(tmp_path / "old.csv", "earlier work")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(DsanError, match=message):
        predict(odd_models, log, tmp_path / out, **options)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_stopped_command_leaves_nothing_behind(odd_models, log, tmp_path):
    """SIGTERM comes when the log is spilled and the output is half written."""
    program = """
import os, signal, sys, time, unittest.mock
from dsan_tf.cli.main import main
def stop(*_, **__):
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(60)
model = unittest.mock.MagicMock()  # TensorFlow's import would be most of the test's time
model.Recommender().recommend_many = stop
sys.modules["dsan_tf.inference.recommender"] = model
main()
"""
    command = [sys.executable, "-c", program, "predict", odd_models, log, "--out", "out.csv"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 128 + signal.SIGTERM and "Traceback" not in done.stderr
    assert list(tmp_path.iterdir()) == [log]


def test_similar_items_are_written_for_every_item(odd_models, odd, tmp_path):
    command = ["similar", str(odd_models), "--out", str(tmp_path / "out.csv"), "-k", "3", "--json"]
    printed = CliRunner().invoke(app, command, catch_exceptions=False).stdout
    assert json.loads(printed)["items"] == odd.manifest.items
    with pytest.raises(DsanError, match="--overwrite"):
        CliRunner().invoke(app, command, catch_exceptions=False)
    lists = defaultdict(list)
    with (tmp_path / "out.csv").open(encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            assert row["version"] == "1" and not row["source"].startswith("-")
            lists[row["source"].removeprefix("'")].append(row["item"].removeprefix("'"))
    assert len(lists) == odd.manifest.items
    for source, items in lists.items():
        assert items == [item for item in odd.recommend([source]).items if item != source][:3]
