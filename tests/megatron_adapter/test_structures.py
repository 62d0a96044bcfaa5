"""Latent attention, mixed layers, documents and each kind of parallelism, against one rank of Megatron's own layers."""

import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.packed_seq_params import PackedSeqParams
from megatron_adapter import small_gpt as gpt
from megatron_adapter.small_gpt import DEEPSEEK
from ranks import run_ranks

import megafp4 as mf
from megafp4.megatron import apply_recipe, document_params, gpt_block_spec

DOCUMENTS = [(5, 1, 17, 9), (32,)]
MODELS = {
    "grouped queries": {},
    "one query group": {"num_query_groups": 1},
    "deepseek": DEEPSEEK,
    "deepseek, four layers": DEEPSEEK | {"num_layers": 4, "moe_layer_freq": [0, 1, 1, 1]},
    "no query rank": DEEPSEEK | {"q_lora_rank": None, "rope_type": "rope", "v_head_dim": 32},
    "dense latent": DEEPSEEK | {"moe_layer_freq": [0, 0]},
}


def one_step(model, layout, documents_as):
    """Each token's loss on this rank, and every whole gradient and router bias."""
    is_reference = documents_as == "reference"
    chunks = gpt.build_chunks(gpt.start(**MODELS[model], **layout), gpt.ReferenceProvider() if is_reference else None)
    if not is_reference:
        apply_recipe(chunks, mf.load_recipe("none"))
    positions = gpt.positions_of(*DOCUMENTS)
    if documents_as == "params":
        masking = {"packed_seq_params": document_params(positions)}
    else:
        masking = {"attention_mask": gpt.own_tokens(gpt.dense_mask(positions), dim=2)}
    losses = gpt.run_microbatches(gpt.wrap(chunks), gpt.random_tokens(0, 2, 2, gpt.LENGTH + 1), **masking)
    return losses, gpt.own_tokens(torch.arange(gpt.LENGTH), 0), gpt.gradients_and_buffers(chunks)


def steps(jobs):
    return [one_step(*job) for job in jobs]


QUICK = [
    ("deepseek", {"cp": 2}, "params"),
    ("deepseek", {"tp": 2}, "params"),
    ("deepseek, four layers", {"pp": 2, "vp": 2}, "params"),
    ("one query group", {"cp": 2}, "mask"),
]
MORE = [
    ("grouped queries", {"cp": 2, "recompute_granularity": "selective"}, "params"),
    ("grouped queries", {"pp": 2}, "mask"),
    ("deepseek", {"cp": 2, "ep": 2}, "mask"),
    ("no query rank", {"tp": 2}, "params"),
    ("no query rank", {"cp": 2}, "params"),
    ("dense latent", {"tp": 2, "sequence_parallel": False}, "params"),
]
FOUR_RANKS = [
    ("deepseek", {"tp": 2, "cp": 2}, "params"),
    ("deepseek, four layers", {"cp": 2, "pp": 2, "vp": 2}, "params"),
    ("grouped queries", {"cp": 4}, "params"),
]


@pytest.mark.parametrize(
    ("ranks", "jobs"),
    [(2, QUICK), pytest.param(2, MORE, marks=pytest.mark.slow), pytest.param(4, FOUR_RANKS, marks=pytest.mark.slow)],
)
def test_layouts_give_the_losses_and_gradients_of_one_rank_of_stock_layers(ranks, jobs):
    models = list(dict.fromkeys(model for model, _, _ in jobs))
    expected = dict(zip(models, run_ranks(1, steps, [(model, {}, "reference") for model in models])[0], strict=True))
    for job, *results in zip(jobs, *run_ranks(ranks, steps, jobs), strict=True):
        losses, _, gradients = expected[job[0]]
        last_stage = [(torch.stack(own), places) for own, places, _ in results if own]
        assert last_stage
        for own, places in last_stage:
            torch.testing.assert_close(own, torch.stack(losses)[..., places], rtol=1e-5, atol=1e-5)
        torch.testing.assert_close(
            results[0][2], gradients, rtol=1e-4, atol=2e-6, msg=lambda why, job=job: f"{job} {why}"
        )
        if job[0] == "deepseek":
            assert gradients["decoder.layers.1.mlp.router.expert_bias"].abs().max() > 0


