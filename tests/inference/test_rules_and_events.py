"""Events, goals and rules reach the model from every client and command."""

import json

import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

from dsan_tf import Client, DsanError, Recommender, Server
from dsan_tf.cli.main import app
from dsan_tf.client.endpoint import Endpoint
from tests.exporting.store import BRANDS, describe, inputs, plain_pass
from tests.stored.conftest import stored  # noqa: F401

RULES = ["--where=brand=A|B", "--where", "brand=x, y", "--where=price<8", "--max-per=category=2"]
AS_ARGUMENTS = {
    "where": {"brand": ["A|B", "x, y"], "price": (None, 7.9)},
    "max_per": {"category": 2},
}


def dsan(*arguments):
    command = [*map(str, arguments), "--json"]
    return json.loads(CliRunner().invoke(app, command, catch_exceptions=False).stdout)


@pytest.fixture(scope="module")
def server(store):
    with Server(store.folder.parent, port=0, rest_api_port=0) as server:
        yield server


@pytest.fixture(params=["in process", "grpc_url", "rest_url"])
def model(request, store, server):
    if request.param == "in process":
        yield store
    else:
        with Client(getattr(server, request.param)) as client:
            yield client


@pytest.fixture(scope="module")
def ids(store_run):
    return store_run.vocabulary.ids


def test_rules_are_a_plain_pass_over_the_whole_ranking(model, store, ids):
    rules = {"where": {"brand": BRANDS[2:], "price": (0, 8)}, "max_per": {"brand": 9}}
    where = [("brand", "=", BRANDS[2:]), ("price", ">=", [0]), ("price", "<=", [8])]
    sessions = [ids[:2], ["NEW"]]
    for session, found in zip(sessions, model.recommend_many(sessions, 500, **rules), strict=True):
        ranking = store.recommend(session, 10_000).items
        assert found.items == plain_pass(ranking, describe(ids), where, [("brand", 9)])
        assert len(found.items) > 40 and found.version == 1
        named = [item for item in ranking if item in ids[::2]]
        ranked = plain_pass(named, describe(ids), where, [("brand", 9)])
        assert model.rank(session, ids[::2], **rules).items == ranked
        assert model.rank(session, ids[::2], 23, **rules).items == ranked[:23]
    assert model.rank(ids[:2], [], **rules).items == []


def test_each_session_gets_its_own_events_and_ages(model, store, ids):
    session = ",".join(ids[:2])
    rows = [{"event": "undo,add%2C to cart"}, {}, {"seconds_ago": "4000,"}]
    expected = store.call(
        "recommend", **inputs(*(r | {"session": session, "goal": "purchase"} for r in rows))
    )
    found = model.recommend_many(
        [ids[:2]] * 3,
        events=[["undo", "add, to cart"], None, None],
        seconds_ago=[None, None, [4000, None]],
        goal="purchase",
    )
    assert [one.scores for one in found] == [pytest.approx(s, abs=1e-4) for s in expected["scores"]]
    assert found[0].scores != pytest.approx(found[1].scores, abs=1e-3)
    ranked = model.rank(ids[:2], found[0].items, events=["undo", "add, to cart"], goal="purchase")
    assert ranked.scores == pytest.approx(found[0].scores, abs=1e-4)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"where": {"colour": "red"}}, "columns are: brand.*where 'colour=red'"),
        ({"where": {"brand": (1, 2)}}, "Those of numbers are: price"),
        ({"max_per": {"colour": 2}}, "max_per names a column.*'colour=2'"),
        ({"events": ["wish"]}, "This model has: view, .*product_view.*events 'wish'"),
    ],
)
def test_what_the_model_lacks_is_named_beside_what_it_has(model, ids, arguments, cause):
    with pytest.raises(DsanError, match=cause):
        model.recommend(ids[:1], **arguments)


def test_a_model_that_saw_no_purchase_refuses_that_goal(odd):
    with pytest.raises(DsanError, match=r"which are: click.*'purchase'"):
        odd.recommend(["a"], goal="purchase")
    assert odd.recommend(["a"], goal="click") == odd.recommend(["a"])


