"""Folders as merging and tuning tools leave them. The trainer starts at the loss that transformers has on each."""

import json

import pytest
import torch
import transformers
from ranks import run_ranks
from safetensors.torch import load_file, save_file
from tiny_models import logits, tiny_model
from trainers import make_trainer

from megafp4.hf.tokenizer import byte_tokenizer
from megafp4.train.model.hf_weights import PretrainedWeights
from megafp4.train.model.hugging_face import model_settings

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def saved(folder, kind="llama", change=dict, config=(), **sizes):
    tiny_model(kind, **sizes).save_pretrained(folder)
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | dict(config)))


def stale_shards(folder, config=()):
    tiny_model("llama", initializer_range=0.3).save_pretrained(folder, max_shard_size="100KB")
    saved(folder / "new", config=config)
    for name in ("model.safetensors", "config.json"):
        (folder / "new" / name).replace(folder / name)


def adapter(folder, beside_base=True, kind="llama", **settings):
    import peft

    saved(base := folder if beside_base else folder / "base", kind)
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    model = peft.get_peft_model(model, peft.LoraConfig(**{"target_modules": ["q_proj", "o_proj"]} | settings))
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
    model.save_pretrained(folder)


def own_head(tensors):
    return tensors | {HEAD: tensors[EMBEDDING].flip(0)}


FOLDERS = {
    "stale shards beside one file": stale_shards,
    "a config that names its weights": lambda folder: stale_shards(
        folder, {"transformers_weights": "model.safetensors.index.json"}
    ),
    "tied, with another head": lambda folder: saved(folder, change=own_head),
    "tied, with only the head": lambda folder: saved(
        folder, change=lambda old: {HEAD if name == EMBEDDING else name: each for name, each in old.items()}
    ),
    "a prefix fewer": lambda folder: saved(
        folder, change=lambda old: {name.removeprefix("model."): each for name, each in old.items()}
    ),
    "a prefix more": lambda folder: saved(
        folder, "qwen3", lambda old: {f"model.{name}": each for name, each in old.items()}
    ),
    "stacked experts": lambda folder: saved(folder, "qwen3_moe", lambda _: tiny_model("qwen3_moe").state_dict()),
    "old and new rope keys": lambda folder: saved(
        folder, config={"rope_theta": 50, "rope_scaling": {"type": "default", "factor": 8.0}}
    ),
    "an adapter beside its model": adapter,
    "an adapter, balanced": adapter,
    "an adapter alone": lambda folder: adapter(folder, False, use_rslora=True, modules_to_save=["norm", "lm_head"]),
    "an adapter of a tied embedding": lambda folder: adapter(folder, target_modules=["embed_tokens"]),
    "an adapter of a tied head": lambda folder: adapter(folder, target_modules=["lm_head"]),
    "an adapter of experts": lambda folder: adapter(
        folder, kind="qwen3_moe", target_parameters=["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    ),
}


def first_losses(root):
    results = {}
    for number, name in enumerate(FOLDERS):
        options = f"train.from_pretrained={root / str(number)} data.path={root / 'text.txt'} validation.batches=1"
        options += " train.calibrate=true train.calibration_tokens=64" * name.endswith("balanced")
        try:
            trainer = make_trainer(root / "run", f"recipe=none {options}")
            results[name] = trainer.validation_data.batch(0, 8), trainer.validate(0)
        except ValueError as error:
            results[name] = None, str(error)
    return results


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    root = tmp_path_factory.mktemp("folders")
    (root / "text.txt").write_text("".join(f"{n} squared is {n * n}. " for n in range(1000)))
    for number, make in enumerate(FOLDERS.values()):
        make(root / str(number))
        byte_tokenizer().save_pretrained(root / str(number))
    return root, run_ranks(1, first_losses, root)[0]


@pytest.mark.filterwarnings("ignore:::peft")
@pytest.mark.parametrize("name", FOLDERS)
def test_the_first_loss_is_that_of_transformers(started, name):
    root, results = started
    batch, found = results[name]
    assert batch is not None, found
    model = transformers.AutoModelForCausalLM.from_pretrained(root / str(list(FOLDERS).index(name)))
    expected = torch.nn.functional.cross_entropy(logits(model, batch[:, :-1]).transpose(1, 2), batch[:, 1:])
    assert found == pytest.approx(expected.item(), rel=1e-5)


def test_the_factor_of_a_scaling_that_is_turned_off_does_not_count(tmp_path):
    FOLDERS["old and new rope keys"](tmp_path)
    assert model_settings(str(tmp_path))["rope_scaling_factor"] is None


def test_a_head_that_is_a_copy_of_the_embedding_stays_tied(tmp_path):
    saved(tmp_path, change=lambda old: old | {HEAD: old[EMBEDDING].clone()})
    assert model_settings(str(tmp_path))["tie_embeddings"]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: saved(folder, config={"tie_word_embeddings": False}), "no tensor lm_head.* set tie_word_emb"),
        (lambda folder: (folder / "model.safetensors").rename(folder / "pytorch_model.bin"), "call save_pretrained"),
        (lambda folder: (folder / "adapter_config.json").write_text("{}"), "remove that file if the adapter is merged"),
    ],
)
def test_a_folder_that_lacks_weights_is_refused_with_the_way_on(tmp_path, damage, message):
    saved(tmp_path)
    damage(tmp_path)
    with pytest.raises(ValueError, match=message):
        PretrainedWeights(str(tmp_path)).read(HEAD, (256, 64))
