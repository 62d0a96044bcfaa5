"""Fine-tune SmolLM2-135M with NVFP4 in the forward pass, compare it with quantizing afterwards, and export it."""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import megafp4 as mf

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
parser.add_argument("--text", type=Path, help="a UTF-8 file; the default is Python's language reference")
parser.add_argument("--out", default="runs/smollm2-nvfp4")
parser.add_argument("--steps", type=int, default=100, help="of one sequence each")
parser.add_argument("--held-out", type=int, default=16, help="sequences")
parser.add_argument("--length", type=int, default=256)
parser.add_argument("--lr", type=float, default=5e-5)
options = parser.parse_args()
device = "cuda" if torch.cuda.is_available() else "cpu"

# The reference repeats paragraphs under several topics, and a held-out one must not be trained on.
paragraphs = dict.fromkeys(" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n"))
text = options.text.read_text("utf-8-sig") if options.text else "\n".join(paragraphs)
tokens = AutoTokenizer.from_pretrained(options.model)(text, return_tensors="pt", verbose=False).input_ids[0]
if len(tokens) < (options.held_out + 1) * options.length:
    parser.error(f"the text has only {len(tokens)} tokens: lower --held-out or --length")
sequences = tokens.unfold(0, options.length, options.length).unsqueeze(1).to(device)
sequences = sequences[torch.randperm(len(sequences), generator=torch.Generator().manual_seed(0))]
held_out, training = sequences[: options.held_out], sequences[options.held_out :]


def pretrained():
    return AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).to(device)


def quantized(model):
    return mf.convert(model, mf.load_recipe("qat", ["exclude_last_fraction=0"]))


def fine_tuned(model):
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=options.lr, weight_decay=0, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, options.steps)
    for step in range(options.steps):
        batch = training[step % len(training)]
        with mf.step(step):
            model(batch, labels=batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return model.eval()


@torch.no_grad()
def as_served(model):
    """With static activation scales, from a calibration pass."""
    with mf.nn.record_input_amaxes(model) as amaxes, mf.step(options.steps):
        for batch in training[: min(4, options.steps)]:
            model(batch)
    mf.nn.freeze_input_scales(model, amaxes)
    return model


@torch.no_grad()
def report(label, model):
    with mf.step(options.steps):
        losses = torch.stack([model(batch, labels=batch).loss for batch in held_out])
    print(f"{label:<52}{losses.mean().exp():8.2f}", flush=True)
    return model


print(f"Held-out perplexity, over {held_out.numel()} tokens")
report("plain quantization, W4A4", as_served(quantized(report("original", pretrained()))))
control = report("fine-tuned in high precision", fine_tuned(pretrained()))
report("fine-tuned in high precision, then W4A4 (control)", as_served(quantized(control)))
model = report("fine-tuned with qat, W4A4", as_served(fine_tuned(quantized(pretrained()))))
report("its export, loaded again", mf.hf.load(mf.hf.export(model, options.out)).to(device))
