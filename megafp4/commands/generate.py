"""Has a model answer a prompt through its chat template, or continue the prompt if it has none."""

import argparse
from collections.abc import Sequence

import torch

from megafp4.commands import models


def main(arguments: Sequence[str], program: str) -> int:
    """Run the command on `arguments`, and return its exit status. The text is printed as it is made."""
    from transformers import TextStreamer

    parser = argparse.ArgumentParser(prog=program, description=__doc__)
    parser.add_argument("model", help=models.HELP)
    parser.add_argument("prompt")
    parser.add_argument("--raw", action="store_true", help="continue the prompt, even if there is a chat template")
    parser.add_argument("--max-tokens", type=int, default=128, help="default: 128")
    parser.add_argument("--temperature", type=float, default=0, help="default: 0, for the likeliest token")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--tokenizer", help="a Hugging Face name or folder, instead of the model's own")
    options = parser.parse_args(arguments)
    if not options.prompt or options.max_tokens < 1 or not options.temperature >= 0:
        parser.error("the prompt must not be empty, --max-tokens must be above 0, and --temperature 0 or more")

    with models.open_model(options.model, options.tokenizer) as (model, tokenizer, *_):
        if tokenizer.chat_template and not options.raw:
            messages = [{"role": "user", "content": options.prompt}]
            inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        else:
            inputs = tokenizer(options.prompt, return_tensors="pt", return_token_type_ids=False)
        # The likeliest token is the model's own, whatever penalty its generation config has.
        choice = {"temperature": options.temperature} if options.temperature else {"repetition_penalty": 1.0}
        torch.manual_seed(options.seed)
        model.generate(
            **inputs.to(model.device),
            max_new_tokens=options.max_tokens,
            do_sample=bool(options.temperature),
            pad_token_id=tokenizer.eos_token_id,
            streamer=TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True),
            **choice,
        )
    return 0
