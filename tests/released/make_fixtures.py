"""Makes the fixtures, with a built checkout of the release. They are never made again to get a test to pass.

PYTHONPATH=RELEASED_CHECKOUT python tests/released/make_fixtures.py OUT_DIR
"""

import ast
import contextlib
import dataclasses
import functools
import importlib
import inspect
import io
import itertools
import json
import os
import pkgutil
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from typing import Any

import probes
import torch
import torch.distributed as dist

import megafp4 as mf
from megafp4.moe import MoELayer
from megafp4.train.cli import prepare_megatron
from megafp4.train.config import load_config, run_directory

RELEASE = "a50fe83"
CHECKOUT = Path(mf.__file__).resolve().parents[1]
MODELS = ("tiny_moe", "tiny_dense", "dense_8b", "moe_30b_a3b")
COMMANDS = ("megafp4.export", "megafp4.report.__main__", "megafp4.doctor")
PROTOCOLS = ("__call__", "__enter__", "__exit__", "__getitem__", "__iter__", "__len__")


def write_json(path: Path, content: dict[str, Any]) -> None:
    """One entry a line."""
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in content.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def signatures() -> dict[str, Any]:
    """Every name in an `__all__`, and a class's members if it is one of `mf`'s own or the documentation uses them."""
    pages = [CHECKOUT / "README.md", *CHECKOUT.glob("docs/*.md"), *CHECKOUT.glob("examples/*.py")]
    documented = {"forward", *PROTOCOLS, *re.findall(r"(?:\.|def )([a-z]\w*)", "".join(map(Path.read_text, pages)))}
    found: dict[str, Any] = {}
    packages = [each.name for each in pkgutil.iter_modules(mf.__path__, "megafp4.") if each.ispkg]
    for package in map(importlib.import_module, ["megafp4", *packages]):
        for name in getattr(package, "__all__", ()):
            value, path = getattr(package, name), f"{package.__name__}:{name}"
            # What kernels take, and the interface of a backend, are no user's to call.
            internal = package is mf.backends and inspect.isclass(value)
            is_ours = getattr(value, "__module__", "").startswith("megafp4")
            found[path] = probes.parameters(value) if callable(value) and is_ours and not internal else None
            bases = value.__mro__ if inspect.isclass(value) and not internal else ()
            for member in sorted(
                {key for base in bases if base.__module__.startswith("megafp4") for key in vars(base)}
            ):
                if member in documented or (package is mf and not member.startswith("_")):
                    method = getattr(value, member)
                    found[f"{path}.{member}"] = probes.parameters(method) if callable(method) else None
    return found


def settings() -> dict[str, Any]:
    commands = [f"model={model} recipe={recipe}" for model, recipe in zip(itertools.cycle(MODELS), probes.RECIPES)]
    return {command: probes.flatten(dataclasses.asdict(load_config(command.split()))) for command in commands}


def folders() -> dict[str, str]:
    commands = ["", "parallel.tp=2", "model=tiny_dense recipe.input.fast_math=true train.backend=reference"]
    return {command: str(run_directory(load_config(command.split()))) for command in [*commands, *settings()]}


def quantized() -> dict[str, Any]:
    rules: list[dict[str, Any]] = [{"rounding": rounding} for rounding in ("nearest", "stochastic", "unbiased")]
    for rule in ("4over6", "search"):
        rules.append({"scale_rule": rule, "rounding": "unbiased"})
        errors = itertools.product(("mse", "mae"), (False, True))
        rules += [{"scale_rule": rule, "error": error, "fast_math": fast} for error, fast in errors]
    others = [
        {"block": (16, 16)},
        {"tensor_scale": "row"},
        {"tensor_scale": "none", "scale_ceiling": 256},
        {"scale_ceiling": 448, "block": (16, 16), "hadamard": True},
        {"scale_ceiling": 256, "tensor_scale": "row", "hadamard": True},
    ]
    specs = [rule | other for rule, other in zip(rules, itertools.cycle(others))] + rules
    specs += [rule | {"hadamard": True} for rule in rules if rule.get("error") != "mae"]
    cases = zip(specs, itertools.cycle(("float32", "bfloat16", "float32", "float16")))
    return {repr((dtype, spec)): probes.quantized_digests(mf.QuantSpec(**spec), dtype, "cpu") for spec, dtype in cases}


def pickles(out: Path) -> dict[str, torch.Tensor]:
    # Only weights are quantized in the MoE, since its second product's input differs in the last bits between CPUs.
    weights_only = mf.Recipe(weight=mf.QuantSpec("search"), weight_t=mf.QuantSpec(rounding="stochastic"))
    modules = {
        "Linear": mf.nn.Linear(32, 16, recipe="search", name="a"),
        "GroupedLinear": mf.nn.GroupedLinear(3, 32, 16, recipe="nvidia", name="b"),
        "MoELayer": MoELayer(32, 16, 2, 1, recipe=weights_only),
        "converted": mf.convert(torch.nn.Sequential(torch.nn.Linear(32, 16)), "4over6"),
    }
    for module in modules.values():
        probes.one_pass(probes.fill(module))  # a module that has run holds more
        module.zero_grad()
    cases = {case: mf.QuantSpec(**ast.literal_eval(case)[1]) for case in quantized()}
    recipes = {name: mf.load_recipe(name) for name in probes.RECIPES}
    torch.save({"specs": cases, "recipes": recipes, "tensor": mf.quantize(probes.exact("x", 5, 24))}, out / "values.pt")
    torch.save(modules, out / "modules.pt")
    return probes.module_results(torch.load(out / "modules.pt", weights_only=False))


