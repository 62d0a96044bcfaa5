"""Fine-tunes SmolLM2-135M in several ways with the trainer, and gives each result's perplexity as a W4A4 export.

Finished runs and exports are kept, so the same command continues where it stopped.
"""

import argparse
import math
import shutil
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch

import megafp4 as mf
from megafp4.commands.evaluate import measure
from megafp4.commands.models import open_model
from megafp4.export.samples import sample_corpus
from megafp4.hf.plain import load_in_high_precision

LENGTH, HELD_OUT, CALIBRATION = 256, 16, 16  # tokens a sequence, and two numbers of sequences
EVERY_LINEAR = "exclude_last_fraction=0"
QAT = f"recipe=qat recipe.{EVERY_LINEAR}"
SETTINGS = (
    f"data.sequence_length={LENGTH} train.global_batch_size=1 optimizer.lr=5e-5 optimizer.schedule=linear "
    "optimizer.warmup_share=0 optimizer.final_lr_share=0 optimizer.weight_decay=0 validation.every=0 stats.every=0 "
    "wandb.mode=disabled"
)


def write_corpora(folder: Path) -> None:
    """Python's language reference. It repeats paragraphs under several topics, and a held-out one must not recur."""
    paragraphs = dict.fromkeys(" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n"))
    for name, is_held_out in (("training", False), ("held_out", True)):
        chosen = (text for number, text in enumerate(paragraphs) if (number // 10 % 16 == 0) == is_held_out)
        (folder / f"{name}.txt").write_text("\n".join(chosen), encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--out", type=Path, default=Path("runs/fine_tuning"))
    parser.add_argument("--steps", type=int, default=100, help="of one sequence each")
    options = parser.parse_args()
    out = options.out
    out.mkdir(parents=True, exist_ok=True)
    write_corpora(out)
    vocabulary = mf.hf.Checkpoint(options.model).config["vocab_size"]
    held_out = sample_corpus(f"{out}/held_out.txt", options.model, vocabulary, LENGTH, HELD_OUT)
    calibration = sample_corpus(f"{out}/training.txt", options.model, vocabulary, LENGTH, CALIBRATION)

    def tuned(name: str, source: str | Path, settings: str, *export_flags: str) -> Path:
        if not (out / name).exists():
            run, command = out / f"{name}-run", [sys.executable, "-m", "megafp4"]
            paths = [f"train.from_pretrained={source}", f"data.path={out}/training.txt", f"run.dir={run}"]
            overrides = f"{SETTINGS} {settings} train.steps={options.steps} checkpoint.every={options.steps}".split()
            subprocess.run([*command, "train", *paths, *overrides], check=True, stdout=sys.stderr)
            subprocess.run([*command, "export", run, out / name, *export_flags], check=True, stdout=sys.stderr)
            shutil.rmtree(run / "checkpoints")
        return out / name

    def quantized(name: str, source: str | Path, balance: bool) -> Path:
        if not (out / name).exists():
            model = mf.convert(load_in_high_precision(source, torch.float32), mf.load_recipe("qat", [EVERY_LINEAR]))
            mf.calibrate(model, calibration.for_transformers(), balance=balance)
            mf.hf.export(model, out / name)
        return out / name

    def perplexity(source: str | Path) -> float:
        with open_model(str(source)) as opened:
            return math.exp(measure([opened.model], held_out)[0][0])

    in_float = tuned("float", options.model, "recipe=none", "--format=float")
    best, control = perplexity(in_float), perplexity(quantized("control", in_float, balance=False))
    print("| Model | Held-out perplexity | Share of the control's gap closed |\n|---|--:|--:|")
    print(f"| Original, float32 | {perplexity(options.model):.2f} | |")
    print(f"| Fine-tuned in float32 | {best:.2f} | |\n| Control: that model, quantized afterwards | {control:.2f} | |")
    calibrating = f"{QAT} train.calibrate=true"
    for label, make in {
        "That model, calibrated": lambda: quantized("calibrated", in_float, balance=True),
        "The original, calibrated and fine-tuned with `qat`": lambda: tuned(
            "calibrated-qat", options.model, calibrating
        ),
        "That model, calibrated and distilled from itself": lambda: tuned(
            "distilled", in_float, f"{calibrating} train.distillation=1"
        ),
        "The original, fine-tuned with `qat`": lambda: tuned("qat", options.model, QAT),
    }.items():
        found = perplexity(make())
        print(f"| {label} | {found:.2f} | {(control - found) / (control - best):.0%} |", flush=True)


if __name__ == "__main__":
    main()
