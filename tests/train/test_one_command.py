"""The `megafp4` command, against the trainer's own validation and against transformers."""

import json
import re
import sys

import pytest
import torch
import torch.nn.functional as F
import transformers
from chats import save_chat_model, sums, write_records
from other_versions import python
from ranks import run_ranks
from tokenizers.processors import TemplateProcessing
from trainers import read_rows, train_each

import megafp4 as mf
from megafp4.commands import main
from megafp4.export import find_checkpoint
from megafp4.export.samples import sample_corpus, sample_run
from megafp4.train.checkpoint.manifest import read_manifest


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A model, and two runs that tuned it on conversations."""
    root = tmp_path_factory.mktemp("commands")
    model, chat = save_chat_model(root / "model", "qwen3_moe"), write_records(root / "chat.jsonl", sums(200))
    common = f"train.from_pretrained={model} data.path={chat} data.sequence_length=80 train.global_batch_size=5"
    common += " optimizer.lr=3e-3"  # so that a few steps move the model
    runs = [(root / "none", f"{common} recipe=none"), (root / "qat", f"{common} recipe=qat recipe.exclude_first=1")]
    run_ranks(1, train_each, runs)
    return root


def output_of(capsys, *arguments):
    capsys.readouterr()
    assert main([str(each) for each in arguments]) == 0, capsys.readouterr().err
    return capsys.readouterr().out


def test_eval_gives_a_run_its_own_validation_loss(root, capsys):
    for name, precision, tolerance in (("none", "high precision", 1e-4), ("qat", "W4A4", 0.02)):
        loss = re.search(rf"loss (\S+) .*, {precision}", output_of(capsys, "eval", root / name))[1]
        assert float(loss) == pytest.approx(read_rows(root / name)[-1]["val_loss"], rel=tolerance)


@torch.no_grad()
def test_eval_gives_the_perplexity_and_divergence_that_transformers_does(root, tmp_path, capsys):
    text = "The quick brown fox jumps over the lazy dog, twice over. " * 2
    (tmp_path / "text.txt").write_text(text)
    output_of(capsys, "export", root / "qat", tmp_path / "served", "--weights-only")
    arguments = "--data", tmp_path / "text.txt", "--length=32", "--against", root / "model"
    output = output_of(capsys, "eval", tmp_path / "served", *arguments)

    tokens = torch.tensor(list(text.encode())).unfold(0, 33, 32)
    models = mf.hf.load(tmp_path / "served"), transformers.AutoModelForCausalLM.from_pretrained(root / "model")
    ours, theirs = (model(tokens[:, :-1]).logits.flatten(0, 1).log_softmax(-1) for model in models)
    expected = [F.nll_loss(each, tokens[:, 1:].flatten()).exp().item() for each in (ours, theirs)]
    expected.append((theirs.exp() * (theirs - ours)).sum(-1).mean().item())
    assert [float(each) for each in re.findall(r"(?:perplexity|divergence) +(\S+)", output)] == pytest.approx(
        expected, rel=1e-3
    )
    assert "96 in 3 sequences" in output and "W4A16" in output


def test_generate_goes_through_the_chat_template(root, capsys):
    model = transformers.AutoModelForCausalLM.from_pretrained(root / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(root / "model")
    for flags, prompt in (([], [*b"<user>1+1?", 255, *b"<assistant>"]), (["--raw"], [*b"1+1?"])):
        tokens = model.generate(torch.tensor([prompt]), max_new_tokens=1)[0, len(prompt) :]
        output = output_of(capsys, "generate", root / "model", "1+1?", "--max-tokens=1", *flags)
        assert output == tokenizer.decode(tokens, skip_special_tokens=True) + "\n"
    sampled = [
        output_of(capsys, "generate", root / "qat", "1", "--max-tokens=30", "--temperature=1", f"--seed={seed}")
        for seed in (1, 1, 2)
    ]
    assert sampled[0] == sampled[1] != sampled[2]


def test_export_calibrates_any_run_and_quantizes_the_layers_that_its_recipe_names(root, tmp_path, capsys):
    def quantized(folder):
        checkpoint = mf.hf.Checkpoint(folder)
        return {name for name in checkpoint if isinstance(checkpoint[name], mf.NVFP4Tensor)}

    output_of(capsys, "export", root / "qat", tmp_path / "plain")
    output = output_of(capsys, "export", root / "qat", tmp_path / "own", "--calibrate", "--calibration-tokens=320")
    assert 200 < int(re.search(r"calibrated on (\d+) tokens: 0 balanced, 0 left, 6 activation", output)[1]) < 320
    assert quantized(tmp_path / "own") == quantized(tmp_path / "plain") != set()

    assert main(["export", str(root / "none"), str(tmp_path / "refused"), "--recipe=qat"]) == 1
    assert "Export with --calibrate" in capsys.readouterr().err
    flags = "--recipe=qat", "--calibrate", root / "chat.jsonl", "--calibration-tokens=320", "--format=modelopt"
    output_of(capsys, "export", root / "none", tmp_path / "other", *flags)
    output = output_of(capsys, "eval", root / "none", "--against", tmp_path / "other")
    assert "other, W4A4" in output and 0 < float(re.search(r"divergence +(\S+)", output)[1]) < 0.1
    assert json.loads((tmp_path / "other/generation_config.json").read_text())["eos_token_id"] == 255


def test_an_export_stops_at_the_end_of_a_turn_and_refuses_a_tokenizer_that_is_too_large(root, tmp_path, capsys):
    tokenizer = transformers.AutoTokenizer.from_pretrained(root / "model")
    tokenizer.eos_token = "<0x01>"
    tokenizer.save_pretrained(tmp_path / "base")
    output_of(capsys, "export", root / "qat", tmp_path / "served", "--tokenizer", tmp_path / "base")
    assert json.loads((tmp_path / "served/generation_config.json").read_text())["eos_token_id"] == [1, 255]

    tokenizer.add_special_tokens({"eos_token": "<new>"})
    tokenizer.save_pretrained(tmp_path / "large")
    assert main(["export", str(root / "qat"), str(tmp_path / "refused"), f"--tokenizer={tmp_path / 'large'}"]) == 1
    assert "has 257 tokens and the model only 256" in capsys.readouterr().err


def test_eval_refuses_a_damaged_float_export_and_a_run_whose_data_has_changed(root, tmp_path, capsys):
    output_of(capsys, "export", root / "none", tmp_path / "plain", "--format=float")
    weights = tmp_path / "plain/model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100] + bytes(100))
    assert main(["generate", str(tmp_path / "plain"), "1"]) == 1
    assert "is damaged: the checksum" in capsys.readouterr().err

    manifest = read_manifest(find_checkpoint(root / "none"))
    manifest.settings["data"]["path"] = str(write_records(tmp_path / "chat.jsonl", sums(200)[::-1]))
    with pytest.raises(ValueError, match=r"data has changed.*--data"):
        sample_run(manifest, 4, held_out=True)


def test_sampled_text_starts_as_a_servers_prompt_does(root, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(root / "model", bos_token="<0x02>")
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<0x02> $A", special_tokens=[("<0x02>", 2)])
    tokenizer.save_pretrained(tmp_path / "with_start")
    (tmp_path / "text.txt").write_text("a" * 99)
    for folder, first in ((tmp_path / "with_start", 2), (root / "model", ord("a"))):
        assert sample_corpus(str(tmp_path / "text.txt"), str(folder), 256, 8, 3).tokens[:, 0].tolist() == [first] * 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("eval {root}/model", "is not a run, so it has no held-out text: name a corpus with --data"),
        ("eval {root}/model --data {root}/missing", "the corpus: .*missing does not exist"),
        ("eval {root}/model --data {root}/chat.jsonl --length 8", "and --length is 8"),
        ("eval {root}/model --data {root}/chat.jsonl --length 9999999", "has only .* positions"),
        ("eval {root}/missing", "missing is not a folder"),
        ("generate {root} hello", "config.json"),
        ("export {root}/none {root}/out --calibrate", "pass --recipe qat"),
        ("train train.steps=0", "train.steps must be above 0"),
    ],
)
def test_an_error_is_one_line(root, capsys, arguments, message):
    assert main(arguments.format(root=root).split()) == 1
    assert re.fullmatch(f"error: .*{message}.*", capsys.readouterr().err.strip().splitlines()[-1])


@pytest.mark.parametrize("command", ["train", "plan", "eval", "generate", "export", "report", "doctor"])
def test_each_command_is_listed_and_has_help(command, capsys):
    for arguments, expected in (([], f"\n  {command} "), ([command, "--help"], f"usage: megafp4 {command} ")):
        with pytest.raises(SystemExit, match="0"):
            sys.exit(main(arguments))
        assert expected in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("launcher", "layout", "expected"),
    [
        ("", "", "tp=1 pp=1 dp=1"),
        ("", "parallel.pp=2", "tp=1 pp=2 dp=1"),
        (
            "-m torch.distributed.run --standalone --local-addr=localhost --nproc-per-node=2",
            "parallel.pp=1",
            "pp=1 dp=2",
        ),
    ],
)
def test_train_starts_the_ranks_that_it_needs(launcher, layout, expected, tmp_path):
    settings = (
        f"train.steps=1 model.num_layers=2 data.sequence_length=32 wandb.mode=disabled run.dir={tmp_path} {layout}"
    )
    assert expected in python(*launcher.split(), "-m", "megafp4", "train", *settings.split())
    assert len(read_rows(tmp_path)) == 1
