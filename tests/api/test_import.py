"""What importing and using megafp4 needs of the process around it, and what it does to it."""

import re

import pytest
from other_versions import ROOT, python

WITHOUT_NAMES = """
import contextlib, pkgutil, sys, torch
for path in sys.argv[1:]:
    owner, _, name = path.rpartition(".")
    with contextlib.suppress(AttributeError, ImportError, TypeError):
        delattr(pkgutil.resolve_name(owner), name)
import megafp4 as mf
from megafp4 import *
try:
    mf.nn.Linear(16, 16, recipe="fast")
except RuntimeError as error:
    print(error)
"""
# PyTorch's own public functions need these.
NEEDED_BY_PYTORCH = {"torch._C", "torch._ops", "torch._subclasses", "torch._dynamo", "torch.utils._pytree"}


def test_it_imports_without_the_private_names_that_it_uses():
    source = "\n".join(path.read_text() for path in (ROOT / "megafp4").rglob("*.py") if "emulated" not in path.name)
    names = {name.replace(":", ".") for name in re.findall(r"\btorch(?:\.\w+)*[.:]_[a-zA-Z]\w*", source)}
    for module, imported in re.findall(r"from (torch[\w.]*) import (.+)", source):
        names |= {f"{module}.{name}" for name in re.findall(r"\b_\w+", imported)}
    names = {*names, "torch._disable_dynamo"} - NEEDED_BY_PYTORCH
    assert len(names) > 10
    assert "megafp4 needs torch.utils._python_dispatch" in python("-c", WITHOUT_NAMES, *names)


PATCHES = """
import sys, torch
import megatron.core.models.gpt, megatron.core.dist_checkpointing
from megatron.core.transformer import MLATransformerConfig
from torch.nn.modules import module
from torch.optim.optimizer import _global_optimizer_post_hooks

def state():
    watched = "megatron.", "torch.nn", "torch.optim"
    modules = [each for name, each in list(sys.modules.items()) if name.startswith(watched)]
    owners = [*modules, torch.Tensor, torch.nn.Module]
    return {(each.__name__, name): value for each in owners for name, value in vars(each).items()}

before = state()
import megafp4.conversion, megafp4.megatron
config = MLATransformerConfig(num_layers=2, hidden_size=32, num_attention_heads=2, add_bias_linear=False)
config.pipeline_model_parallel_size, megatron.core.parallel_state._MPU_PIPELINE_MODEL_PARALLEL_RANK = 1, 0
megafp4.megatron.gpt_block_spec(config)
megatron.core.parallel_state._MPU_PIPELINE_MODEL_PARALLEL_RANK = None
after = state()
print([key for key, value in before.items() if after[key] is not value])
print(len(module._global_module_registration_hooks), len(_global_optimizer_post_hooks))
"""


@pytest.mark.slow
def test_importing_it_and_making_a_spec_patches_nothing():
    assert python("-c", PATCHES).splitlines()[-2:] == ["[]", "0 0"]


def test_help_needs_no_pytorch():
    code = "import sys; sys.modules['torch'], sys.argv[0] = None, 'megafp4'; from megafp4.commands import main"
    assert "hidden_size" in python("-c", f"{code}; main(['train', '--help'])")


def test_importing_it_registers_the_ops_that_a_saved_program_calls():
    assert "linear_forward" in python("-c", "import megafp4, torch; print(torch.ops.megafp4.linear_forward)")
