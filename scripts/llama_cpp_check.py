"""Runs an export in llama.cpp, and compares its perplexity with that of `mf.hf.load`. The tests use it too."""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoTokenizer

import megafp4 as mf

TEXT = " ".join(topics["objects"].split())
# llama.cpp rounds activations to 8 bits, and keeps its cache in 16.
TOLERANCE = 0.01


def find_llama_cpp() -> tuple[Path, Path]:
    """llama.cpp's converter and its perplexity program. Raises FileNotFoundError, with advice, if either is missing."""
    source = Path(os.environ.get("LLAMA_CPP_DIR", "llama.cpp")).expanduser()
    converter = source / "convert_hf_to_gguf.py"
    program = shutil.which("llama-perplexity", path=source / "build/bin") or shutil.which("llama-perplexity")
    if not converter.is_file():
        raise FileNotFoundError(f"there is no {converter}: set LLAMA_CPP_DIR to a folder with llama.cpp's source")
    if program is None:
        raise FileNotFoundError(f"llama-perplexity is neither on the PATH nor in {source / 'build/bin'}")
    return converter, Path(program)


def run(*command: object) -> str:
    result = subprocess.run([str(part) for part in command], capture_output=True, text=True, errors="replace")
    output = result.stdout + result.stderr
    if result.returncode:
        raise RuntimeError(f"{' '.join(map(str, command[:2]))} failed:\n{output[-2000:]}")
    return output


def their_perplexity(export: Path, text: str, context: int, chunks: int) -> float:
    converter, program = find_llama_cpp()
    with tempfile.TemporaryDirectory() as folder:
        model, prompt = Path(folder, "model.gguf"), Path(folder, "text.txt")
        prompt.write_text(text, encoding="utf-8")
        run(sys.executable, converter, export, "--outfile", model, "--outtype", "f32")
        sizes = "--ctx-size", context, "--batch-size", context, "--chunks", chunks, "--threads", torch.get_num_threads()
        output = run(program, "--model", model, "--file", prompt, "--no-escape", "--no-warmup", *sizes)
    if not (found := re.search(r"Final estimate: PPL = (\S+)", output)):
        raise RuntimeError(f"llama-perplexity gave no result:\n{output[-2000:]}")
    return float(found[1])


@torch.no_grad()
def our_perplexity(export: Path, text: str, context: int, chunks: int) -> float:
    """As llama.cpp measures it: in W4A16, on the second half of each chunk."""
    model, tokenizer = mf.hf.load(export, torch.float32), AutoTokenizer.from_pretrained(export)
    if hasattr(model, "peft_config"):
        raise ValueError(f"{export} keeps its adapter apart, and this check converts only the base model")
    for layer in model.modules():
        if isinstance(layer, mf.hf.PackedLinear):
            layer.input_amax = None
    tokens = tokenizer(text, return_tensors="pt", verbose=False).input_ids[0]
    if len(tokens) < max(chunks, 2) * context:
        raise ValueError(f"the text has {len(tokens)} tokens, and needs {max(chunks, 2) * context}")
    rows = tokens[: chunks * context].view(chunks, context).clone()
    if tokens[0] == tokenizer.bos_token_id:
        rows[:, 0] = tokenizer.bos_token_id
    half = context // 2
    losses = [torch.nn.functional.cross_entropy(model(row[None]).logits[0, half:-1], row[half + 1 :]) for row in rows]
    return torch.stack(losses).mean().exp().item()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("export", type=Path, help="a folder from mf.hf.export, in either format")
    parser.add_argument("--text", type=Path, help="a UTF-8 file; the default is from Python's language reference")
    parser.add_argument("--context", type=int, default=256, help="tokens in a chunk")
    parser.add_argument("--chunks", type=int, default=2)
    options = parser.parse_args()
    try:
        find_llama_cpp()
        text = options.text.read_text("utf-8-sig") if options.text else TEXT
        job = options.export, text, options.context, options.chunks
        ours, theirs = our_perplexity(*job), their_perplexity(*job)
    except (OSError, RuntimeError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    agree = abs(theirs / ours - 1) <= TOLERANCE
    print(f"perplexity in W4A16: llama.cpp {theirs:.3f}, mf.hf.load {ours:.3f}: they {'agree' if agree else 'DIFFER'}")
    return 0 if agree else 1


if __name__ == "__main__":
    sys.exit(main())
