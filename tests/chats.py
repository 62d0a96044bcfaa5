"""A tiny instruction-tuned model, and conversations for it."""

import json
import random

from tiny_models import tiny_model

from megafp4.hf.tokenizer import byte_tokenizer

TEMPLATE = (
    "{% for message in messages %}<{{ message.role }}>{{ message.content }}<|endoftext|>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def save_chat_model(folder, kind="llama", template=TEMPLATE, **changes):
    tiny_model(kind, eos_token_id=255, **changes).save_pretrained(folder)
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return folder


def conversation(*texts):
    return {"messages": [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]}


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def sums(count):
    draw = random.Random(0)
    pairs = [(draw.randrange(10), draw.randrange(1000)) for _ in range(count)]
    return [conversation(f"{a}+{b}?", f"é {a + b}") for a, b in pairs]
