"""Small, seeded pieces of what training launches. The self-checks run each on a GPU and on the reference backend."""

from __future__ import annotations

import dataclasses
import itertools

import torch

from megafp4.backends.base import SUMS, Backend
from megafp4.backends.cuda.paths import LARGE_GROUP
from megafp4.backends.encoding import Target, draft_records, encode
from megafp4.backends.reference import ReferenceBackend, decode_values
from megafp4.format import NO_DRAW, Form, Layout, Layouts, Packed, Placement, QuantSpec, RowGroups
from megafp4.format.layout import Axis
from megafp4.format.producers import DraftedRows, Normalized, Producer, SwiGLU, SwiGLUGradient

Specs = tuple[QuantSpec | None, QuantSpec | None]
Results = list[torch.Tensor]


def _with_rotation(spec: QuantSpec) -> Specs:
    return spec, dataclasses.replace(spec, hadamard=True)


_SEARCH4 = QuantSpec("search4", "integer_mse", tensor_scale="pow2")
FAST_INPUT = _SEARCH4, QuantSpec(hadamard=True, tensor_scale="pow2")
FAST_GRADIENT = _with_rotation(QuantSpec(rounding="unbiased_fast", tensor_scale="pow2"))
#: The row-wise and transposed specs that have a kernel of their own: each recipe's input, weight and gradient.
SPECIALISED: list[Specs] = [
    FAST_INPUT,
    (_SEARCH4, _SEARCH4),
    FAST_GRADIENT,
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

    def _quantize(
        self, x: torch.Tensor | Producer, groups: RowGroups, specs: Specs, form: Form = Form.PACKED
    ) -> list[Layout]:
        """Return the layouts that `specs` has. The reference's values are decoded from its bytes."""
        written = Form.PACKED if self._is_reference else form
        targets = Layouts(*(Target(spec, written, key) if spec else None for key, spec in enumerate(specs, 7)))
        made = encode(self._backend, x, groups, targets, NO_DRAW, Placement(Axis(32), Axis(16, 32, 64)))
        return [
            layout
            if written is form or form is Form.COMPACT
            else self._decoded(layout, groups, made.shape[1], transposed)
            for transposed, layout in ((False, made.rowwise), (True, made.transposed))
            if layout is not None
        ]

    def _decoded(self, layout: Layout, groups: RowGroups, cols: int, transposed: bool) -> Layout:
        """Return `layout` with the values of `Form.DECODED`."""
        packed = layout.packed
        scale = packed.tensor_scale if layout.spec.power_of_two else None
        if not self._is_reference:
            out = packed.codes.new_empty(Form.DECODED.shapes(groups, cols, transposed)[1] or (), dtype=torch.bfloat16)
            self._backend.decode_operand(packed.codes, packed.scales, scale, groups, cols, transposed, out)
            return layout._replace(values=out)
        values, parts = decode_values(packed.codes, packed.scales), []
        for group, (plain, padded) in enumerate(groups.extents()):
            end = padded.stop if groups.offsets is not None else None
            part = values[:, padded.start : end] if transposed else values[padded][: plain.stop - plain.start]
            parts.append(part if scale is None else part * scale[group])
        return layout._replace(values=torch.cat(parts, dim=int(transposed)).bfloat16())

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

    def _bytes(self, x: torch.Tensor | Producer, cases: list[tuple[RowGroups, Specs]]) -> Results:
        return [part for case in cases for layout in self._quantize(x, *case) for part in layout.packed.tensors()[:3]]

    def general_quantizer(self) -> Results:
        """Return the bytes of specs that have no kernel of their own, dense and grouped."""
        x = self._wide_range().half()
        return self._bytes(x, list(itertools.product((RowGroups.dense(len(x)), self._groups()), _GENERAL)))

    def specialised_quantizers(self) -> Results:
        """Return the bytes of each specialised kernel. One serves dense and grouped tensors, so they take turns."""
        x = self._wide_range()
        both = RowGroups.dense(len(x)), self._groups()
        return self._bytes(x, [*zip(itertools.cycle(both), SPECIALISED), *zip(both[::-1], SPECIALISED, strict=False)])

    def written_values(self) -> Results:
        """Return the bfloat16 values that the quantizers write beside their codes."""
        x, groups = self._wide_range(), self._groups()
        cases = [(groups, specs) for specs in SPECIALISED[:3]] + [(RowGroups.dense(len(x)), SPECIALISED[3])]
        layouts = [layout for case in cases for layout in self._quantize(x, *case, Form.DECODED_AND_PACKED)]
        return [layout.values for layout in layouts if layout.values is not None]

    def _producers(self, dtype: torch.dtype) -> tuple[SwiGLU, SwiGLUGradient, DraftedRows]:
        rows = sum(_SPLITS)
        gate, up = (4 * self._data(rows, 144, dtype=dtype)).chunk(2, dim=1)
        activation = SwiGLU(gate, up, self._data(rows, dtype=torch.float32))
        row_dots = self._data(rows, 2, dtype=torch.float32)
        gradient = SwiGLUGradient(activation, self._data(rows, 72, dtype=dtype), range(144), row_dots)
        records = draft_records(ReferenceBackend(), self._wide_range().cpu(), Target(_SEARCH4), NO_DRAW, 0)
        order = torch.arange(rows, dtype=torch.int32, device=self._device) * 7 % rows
        return activation, gradient, DraftedRows(records.to(self._device), order, 80)

    def produced_matrices(self) -> Results:
        """Return SwiGLU, its gradient and drafted rows as floats, and those rows in their row-wise layout."""
        producers = self._producers(torch.float32)
        return [
            *(self._backend.produce(producer) for producer in producers),
            *self._bytes(producers[2], [(self._groups(), (_SEARCH4, None))]),
        ]

    def fused_quantizers(self) -> Results:
        """Return the bytes of each kernel that computes its own input, and the results of those for bfloat16 rows."""
        (activation, gradient, rows), groups = self._producers(torch.bfloat16), self._groups()
        cases = (activation, FAST_INPUT), (gradient, FAST_GRADIENT), (rows, FAST_INPUT), (rows, FAST_GRADIENT)
        results = [part for producer, specs in cases for part in self._bytes(producer, [(groups, specs)])]
        gate, up, upstream = (self._data(groups.rows, 128) for _ in range(3))
        whole = SwiGLUGradient(SwiGLU(gate, up, activation.row_weights), upstream, range(256))
        norm = Normalized(gate, up[0], self._data(groups.rows, dtype=torch.float32))
        results += self._bytes(whole, [(groups, FAST_GRADIENT)]) + self._bytes(norm, [(groups, FAST_INPUT)])
        sums = self._backend.sum_rows(up, rows.order.view(-1, 5), activation.row_weights)
        records = draft_records(self._backend, self._wide_range(), Target(_SEARCH4), NO_DRAW, 0)
        return [*results, sums, records, self._backend.produce(activation), self._backend.produce(gradient)]

    def row_dots(self) -> Results:
        """Return the parts of the row weights' gradient, from the general kernel and from the fused one."""
        general, fused = self._producers(torch.float32)[1], self._producers(torch.bfloat16)[1]
        self._backend.produce(general)
        self._quantize(fused, self._groups(), FAST_GRADIENT)
        return [gradient.row_dots for gradient in (general, fused) if gradient.row_dots is not None]

    def decoding_and_padding(self) -> Results:
        """Return a decoded matrix after padding and after unpadding, and both layouts of a grouped one as values."""
        groups, x = self._groups(), self._wide_range()
        decoded, restored, padded = self._data(*x.shape), self._data(*x.shape), self._data(groups.padded_rows, 80)
        self._backend.dequantize(self._quantize(x, RowGroups.dense(len(x)), (QuantSpec(), None))[0].packed, decoded)
        self._backend.pad_rows(decoded, padded, groups, True)
        self._backend.pad_rows(padded, restored, groups, False)
        rowwise, transposed = self._quantize(x, groups, FAST_INPUT)
        layouts = self._decoded(rowwise, groups, 80, False), self._decoded(transposed, groups, 80, True)
        return [padded, restored, *(layout.values for layout in layouts if layout.values is not None)]

    def statistics(self) -> Results:
        """Return each of `SUMS`, over several specs and both layouts."""
        x, groups = self._data(sum(_SPLITS), 64), self._groups()
        sums = torch.empty(len(_GENERAL), 2, groups.size, len(SUMS), dtype=torch.float64, device=self._device)
        for specs, outs in zip(_GENERAL, sums, strict=True):
            for transposed, (spec, layout) in enumerate(zip(specs, self._by_reference(x, groups, specs), strict=True)):
                assert spec is not None
                self._backend.statistics(x, groups, spec, layout, bool(transposed), outs[transposed])
        # Each kind of sum is judged against its own largest value, which must not be zero.
        return list((sums + 1).unbind(dim=-1))

    def dense_products(self, packed: bool, m: int, n: int) -> Results:
        """Return [m, n] products with a `packed` or a float left side: in float32, in bfloat16, and added up."""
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
        """Return an expert layer's three products from operands in `form`, the weight gradient added in float32."""
        tokens, count, n, backend = self._groups(), len(_SPLITS), 32, self._backend
        stack = RowGroups.of_sizes([n] * count, self._align, self._device)
        x, dy, weight = self._data(tokens.rows, 96), self._data(tokens.rows, n), self._data(count * n, 96)
        rows = [self._quantize(each, tokens, (_SEARCH4, None), form)[0].packed for each in (x, dy)]
        columns = [self._quantize(each, tokens, (None, FAST_INPUT[1]))[0].packed for each in (dy, x)]
        weights = self._quantize(weight, stack, (_SEARCH4, _SEARCH4), form)
        total = self._data(count, n, 96, dtype=torch.float32)
        backend.gemm(columns[0], columns[1], tokens, True, total, True)
        return [total] + [
            backend.product(left, right.packed.stacked(count, n, transposed), tokens, False, torch.bfloat16)
            for left, right, transposed in zip(rows, weights, (False, True), strict=True)
        ]

    def added_weight_gradients(self) -> Results:
        """Return a dense and a grouped weight gradient, each added to a float32 total."""
        totals = []
        for tokens in (RowGroups.dense(128), self._groups()):
            dy, x = (self._quantize(self._data(tokens.rows, n), tokens, (None, FAST_INPUT[1]))[0] for n in (136, 96))
            total = self._data(tokens.size, 136, 96, dtype=torch.float32)
            totals.append(self._backend.add_contracted(dy.packed, x.packed, tokens, total))
        return totals

    def _float_product(
        self, a: torch.Tensor, b: torch.Tensor, groups: RowGroups, total: torch.Tensor | None = None
    ) -> torch.Tensor:
        if self._is_reference:
            return self._backend.float_product(a.float(), b.float(), groups, total)
        return self._backend.float_product(a, b, groups, total)

    def added_float_product(self) -> Results:
        """Return a bfloat16 product that is added to a float32 gradient."""
        total = self._data(24, 40, dtype=torch.float32)
        return [self._float_product(self._data(48, 24).t(), self._data(48, 40), RowGroups.dense(48), total)]

    def _padded_columns(self, x: torch.Tensor, groups: RowGroups) -> torch.Tensor:
        padded = x.new_empty(groups.padded_rows, x.shape[1])
        self._backend.pad_rows(x, padded, groups, True)
        return padded.t().contiguous()

    def own_float_products(self) -> Results:
        """Return grouped float products in the types that never go to PyTorch's grouped product."""
        return [*self.grouped_float_products(False, torch.float16), *self.grouped_float_products(False, torch.float32)]

    def grouped_float_products(self, as_values: bool, dtype: torch.dtype = torch.bfloat16) -> Results:
        """Return an expert layer's three float products, and the weight gradient again, added in float32."""
        tokens = self._groups((LARGE_GROUP + 3, 0, 2 * LARGE_GROUP) if as_values else _SPLITS)
        shapes = (tokens.rows, 48), (tokens.rows, 16), (tokens.size, 16, 48)
        x, dy, weight = (self._data(*shape, dtype=dtype) for shape in shapes)
        results = [self._float_product(x, weight.mT, tokens), self._float_product(dy, weight, tokens)]
        for total in (None, self._data(*weight.shape, dtype=torch.float32)):
            results.append(self._float_product(dy.t(), x, tokens, total))
        if as_values:
            # The layouts of `Form.DECODED`.
            transposed = self._data(48, tokens.size, 64)[..., :16].permute(1, 2, 0)
            columns = [self._padded_columns(each, tokens) for each in (dy, x)]
            results += [
                self._float_product(dy, transposed, tokens),
                self._float_product(columns[0], columns[1].t(), tokens),
            ]
        return results
