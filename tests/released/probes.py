"""What is computed twice: by a released build for the fixtures, and by this build for the tests."""

import argparse
import dataclasses
import hashlib
import importlib
import json
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import megafp4 as mf

FIXTURES = Path(__file__).resolve().parent / "fixtures"
RECIPES = ("none", "nvidia", "4over6", "search", "qat")
FORMATS = ("compressed-tensors", "modelopt", "float")
MAINS = {"megafp4.doctor": "megafp4.doctor.command"}
SPLITS = [19, 0, 21]
# Few values, so that it is rare for one to lie within a last bit of a rounding boundary.
TINY_RUN = """model.num_layers=2 model.hidden_size=32 model.ffn_hidden_size=32 model.num_attention_heads=2
    model.num_query_groups=2 model.num_experts=3 data.path=corpus.txt data.cache_dir=cache data.sequence_length=16
    train.global_batch_size=2 train.steps=6 checkpoint.every=3 stats.every=3 stats.per_expert=true validation.batches=1
    wandb.mode=disabled"""
RUNS = {"curves": TINY_RUN, "dense_curves": "model=tiny_dense " + TINY_RUN.replace("model.num_experts=3", "")}


def stored(name: str) -> Any:
    return json.loads((FIXTURES / f"{name}.json").read_text())


def plain(value: Any) -> Any:
    """As JSON gives it back. A dataclass becomes its fields, so that it can gain some."""
    return json.loads(
        json.dumps(value, default=lambda x: dataclasses.asdict(x) if dataclasses.is_dataclass(x) else repr(x))
    )


def flatten(value: Any, key: str = "") -> dict[str, Any]:
    if not isinstance(value, dict):
        return {key.removeprefix("."): value}
    return {path: leaf for name, child in value.items() for path, leaf in flatten(child, f"{key}.{name}").items()}


def flags(module: str) -> dict[str, Any]:
    """A command's arguments, by flag or by position. Its parser exists only inside `main`."""
    with mock.patch.object(argparse.ArgumentParser, "parse_known_args", autospec=True, side_effect=SystemExit) as parse:
        try:
            importlib.import_module(MAINS.get(module, module)).main([])
        except SystemExit:
            actions = parse.call_args.args[0]._actions
    positional = [action for action in actions if not action.option_strings]
    return {
        name: plain({key: getattr(action, key) for key in ("nargs", "required", "choices")})
        | {"default": str(action.default)}
        for action in actions
        for name in action.option_strings or [f"argument {positional.index(action) + 1}"]
    }


def exact(key: str, *shape: int) -> torch.Tensor:
    """Values of mixed size, with zeros of both signs. No generator or rounding has a part in them."""
    size = torch.Size(shape).numel()
    high, low, octave = torch.tensor(list(hashlib.shake_128(key.encode()).digest(3 * size))).view(3, *shape)
    # Where the low byte is dropped, values are short enough for exact ties.
    whole = (high - 128) * 256 + low * (octave >= 64)
    return whole.float() * (octave % 31 != 0) / (2**14 << octave % 4)


def digest(*tensors: torch.Tensor) -> str:
    content = b"".join(tensor.cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes() for tensor in tensors)
    return hashlib.sha256(content).hexdigest()[:12]


def _parts(tensors: Sequence[mf.NVFP4Tensor]) -> str:
    names = ("codes", "scales", "tensor_scale")
    return " ".join(f"{name}:{digest(*(getattr(q, name) for q in tensors))}" for name in names)


def quantized_digests(spec: mf.QuantSpec, dtype: str, device: torch.device | str) -> dict[str, str]:
    # Neither size is whole blocks, and rows lie up to 2**12 apart.
    x = (exact("x", 40, 72) / (1 << torch.arange(40) % 13)[:, None]).to(device, getattr(torch, dtype))
    found = {}
    for layout, transpose in (("rows", False), ("transposed", True)):
        found[layout] = _parts([mf.quantize(x, spec, transpose, seed=2**40 + 7)])
        groups = mf.split_quantize(x, SPLITS, spec, transpose, seed=5)
        found[f"grouped {layout}"] = _parts([groups[0], groups[2]])
    return found


def fill(module: torch.nn.Module) -> torch.nn.Module:
    for name, parameter in module.named_parameters():
        parameter.data.copy_(exact(name, *parameter.shape) / 4)
    return module


def one_pass(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The output and every gradient, each as a weighted sum of its rows: small, and a flipped code still shows."""
    device = next(module.parameters()).device
    x = exact("input", 40, 32).to(device).requires_grad_()
    module.zero_grad()
    y = module(x, SPLITS) if isinstance(module, mf.nn.GroupedLinear) else module(x)
    y.backward(exact("gradient", *y.shape).to(device))
    found = {"output": y, "input": x.grad} | {name: each.grad for name, each in module.named_parameters()}
    rows = {name: tensor.detach().cpu().double().view(-1, tensor.shape[-1]) for name, tensor in found.items()}
    # No weight is near 0, and they differ, since a router's gradient adds up to 0 over the experts.
    weights = {name: exact("weights", len(each)).double() for name, each in rows.items()}
    return {name: ((weights[name] + torch.ones(1).copysign(weights[name])) @ rows[name]).float() for name in rows}


def layer_results(recipe: mf.Recipe | str, device: torch.device | str) -> dict[str, torch.Tensor]:
    """Every operand is quantized from exact values, so only the order of a product's additions can differ."""
    mf.manual_seed(11)
    layers = mf.nn.Linear(32, 48, recipe=recipe, name="a"), mf.nn.GroupedLinear(3, 32, 48, recipe=recipe, name="b")
    found = {}
    for layer in layers:
        fill(layer).to(device)
        with mf.step(7, microbatch=2):
            in_step = one_pass(layer)
        found[type(layer).__name__] = {"in a step": in_step, "first call": one_pass(layer), "second": one_pass(layer)}
    return flatten(found)


def export_logits(folder: Path) -> torch.Tensor:
    """The last token's, for eight sequences. Activation scales are static, so a flipped code stays in its sequence."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(folder) if folder.name == "float" else mf.hf.load(folder)
    tokens = AutoTokenizer.from_pretrained(folder)([f"{n} squa" for n in range(10, 90, 10)], return_tensors="pt")
    with torch.no_grad():
        return model(tokens.input_ids).logits[:, -1].clone()


def write_corpus(folder: Path) -> None:
    (folder / "corpus.txt").write_text("".join(f"{n} squared is {n * n}.\n" for n in range(400)))


def new_trainer(config: Any) -> Any:
    """Within a process group. All trainers of a process share one layout, and its groups."""
    from megatron.core import parallel_state

    from megafp4.recipe import recipe_from_dict
    from megafp4.train.config.layout import plan_layout
    from megafp4.train.loop import Trainer
    from megafp4.train.runtime.process_groups import start_model_parallel

    recipe, device = recipe_from_dict(config.recipe), torch.device("cpu")
    layout = plan_layout(config, torch.distributed.get_world_size(), recipe.enabled)
    if not parallel_state.is_initialized():
        start_model_parallel(layout, device, config.train.seed, timedelta(minutes=2))
    return Trainer(config, recipe, layout, device)


def curve(trainer: Any) -> dict[str, list[float]]:
    rows = [trainer.train_step(step) for step in range(1, trainer.config.train.steps + 1)]
    return {key: [row[key] for row in rows] for key in ("loss", "grad_norm")}
