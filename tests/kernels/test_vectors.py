"""The bytes of TransformerEngine's reference quantizer."""

import json
import os
from pathlib import Path

import pytest
import torch
from cases import code_values

import megafp4 as mf


@pytest.mark.skipif("MEGAFP4_VECTORS" not in os.environ, reason="MEGAFP4_VECTORS names no folder of test vectors")
def test_every_vector(device):
    safetensors = pytest.importorskip("safetensors")
    with safetensors.safe_open(Path(os.environ["MEGAFP4_VECTORS"], "quantize.safetensors"), "pt") as vectors:
        cases = json.loads(vectors.metadata()["cases"])
        assert cases
        for index, case in enumerate(cases):
            x = vectors.get_tensor(f"input/{case['input']}").to(device)
            q = mf.quantize(x, mf.QuantSpec(**case["spec"]), transpose=case["transpose"]).to("cpu")
            # Compared as values, since that quantizer drops the sign of -0.
            assert torch.equal(code_values(q.codes), code_values(vectors.get_tensor(f"{index}/codes"))), case
            assert torch.equal(q.scales.view(torch.uint8), vectors.get_tensor(f"{index}/scales").view(torch.uint8)), (
                case
            )
            assert torch.equal(q.tensor_scale, vectors.get_tensor(f"{index}/tensor_scale")), case
