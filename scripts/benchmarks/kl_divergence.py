"""How far each recipe's W4A4 forward pass moves a pretrained model's predictions. The tests use it too."""

import argparse
import copy
import dataclasses
import difflib
import heapq
import pdb
import tempfile
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import megafp4 as mf

MODEL = "HuggingFaceTB/SmolLM2-135M"
RECIPES = ("nvidia", "4over6", "search", "fast")
# Prose from Python's language reference, which comes with the interpreter.
TOPICS = ("objects", "execmodel", "naming", "exceptions")
# Other prose, by other authors: an essay on heaps, and the manuals of two modules.
CALIBRATION_TEXTS = (heapq.__about__, difflib.SequenceMatcher.__doc__, pdb.__doc__)
SEQUENCE = 512


def tokenize(name: str, texts: list[str], sequences: int) -> torch.Tensor:
    """The start of the texts as [sequences, SEQUENCE] tokens."""
    # Python's versions wrap these lines differently.
    text = " ".join(" ".join(texts).split())
    tokens = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt", verbose=False).input_ids[0]
    if not 0 < sequences <= len(tokens) // SEQUENCE:
        raise ValueError(f"sequences must lie between 1 and {len(tokens) // SEQUENCE}, got {sequences}")
    return tokens[: sequences * SEQUENCE].view(sequences, SEQUENCE)


def load(name: str, sequences: int) -> tuple[torch.nn.Module, torch.Tensor]:
    """The float32 model, and the tokens to measure on."""
    tokens = tokenize(name, [topics[topic] for topic in TOPICS], sequences)
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval(), tokens


@torch.no_grad()
def predict(model: torch.nn.Module, sequence: torch.Tensor) -> torch.Tensor:
    return model(sequence[None], use_cache=False).logits[0].log_softmax(-1)


def divergences_of(model: torch.nn.Module, tokens: torch.Tensor, expected: list[torch.Tensor]) -> torch.Tensor:
    """Each sequence's KL(float32 ‖ model), in nats a token."""
    sums = [
        torch.nn.functional.kl_div(predict(model, sequence), target, reduction="batchmean", log_target=True)
        for sequence, target in zip(tokens, expected, strict=True)
    ]
    return torch.stack(sums)


def divergences(
    model: torch.nn.Module, tokens: torch.Tensor, expected: list[torch.Tensor], recipe: mf.Recipe
) -> tuple[torch.Tensor, int]:
    """Each sequence's KL divergence under `recipe`, and how many linears were quantized."""
    layers = len(mf.conversion_report(mf.convert(model, recipe)).converted)
    with mf.step(0), mf.hold_weights(model):
        values = divergences_of(model, tokens, expected)
    mf.unconvert(model)
    return values, layers


def calibrated_export(
    model: torch.nn.Module, batches: torch.Tensor, balance: bool = True, dtype: torch.dtype = torch.float32
) -> torch.nn.Module:
    """A copy of `model`, calibrated in `dtype`, exported in W4A4 with every linear quantized, and loaded in float32."""
    model = mf.convert(copy.deepcopy(model).to(dtype), every_layer("qat"))
    mf.calibrate(model, batches, balance=balance)
    with tempfile.TemporaryDirectory() as folder:
        return mf.hf.load(mf.hf.export(model, folder), torch.float32)


def every_layer(name: str) -> mf.Recipe:
    return dataclasses.replace(
        mf.load_recipe(name), exclude=(), exclude_first=0, exclude_last=0, exclude_last_fraction=0
    )


def print_row(first: str, second: str, values: torch.Tensor, baseline: torch.Tensor) -> None:
    ratios = values / baseline
    print(
        f"| {first} | {second} | {values.mean():.3f} | {values.mean() / baseline.mean():.2f} "
        f"| {ratios.min():.2f} to {ratios.max():.2f} |",
        flush=True,
    )


def compare_recipes(
    model: torch.nn.Module, tokens: torch.Tensor, expected: list[torch.Tensor], recipes: list[mf.Recipe]
) -> torch.Tensor:
    """Print a row for each recipe, and return the divergences of the first."""
    results = [divergences(model, tokens, expected, recipe) for recipe in recipes]
    for recipe, (values, layers) in zip(recipes, results, strict=True):
        print_row(str(layers), f"`{recipe.name}`", values, results[0][0])
    return results[0][0]


def compare_calibrations(
    model: torch.nn.Module,
    tokens: torch.Tensor,
    expected: list[torch.Tensor],
    batches: torch.Tensor,
    baseline: torch.Tensor,
) -> None:
    for label, options in {
        "`qat`, exported with `balance=False`": {"balance": False},
        "`qat`, calibrated and exported": {},
        "The same, calibrated in bfloat16": {"dtype": torch.bfloat16},
    }.items():
        values = divergences_of(calibrated_export(model, batches, **options), tokens, expected)
        print_row("The same", label, values, baseline)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a Hugging Face name or folder")
    parser.add_argument("--sequences", type=int, default=4, help=f"of {SEQUENCE} tokens each")
    parser.add_argument("--calibration-sequences", type=int, default=4, help="of another text")
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    model, tokens = load(arguments.model, arguments.sequences)
    expected = [predict(model, sequence) for sequence in tokens]
    print(f"{arguments.model}, {tokens.numel()} tokens\n")
    print("| Linears in NVFP4 | Recipe | KL, nats a token | Of `nvidia`'s | Range over the sequences |")
    print("|---|---|---|---|---|")
    baseline = compare_recipes(model, tokens, expected, [every_layer(name) for name in RECIPES])
    batches = tokenize(arguments.model, CALIBRATION_TEXTS, arguments.calibration_sequences)
    compare_calibrations(model, tokens, expected, batches, baseline)
    compare_recipes(model, tokens, expected, [mf.load_recipe(name) for name in RECIPES])


if __name__ == "__main__":
    main()
