"""Selecting statistics with TransformerEngine's YAML."""

import warnings

import pytest
import torch

import megafp4 as mf

NAMES = ("layers.0.linear_qkv", "layers.0.linear_fc2", "layers.1.linear_qkv", "layers.1.linear_fc1")
SIMPLE = "tensors: [weight], stats: [mse]"


def section(options=SIMPLE, layers="layer_types: [fc2]", name="main", enabled=True):
    return (
        f"{name}:\n  enabled: {enabled}\n  layers: {{{layers}}}\n"
        f"  transformer_engine:\n    LogNvfp4TensorStats: {{enabled: True, {options}}}\n"
    )


@pytest.fixture
def load(tmp_path):
    def load(text, encoding="utf-8"):
        (tmp_path / "stats.yaml").write_text(text, encoding=encoding)
        return mf.stats.Collector.from_yaml(tmp_path / "stats.yaml")

    return load


def logged(collector, steps=1, recipe="nvidia"):
    """The steps on which each key has a value."""
    model, found = torch.nn.Sequential(*(mf.nn.Linear(16, 16, recipe=recipe, name=name) for name in NAMES)), {}
    with collector:
        for step in range(steps):
            with mf.step(step):
                model(torch.randn(4, 16)).sum().backward()
            for key in collector.reduce() if collector.due(step) else ():
                found.setdefault(key.removeprefix("stats/"), []).append(step)
    return found


def test_each_tensor_has_its_own_statistics_and_steps(load):
    entries = (
        "{tensor: activation, stats: [underflows%, amax]}",
        "{tensor: gradient, freq: 2, start_step: 3, end_step: 8}",
        "{tensor: weight, freq: 1, start_end_list: [[9, 9], [1, 2]]}",
    )
    collector = load(section(f"stats: [mse], freq: 5, tensors_struct: [{', '.join(entries)}]"))
    assert logged(collector, 12) == {
        "layers.0.linear_fc2/activation/underflows%": [0, 5, 10],
        "layers.0.linear_fc2/activation/amax": [0, 5, 10],
        "layers.0.linear_fc2/gradient/mse": [4, 6, 8],
        "layers.0.linear_fc2/weight/mse": [1, 2, 9],
    }
    assert [step for step in range(12) if not collector.due(step)] == [3, 7, 11]


@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        ("layer_types: [layernorm_linear]", [0, 2]),
        ("layer_types: [fc1, fc2]", [1, 3]),
        (r"layer_name_regex_pattern: 'layers\.1\..*'", [2, 3]),
        ("layer_name_regex_pattern: '0.*qkv', layer_types: [fc1]", [0, 3]),
    ],
)
def test_layers_by_type_and_by_pattern(load, layers, expected):
    assert logged(load(section(layers=layers))).keys() == {f"{NAMES[index]}/weight/mse" for index in expected}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_sections_add_up_unless_disabled(load, encoding):
    text = section() + section("tensors: [weight], stats: [amax], freq: 2", name="more")
    text += section("tensors: [nonsense]", name="unused", enabled=False)
    text += section(name="paused", layers="layer_types: [fc1]").replace("{enabled: True", "{enabled: False")
    expected = {"layers.0.linear_fc2/weight/mse": [0, 1], "layers.0.linear_fc2/weight/amax": [0]}
    assert logged(load(text, encoding), 2) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (section("tensors: [weight], stats: [min]"), "unknown statistic 'min'; the statistics are underflows%, mse, "),
        (section("tensors: [wgrad], stats: [mse]"), "unknown tensor 'wgrad'; the tensors are activation, weight, "),
        (section("tensors: [weight]"), "stats must be a list"),
        (section("stats: [mse]"), "needs either tensors or tensors_struct"),
        (section(f"{SIMPLE}, frequency: 2"), r"unknown key main\..*\.frequency"),
        (section(f"{SIMPLE}, freq: 0"), "freq must be an integer of at least 1"),
        (section(f"{SIMPLE}, start_step: 5, end_step: 4"), "the end step must be an integer of at least 5"),
        (section(f"{SIMPLE}, start_end_list: [1, 2]"), r"must hold \[start, end\] pairs"),
        (section(f"{SIMPLE}, start_end_list: [[1, 2]], end_step: 4"), "cannot be combined"),
        (section(layers=""), "needs layer_types or layer_name_regex_pattern"),
        (section(layers="layer_name_regex_pattern: '('"), "is no regular expression"),
        (section(enabled="maybe"), "enabled must be True or False"),
        (section() * 2, "line 6 repeats the key main"),
        ("main: [", "not valid YAML"),
        ("", "the file must be a mapping"),
    ],
)
def test_a_bad_file_is_refused(load, text, message):
    with pytest.raises(ValueError, match=rf"stats\.yaml: .*{message}"):
        load(text)


def test_a_missing_file_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"absent\.yaml: cannot read it"):
        mf.stats.Collector.from_yaml(tmp_path / "absent.yaml")


def test_other_features_are_not_dropped_silently(load):
    with pytest.warns(UserWarning) as caught:
        assert not load(section().replace("Nvfp4", "Fp8")).due(0)
    assert "LogFp8TensorStats is ignored" in str(caught[0].message)
    assert "enables no LogNvfp4TensorStats" in str(caught[1].message)


@pytest.mark.parametrize(
    ("layers", "recipe", "message"),
    [
        ("layer_types: [fc2]", "none", "layers.0.linear_fc2 is selected for statistics, but is not in NVFP4"),
        ("layer_types: [fc2, fc3]", "nvidia", "no layer matches 'fc3'; layers have names like layers.0.linear_fc2"),
        ("layer_name_regex_pattern: decoder", "nvidia", "no layer matches 'decoder'"),
    ],
)
def test_a_selection_that_gives_nothing_warns_once(load, layers, recipe, message):
    collector = load(section("tensors: [activation, weight, gradient], stats: [mse]", layers))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        logged(collector, 3, recipe)
    assert [message in str(warning.message) for warning in caught] == [True]