def test_stray_spaces_around_ids_do_not_count(model, ids):
    spaced = [f" {item}" for item in ids]
    found = model.rank(spaced[:2], spaced, exclude=spaced[2:9], exclude_seen=True)
    assert found.known == 2 and found.items == model.rank(ids[:2], ids[9:]).items


def test_a_long_list_comes_from_one_version(store, ids):
    class Swapping(Endpoint):
        """Its second reply and all later ones are from version 2."""

        def _caller(self):
            versions = iter([1])
            return lambda name, row: store.call(name, **row) | {"version": [next(versions, 2)]}

    found = Swapping().recommend(ids[:1], 50)
    assert (found.version, found.items) == (2, store.recommend(ids[:1], 50).items)


def test_the_recommend_command(server, store, ids):
    given = ["--events=undo,cart", "--seconds-ago=4000,1", "--goal=purchase", *RULES]
    expected = store.recommend(
        ids[:2], events=["undo", "cart"], seconds_ago=[4000, 1], goal="purchase", **AS_ARGUMENTS
    )
    found = dsan("recommend", server.rest_url, *ids[:2], *given)
    assert (found["items"], found["version"]) == (expected.items, 1) and 0 < len(
        expected.items
    ) < 20
    assert found["scores"] == pytest.approx(expected.scores, abs=1e-4)


def test_predict_and_similar(store, ids, tmp_path, monkeypatch):
    monkeypatch.setattr("dsan_tf.inference.recommender.Servable", lambda *_, **__: store._model)
    a, b, c = ids[:3]
    (tmp_path / "log.csv").write_text(
        "session_id,item_id,event_type,timestamp\n"
        f"s,{a},product_view,1700000000\ns,{b},add_to_cart,1700000900\n"
        f"s,{c},impression,1700000901\ns,{b},remove_from_cart,1700000930\n"
    )
    options = ["--out", tmp_path / "out.parquet", "--overwrite", "--goal=purchase", *RULES]
    dsan("predict", store.folder.parent, tmp_path / "log.csv", *options)
    (row,) = pq.read_table(tmp_path / "out.parquet").to_pylist()
    events = {"events": ["product_view", "cart", "undo"], "seconds_ago": [930, 30, 0]}
    expected = store.recommend([a, b, b], goal="purchase", **events, **AS_ARGUMENTS)
    assert (row["items"], row["version"]) == (expected.items, 1)
    assert row["scores"] == pytest.approx(expected.scores, abs=1e-4)

    dsan("similar", store.folder.parent, *options)
    rows = {row["source"]: row for row in pq.read_table(tmp_path / "out.parquet").to_pylist()}
    expected = store.recommend([a], exclude_seen=True, goal="purchase", **AS_ARGUMENTS)
    assert rows[a]["scores"] == pytest.approx(expected.scores, abs=1e-4)
    assert len(rows) > store.manifest.servable  # an item that is out of stock has a page too

    for command in (["predict", tmp_path / "log.csv"], ["similar"]):
        for option, cause in [("--version=9", "no version 9"), ("--label=x", "no label 'x'")]:
            with pytest.raises(DsanError, match=cause):
                dsan(command[0], store.folder.parent, *command[1:], *options, option)


def test_an_export_of_format_1_is_served_and_refuses_only_rules(stored):  # noqa: F811
    def check(model):
        plain = model.recommend(["i1", "i2"], 30)
        assert (plain.known, plain.version, len(plain.items)) == (2, 1, 30)
        assert model.recommend(["i1", "i2"], 30, events=["view", "cart"]) == plain
        assert model.rank(["i1"], ["i2", " i3"], seconds_ago=[4]).items == ["i2"]
        with pytest.raises(DsanError, match="Export again"):
            model.recommend(["i1"], where={"brand": "Acme"})

    check(Recommender(stored / "default-models"))
    with Server(stored / "default-models", port=0, rest_api_port=0) as server:
        for url in (server.grpc_url, server.rest_url):
            with Client(url) as client:
                check(client)
