"""`mf.calibrate` and `mf.balance`: the function stays, the error falls, and what cannot be balanced is named."""

import contextlib
import copy

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import transformers
from ranks import run_ranks
from tiny_models import TOKENS, distance, logits, tiny_model

import megafp4 as mf
from megafp4.hf.tokenizer import byte_tokenizer

pytestmark = pytest.mark.filterwarnings("error:these layers")
BATCHES = torch.randint(256, (3, 2, 40), generator=torch.Generator().manual_seed(1))
FAMILIES = {
    "llama": {},  # tied embeddings, and two query heads for each value head
    "llama with biases": {"attention_bias": True, "mlp_bias": True},
    "qwen3": {},
    "qwen3_moe": {},
    "qwen2_moe": {},  # a gated shared expert
    "deepseek_v3": {},
    "deepseek_v3 without a latent query": {"q_lora_rank": None},
    "gemma2": {},  # norms that multiply by 1 + weight, before and after each block
    "phi3": {},  # Q, K and V in one linear, and gate and up in another
    "stablelm": {"use_parallel_residual": True},  # one LayerNorm with a bias, which both halves of the block read
}


def with_outliers(model):
    """Gives the norms a few large channels, as pretrained models have. The weights that read them are small there."""
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        if name.endswith("layernorm.weight"):
            parameter.data[::8] += 20
        elif parameter.dim() > 1 and parameter.shape[-1] == 64 and "layers" in name and "o_proj" not in name:
            parameter.data[..., ::8] /= 20
        if name.endswith(("v_proj.weight", "up_proj.weight")):
            parameter.data *= torch.randn(len(parameter), 1, generator=generator).mul(0.5).exp()
    return model


def state(model):
    return {name: tensor.detach().clone() for name, tensor in model.named_parameters()}


def changed(model, before):
    return {name for name, tensor in model.named_parameters() if not torch.equal(tensor, before[name])}


@pytest.mark.parametrize("family", FAMILIES)
def test_every_layer_is_balanced_and_the_float32_function_stays(family):
    model = with_outliers(tiny_model(family.split()[0], **FAMILIES[family]))
    expected, before = logits(model), state(model)
    error = distance(logits(mf.convert(model, "qat")), expected)
    report = mf.calibrate(model, BATCHES)
    converted = mf.conversion_report(model).converted.keys()
    assert report.balanced.keys() == report.input_amaxes.keys() == converted and not report.left
    assert {name.removesuffix(".weight") for name in changed(model, before)} >= converted
    assert distance(logits(model), expected) < 0.8 * error
    assert distance(logits(mf.unconvert(model)), expected) < 1e-5 and report.output_change < 1e-5


def test_the_factors_make_inputs_and_weights_proportional():
    model, inputs = with_outliers(tiny_model("llama")), []
    mf.balance(model, BATCHES)
    down = model.model.layers[1].mlp.down_proj
    down.register_forward_pre_hook(lambda _, args: inputs.append(args[0].flatten(0, 1)))
    for batch in BATCHES:
        logits(model, batch)
    ratios = torch.cat(inputs).square().mean(0) / down.weight.square().mean(0)
    assert ratios.max() / ratios.min() < 1.001


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", ["gemma2", "qwen3_moe"])
def test_16_bit_weights_move_the_function_about_as_much_as_running_in_16_bits_does(kind, dtype):
    model = with_outliers(tiny_model(kind)).to(dtype)
    expected = logits(copy.deepcopy(model).float())
    noise = distance(logits(model), expected)
    report = mf.balance(model, BATCHES)
    assert len(report.balanced) > 10 and {parameter.dtype for parameter in model.parameters()} == {dtype}
    assert distance(logits(model.float()), expected) < 2.5 * noise


