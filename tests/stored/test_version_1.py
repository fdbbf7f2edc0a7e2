"""What users stored with release 0.1.0 opens whole, and answers as it did."""

import json
from unittest import mock

import pandas as pd
import pytest

import dsan_tf
from dsan_tf.training.train import choose_settings


def assert_same_lists(models, sessions, expected):
    found = dsan_tf.Recommender(models).recommend_many(sessions, k=10)
    assert [one.items for one in found] == [one["items"] for one in expected]
    assert [one.scores for one in found] == [pytest.approx(e["scores"], abs=1e-3) for e in expected]


def test_prepared_data_holds_the_same_clicks(stored, answers):
    data = dsan_tf.PreparedData(stored / "data")
    assert {name: data.read(name).items.tolist() for name in answers["splits"]} == answers["splits"]


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_a_run_gives_the_same_metrics_and_lists(stored, answers, preset):
    found = dsan_tf.evaluate(stored / preset, stored / "data", baselines=False)
    assert found.metrics == pytest.approx(answers[preset]["metrics"])
    dsan_tf.export(stored / preset, stored / "models")
    assert_same_lists(stored / "models", answers["sessions"], answers[preset]["lists"])


def test_an_export_gives_the_same_lists(stored, answers):
    assert_same_lists(stored / "default-models", answers["sessions"], answers["default"]["lists"])


def test_a_home_lists_its_versions_and_rolls_back(stored, answers):
    home = stored / "home"
    listing = dsan_tf.versions(home).model_dump(mode="json")
    assert (listing["live"], len(listing["skipped"])) == (2, len(answers["versions"]["skipped"]))
    for found, expected in zip(listing["versions"], answers["versions"]["versions"], strict=True):
        assert expected.items() <= found.items()
    assert_same_lists(home / "models", answers["sessions"], answers["home after day 5"])
    dsan_tf.rollback(home)
    assert_same_lists(home / "models", answers["sessions"], answers["home after day 3"])


def test_a_home_runs_its_next_night(stored, answers):
    night = dsan_tf.run_nightly(
        pd.read_csv(stored / "clicks.csv").drop(columns="day"), stored / "home"
    )
    assert (night.outcome, night.version) == ("published", 3)
    assert dsan_tf.versions(stored / "home").versions[-1].new_sessions == 250
    assert "i5" not in dsan_tf.Recommender(stored / "home/models").recommend(["i4"]).items
    dsan_tf.rollback(stored / "home")
    assert_same_lists(stored / "home/models", answers["sessions"], answers["home after day 5"])


def test_naming_the_default_preset_keeps_a_stored_network(stored):
    run = dsan_tf.Run(stored / "default")
    sizes = run.manifest.settings.model.model_dump(
        include={"width", "position_width", "max_length"}
    )
    found = choose_settings("default", {"model": sizes}, None, None, run).model
    assert (found.neighbours, found.companions, found.attention_width) == (32, 0, None)


@pytest.mark.parametrize("days_ahead", [4400, 400])
def test_a_home_that_wrong_clocks_froze_recovers(stored, days_ahead):
    """Release 0.1.0 took the latest time for the present, and then found nothing new."""
    log, path = pd.read_csv(stored / "clicks.csv"), stored / "home/runs/2/night.json"
    wrong = log[(log.session % 50 == 0) & (log.day < 4)].assign(
        session=lambda rows: -2 - rows.session
    )
    wrong["time"] += days_ahead * 86_400_000
    record = json.loads(path.read_text())
    record["log"]["until"] = record["traffic"]["span"]["until"] = int(wrong.time.max())
    path.write_text(json.dumps(record))

    with mock.patch("dsan_tf.nightly.candidate.Candidate.train", autospec=True) as train:
        train.side_effect = KeyboardInterrupt
        with pytest.raises(KeyboardInterrupt):
            dsan_tf.run_nightly(pd.concat([log, wrong]).drop(columns="day"), stored / "home")
    candidate = train.call_args.args[0]
    assert candidate.previous is None and candidate.new.all()
    assert sorted(candidate.history.times) == sorted(log.time[log.day != 4])