def token_losses(model, tokens, **masking):
    inputs, labels = tokens[:, :-1], tokens[:, 1:]
    return model(inputs, None, masking.pop("attention_mask", None), labels=labels, **masking).detach()


def check_documents_are_independent():
    for name in ("grouped queries", "deepseek"):
        (model,) = gpt.build_chunks(gpt.start(**MODELS[name]))
        apply_recipe(model, mf.load_recipe("none"))
        tokens = gpt.random_tokens(0, 1, 33)
        changed = torch.cat([gpt.random_tokens(1, 1, 12), tokens[:, 12:]], 1)
        params = document_params(gpt.positions_of((12, 20)))
        before, after = (token_losses(model, each, packed_seq_params=params)[:, 12:] for each in (tokens, changed))
        torch.testing.assert_close(before, after, rtol=0, atol=2e-6)
        # Alone, the document starts at position 0 of the rotary table.
        torch.testing.assert_close(before, token_losses(model, tokens[:, 12:]), rtol=0, atol=1e-5)
        assert (token_losses(model, tokens) - token_losses(model, changed))[:, 12:].abs().max() > 1e-2


def check_other_masks_are_honoured():
    config = gpt.start()
    (ours,), (reference,) = gpt.build_chunks(config), gpt.build_chunks(config, gpt.ReferenceProvider())
    apply_recipe(ours, mf.load_recipe("none"))
    tokens, mask = gpt.random_tokens(0, 2, 33), torch.zeros(1, 1, 32, 32, dtype=torch.bool)
    window = ~torch.ones(32, 32, dtype=torch.bool).tril().triu(-4)
    for contents in (gpt.dense_mask(gpt.positions_of((9, 23))), gpt.dense_mask(gpt.positions_of((32,))), window):
        mask.data.copy_(contents)  # as a collective refills a buffer, without a new version
        actual, expected = (token_losses(model, tokens, attention_mask=mask) for model in (ours, reference))
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5)

    padding = (torch.arange(32) % 5 == 4).expand(2, 1, 1, 32)  # one row for all queries
    expected = token_losses(reference, tokens, attention_mask=padding | gpt.dense_mask(gpt.positions_of((32,))))
    torch.testing.assert_close(token_losses(ours, tokens, attention_mask=padding), expected, rtol=0, atol=1e-5)

    params = document_params(gpt.positions_of((12, 20), (32,)))
    with pytest.raises(ValueError, match="disagree"):
        token_losses(ours, tokens, attention_mask=mask, packed_seq_params=params)
    with pytest.raises(ValueError, match="describes 2 sequences of 32 tokens, but attention got 1 of 32"):
        token_losses(ours, tokens[:1], packed_seq_params=params)
    with pytest.raises(ValueError, match="qkv_format='bshd'"):
        token_losses(ours, tokens, packed_seq_params=PackedSeqParams("bshd", max_seqlen_q=32, max_seqlen_kv=32))