def test_a_plain_model_is_balanced_as_a_converted_one_is():
    plain, converted = (with_outliers(tiny_model("deepseek_v3")) for _ in range(2))
    text = str(plain)
    assert not mf.balance(plain, BATCHES).input_amaxes and str(plain) == text
    mf.calibrate(mf.convert(converted, "search"), BATCHES)
    torch.testing.assert_close(state(converted), state(plain), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("recipe", ["qat", "fast"])
def test_the_scales_are_static_and_reach_the_export(recipe, tmp_path):
    model, seen = mf.convert(with_outliers(tiny_model("qwen3_moe")), recipe), []
    layer = "model.layers.0.self_attn.q_proj"
    report = mf.calibrate(model.train(), (batch for batch in BATCHES))
    assert all(module.training for module in model.modules())
    model.get_submodule(layer).register_forward_pre_hook(lambda _, args: seen.append(args[0].abs().max().item()))
    for batch in BATCHES:
        logits(model, batch)
    folder = mf.hf.export(model, tmp_path, tokenizer=byte_tokenizer())
    assert report.input_amaxes[layer] == max(seen) == pytest.approx(mf.hf.Checkpoint(folder).input_amax(layer))
    assert distance(logits(model, TOKENS[:1]), logits(model)[:1]) < 1e-5
    assert recipe == "fast" or distance(logits(mf.hf.load(folder)), logits(model)) < 1e-5


def test_balancing_again_drops_the_scales_that_it_makes_stale(tmp_path):
    model = mf.convert(tiny_model("llama"), "qat")
    before = state(model)
    assert mf.calibrate(model, BATCHES, balance=False).input_amaxes and not changed(model, before)
    mf.balance(model, BATCHES)
    with pytest.raises(ValueError, match="no input amax"):
        mf.hf.export(model, tmp_path, tokenizer=byte_tokenizer())


@pytest.mark.parametrize(
    ("kind", "changes", "left"),
    [
        ("olmo2", {}, {"q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"}),  # its norms come after the blocks
        ("bitnet", {"hidden_act": "silu"}, set()),  # a norm, and not V or up, feeds o_proj and down_proj
        ("olmo", {"clip_qkv": 8.0}, {"q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj"}),
        ("phi", {}, {"fc2"}),  # GELU
    ],
)
def test_other_structures_are_balanced_as_far_as_they_keep_their_function(kind, changes, left):
    model = tiny_model(kind, **changes)
    expected = logits(model)
    with pytest.warns(UserWarning, match="could not be balanced") if left else contextlib.nullcontext():
        report = mf.balance(model, BATCHES)
    assert {name.rpartition(".")[2] for name in report.left} == left
    assert distance(logits(model), expected) < 1e-5


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_fold_that_changes_the_function_is_undone_to_the_bit_and_named(dtype):
    model = tiny_model("llama").to(dtype)
    block = model.model.layers[1]
    block.mlp.up_proj.weight.data[:, 0] = 1e-7  # float16 cannot halve this and get it back
    # The norm's output now also joins the residual stream, as in BERT.
    block.mlp.register_forward_hook(lambda _, args, output: output + args[0])
    block.mlp.up_proj.register_forward_hook(lambda _, __, output: output.tanh())
    before = state(model)
    with pytest.warns(UserWarning, match="changed the model's output.*layers.1.mlp.gate_proj"):
        report = mf.balance(model, BATCHES)
    assert report.left.keys() == {f"model.layers.1.mlp.{name}_proj" for name in ("gate", "up", "down")}
    assert len(report.balanced) == 11 and "3 left" in str(report)
    assert not [name for name in changed(model, before) if "layers.1.mlp" in name or "layers.1.post" in name]


def test_the_output_layer_is_balanced_unless_it_is_tied():
    untied, tied = (mf.convert(tiny_model(kind), "qat", output_layer=True) for kind in ("qwen3", "llama"))
    assert mf.calibrate(untied, BATCHES).balanced["lm_head"] == "model.norm"
    with pytest.warns(UserWarning, match="tied to another layer's: lm_head"):
        mf.calibrate(tied, BATCHES)
    assert distance(logits(mf.unconvert(tied)), logits(tiny_model("llama"))) < 1e-5


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("lengths", [(20, 20), (9, 40), (0, 9)])
def test_padding_does_not_count(side, lengths):
    padded, plain = (mf.convert(tiny_model("qwen3_moe", num_experts=16), "qat") for _ in range(2))
    mask = torch.arange(40) < torch.tensor(lengths)[:, None]
    mask = mask.flip(1) if side == "left" else mask
    found = mf.calibrate(padded, [{"input_ids": BATCHES[0], "attention_mask": mask.long(), "labels": BATCHES[0]}])
    rows = [row[kept] for row, kept in zip(BATCHES[0], mask, strict=True) if kept.any()]
    expected = mf.calibrate(plain, [torch.stack(rows)] if lengths[0] == lengths[1] else rows)
    assert (found.input_amaxes, found.idle_experts) == (expected.input_amaxes, expected.idle_experts)
    assert not changed(padded, state(plain))


def test_an_encoders_and_a_decoders_padding_do_not_count():
    def amaxes(**batch):
        torch.manual_seed(0)
        config = transformers.T5Config(vocab_size=256, d_model=32, d_kv=16, d_ff=32, num_layers=1, num_heads=2)
        model = mf.convert(transformers.T5ForConditionalGeneration(config), "qat")
        return mf.calibrate(model, [batch], balance=False).input_amaxes

    masks = {"attention_mask": torch.arange(40)[None] < 9, "decoder_attention_mask": torch.arange(24)[None] < 5}
    found = amaxes(input_ids=BATCHES[0, :1], decoder_input_ids=TOKENS[:1], **masks)
    assert found == amaxes(input_ids=BATCHES[0, :1, :9], decoder_input_ids=TOKENS[:1, :5])


def loss(model):
    return model(TOKENS, labels=TOKENS).loss


def train(model, steps, rate=1e-2):
    optimizer = torch.optim.Adam(model.parameters(), rate)
    for _ in range(steps):
        loss(model).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


@pytest.mark.parametrize(("kind", "recipe"), [("llama", "qat"), ("qwen3_moe", "qat"), ("llama", "fast")])
def test_scales_follow_training_and_a_second_calibration_keeps_what_was_learned(kind, recipe, tmp_path):
    model, layer = mf.convert(tiny_model(kind), recipe), "model.layers.1.self_attn.o_proj"
    first, seen = mf.calibrate(model, [TOKENS]).input_amaxes, []
    hook = model.get_submodule(layer).register_forward_pre_hook(lambda _, args: seen.append(args[0].abs().max().item()))
    train(model, 12)
    hook.remove()
    expected, weights = logits(model), state(model)
    folder = mf.hf.export(model, tmp_path / "once", tokenizer=byte_tokenizer())
    assert mf.hf.Checkpoint(folder).input_amax(layer) == pytest.approx(max(seen)) and max(seen) > 1.2 * first[layer]
    assert recipe == "fast" or distance(logits(mf.hf.load(folder)), expected) < 1e-5

    ended_at, report = loss(model).item(), mf.calibrate(model, [TOKENS[:1]])
    assert not changed(model, weights) and "has been trained" in report.left[layer]
    assert all(report.input_amaxes[name] >= amax for name, amax in first.items())
    again = mf.hf.load(mf.hf.export(model, tmp_path / "twice", tokenizer=byte_tokenizer()))
    assert loss(again).item() == pytest.approx(ended_at, abs=0.03)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recompute_meets_the_scales_of_its_forward_pass(reentrant):
    plain = mf.convert(tiny_model("qwen3_moe"), "qat").train()
    mf.calibrate(plain, [TOKENS[:1, :2]], balance=False)
    recomputing = copy.deepcopy(plain)
    recomputing.gradient_checkpointing_enable({"use_reentrant": reentrant})
    torch.testing.assert_close(train(recomputing, 2).state_dict(), train(plain, 2).state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_a_state_dict_carries_the_scales_also_through_safetensors(kind, tmp_path):
    def through_a_file(source, target):
        tensors = {name: each.clone() for name, each in source.state_dict().items()}
        target.load_state_dict(safetensors.torch.load(safetensors.torch.save(tensors)))
        assert torch.equal(logits(target), logits(source))
        return target

    def packed(model, name, **options):
        return mf.hf.load(mf.hf.export(model, tmp_path / name, tokenizer=byte_tokenizer(), **options))

    model, new = (mf.convert(tiny_model(kind), "qat") for _ in range(2))
    without_scales, w4a16 = copy.deepcopy(new.state_dict()), packed(new, "w4a16", activations=False)
    mf.calibrate(model, BATCHES)
    assert not mf.calibrate(through_a_file(train(model, 1), new), [TOKENS]).balanced
    w4a4 = packed(model, "w4a4")
    through_a_file(w4a4, copy.deepcopy(w4a16))
    through_a_file(w4a16, w4a4)
    assert not any(model.load_state_dict(without_scales))


def test_transformers_trainer_resumes_with_the_scales_that_it_had(tmp_path):
    def run(**options):
        model = mf.convert(tiny_model("llama"), "qat")
        mf.calibrate(model, [TOKENS])
        quiet = {"use_cpu": True, "disable_tqdm": True, "report_to": []}
        arguments = transformers.TrainingArguments(tmp_path, max_steps=4, save_steps=2, learning_rate=1e-2, **quiet)
        rows = [{"input_ids": TOKENS[0], "labels": TOKENS[0]}]
        transformers.Trainer(model, arguments, train_dataset=rows).train(**options)
        return logits(model.eval())

    assert torch.equal(run(), run(resume_from_checkpoint=str(tmp_path / "checkpoint-2")))


def test_idle_experts_and_dead_channels_keep_their_weights():
    model = tiny_model("qwen3_moe", num_experts=16)
    attention, experts = model.model.layers[0].self_attn, model.model.layers[0].mlp.experts
    attention.v_proj.weight.data[3] = 0
    expected, down, columns = logits(model), experts.down_proj.clone(), attention.o_proj.weight.clone()
    idle = mf.balance(model, [TOKENS[:1, :3]]).idle_experts["model.layers.0.mlp.experts.down_proj"]
    assert len(idle) >= 10 and idle == [index for index in range(16) if experts.down_proj[index].equal(down[index])]
    assert torch.equal(attention.o_proj.weight[:, 3], columns[:, 3]) and distance(logits(model), expected) < 1e-5


def test_a_layer_that_no_batch_reaches_is_named():
    model = tiny_model("llama")
    model.spare = torch.nn.Linear(16, 16)
    with pytest.warns(UserWarning, match="no batch reached it: spare") as caught:
        report = mf.calibrate(mf.convert(model, "qat"), BATCHES)
    assert len(caught) == 2 and len(report.balanced) == len(report.input_amaxes) == 14


@pytest.mark.parametrize(
    ("batches", "error", "message"),
    [
        ([], ValueError, "batches is empty"),
        ({"input_ids": TOKENS}, TypeError, "iterable of batches, got dict"),
        (["some text"], TypeError, "batch 0 must be a tensor of token ids .* got str"),
        ([TOKENS, TOKENS[:, :0]], ValueError, "batch 1 holds no tokens"),
        ([TOKENS, {"inputs_embeds": torch.full((1, 2, 64), torch.nan)}], ValueError, "q_proj saw a non-finite"),
        ([TOKENS, TOKENS + 1000], IndexError, "out of range"),
    ],
)
def test_bad_batches_change_nothing(batches, error, message):
    model = mf.convert(tiny_model("llama"), "qat")
    mf.calibrate(model, BATCHES, balance=False)
    expected = logits(model)
    with pytest.raises(error, match=message):
        mf.calibrate(model, batches)
    assert torch.equal(logits(model), expected) and not any(each._forward_pre_hooks for each in model.modules())


def test_a_plain_model_is_pointed_to_balance():
    with pytest.raises(ValueError, match=r"call mf.convert first, or mf.balance"):
        mf.calibrate(tiny_model("llama"), BATCHES)


def calibrate_replicas():
    from torch.distributed.fsdp import fully_shard

    rank, model = dist.get_rank(), mf.convert(tiny_model("qwen3_moe"), "qat")
    own = BATCHES[2 * rank : 2 * rank + 2]
    with pytest.raises(ValueError, match="empty on rank 1"):
        mf.calibrate(model, own[: 1 - rank])
    report = mf.calibrate(torch.nn.parallel.DistributedDataParallel(model), own)
    assert rank == 1 or mf.balance(tiny_model("llama"), own, alone=True).balanced
    weights = state(model)
    fully_shard(model)
    with pytest.raises(ValueError, match="sharded, and balancing needs whole weights"):
        mf.calibrate(model, own)
    assert mf.calibrate(model, own, balance=False).input_amaxes == report.input_amaxes
    return weights, report.input_amaxes


@pytest.mark.slow
def test_ranks_calibrate_as_one_process_does_on_all_their_batches():
    (first, amaxes), (second, other_amaxes) = run_ranks(2, calibrate_replicas)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    model = mf.convert(tiny_model("qwen3_moe"), "qat")
    assert amaxes == other_amaxes == pytest.approx(mf.calibrate(model, BATCHES).input_amaxes, rel=1e-3)
    torch.testing.assert_close(first, state(model))


@pytest.mark.slow
def test_a_calibrated_export_of_smollm2_has_at_most_four_tenths_of_nvidias_kl_divergence():
    import kl_divergence as kl

    model, tokens = kl.load(kl.MODEL, sequences=4)
    expected = [kl.predict(model, sequence) for sequence in tokens]
    nvidia, _ = kl.divergences(model, tokens, expected, kl.every_layer("nvidia"))
    served = kl.calibrated_export(model, kl.tokenize(kl.MODEL, kl.CALIBRATION_TEXTS, 4))
    assert sum(isinstance(module, mf.hf.PackedLinear) for module in served.modules()) == 210
    assert kl.divergences_of(served, tokens, expected).mean() <= 0.4 * nvidia.mean()


def tune_shards(folder):
    from torch.distributed.fsdp import fully_shard

    rank, model = dist.get_rank(), fully_shard(mf.convert(tiny_model("llama"), "qat"))
    mask = torch.arange(24) < torch.tensor([[3], [3 + rank]])  # one pass on the first rank, and two on the other
    first = mf.calibrate(model, [{"input_ids": TOKENS, "attention_mask": mask}], balance=False).input_amaxes
    model(BATCHES[rank], labels=BATCHES[rank]).loss.backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    mf.hf.export(model, folder, tokenizer=byte_tokenizer())
    return first, {core.name: core.input_scale.frozen for core in mf.nn.owners.cores_in(model)}


@pytest.mark.slow
def test_an_export_under_fsdp2_has_the_largest_scales_that_training_has_given_any_rank(tmp_path):
    (first, one), (_, other) = run_ranks(2, tune_shards, tmp_path)
    found = {name: mf.hf.Checkpoint(tmp_path).input_amax(name) for name in first}
    assert first != one != other and found == pytest.approx({name: max(one[name], other[name]) for name in first})
