"""No setting is ignored: each changes what `model.fit` is given, or what a model computes."""

from unittest import mock

import keras
import numpy as np
import pytest

import dsan_tf
from dsan_tf import Architecture, DsanError, Settings
from dsan_tf.data.prepared import write_prepared
from dsan_tf.data.sessions import Sessions
from dsan_tf.runs.run import Trial
from dsan_tf.runs.settings import load_settings
from dsan_tf.training import pipeline
from dsan_tf.training.calibration import Calibration, Outcome

TINY = {"width": 8, "position_width": 4, "max_length": 4}
TRAINING = {
    "seed": 1, "epochs": 3, "batch_size": 8, "negatives": 5, "learning_rate": 0.1,
    "row_learning_rate": None, "amsgrad": True, "linear_decay": False, "short_prefixes": False,
    "sparsity_penalty": 0, "clustering_rounds": 0, "update_epochs": 1,
    "update_rate": 0.1, "revision": 0, "mixed_precision": True, "recency": 0.2,
    "zero_attention": 0.5,
}  # fmt: skip
NETWORK = {
    "width": 9, "position_width": 5, "max_length": 2, "scale": 5, "alpha": 1, "min_alpha": 1,
    "query": "last_click", "positions_from_end": False, "unit_inputs": False, "input_norm": 1,
    "initial_stddev": 1, "dropout": 0.5, "input_dropout": 0.5, "position_bias": False,
    "agreement": False, "repeat_term": False, "direct_path": False, "neighbours": 1,
    "events": False, "shortlist": 3, "attention_width": 3, "companions": 1,
}  # fmt: skip


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    rng, vocabulary = np.random.default_rng(0), dsan_tf.Vocabulary(tuple("abcdefghijkl"))
    train, validation = (Sessions.from_lists(rng.integers(12, size=(n, 4))) for n in (40, 9))
    folder = tmp_path_factory.mktemp("settings") / "data"
    return write_prepared(folder, vocabulary, train, validation, min_prefix=2)


def test_every_setting_is_tried_here():
    """But for two, which test_calibration.py and test_catalog.py try."""
    assert {*TRAINING, "model", "calibrate"} == Settings.model_fields.keys()
    assert {*NETWORK, "catalog"} == Architecture.model_fields.keys()


def given_to_fit(data, workspace, **changes):
    calls = []

    def fit(self, examples, epochs, name, validate, checkpoint=None):
        model, step = self.model, self.model.sampled_step
        optimizer = {k: v for k, v in model.optimizer.get_config().items() if k != "name"}
        calls.append([examples.examples, examples.steps, epochs, optimizer, model.compute_dtype])
        calls.append(
            [
                step.sampler.count,
                step.loss.sparsity_penalty,
                step.loss.zero_attention,
                model.tower.ids.numpy().sum(),
            ]
        )
        for _ in epochs if checkpoint else ():
            checkpoint.history.append({})
            checkpoint.save("latest")
        return []

    with (
        mock.patch.object(pipeline.TrainingPipeline, "_fit", fit),
        mock.patch.object(Calibration, "fit_terms", lambda self: {}),
        mock.patch.object(Calibration, "finish", lambda self: Outcome({}, "")),
    ):
        settings = load_settings(config={"model": TINY, "epochs": 2} | changes)
        training = pipeline.TrainingPipeline(data, settings, workspace)
        training.fit()
        training.update("validation")
    return calls


@pytest.fixture(scope="module")
def usual(data, tmp_path_factory):
    calls = given_to_fit(data, tmp_path_factory.mktemp("usual"))
    assert calls == given_to_fit(data, tmp_path_factory.mktemp("again"))
    return calls


@pytest.mark.parametrize("name", TRAINING)
def test_a_training_setting_has_an_effect(name, data, usual, tmp_path):
    assert given_to_fit(data, tmp_path, **{name: TRAINING[name]}) != usual


def computed(data, **changes):
    keras.utils.set_random_seed(0)
    model = dsan_tf.DSAN(12, **TINY | changes)
    model.adapt(data)
    for weight in model.trainable_weights:  # none stays neutral, whichever others there are
        weight.assign(weight + 0.3 * np.cos(np.arange(np.prod(weight.shape))).reshape(weight.shape))
    events = {"item": np.int32([[1, 2, 1, 5]]), "event": np.int32([[1, 2, 1, 1]])}
    encoding, scores = model.encode(events), model(events)
    listed = model.shortlist(encoding, scores, model.tower).items
    return np.concatenate([scores[0], model(events, training=True)[0], [listed.shape[1]]])


@pytest.fixture(scope="module")
def plain(data):
    np.testing.assert_array_equal(found := computed(data), computed(data))
    return found


@pytest.mark.parametrize("name", NETWORK)
def test_a_network_setting_has_an_effect(name, data, plain):
    assert np.abs(computed(data, **{name: NETWORK[name]}) - plain).max() > 1e-3


@pytest.mark.parametrize(
    ("fixed", "examples", "expected"), [(None, 1000, [2, 4, 8]), (None, 10**7, [2]), (5, 1000, [5])]
)
def test_epochs_double_while_that_pays_and_is_cheap(fixed, examples, expected):
    trials = []
    for epochs in pipeline.epochs_to_try(Settings(epochs=fixed), examples, trials):
        validation = {"hr@20": 0.5 - abs(epochs - 4) / 100, "mrr@20": 0.2}
        trials.append(Trial(epochs=epochs, history=[], validation=validation))
    assert [trial.epochs for trial in trials] == expected


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("epoch: 3", "Unknown setting 'epoch'"),
        ("model: {alpha: 8}", "'model.alpha' cannot be 8"),
        ("model: [", "not valid YAML"),
        ("- 3", "setting: value"),
    ],
)
def test_a_bad_settings_file_is_named(text, named, tmp_path):
    (tmp_path / "settings.yaml").write_text(text)
    with pytest.raises(DsanError, match=named):
        load_settings("default", tmp_path / "settings.yaml")
