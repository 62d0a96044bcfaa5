"""The trainer's loss against PyTorch's own, over a vocabulary that is split among ranks."""

import itertools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import parallel_state
from ranks import run_ranks
from torch.utils._python_dispatch import TorchDispatchMode

from megafp4.train.model.loss import TokenLoss


class LargestFloat32(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.dtype == torch.float32:
            self.elements = max(self.elements, result.numel())
        return result


def check_loss():
    ranks, rank = dist.get_world_size(), dist.get_rank()
    parallel_state.initialize_model_parallel(tensor_model_parallel_size=ranks)
    torch.manual_seed(0)
    for dtype, share in itertools.product((torch.float32, torch.bfloat16), (0, 0.3, 1)):
        logits, taught = (4 * torch.randn(2, 40, 2, 2**15 * ranks)).to(dtype)
        logits[..., -9:] = taught[..., -9:] = torch.finfo(dtype).min  # the vocabulary's padding
        labels, weights = torch.randint(logits.shape[2] - 9, (2, 40)), torch.rand(2, 40)
        wide = logits.double().requires_grad_()
        divergence = F.kl_div(wide.log_softmax(2), taught.double().log_softmax(2), reduction="none", log_target=True)
        cross_entropy = F.cross_entropy(wide.permute(1, 2, 0), labels, reduction="none")
        expected = share * divergence.sum(2).t() + (1 - share) * cross_entropy
        expected.backward(weights)

        own, loss = logits.chunk(ranks, 2)[rank].clone().requires_grad_(), TokenLoss(fuses=False)
        loss.lessons = iter([(taught.chunk(ranks, 2)[rank].contiguous(), share)]) if share else None
        with LargestFloat32() as largest:
            found = loss(labels, own.clone())
            found.backward(weights)
        torch.testing.assert_close(found, expected.float(), rtol=5e-5, atol=1e-5)
        torch.testing.assert_close(own.grad, wide.grad.chunk(ranks, 2)[rank].to(dtype))
        assert dtype == torch.float32 or largest.elements < own.numel() / 2


@pytest.mark.parametrize("ranks", [1, 2])
def test_it_gives_pytorchs_values_and_gradients_without_all_logits_in_float32(ranks):
    run_ranks(ranks, check_loss)
