"""`dsan serve`, and evaluation's lists from a server in a fresh process."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from typer.testing import CliRunner

from dsan_tf import DsanError, evaluate
from dsan_tf.cli.main import app
from dsan_tf.data.prefixes import Prefixes
from dsan_tf.evaluation.predictor import Predictor
from tests.exporting.store import inputs
from tests.helpers import Wire, assert_same_reply, joined

DSAN = [sys.executable, "-c", "from dsan_tf.cli.main import main; main()"]
FRESH = {name: value for name, value in os.environ.items() if not name.startswith("TF_")}


def dsan(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def first_stage_scores(ranker, encoding, _items):
    return (ranker.top_k(ranker.first_scores(encoding), ranker.model.reranker.size + 1)[0],)


def test_stock_clients_get_evaluations_lists_from_dsan_serve(shop_models, shop_run, shop_data):
    # Starting eager execution would take a GPU's memory, and make the call at exit print an error.
    program = """
import atexit, sys
from dsan_tf.cli.main import main
config = lambda: sys.modules["tensorflow"].config
atexit.register(lambda: config().threading.set_inter_op_parallelism_threads(7))
main()
"""
    command = [
        sys.executable,
        "-c",
        program,
        "serve",
        shop_models,
        "--port=0",
        "--rest-api-port=0",
        "--json",
    ]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=FRESH, **pipes) as server:
        try:
            ids = np.array([*shop_run.vocabulary.ids, "unknown"], object)
            prefixes = Prefixes.of(shop_data.read("test"), shop_data.manifest.min_prefix)
            events = prefixes.events(10_000)
            ages = ([str(age) if age >= 0 else "" for age in own] for own in events["seconds_ago"])
            rows = [
                {"session": joined(ids[clicks]), "seconds_ago": ",".join(own)}
                for clicks, own in zip(events["item"], ages, strict=True)
            ]
            top = Predictor(shop_run.model).top(prefixes, shop_run.popularity, k=20)
            metrics = evaluate(shop_run, shop_data, baselines=False).metrics

            urls = json.loads(server.stdout.readline())
            with Wire(urls["grpc"], urls["rest"]) as wire:
                replies = [
                    wire.predict("recommend", inputs(*rows[start : start + 250]))
                    for start in range(0, len(rows), 250)
                ]
            curl = ["curl", "-s", f"{urls['rest']}/v1/models/dsan:predict", "-d", "@-"]
            body = json.dumps(
                {"signature_name": "recommend", "inputs": inputs(*rows[:100])}
            ).encode()
            by_curl = json.loads(subprocess.check_output(curl, input=body))["outputs"]
        finally:
            server.terminate()
        assert server.communicate(timeout=60) == ("", "Version 1 is live.\n")
    assert server.returncode == 0
    assert urls["grpc"].startswith("grpc://127.0.0.1:")

    by_stub = {name: [row for reply in replies for row in reply[name]] for name in by_curl}
    # The second stage reads the first one's ranks, which rounding may swap within a tie.
    (first,) = Predictor(shop_run.model).map(first_stage_scores, prefixes)
    untied = (np.diff(first) < -1e-5).all(axis=1)
    assert untied.mean() > 0.95
    for reply in (by_stub, by_curl):
        known = np.flatnonzero(reply["known"])  # a fallback's scores are on another scale
        known = known[untied[known]]
        served = {name: np.array(reply[name])[known] for name in ("items", "scores")}
        assert_same_reply(served, {"items": ids[top.items[known]], "scores": top.scores[known]})
    hits = np.array(by_stub["items"], object) == ids[prefixes.targets][:, None]
    assert hits.sum() / len(hits) == pytest.approx(metrics["hr@20"])
    assert (hits / np.arange(1, 21)).sum() / len(hits) == pytest.approx(metrics["mrr@20"], abs=1e-3)


def test_serve_hands_over_to_an_installed_tf_serving(odd_models, tmp_path):
    stand_in = tmp_path / "tensorflow_model_server"
    stand_in.write_text('#!/bin/sh\nprintf "%s\\n" "$@"\necho its own log >&2\nexit 7\n')
    stand_in.chmod(0o755)
    command = [*DSAN, "serve", odd_models.name, "--tf-serving", "--host=0.0.0.0"]
    command += ["--port=9000", "--model-name=shop"]
    environment = FRESH | {"PATH": str(tmp_path)}
    done = subprocess.run(
        command, env=environment, cwd=odd_models.parent, capture_output=True, text=True
    )
    assert done.returncode == 7 and "its own log" in done.stderr
    flags = {"--port=9000", "--model_name=shop", f"--model_base_path={odd_models.resolve()}"}
    assert flags <= set(done.stdout.splitlines())


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--tf-serving", "--host=0.0.0.0"], "not on the PATH"),
        (["--tf-serving"], "pass --host 0.0.0.0"),
        (["--tf-serving", "--host=127.0.0.1"], "every interface"),
        (["--model-name=a/b"], "A model name is"),
        (["--port=8501"], "ports must differ"),
        (["--port=70000"], "0 to 65535"),
        (["--host="], "host is empty"),
    ],
)
def test_serve_refuses_bad_options(odd_models, monkeypatch, options, cause):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(DsanError, match=cause):
        dsan("serve", odd_models, *options)


def test_serve_refuses_a_folder_that_will_never_hold_a_version(odd_run, tmp_path):
    for folder, cause in [(tmp_path / "typo", "does not exist"), (odd_run.folder, "no numbered")]:
        with pytest.raises(DsanError, match=cause):
            dsan("serve", folder)