class LargestTensor(torch.utils._python_dispatch.TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        for tensor in torch.utils._pytree.tree_leaves(result) if not operator.is_view else ():
            self.elements = max(self.elements, tensor.numel() if isinstance(tensor, torch.Tensor) else 0)
        return result


def check_nothing_is_quadratic():
    length = 1024
    positions, tokens = gpt.positions_of((1000, 24)), gpt.random_tokens(0, 1, length + 1)
    for name in ("grouped queries", "deepseek"):
        (model,) = gpt.build_chunks(gpt.start(**MODELS[name]))
        apply_recipe(model, mf.load_recipe("none"))
        for mask, params in ((None, None), (None, document_params(positions)), (gpt.dense_mask(positions), None)):
            with LargestTensor() as largest:
                model(tokens[:, :-1], None, mask, labels=tokens[:, 1:], packed_seq_params=params).sum().backward()
            assert 0 < largest.elements <= length * length // 4


def check_attention():
    check_documents_are_independent()
    check_other_masks_are_honoured()
    check_nothing_is_quadratic()


def test_documents_are_kept_apart_without_a_quadratic_tensor():
    run_ranks(1, check_attention)


def check_thd_packing():
    lengths, real_lengths = (8, 4, 20), (8, 3, 17)
    bounds, real_bounds = (torch.tensor((0, *each)).cumsum(0).int() for each in (lengths, real_lengths))
    params = PackedSeqParams("thd", real_bounds, real_bounds, bounds, bounds, 20, 20)
    tokens = gpt.random_tokens(0, 1, 33)
    for name in ("grouped queries", "deepseek"):
        (reference,) = gpt.build_chunks(gpt.start(**MODELS[name]), gpt.ReferenceProvider())
        expected = token_losses(reference, tokens, attention_mask=gpt.dense_mask(gpt.positions_of(lengths)))
        for cp in (1, 2):
            (model,) = gpt.build_chunks(gpt.start(**MODELS[name], cp=cp))
            apply_recipe(model, mf.load_recipe("none"))
            own = torch.cat([gpt.own_tokens(document, 0) for document in torch.arange(32).split(lengths)])
            actual = model(tokens[:, own], None, None, labels=tokens[:, own + 1], packed_seq_params=params)
            torch.testing.assert_close(actual, expected[:, own], rtol=0, atol=1e-5)


def check_context_ranks_draw_their_own_noise():
    (model,) = gpt.build_chunks(gpt.start(cp=2))
    x = torch.randn(32, 1, 64, generator=torch.Generator().manual_seed(0))
    for operand, differs in (("input", True), ("weight", False)):
        apply_recipe(model, mf.Recipe(**{operand: mf.QuantSpec(rounding="stochastic")}))
        with mf.step(3):
            first, second = gpt.gather_objects(model.decoder.layers[0].mlp.linear_fc1(x)[0].detach())
        assert torch.equal(first, second) != differs


def check_impossible_layouts_are_refused():
    with pytest.raises(ValueError, match=r"num_attention_heads=1 must be a multiple of .* 1 × 2"):
        gpt.build_chunks(gpt.start(cp=2, num_attention_heads=1, num_query_groups=1))
    with pytest.raises(ValueError, match="vp_stage must be 0 to 1, got None"):
        gpt_block_spec(gpt.make_config(pp=2, vp=2, num_layers=4))
    with pytest.raises(ValueError, match="overlap_p2p_comm=True"):
        gpt_block_spec(gpt.make_config(pp=2, vp=2, num_layers=4, overlap_p2p_comm=False), vp_stage=0)
    with pytest.raises(ValueError, match="a 0 or 1 for each of the 2 layers"):
        gpt_block_spec(gpt.make_config(**DEEPSEEK | {"moe_layer_freq": [0, 1, 1]}))


def check_context_parallelism():
    check_thd_packing()
    check_context_ranks_draw_their_own_noise()
    check_impossible_layouts_are_refused()


def test_context_parallel_packing_noise_and_errors():
    run_ranks(2, check_context_parallelism)


def latent_attention_in_nvfp4():
    (model,) = gpt.build_chunks(gpt.start(**DEEPSEEK | {"qk_pos_emb_head_dim": 16}, tp=dist.get_world_size()))
    in_nvfp4 = apply_recipe(model, mf.load_recipe("4over6"))
    assert sum(in_nvfp4[name] for name in in_nvfp4 if name.startswith("decoder.layers.0.self_attention")) == 5
    rank, generator = parallel_state.get_tensor_model_parallel_rank(), torch.Generator().manual_seed(0)
    x, dy = (torch.randn(32, 2, 64, generator=generator).chunk(dist.get_world_size())[rank] for _ in range(2))
    with mf.step(1):
        y, _ = model.decoder.layers[0].self_attention(x.requires_grad_(), None)
    y.backward(dy)
    return y.detach(), x.grad


def test_latent_attention_in_nvfp4_does_not_depend_on_tensor_parallelism():
    (whole,), shards = run_ranks(1, latent_attention_in_nvfp4), run_ranks(2, latent_attention_in_nvfp4)
    torch.testing.assert_close(
        [torch.cat(parts) for parts in zip(*shards, strict=True)], list(whole), rtol=0, atol=1e-4
    )


@pytest.mark.parametrize(
    ("positions", "message"),
    [(torch.arange(4), "batch, sequence"), (torch.tensor([[0, 1, 6, 7]]), "before they are cut")],
)
def test_document_params_refuses_what_are_not_whole_sequences(positions, message):
    with pytest.raises(ValueError, match=message):
        document_params(positions)
