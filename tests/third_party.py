"""Loads an export with transformers and compressed-tensors alone. It runs as a script under other versions."""

import sys

import torch
import transformers


@torch.no_grad()
def load_and_run(folder, tokens, exact_weights):
    """The decoded weights, the logits, and the logits with `exact_weights` in their place.

    compressed-tensors decodes to bfloat16. In W4A4 that flips activation codes, which hides any finer difference.
    """
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    model.hf_quantizer.compressor.decompress_model(model)
    torch.nn.Module.float(model)
    decoded = {name: weight.clone() for name, weight in model.state_dict().items()}
    logits = model(tokens).logits
    for name in exact_weights.keys() & decoded.keys():
        model.get_parameter(name).copy_(exact_weights[name])
    return {
        "version": transformers.__version__,
        "problems": {kind: sorted(names) for kind, names in report.items() if names},
        "weights": decoded,
        "logits": logits,
        "exact_logits": model(tokens).logits,
        "ids": transformers.AutoTokenizer.from_pretrained(folder)("hé ÿ\n x").input_ids,
    }


if __name__ == "__main__":
    torch.save([load_and_run(*job) for job in torch.load(sys.argv[1])], sys.argv[2])