def jittered_curve(config: Any, trial: int) -> dict[str, list[float]]:
    """Trials after the first move every weight, activation and gradient by a few last bits, as another CPU does."""
    with contextlib.redirect_stdout(io.StringIO()):
        trainer = probes.new_trainer(config)
    generator = torch.Generator().manual_seed(trial)

    def jitter(x: Any) -> Any:
        if isinstance(x, tuple):
            return (jitter(x[0]), *x[1:])
        return x * (1 + torch.randint(-2, 3, x.shape, generator=generator) / 2**23)

    for module in trainer.gpt.modules() if trial else ():
        for weight in module.parameters(recurse=False):
            weight.data.copy_(jitter(weight.data))
        if list(module.parameters(recurse=False)) or type(module).__name__.endswith("Attention"):
            module.register_forward_hook(lambda module, inputs, output: jitter(output))
    return probes.curve(trainer)


def steady_curves(recipe: str, run: str) -> dict[int, Any]:
    """Two seeds in whose runs no code flips under jitter."""
    found, config = {}, load_config([*run.split(), f"recipe={recipe}"])
    while len(found) < 2:
        first = jittered_curve(config, 0)
        norms = (torch.tensor(jittered_curve(config, trial)["grad_norm"]) for trial in range(1, 17))
        if all(torch.allclose(each, torch.tensor(first["grad_norm"]), rtol=2e-6, atol=0) for each in norms):
            found[config.train.seed] = first
            print(f"{recipe}: seed {config.train.seed} is steady", flush=True)
        config.train.seed += 1
    return found


def python(*arguments: Any) -> None:
    subprocess.run([sys.executable, "-m", *map(str, arguments)], check=True)


def rows_after_the_stop(folder: Path) -> list[dict[str, Any]]:
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines()[3:])
    return [{key: row[key] for key in ("step", "loss", "lr", "grad_norm", "val_loss") if key in row} for row in rows]


def stopped_run(out: Path, seed: int) -> dict[str, Any]:
    """The default command's folder as a kill in step 5 leaves it, and how it goes on."""
    overrides = [*probes.TINY_RUN.split(), f"train.seed={seed}"]
    launch = functools.partial(python, "megafp4.train.launch", *overrides)
    launch()
    (folder,) = Path("runs").iterdir()
    shutil.rmtree(folder / "checkpoints/step_00000006")
    (folder / ".logs_closed").unlink()
    (folder / "metrics.jsonl").write_text("".join((folder / "metrics.jsonl").read_text().splitlines(True)[:4]))
    shutil.copytree(folder, out / "run")
    shutil.copytree(folder, "in_high_precision")
    launch()
    launch("recipe=none", "run.dir=in_high_precision")
    return {
        "overrides": overrides,
        "folder": str(folder),
        "rows": rows_after_the_stop(folder),
        "rows under recipe=none": rows_after_the_stop(Path("in_high_precision")),
    }


def released_sources() -> list[tuple[str, bytes]]:
    command = ["git", "-C", Path(__file__).resolve().parents[2], "archive", RELEASE, "megafp4", "configs", "csrc"]
    with tarfile.open(fileobj=io.BytesIO(subprocess.check_output(command))) as archive:
        return [(each.name, archive.extractfile(each).read()) for each in archive if each.isfile()]


def main(out: Path) -> None:
    if changed := next((name for name, content in released_sources() if (CHECKOUT / name).read_bytes() != content), ""):
        sys.exit(f"megafp4 is imported from {CHECKOUT}, whose {changed} is not that of the release, {RELEASE}")
    out.mkdir(parents=True)
    prepare_megatron()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    probes.write_corpus(Path.cwd())

    write_json(out / "signatures.json", signatures())
    write_json(out / "flags.json", {command: probes.flags(command) for command in COMMANDS})
    write_json(out / "settings.json", settings())
    write_json(out / "folders.json", folders())
    write_json(out / "quantized.json", quantized())
    results = {recipe: probes.layer_results(recipe, "cpu") for recipe in probes.RECIPES} | {"modules": pickles(out)}
    curves = {}
    for name, run in probes.RUNS.items():
        curves[name] = {recipe: steady_curves(recipe, run) for recipe in probes.RECIPES}
        write_json(out / f"{name}.json", curves[name])
    write_json(out / "run.json", stopped_run(out, seed=min(curves["curves"]["search"])))
    for name in probes.FORMATS:
        python("megafp4.export", out / "run", out / "exports" / name, "--format", name)
    results["logits"] = {name: probes.export_logits(out / "exports" / name) for name in probes.FORMATS}
    torch.save(results, out / "results.pt")

    for path in filter(Path.is_file, out.rglob("*")):
        for local in (CHECKOUT, out, Path.cwd(), Path.home(), Path(sys.prefix)):
            assert os.fsencode(local) not in path.read_bytes(), f"{path} holds the path {local}"


if __name__ == "__main__":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    destination = Path(sys.argv[1]).resolve()
    # The runs get relative paths only.
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        main(destination)
