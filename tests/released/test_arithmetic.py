"""Released specs keep their bytes, and layers their results, noise included. So do pickled specs and tensors."""

import ast
import dataclasses

import pytest
import torch
from cases import assert_near, assert_same_bytes
from released.probes import FIXTURES, RECIPES, exact, layer_results, quantized_digests, stored

import megafp4 as mf


def load(name):
    return torch.load(FIXTURES / f"{name}.pt", weights_only=False)


def assert_all_near(found, expected, tolerance=1e-5):
    for key, tensor in expected.items():
        try:
            assert_near(found[key], tensor, tolerance)
        except AssertionError as error:
            raise AssertionError(f"{key}: {error}") from None


def test_specs_keep_their_bytes(device):
    for case, expected in stored("quantized").items():
        dtype, options = ast.literal_eval(case)
        assert quantized_digests(mf.QuantSpec(**options), dtype, device) == expected, case


@pytest.mark.parametrize("recipe", RECIPES)
def test_layers_keep_their_results_and_their_noise(recipe):
    assert_all_near(layer_results(recipe, "cpu"), load("results")[recipe])


def test_pickled_specs_keep_their_bytes():
    """Unpickling skips `__post_init__`, and a released spec brings the `code` that it had then."""
    specs = load("values")["specs"]
    for case, expected in stored("quantized").items():
        dtype, options = ast.literal_eval(case)
        spec, fresh = specs[case], mf.QuantSpec(**options)
        assert (spec, hash(spec), spec.code) == (fresh, hash(fresh), fresh.code), case
        assert quantized_digests(spec, dtype, "cpu") == expected, case


@pytest.mark.parametrize("name", RECIPES)
def test_a_pickled_recipe_computes_the_same(name):
    recipe = load("values")["recipes"][name]
    assert recipe == dataclasses.replace(recipe) == mf.load_recipe(name)
    assert_all_near(layer_results(recipe, "cpu"), load("results")[name])


def test_a_pickled_tensor_decodes_the_same():
    tensor, fresh = load("values")["tensor"], mf.quantize(exact("x", 5, 24))
    assert_same_bytes(tensor, fresh)
    assert torch.equal(tensor.dequantize(), fresh.dequantize())
