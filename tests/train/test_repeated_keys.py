"""YAML parsers keep the last of two equal keys. Every file of a user's is refused instead, by key and by file."""

import subprocess
import sys

import pytest

import megafp4 as mf
from megafp4.train.command.loading import load_config

RECIPES = {
    "exclude": "exclude: [mlp]\nweight: {}\nexclude: [attention]\n",
    "scale_rule": "weight:\n  scale_rule: search\n  'scale_rule': max\n",
}


@pytest.mark.parametrize("key", RECIPES)
def test_in_a_recipe_file(tmp_path, key):
    (tmp_path / "recipe").mkdir()
    (path := tmp_path / "recipe/mine.yaml").write_text(RECIPES[key])
    with pytest.raises(ValueError, match=rf"mine\.yaml.*line 3 repeats the key {key}"):
        mf.load_recipe(path)
    with pytest.raises(ValueError, match=rf"mine\.yaml.*line 3 repeats the key {key}"):
        load_config([f"hydra.searchpath=[file://{tmp_path}]", "recipe=mine"])


def test_in_an_override_of_load_recipe():
    with pytest.raises(ValueError, match=r"override 'weight=.*repeats the key error"):
        mf.load_recipe("search", ["weight={error: mae, error: mse}"])


def test_in_a_runs_config(tmp_path):
    (tmp_path / "config.yaml").write_text("model: {name: tiny_moe}\ntrain:\n  steps: 1\n  steps: 2\n")
    with pytest.raises(ValueError, match=r"config\.yaml is damaged.*line 4 repeats the key steps"):
        load_config([f"run.dir={tmp_path}"])


def test_a_key_may_replace_one_that_an_anchor_brought_in(tmp_path):
    text = "input: &a {scale_rule: search}\ngradient: &b {error: mae}\nweight: {<<: *a, <<: *b, scale_rule: 4over6}"
    (path := tmp_path / "mine.yaml").write_text(text)
    assert mf.load_recipe(path).weight == mf.QuantSpec("4over6", "mae")


def test_recipes_load_with_only_pytorch_and_pyyaml():
    hidden = ["hydra", "omegaconf", "megatron", "transformers", "wandb", "numpy"]
    code = f"import sys; sys.modules.update(dict.fromkeys({hidden})); import megafp4; megafp4.load_recipe('fast')"
    subprocess.run([sys.executable, "-W", "ignore", "-c", code], check=True)
