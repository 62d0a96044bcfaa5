"""Small, seeded pieces of what training launches. The self-checks run each on a GPU and on the reference backend."""

from __future__ import annotations

import dataclasses
import itertools
from typing import NamedTuple

import torch

from megafp4.backends.base import SUMS, Backend, Operand
from megafp4.backends.cuda.paths import LARGE_GROUP
from megafp4.backends.reference import ReferenceBackend, decode_values
from megafp4.format import Draft, Form, Packed, Placement, QuantSpec, RowGroups
from megafp4.format.layout import Axis

Specs = tuple[QuantSpec | None, QuantSpec | None]
Results = list[torch.Tensor]


def _with_rotation(spec: QuantSpec) -> Specs:
    return spec, dataclasses.replace(spec, hadamard=True)


_SEARCH4 = QuantSpec("search4", "integer_mse", tensor_scale="pow2")
_FAST_INPUT = _SEARCH4, QuantSpec(hadamard=True, tensor_scale="pow2")
#: The row-wise and transposed specs that have a kernel of their own: each recipe's input, weight and gradient.
SPECIALISED: list[Specs] = [
    _FAST_INPUT,
    (_SEARCH4, _SEARCH4),
    _with_rotation(QuantSpec(rounding="unbiased_fast", tensor_scale="pow2")),
    _with_rotation(QuantSpec()),
    (QuantSpec(block=(16, 16)),) * 2,
    _with_rotation(QuantSpec(rounding="stochastic")),
    _with_rotation(QuantSpec("4over6")),
    (QuantSpec("4over6"),) * 2,
    _with_rotation(QuantSpec("4over6", rounding="unbiased")),
    _with_rotation(QuantSpec("search")),
    (QuantSpec("search"),) * 2,
    _with_rotation(QuantSpec("search", rounding="unbiased")),
    (QuantSpec("4over6", fast_math=True), None),
]
_GENERAL: list[Specs] = [
    (QuantSpec("search", block=(16, 16)), QuantSpec(rounding="stochastic", hadamard=True)),
    (QuantSpec("4over6", rounding="unbiased", tensor_scale="row"),) * 2,
    (_SEARCH4, QuantSpec(rounding="unbiased_fast", hadamard=True, tensor_scale="pow2")),
]
_SPLITS = (20, 0, 70)


class Quantized(NamedTuple):
    packed: Packed
    values: torch.Tensor | None


