"""Each token's loss over a vocabulary that is split among ranks, without a float32 copy of all the logits."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from megatron.core import parallel_state
from torch import Tensor

from megafp4.parallel import all_gather_rows, rank_in, size_of
from megafp4.train.plan.activations import LOSS_SLAB_ELEMENTS


def _is_label(logits: Tensor, labels: Tensor) -> Tensor:
    return torch.arange(logits.shape[1], device=logits.device) == labels[:, None]


def _statistics(logits: Tensor, labels: Tensor, taught: Tensor | None) -> Tensor:
    """Return, as [2 or 4, tokens], the log of the sum of `exp` and the label's logit, over this rank's vocabulary.

    With the teacher's logits, the log of their sum follows, and their expected lead over the student's.
    """
    is_own = (labels >= 0) & (labels < logits.shape[1])
    of_label = logits.gather(1, (labels * is_own)[:, None])[:, 0].float() * is_own
    rows = [logits.float().logsumexp(1), of_label]
    if taught is not None:
        rows += [taught.float().logsumexp(1), (taught.float().softmax(1) * (taught.float() - logits.float())).sum(1)]
    return torch.stack(rows)


def _write_gradient(logits: Tensor, labels: Tensor, taught: Tensor | None, rows: Tensor, share: float) -> None:
    """Overwrite `logits`. `rows` is [tokens, 3]: the loss's gradient, and both logs of sums over all ranks."""
    gradient = (logits.float() - rows[:, 1:2]).exp() - (1 - share) * _is_label(logits, labels)
    if taught is not None:
        gradient = gradient - share * (taught.float() - rows[:, 2:]).exp()
    logits.copy_(gradient * rows[:, :1])


@functools.cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=False)


def _over_tokens(function: Callable[..., Any], fuses: bool, *arguments: Any) -> list[Any]:
    """Return what `function` gives for all tokens at once if the compiler `fuses` it, and else for each slab."""
    if fuses:
        return [_compiled(function)(*arguments)]
    tokens, step = len(arguments[0]), max(1, LOSS_SLAB_ELEMENTS // arguments[0].shape[1])
    return [
        function(*(each[start : start + step] if isinstance(each, Tensor) else each for each in arguments))
        for start in range(0, tokens, step)
    ]


class _Loss(torch.autograd.Function):
    """The backward pass turns the logits into their gradient in place, so it can run only once."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, taught: Tensor | None, share: float, fuses: bool) -> Tensor:
        group = parallel_state.get_tensor_model_parallel_group()
        labels = labels - rank_in(group) * logits.shape[1]
        of_ranks = torch.cat(_over_tokens(_statistics, fuses, logits.detach(), labels, taught), dim=1)[None]
        if size_of(group) > 1:
            of_ranks = all_gather_rows(of_ranks, group).wait()
        log_total = taught_log_total = of_ranks[:, 0].logsumexp(0)
        losses = log_total - of_ranks[:, 1].sum(0)
        if taught is not None:
            taught_log_total = of_ranks[:, 2].logsumexp(0)
            divergence = (of_ranks[:, 2].softmax(0) * of_ranks[:, 3]).sum(0) + (log_total - taught_log_total)
            losses = share * divergence + (1 - share) * losses
        ctx.save_for_backward(logits, labels, taught, log_total, taught_log_total)
        ctx.share, ctx.fuses = share, fuses
        return losses

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        logits, labels, taught, *log_totals = ctx.saved_tensors
        logits, rows = logits.detach(), torch.stack([gradient, *log_totals], dim=1)
        _over_tokens(_write_gradient, ctx.fuses, logits, labels, taught, rows, ctx.share)
        return logits, None, None, None, None


class TokenLoss:
    """Takes the place of a `GPTModel`'s cross-entropy. If it `fuses`, the compiler makes a kernel of each pass.

    Attributes:
        lessons: While it is set, it gives a teacher's logits for each call, and the KL divergence's share of the loss.
    """

    def __init__(self, fuses: bool) -> None:
        self._fuses = fuses
        self.lessons: Iterator[tuple[Tensor, float]] | None = None

    def __call__(self, labels: Tensor, logits: Tensor) -> Tensor:
        """Return float32 [sequences, length], for `labels` of that shape and [length, sequences, vocabulary / tp]."""
        taught, share = (None, 0.0) if self.lessons is None else next(self.lessons)
        taught = None if taught is None else taught.flatten(0, 1)
        losses = _Loss.apply(logits.flatten(0, 1), labels.t().flatten(), taught, share, self._fuses)
        return losses.view(logits.shape[:2]).t().contiguous()
