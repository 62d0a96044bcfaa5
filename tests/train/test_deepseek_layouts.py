"""`tiny_deepseek` on a blend with document masks: context parallelism, virtual stages and overlap, against one rank."""

import json
import random

import pytest
import torch
import torch.distributed as dist
from ranks import run_ranks
from trainers import assert_same_run, branch_at_step_2, make_trainer, read_rows, run, train_each

from megafp4.train.checkpoint.files import CheckpointFiles
from megafp4.train.command.loading import load_config
from megafp4.train.logs import run_folder
from megafp4.train.logs.sinks import open_sinks
from megafp4.train.step.passes import Batch, own_microbatches, run_batch

CP, VIRTUAL = "parallel.cp=2", "parallel.pp=2 parallel.virtual_stages=2"
OVERLAP = "optimizer.distributed=true parallel.overlap_grad_reduce=true parallel.overlap_param_gather=true"
BUCKETS = "parallel.bucket_size=5000"  # about one for each matrix


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """The balancing loss and the bias's rate are raised until an error in either would show."""
    root, generator = tmp_path_factory.mktemp("corpora"), random.Random(0)
    for name, line in {"squares": "{0} squared is {1}. ", "doubles": "twice {0} = {2}; "}.items():
        lines = (line.format(n, n * n, 2 * n) * generator.randint(1, 3) for n in range(400))
        (root / f"{name}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in lines))
    return (
        "model=tiny_deepseek model.num_layers=4 model.load_balancing_weight=0.1 model.router_bias_rate=0.01 "
        f"data.blend=[2,{root}/squares.jsonl,1,{root}/doubles.jsonl] data.document_masks=true optimizer.schedule=wsd "
        "train.global_batch_size=4 validation.batches=1 recipe=none"
    )


@pytest.fixture(scope="module")
def one_rank(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("one_rank")
    run_ranks(1, train_each, [(folder, base)])
    return folder


def train_in(ranks, root, base, layouts):
    run_ranks(ranks, train_each, [(root / name, f"{base} {layout}") for name, layout in layouts.items()])


def router_bias(folder, step=4):
    files = CheckpointFiles(folder / f"checkpoints/step_{step:08d}")
    return files.read("decoder.layers.3.mlp.router.expert_bias", ())


def test_a_resumed_run_may_stop_balancing_its_experts(base, one_rank, tmp_path):
    """DeepSeek-V3 froze its routers' biases for the last tokens."""
    frozen = f"{base} model.router_bias_rate=0 model.load_balancing_weight=0"
    branch_at_step_2(one_rank, tmp_path)
    with open_sinks(tmp_path, load_config([*base.split(), "wandb.mode=disabled"]), resumed_step=2):
        pass
    with run_folder.claim(tmp_path, load_config(frozen.split())):
        run_ranks(1, train_each, [(tmp_path, frozen)])
    assert torch.equal(router_bias(tmp_path), router_bias(one_rank, step=2))
    assert not torch.equal(router_bias(tmp_path), router_bias(one_rank))


def test_context_parallelism_and_virtual_stages_train_and_resume_like_one_rank(base, one_rank, tmp_path):
    # Name: the run whose checkpoint it starts from, and its layout.
    moved = {"one_to_cp": (one_rank, CP), "cp_to_virtual": (tmp_path / "cp", VIRTUAL)}
    for name, (source, _) in moved.items():
        branch_at_step_2(source, tmp_path / name)
    branch_at_step_2(tmp_path / "virtual", tmp_path / "virtual_to_one")
    train_in(2, tmp_path, base, {"cp": CP, "virtual": VIRTUAL} | {name: layout for name, (_, layout) in moved.items()})
    train_in(1, tmp_path, base, {"virtual_to_one": ""})
    for name in ("cp", "virtual", *moved, "virtual_to_one"):
        assert_same_run(tmp_path / name, one_rank, 1e-4, first_step=3 if "_to_" in name else 1)
        assert torch.equal(router_bias(tmp_path / name), router_bias(one_rank))
    assert router_bias(one_rank).abs().max() > 0.015


@pytest.mark.slow
def test_the_other_layouts_of_two_ranks_train_like_one_rank(base, one_rank, tmp_path):
    layouts = {
        "tp": "parallel.tp=2",
        "cp_and_ep": f"{CP} parallel.ep=2 train.micro_batch_size=1 train.recompute=selective",
        "dense_stage": "parallel.pp=2 parallel.last_stage_layers=3 optimizer.distributed=true",
        "recompute": f"{VIRTUAL} train.recompute=full",
        "reduce": f"parallel.overlap_grad_reduce=true {BUCKETS} train.micro_batch_size=1",
    }
    sources = {"one_to_virtual": one_rank, "virtual_to_cp": tmp_path / "recompute", "to_dense_stage": one_rank}
    moved = {"one_to_virtual": VIRTUAL, "virtual_to_cp": CP, "to_dense_stage": layouts["dense_stage"]}
    for name, source in (sources | {"cp_to_one": tmp_path / "cp_and_ep"}).items():
        branch_at_step_2(source, tmp_path / name)
    train_in(2, tmp_path, base, layouts | moved)
    train_in(1, tmp_path, base, {"cp_to_one": ""})
    for name in (*layouts, *moved, "cp_to_one"):
        assert_same_run(tmp_path / name, one_rank, 1e-4, first_step=1 if name in layouts else 3)


@pytest.mark.slow
def test_layouts_of_four_ranks_train_like_one_rank(base, one_rank, tmp_path):
    layouts = {
        "cp": "parallel.cp=4",
        "cp_and_tp": f"{CP} parallel.tp=2",
        "cp_and_dp": f"{CP} parallel.ep=2 {OVERLAP} {BUCKETS} train.micro_batch_size=1",
        "cp_and_virtual": f"{CP} {VIRTUAL} {OVERLAP} {BUCKETS}",
        "tp_and_virtual": f"parallel.tp=2 {VIRTUAL}",
    }
    train_in(4, tmp_path, base, layouts)
    for name in layouts:
        assert_same_run(tmp_path / name, one_rank, 1e-4)


@pytest.mark.slow
def test_grouped_query_attention_and_tied_embeddings_in_these_layouts(base, tmp_path):
    base = " ".join(each for each in base.split() if not each.startswith("model"))
    base += " model.num_layers=4 model.tie_embeddings=true"
    train_in(1, tmp_path, base, {"one": ""})
    train_in(2, tmp_path, base, {"cp": CP, "virtual": VIRTUAL})
    for name in ("cp", "virtual"):
        assert_same_run(tmp_path / name, tmp_path / "one", 1e-4)


def train_with_overlap(runs):
    """Returns which sums were under way as the last run's backward pass ended, and weights not yet gathered."""
    train_each(runs[:-1])
    trainer = make_trainer(*runs[-1])
    (model,), under_way = trainer.models, []
    finish = model.finish_grad_sync

    def note_and_finish(**options):
        under_way.append([group.grad_reduce_handle is not None for group in model.bucket_groups])
        finish(**options)

    model.finish_grad_sync = note_and_finish
    for step in (1, 2):
        trainer.train_step(step)
    return (
        under_way[-1],
        trainer.gpt.output_layer.weight.detach(),
        trainer.gpt.embedding.word_embeddings.weight.detach(),
    )


@pytest.mark.parametrize(
    "extra", ["", pytest.param(f"{CP} train.dtype=bfloat16 recipe=nvidia", marks=pytest.mark.slow)]
)
def test_overlap_changes_no_bit_and_resumes_exactly(base, extra, tmp_path):
    base += f" model.num_layers=2 recipe=fast train.micro_batch_size=1 validation.every=3 {extra}"
    runs = {"plain": "optimizer.distributed=true"} | dict.fromkeys(
        ("overlap", "resumed", "watched"), f"{OVERLAP} {BUCKETS}"
    )
    branch_at_step_2(tmp_path / "overlap", tmp_path / "resumed")
    # Clipping would bring in the gradient's norm, whose sum runs in the order of the buckets.
    jobs = [(tmp_path / name, f"{base} optimizer.max_grad_norm=0 {options}") for name, options in runs.items()]
    (under_way, *first), (_, *second) = run_ranks(2, train_with_overlap, jobs)
    assert_same_run(tmp_path / "overlap", tmp_path / "plain", 0, keys=("loss", "val_loss"))
    assert_same_run(tmp_path / "resumed", tmp_path / "overlap", 0, first_step=3)
    assert len(under_way) > 5 and all(under_way)
    assert not all(map(torch.equal, first, second))


@pytest.mark.slow
def test_nvfp4_learns_in_each_layout_and_resumes_exactly(base, tmp_path):
    base += " recipe=fast train.steps=30 checkpoint.every=28 train.micro_batch_size=2"
    train_in(1, tmp_path, base, {"one": ""})
    for name in ("cp", "virtual"):
        (tmp_path / f"{name}_again/checkpoints").mkdir(parents=True)
        (tmp_path / f"{name}_again/checkpoints/step_00000028").symlink_to(tmp_path / name / "checkpoints/step_00000028")
    train_in(2, tmp_path, base, {"cp": CP, "virtual": VIRTUAL, "cp_again": CP, "virtual_again": VIRTUAL})
    expected = read_rows(tmp_path / "one")
    for name in ("cp", "virtual"):
        rows = read_rows(tmp_path / name)
        assert rows[0]["loss"] > 5 and rows[-1]["val_loss"] < 1.5
        assert rows[-1]["val_loss"] == pytest.approx(expected[-1]["val_loss"], rel=0.15)
        assert rows[1].keys() == expected[1].keys()
        assert [row["loss"] for row in read_rows(tmp_path / f"{name}_again")] == [row["loss"] for row in rows[28:]]


@pytest.mark.slow
def test_what_each_layout_keeps_in_nvfp4_statistics_included(base, tmp_path):
    # Clipping would bring in the gradient's norm, whose sum runs in the order of the stages.
    base += " recipe=fast stats.every=1 checkpoint.every=0 train.micro_batch_size=2 optimizer.max_grad_norm=0"
    train_in(1, tmp_path, base, {"one": ""})
    train_in(2, tmp_path, base, {"cp": CP, "virtual": f"{VIRTUAL} train.recompute=full"})
    one, cp, virtual = (read_rows(tmp_path / name)[0] for name in ("one", "cp", "virtual"))
    statistics = [key for key in one if key.startswith("stats/")]
    assert cp.keys() == virtual.keys() == one.keys() and any("kv_down_proj/gradient" in key for key in statistics)

    # With the same microbatches, a pipeline quantizes the same tensors with the same noise.
    assert_same_run(tmp_path / "virtual", tmp_path / "one", 0, keys=("loss", "val_loss"))
    assert [virtual[key] for key in statistics] == pytest.approx([one[key] for key in statistics], rel=1e-9)
    # Context-parallel ranks have their own tensor scales and noise. Power-of-two scales leave the values the same.
    forward = ["loss", *(key for key in statistics if key.endswith(("/tokens", "/activation/mse", "/weight/mse")))]
    assert [cp[key] for key in forward] == pytest.approx([one[key] for key in forward], rel=1e-6)
    assert cp["grad_norm"] != pytest.approx(one["grad_norm"], rel=1e-4)
    assert cp["grad_norm"] == pytest.approx(one["grad_norm"], rel=0.05)


def gradient_of_equal_inputs(folder, overrides):
    trainer = make_trainer(folder, overrides)
    linear, gradients = trainer.gpt.decoder.layers[0].self_attention.linear_proj, []
    # Both ranks' linears get the same input and the same gradient, so only noise can tell their results apart.
    x = torch.randn(16, 4, 128, generator=torch.Generator().manual_seed(0))

    def same_input(*_):
        (own := x.clone().requires_grad_()).register_hook(gradients.append)
        return own

    def same_gradient(_module, _inputs, output):
        output[0].register_hook(lambda _: x)

    linear.register_forward_pre_hook(same_input)
    linear.register_forward_hook(same_gradient)
    trainer.train_step(1)
    return gradients[0]


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "is_random"), [("nvidia", True), ("qat", False)])
def test_context_parallel_ranks_draw_their_own_noise(base, recipe, is_random, tmp_path):
    first, second = run_ranks(2, gradient_of_equal_inputs, tmp_path, f"{base} recipe={recipe} {CP}")
    assert torch.equal(first, second) != is_random


