"""How far each recipe's W4A4 forward pass moves a pretrained model's predictions. The tests use it too."""

import argparse
import dataclasses
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import megafp4 as mf

MODEL = "HuggingFaceTB/SmolLM2-135M"
RECIPES = ("nvidia", "4over6", "search", "fast")
# Prose from Python's language reference, which comes with the interpreter.
TOPICS = ("objects", "execmodel", "naming", "exceptions")
SEQUENCE = 512


def load(name: str, sequences: int) -> tuple[torch.nn.Module, torch.Tensor]:
    """The float32 model, and the start of the text as [sequences, SEQUENCE] tokens."""
    # Python's versions wrap these lines differently.
    text = " ".join(" ".join(topics[topic] for topic in TOPICS).split())
    tokens = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[0]
    if not 0 < sequences <= len(tokens) // SEQUENCE:
        raise ValueError(f"sequences must lie between 1 and {len(tokens) // SEQUENCE}, got {sequences}")
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    return model, tokens[: sequences * SEQUENCE].view(sequences, SEQUENCE)


@torch.no_grad()
def predict(model: torch.nn.Module, sequence: torch.Tensor) -> torch.Tensor:
    return model(sequence[None], use_cache=False).logits[0].log_softmax(-1)


def divergences(
    model: torch.nn.Module, tokens: torch.Tensor, expected: list[torch.Tensor], recipe: mf.Recipe
) -> tuple[torch.Tensor, int]:
    """Each sequence's KL(float32 ‖ quantized) in nats a token, and how many linears were quantized."""
    layers = len(mf.conversion_report(mf.convert(model, recipe)).converted)
    with mf.step(0):
        sums = [
            torch.nn.functional.kl_div(predict(model, sequence), target, reduction="batchmean", log_target=True)
            for sequence, target in zip(tokens, expected, strict=True)
        ]
    mf.unconvert(model)
    return torch.stack(sums), layers


def every_layer(name: str) -> mf.Recipe:
    return dataclasses.replace(
        mf.load_recipe(name), exclude=(), exclude_first=0, exclude_last=0, exclude_last_fraction=0
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a Hugging Face name or folder")
    parser.add_argument("--sequences", type=int, default=4, help=f"of {SEQUENCE} tokens each")
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    choices = {"all": [every_layer(name) for name in RECIPES], "as shipped": [mf.load_recipe(name) for name in RECIPES]}
    model, tokens = load(arguments.model, arguments.sequences)
    expected = [predict(model, sequence) for sequence in tokens]
    print(f"{arguments.model}, {tokens.numel()} tokens\n")
    print("| Linears in NVFP4 | Recipe | KL, nats a token | Of `nvidia`'s | Range over the sequences |")
    print("|---|---|---|---|---|")
    for choice, recipes in choices.items():
        baseline = None
        for recipe in recipes:
            values, layers = divergences(model, tokens, expected, recipe)
            baseline = values if baseline is None else baseline
            ratios = values / baseline
            print(
                f"| {layers}, {choice} | `{recipe.name}` | {values.mean():.3f} | {values.mean() / baseline.mean():.2f} "
                f"| {ratios.min():.2f} to {ratios.max():.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