class Trials:
    """Each public method does the same work on any backend, and returns what must agree with the reference's."""

    def __init__(self, backend: Backend, device: torch.device, align: int) -> None:
        self._backend, self._device, self._align = backend, device, align
        self._is_reference = isinstance(backend, ReferenceBackend)
        self._generator = torch.Generator().manual_seed(0)

    def _data(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        values = torch.randn(shape, generator=self._generator, dtype=torch.float32, device="cpu")
        return values.to(dtype).to(self._device)

    def _groups(self, splits: tuple[int, ...] = _SPLITS) -> RowGroups:
        rows, offsets = sum(splits), torch.empty(2, len(splits) + 1, dtype=torch.int64, device=self._device)
        capacity = (rows // self._align + len(splits)) * self._align
        self._backend.group_offsets(torch.tensor(splits, device=self._device), offsets, rows, capacity, self._align)
        return RowGroups(offsets, rows, capacity)

    def _quantize(self, x: torch.Tensor, groups: RowGroups, specs: Specs, form: Form = Form.PACKED) -> list[Quantized]:
        """The layouts that `specs` has. The reference's values are decoded from its bytes."""
        backend, written = self._backend, Form.PACKED if self._is_reference else form
        operands: list[Operand | None] = [None, None]
        for turn, spec in enumerate(specs):
            if spec is not None:
                codes, *values = written.empty(x, groups, bool(turn))
                out = Packed.empty(x, groups, spec, bool(turn), backend.swizzles(self._device))._replace(codes=codes)
                amax, wide = torch.empty_like(out.tensor_scale), torch.empty_like(out.scales, dtype=torch.int16)
                operands[turn] = Operand(
                    spec, amax, out, 7 + turn, next(iter(values), None), written is Form.COMPACT, wide
                )
        wanted = [(turn, operand) for turn, operand in enumerate(operands) if operand is not None]
        rowwise, transposed, placement = operands[0], operands[1], Placement(Axis(32), Axis(16, 32, 64))
        if wanted[0][1].spec.power_of_two:
            drafts = [each and each._replace(out=Draft(each.out.codes, each.wide_scales)) for each in operands]  # type: ignore[union-attr, arg-type]
            backend.encode(x, groups, drafts[0], drafts[1], None, placement)
            backend.narrow_scales(groups, x.shape[1], rowwise, transposed)
        else:
            backend.amax(x, groups, rowwise, transposed)
            backend.encode(x, groups, rowwise, transposed, None, placement)
        results = []
        for turn, operand in wanted:
            assert isinstance(operand.out, Packed)
            by_hand = self._is_reference and form.decoded
            decoded = self._decode(operand.out, groups, x.shape[1], bool(turn), operand.spec) if by_hand else None
            results.append(Quantized(operand.out, operand.values if decoded is None else decoded))
        return results

    def _decode(self, packed: Packed, groups: RowGroups, cols: int, turn: bool, spec: QuantSpec) -> torch.Tensor:
        """The values of `Decoded`."""
        scale = packed.tensor_scale if spec.power_of_two else None
        if not self._is_reference:
            out = Form.DECODED.empty(packed.codes.new_empty(0, cols), groups, turn)[1]
            self._backend.decode_operand(packed.codes, packed.scales, scale, groups, cols, turn, out)
            return out
        values, parts = decode_values(packed.codes, packed.scales), []
        for group, (plain, padded) in enumerate(groups.extents()):
            end = padded.stop if groups.offsets is not None else None
            part = values[:, padded.start : end] if turn else values[padded][: plain.stop - plain.start]
            parts.append(part if scale is None else part * scale[group])
        return torch.cat(parts, dim=int(turn)).bfloat16()

    def _by_reference(self, x: torch.Tensor, groups: RowGroups, specs: Specs) -> list[Packed]:
        """For specs of the general quantizer, whose failure must not count against what reads their operands."""
        host = Trials(ReferenceBackend(), torch.device("cpu"), self._align)
        on_host = groups._replace(offsets=None if groups.offsets is None else groups.offsets.cpu())
        layouts = host._quantize(x.cpu(), on_host, specs)
        return [Packed(*(part.to(self._device) for part in layout.packed.tensors())) for layout in layouts]

    def _wide_range(self) -> torch.Tensor:
        """With rows so small that their scales are subnormal."""
        x = self._data(sum(_SPLITS), 80)
        x[::7] *= 2.0**-16
        return x

    def _bytes(self, x: torch.Tensor, cases: list[tuple[RowGroups, Specs]]) -> Results:
        return [part for case in cases for layout in self._quantize(x, *case) for part in layout.packed.tensors()[:3]]

    def general_quantizer(self) -> Results:
        x = self._wide_range().half()
        return self._bytes(x, list(itertools.product((RowGroups.dense(len(x)), self._groups()), _GENERAL)))

    def specialised_quantizers(self) -> Results:
        """One kernel serves dense and grouped tensors, so they take turns."""
        x = self._wide_range()
        both = RowGroups.dense(len(x)), self._groups()
        return self._bytes(x, [*zip(itertools.cycle(both), SPECIALISED), *zip(both[::-1], SPECIALISED, strict=False)])

    def written_values(self) -> Results:
        x, groups = self._wide_range(), self._groups()
        cases = [(groups, specs) for specs in SPECIALISED[:3]] + [(RowGroups.dense(len(x)), SPECIALISED[3])]
        layouts = [layout for case in cases for layout in self._quantize(x, *case, Form.DECODED_AND_PACKED)]
        return [layout.values for layout in layouts if layout.values is not None]

    def decoding_and_padding(self) -> Results:
        groups, x = self._groups(), self._wide_range()
        decoded, restored, padded = self._data(*x.shape), self._data(*x.shape), self._data(groups.padded_rows, 80)
        self._backend.dequantize(self._quantize(x, RowGroups.dense(len(x)), (QuantSpec(), None))[0].packed, decoded)
        self._backend.pad_rows(decoded, padded, groups, True)
        self._backend.pad_rows(padded, restored, groups, False)
        layouts = enumerate(self._quantize(x, groups, _FAST_INPUT))
        return [
            padded,
            restored,
            *(self._decode(one.packed, groups, 80, bool(turn), _SEARCH4) for turn, one in layouts),
        ]

    def statistics(self) -> Results:
        x, groups = self._data(sum(_SPLITS), 64), self._groups()
        sums = torch.empty(len(_GENERAL), 2, groups.size, len(SUMS), dtype=torch.float64, device=self._device)
        for specs, outs in zip(_GENERAL, sums, strict=True):
            for turn, (spec, layout) in enumerate(zip(specs, self._by_reference(x, groups, specs), strict=True)):
                assert spec is not None
                self._backend.statistics(x, groups, spec, layout, bool(turn), outs[turn])
        # Each kind of sum is judged against its own largest value, which must not be zero.
        return list((sums + 1).unbind(dim=-1))

    def dense_products(self, packed: bool, m: int, n: int) -> Results:
        """In float32, in bfloat16, and added to a gradient."""
        x, w, rows, dense = self._data(m, 160), self._data(n, 160), RowGroups.dense(m), RowGroups.dense(n)
        a = self._quantize(x, rows, (_SEARCH4, None))[0].packed if packed else x
        # With a scale for each row, `scaled_mm` is called in its other form.
        by_row = self._by_reference(w, dense, (QuantSpec(tensor_scale="row"), None))[0]
        plain = self._quantize(w, dense, (QuantSpec(), None))[0].packed
        total = self._data(m, n, dtype=torch.float32)
        self._backend.gemm(a, plain, rows, False, total, True)
        products = (plain, torch.bfloat16), (by_row, torch.float32)
        return [total, *(self._backend.product(a, b, rows, False, dtype) for b, dtype in products)]

    def grouped_products(self, form: Form) -> Results:
        """An expert layer's three, with the weight gradient added to a float32 one."""
        tokens, count, n, backend = self._groups(), len(_SPLITS), 32, self._backend
        stack = RowGroups.of_sizes([n] * count, self._align, self._device)
        x, dy, weight = self._data(tokens.rows, 96), self._data(tokens.rows, n), self._data(count * n, 96)
        rows = [self._quantize(each, tokens, (_SEARCH4, None), form)[0].packed for each in (x, dy)]
        columns = [self._quantize(each, tokens, (None, _FAST_INPUT[1]))[0].packed for each in (dy, x)]
        weights = self._quantize(weight, stack, (_SEARCH4, _SEARCH4), form)
        total = self._data(count, n, 96, dtype=torch.float32)
        backend.gemm(columns[0], columns[1], tokens, True, total, True)
        return [total] + [
            backend.product(
                rows[turn], weights[turn].packed.stacked(count, n, bool(turn)), tokens, False, torch.bfloat16
            )
            for turn in (0, 1)
        ]

    def _float_product(
        self, a: torch.Tensor, b: torch.Tensor, groups: RowGroups, total: torch.Tensor | None = None
    ) -> torch.Tensor:
        if self._is_reference:
            return self._backend.float_product(a.float(), b.float(), groups, total)
        return self._backend.float_product(a, b, groups, total)

    def added_float_product(self) -> Results:
        total = self._data(24, 40, dtype=torch.float32)
        return [self._float_product(self._data(48, 24).t(), self._data(48, 40), RowGroups.dense(48), total)]

    def _padded_columns(self, x: torch.Tensor, groups: RowGroups) -> torch.Tensor:
        padded = x.new_empty(groups.padded_rows, x.shape[1])
        self._backend.pad_rows(x, padded, groups, True)
        return padded.t().contiguous()

    def own_float_products(self) -> Results:
        """In the types that never go to PyTorch's grouped product."""
        return [*self.grouped_float_products(False, torch.float16), *self.grouped_float_products(False, torch.float32)]

    def grouped_float_products(self, as_values: bool, dtype: torch.dtype = torch.bfloat16) -> Results:
        """An expert layer's three, and the weight gradient again, added to a float32 one."""
        tokens = self._groups((LARGE_GROUP + 3, 0, 2 * LARGE_GROUP) if as_values else _SPLITS)
        shapes = (tokens.rows, 48), (tokens.rows, 16), (tokens.size, 16, 48)
        x, dy, weight = (self._data(*shape, dtype=dtype) for shape in shapes)
        results = [self._float_product(x, weight.mT, tokens), self._float_product(dy, weight, tokens)]
        for total in (None, self._data(*weight.shape, dtype=torch.float32)):
            results.append(self._float_product(dy.t(), x, tokens, total))
        if as_values:
            # The layouts of `Decoded`.
            turned = self._data(48, tokens.size, 64)[..., :16].permute(1, 2, 0)
            columns = [self._padded_columns(each, tokens) for each in (dy, x)]
            results += [
                self._float_product(dy, turned, tokens),
                self._float_product(columns[0], columns[1].t(), tokens),
            ]
        return results