def check_documents(folder, base):
    trainer, seen = make_trainer(folder, base), []
    trainer.gpt.register_forward_hook(lambda _module, _inputs, losses: seen.append(losses))
    # Documents of 12, 9 and 12 tokens. Then the first is another, and the second grows into its place.
    tokens = torch.randint(255, (4, 33), generator=torch.Generator().manual_seed(0))
    changed = torch.cat([tokens[:, :21].flip(1), tokens[:, 21:]], 1)
    positions = [torch.cat([torch.arange(n) for n in each]).expand(4, -1) for each in ([12, 9, 12], [5, 16, 12])]
    alone = tokens.roll(12, 1), torch.cat([torch.arange(12), torch.arange(21)]).expand(4, -1)
    batches = [Batch(tokens, positions[0]), Batch(changed, positions[1]), Batch(*alone), Batch(tokens), Batch(changed)]
    means = [run_batch(trainer.models, batch, trainer.layout, 1, backward=False) for batch in batches]

    torch.testing.assert_close(seen[1][:, 21:], seen[0][:, 21:], rtol=0, atol=2e-6)
    torch.testing.assert_close(seen[2][:, :11], seen[0][:, 21:], rtol=0, atol=1e-5)
    assert (seen[3][:, 21:] - seen[4][:, 21:]).abs().max() > 0.01, "without masks, it does change"
    # Predicting a document's first token would look at the one before.
    labels = [place for place in range(32) if place not in (11, 20)]
    assert means[0] == pytest.approx(seen[0][:, labels].mean().item(), rel=1e-6)
    (part,) = own_microbatches(trainer.read_batch(trainer.training_data, 0), trainer.layout, trainer.device)
    assert torch.equal(part.loss_weights == 0, part.inputs == 0xFF) and (part.inputs == 0xFF).any()
    return (seen[1][:, 21:] - seen[0][:, 21:]).abs().max().item()


