"""What a release stored still opens whole, and what it offered can still be called."""

import json
import pickle
import pkgutil
from pathlib import Path

import numpy as np
import pytest
from stored_models import MODELS, checkpointer, leaves_of, outputs_of, parameters_of

import jaxcau
from jaxcau import interop, nn

RELEASES = sorted(Path(__file__).parent.glob("format_*"))


def recorded(release, what):
    return json.loads((release / f"{what}.json").read_text())


STORED = [
    pytest.param(release, name, id=f"{release.name}-{name}")
    for release in RELEASES
    for name in recorded(release, "leaves")
]


def assert_is_as_recorded(release, name, model):
    assert leaves_of(model) == recorded(release, "leaves")[name]
    pairs = zip(outputs_of(name, model), recorded(release, "outputs")[name], strict=True)
    for actual, expected in pairs:
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


def test_every_ready_layer_and_wrapper_has_a_model():
    wrappers = [name for name in interop.__all__ if name[0].isupper()]
    assert [release.name for release in RELEASES] == ["format_1", "format_2"]
    assert {*nn.__all__, *wrappers} <= set(MODELS)


@pytest.mark.parametrize(("release", "name"), STORED)
def test_a_pickle_opens(release, name):
    model = pickle.loads((release / "pickles" / f"{name}.pickle").read_bytes())
    assert_is_as_recorded(release, name, model)


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
@pytest.mark.slow
def test_a_checkpoint_restores_into_new_models(release):
    new = {name: MODELS[name][0]() for name in recorded(release, "leaves")}
    with checkpointer() as loader:
        restored = loader.restore(release / "checkpoint", new)
    for name in new:
        assert_is_as_recorded(release, name, restored[name])


@pytest.mark.parametrize("release", RELEASES[1:], ids=lambda release: release.name)
def test_pickled_public_names_are_todays(release):
    objects = pickle.loads((release / "names.pickle").read_bytes())
    assert "jaxcau.extend:Way" in objects
    assert objects == {name: pkgutil.resolve_name(name) for name in objects}


def accepts_every_old_call(old, new):
    def by_position(parameters):
        return [p for p in parameters if "POSITIONAL" in p[1]]

    was_required = [p[:2] for p in old if p[2] is None]
    new = [[*p[:2], None] if p[:2] in was_required else p for p in new]  # It may gain a default.
    keeps_order = by_position(new)[: len(by_position(old))] == by_position(old)
    added = [p for p in new if p not in old]
    are_optional = all(default is not None or "VAR" in kind for _, kind, default in added)
    return keeps_order and all(p in new for p in old) and are_optional


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_signatures_only_gain_optional_arguments(release):
    broken = [
        name
        for name, old in recorded(release, "signatures").items()
        if not accepts_every_old_call(old or [], parameters_of(name) or [])
    ]
    assert broken == []


@pytest.mark.parametrize(
    "new",
    [
        [],
        [["x", "POSITIONAL_OR_KEYWORD", "1"]],
        [["x", "KEYWORD_ONLY", "0"]],
        [["y", "POSITIONAL_OR_KEYWORD", "0"], ["x", "POSITIONAL_OR_KEYWORD", "0"]],
        [["x", "POSITIONAL_OR_KEYWORD", "0"], ["y", "KEYWORD_ONLY", None]],
    ],
)
def test_a_break_is_noticed(new):
    assert not accepts_every_old_call([["x", "POSITIONAL_OR_KEYWORD", "0"]], new)


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("fields", "state"),
        ("keys", "example_key"),
        ("layer", "Layer"),
        ("pooling", "batch_mean"),
        ("trees", "split"),
        ("whole_batches", "whole_batch"),
    ],
)
def test_a_pickled_public_name_is_found_where_it_has_moved(module, name):
    assert pickle.loads(f"cjaxcau.{module}\n{name}\n.".encode()) is getattr(jaxcau, name)
