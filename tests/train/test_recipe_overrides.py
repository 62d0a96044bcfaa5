"""Recipe files leave out their defaults, and every key can still be overridden with the released result."""

import dataclasses
import json
import shutil

import pytest
import yaml
from released.probes import RECIPES, flatten, plain, stored

import megafp4 as mf
from megafp4.machine.shipped import config_dir
from megafp4.recipe import recipe_from_dict
from megafp4.recipe.recipe import OPERANDS
from megafp4.train.command.loading import load_config
from megafp4.train.config.naming import run_directory

# Valid together, and each differs from every released file's value in at least one of the two specs.
OPTIONS = {
    "name": "changed",
    "include": ["mlp"],
    "exclude": ["layers.0"],
    "exclude_first": 1,
    "exclude_last": 2,
    "exclude_last_fraction": 0.5,
    "high_precision_forward_from": 7,
    "high_precision_from": 9,
    "invariant": False,
}
CHANGES = {
    "rotated": (
        {"backward_from": "original"},
        mf.QuantSpec("4over6", "mae", True, (16, 16), "unbiased", True, "none", 448),
    ),
    "plain": ({"backward_from": "forward"}, mf.QuantSpec(tensor_scale="row", scale_ceiling=256)),
}


def released_file(name):
    """The recipe's file in the release, which stated every key, with keys such as "weight.block"."""
    (settings,) = (settings for command, settings in stored("settings").items() if command.endswith(f"recipe={name}"))
    return {key.removeprefix("recipe."): value for key, value in settings.items() if key.startswith("recipe.")}


def nested(options):
    result = {}
    for key, value in options.items():
        operand, _, option = key.rpartition(".")
        (result.setdefault(operand, {}) if operand else result)[option] = value
    return result


def overrides(options, prefix):
    return [f"{prefix}{key}={json.dumps(value)}" for key, value in options.items()]


def assert_gives(name, edits, expected):
    settings = load_config([f"recipe={name}", *edits]).recipe
    assert settings == expected  # to the last key, since the default folder's name is a digest of them
    assert recipe_from_dict(settings) == mf.load_recipe(name, edits) == recipe_from_dict(expected)


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize(("prefix", "change"), [("recipe.", "rotated"), ("recipe.", "plain"), ("++recipe.", "rotated")])
def test_every_key_of_a_released_file_can_be_overridden(name, prefix, change):
    options, spec = CHANGES[change]
    values = flatten(OPTIONS | options | dict.fromkeys(OPERANDS, plain(spec)))
    changed = {key: values.get(key) for key in released_file(name)}  # an operand that is null stays so
    assert_gives(name, overrides(changed, prefix), nested(changed))


@pytest.mark.parametrize("name", RECIPES)
def test_one_override_leaves_the_other_keys_as_released(name):
    released = nested(released_file(name))
    added = {"high_precision_from": 9, "exclude": ["mlp"]}  # Hydra's + takes a null or a list
    edits = ["recipe.gradient=null", *overrides(added, "+recipe.")]
    assert_gives(name, edits, released | added | {"gradient": None})


def test_an_operand_in_high_precision_needs_a_plus_to_get_a_spec():
    expected = nested(released_file("qat")) | {"gradient": {"rounding": "unbiased"}}
    assert_gives("qat", ["+recipe.gradient.rounding=unbiased"], expected)
    with pytest.raises(ValueError, match=r"unknown setting recipe\.gradient\.rounding"):
        load_config(["recipe=qat", "recipe.gradient.rounding=unbiased"])


def test_a_users_recipe_that_extends_a_shipped_one_keeps_its_settings_and_its_folder(tmp_path):
    (tmp_path / "recipe").mkdir()
    (tmp_path / "recipe/tiles.yaml").write_text("defaults: [4over6, _self_]\nname: tiles\nweight: {block: [16, 16]}")
    config = load_config([f"hydra.searchpath=[file://{tmp_path}]", "recipe=tiles", "recipe.exclude_first=1"])
    changed = {"name": "tiles", "weight.block": [16, 16], "exclude_first": 1}
    assert config.recipe == nested(released_file("4over6") | changed)
    assert run_directory(config).name == "tiny_moe-tiles-a4f7aaaa"  # as the release named it


@pytest.mark.parametrize("prefix", ["", "+", "++"])
def test_a_copy_of_a_shipped_file_takes_overrides_of_the_keys_that_it_leaves_out(tmp_path, prefix):
    (tmp_path / "recipe").mkdir()
    shutil.copy(config_dir() / "recipe/nvidia.yaml", tmp_path / "recipe/mine.yaml")
    edits = [f"{prefix}recipe.exclude_first=1", f"{prefix}recipe.input.error=mae"]
    config = load_config([f"hydra.searchpath=[file://{tmp_path}]", "recipe=mine", *edits])
    assert recipe_from_dict(config.recipe) == mf.load_recipe("nvidia", edits)


@pytest.mark.parametrize("path", sorted((config_dir() / "recipe").glob("*.yaml")), ids=lambda path: path.stem)
def test_shipped_files_state_no_default(path):
    specs = dict.fromkeys(OPERANDS, dataclasses.asdict(mf.QuantSpec()))
    defaults = flatten(plain(mf.Recipe())) | flatten(plain(specs))
    assert [key for key, value in flatten(yaml.safe_load(path.read_bytes())).items() if defaults[key] == value] == []