def test_changing_one_document_leaves_the_loss_of_the_next_unchanged(base, tmp_path):
    run_ranks(1, check_documents, tmp_path, base)


def check_skipped_step(folder, base):
    trainer = make_trainer(folder, f"{base} {VIRTUAL} train.dtype=bfloat16")
    routers = [layer.mlp.router for chunk in trainer.chunks for layer in chunk.decoder.layers if layer.layer_number > 1]
    assert {router.local_tokens_per_expert.dtype for router in routers} == {torch.float32}
    # Layer 1 comes before layer 2, although it is on the later rank.
    poisoned = trainer.chunks[1 - dist.get_rank()].decoder.layers[0].self_attention.linear_proj
    with poisoned.register_forward_hook(lambda _module, _inputs, output: (output[0] * torch.nan, None)):
        assert trainer.train_step(1)["skipped"]
        assert trainer.explain_skip(1) == "the output of decoder.layers.1.self_attention.linear_proj"
    assert not any(router.expert_bias.any() for router in routers)
    run(trainer)
    assert all(router.expert_bias.any() for router in routers)


@pytest.mark.slow
def test_a_skipped_step_leaves_the_bias_and_names_its_layer_among_virtual_stages(base, tmp_path):
    run_ranks(2, check_skipped_step, tmp_path, base)
