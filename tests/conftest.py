import os
from pathlib import Path

import numpy as np
import pytest

import dsan_tf
from dsan_tf.data.simulate import simulate_shop
from dsan_tf.data.vocabulary import Vocabulary


@pytest.fixture(scope="session")
def shop():
    return simulate_shop(sessions=4000)


@pytest.fixture(scope="session")
def shop_log(shop, tmp_path_factory):
    path = tmp_path_factory.mktemp("log") / "clicks.csv"
    shop.write_log(path)
    return path


@pytest.fixture(scope="session")
def shop_data(shop_log, tmp_path_factory):
    """A PreparedData."""
    return dsan_tf.prepare(shop_log, tmp_path_factory.mktemp("shop") / "data")


@pytest.fixture(scope="session")
def shop_run(shop_data, tmp_path_factory):
    """A Run with the default preset."""
    return dsan_tf.train(shop_data, tmp_path_factory.mktemp("shop") / "run", epochs=2)


@pytest.fixture(scope="session")
def shop_models(shop_run, tmp_path_factory):
    """A models folder that holds the run as version 1. Copy it before changing it."""
    return dsan_tf.export(shop_run, tmp_path_factory.mktemp("shop") / "models").folder.parent


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    """The demo at half its size: `data`, `run` and `models`, with events and a catalogue."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("dsan_tf.demonstration._SESSIONS", 5000)
        return dsan_tf.demo(tmp_path_factory.mktemp("demo") / "dsan-demo")


@pytest.fixture(scope="session")
def real_data():
    """A folder with the public data/ and logs/; docs/contributing.md says what it holds."""
    if "DSAN_TEST_DATA" not in os.environ:
        pytest.skip("set DSAN_TEST_DATA to run the tests on public data")
    return Path(os.environ["DSAN_TEST_DATA"])


@pytest.fixture(scope="session")
def odd_run(tmp_path_factory):
    """Thirty items, some with awkward ids, the last most popular; 50 clicks; random weights."""
    import keras

    from dsan_tf.model.terms import CompanionTerm, TrendTerm
    from tests.helpers import ODD_IDS

    ids = (*ODD_IDS, *"abcdefghijklmnopqrst")
    keras.utils.set_random_seed(0)
    model = dsan_tf.DSAN(len(ids), width=16, position_width=8, max_length=50)
    random = np.random.default_rng(0)
    trends, neighbours = model.term(TrendTerm).trends, model.term(CompanionTerm).table
    for weight in [*model.trainable_weights, trends]:  # or some terms would stay at zero
        weight.assign(weight.numpy() + random.normal(0, 0.2, weight.shape))
    table = np.zeros(neighbours.shape)
    table[:, 0, :3] = [random.permutation(len(ids))[:3] for _ in ids]
    table[:, 1, :3] = 0.2
    neighbours.assign(table)
    weights = (0.9, -1.2, 0.4, -0.2, 0.5, 1.0)
    model.set_calibration(dict(zip(model.calibration, weights, strict=False)))
    folder = tmp_path_factory.mktemp("odd") / "run"
    return dsan_tf.Run.save(folder, model, Vocabulary(ids), popularity=np.arange(len(ids)))


@pytest.fixture(scope="session")
def odd_models(odd_run, tmp_path_factory):
    """Exported elsewhere and moved here, so that nothing in it can depend on a path."""
    home = tmp_path_factory.mktemp("odd")
    dsan_tf.export(odd_run, home / "elsewhere", k=40)
    return (home / "elsewhere").rename(home / "models")


@pytest.fixture(scope="session")
def odd(odd_models):
    return dsan_tf.Recommender(odd_models)


@pytest.fixture(scope="session")
def server(odd_models):
    with dsan_tf.Server(odd_models, port=0, rest_api_port=0) as server:
        yield server


@pytest.fixture(scope="session")
def wire(server):
    from tests.helpers import Wire

    with Wire(server.grpc_url, server.rest_url) as wire:
        yield wire


@pytest.fixture(scope="session")
def store_run(shop_data, tmp_path_factory):
    """The shop's counts with random weights, a second stage, events, both goals and a catalogue."""
    import keras

    from dsan_tf.core.columns import GOALS
    from dsan_tf.model.reranker import Fit
    from dsan_tf.retrieval.ranker import Ranker
    from tests.exporting.store import EVENT_TYPES, make_catalog

    keras.utils.set_random_seed(0)
    model = dsan_tf.DSAN(shop_data.manifest.items, width=16, position_width=8, max_length=12)
    model.adapt(shop_data)
    model.reranker.reads_events, model.event_types = True, EVENT_TYPES
    random = np.random.default_rng(0)
    for weight in model.trainable_weights:
        weight.assign(weight.numpy() + random.normal(0, 0.1, weight.shape))
    ranker = Ranker(model)
    encoding = ranker.encode(np.int32([[0, 1, 2]]))
    inputs = model.reranker.describe(encoding, ranker.shortlist(encoding, ranker.scores(encoding)))
    shapes = [*((part.shape[-1], 8) for part in inputs), (8,), (8, 4), (4,), (4, 1)]
    weights = [random.normal(0, 0.2, shape).astype("float32") for shape in shapes]
    model.reranker.set_fit(Fit(weights, np.ones(len(GOALS))))
    folder, catalog = (
        tmp_path_factory.mktemp("store") / "run",
        make_catalog(shop_data.vocabulary.ids),
    )
    run = dsan_tf.Run.save(folder, model, shop_data.vocabulary, catalog=catalog)
    run.manifest.model_copy(update={"goals": list(GOALS)}).write(folder)
    return dsan_tf.Run(folder)


@pytest.fixture(scope="session")
def store(store_run):
    """A Recommender. Copy its folder before changing it."""
    return dsan_tf.Recommender(dsan_tf.export(store_run, store_run.folder.parent / "models").folder)
