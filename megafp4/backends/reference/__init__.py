"""The reference backend: plain PyTorch on any device, one group at a time."""

from __future__ import annotations

from collections.abc import Iterator

import torch
import torch.nn.functional as F

from megafp4.backends.base import Backend, Operand
from megafp4.backends.reference.blocks import quantize_matrix, rotate, tensor_scale
from megafp4.backends.reference.noise import draw_noise
from megafp4.backends.reference.power_of_two import narrow
from megafp4.backends.reference.producers import produce, record_fields
from megafp4.backends.reference.statistics import matrix_sums
from megafp4.format import BLOCK, Packed, Placement, QuantSpec, RowGroups, block_count
from megafp4.format.minifloat import e2m1_value, e4m3_value, pack_codes, unpack_codes
from megafp4.format.producers import DraftedRows, Producer


def _padded_groups(x: torch.Tensor, groups: RowGroups) -> Iterator[tuple[int, slice, torch.Tensor]]:
    """Yield each non-empty group of `x`: its number, its padded rows, and its values with zeros up to whole blocks."""
    for group, (plain, padded) in enumerate(groups.extents()):
        rows = x[plain]
        height = block_count(padded.stop - padded.start) * BLOCK
        if height and x.shape[1]:
            yield group, padded, F.pad(rows, (0, -x.shape[1] % BLOCK, 0, height - len(rows)))


def _oriented(matrix: torch.Tensor, operand: Operand, transposed: bool) -> torch.Tensor:
    """Return `matrix` in float32 as it is to be quantized: transposed if asked, then rotated if the spec says so."""
    matrix = matrix.t() if transposed else matrix
    return rotate(matrix) if operand.spec.hadamard else matrix.float()


def _group_amax(operand: Operand, transposed: bool, group: int, padded: slice) -> torch.Tensor:
    """Return a view of the part of `operand.amax` that belongs to `group`, whose padded rows are `padded`."""
    by_padded_row = operand.spec.tensor_scale == "row" and not transposed
    return operand.amax[0, padded] if by_padded_row else operand.amax[group]


def decode_values(codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """Return each code times its block's scale, as float32 [..., blocks * 16]. The tensor scale is not applied.

    `codes` is uint8 [..., blocks * 8], with two codes a byte, and `scales` holds the E4M3 bytes, [..., blocks].
    """
    return e2m1_value(unpack_codes(codes)) * e4m3_value(scales).repeat_interleave(BLOCK, dim=-1)


def _scale_column(operand: Packed, group: int, rows: slice) -> torch.Tensor:
    """Return the tensor scale of the `rows` of `group` as a column, [rows or 1, 1], to multiply a product by."""
    scale = operand.tensor_scale[group if len(operand.tensor_scale) > 1 else 0]
    return (scale if len(scale) == 1 else scale[rows]).unsqueeze(1)


class ReferenceBackend(Backend):
    """The backend in plain PyTorch. It is slow, runs on any device, and defines the bytes that all others must give.

    `Backend` describes each method's arguments.
    """

    def describe(self, device: torch.device) -> str:
        """Return the backend's name, which is the same on every device."""
        return "reference (plain PyTorch)"

    def amax(self, x: torch.Tensor, groups: RowGroups, rowwise: Operand | None, transposed: Operand | None) -> None:
        """Fill each operand's `amax` with the largest magnitude of each group or row of `x`, after any rotation."""
        for operand, is_transposed in ((rowwise, False), (transposed, True)):
            if operand is None:
                continue
            operand.amax.zero_()
            for group, padded, matrix in _padded_groups(x, groups):
                row_amaxes = _oriented(matrix, operand, is_transposed).abs().amax(dim=1)
                amax = _group_amax(operand, is_transposed, group, padded)
                amax.copy_((row_amaxes[: len(amax)] if operand.spec.tensor_scale == "row" else row_amaxes.amax()).abs())

    def encode(
        self,
        x: torch.Tensor,
        groups: RowGroups,
        rowwise: Operand | None,
        transposed: Operand | None,
        draw: torch.Tensor | None,
        placement: Placement,
    ) -> None:
        """Fill each operand's `out` by running `quantize_matrix` on each group of `x`, one layout after the other."""
        for operand, is_transposed in ((rowwise, False), (transposed, True)):
            if operand is None:
                continue
            if operand.spec.power_of_two:
                self.amax(x, groups, *((None, operand) if is_transposed else (operand, None)))
            self._encode_operand(x, groups, operand, is_transposed, draw, placement)

    def produce(self, producer: Producer) -> torch.Tensor:
        """Return the matrix that `producer` stands for."""
        return produce(producer).contiguous()

    def place_rows(self, rows: DraftedRows, groups: RowGroups, rowwise: Operand) -> None:
        """Copy the codes and the wide scales to their padded rows, and find the largest amax in each group."""
        assert rowwise.out is not None and rowwise.wide_scales is not None
        codes, wide_scales, amaxes = record_fields(rows)
        self.pad_rows(codes, rowwise.out.codes, groups, to_padded=True)
        self.pad_rows(wide_scales, rowwise.wide_scales, groups, to_padded=True)
        self.amax(amaxes.unsqueeze(1), groups, rowwise, None)

    def narrow_scales(self, groups: RowGroups, cols: int, rowwise: Operand | None, transposed: Operand | None) -> None:
        """Fill each operand's tensor scale from its amax, and turn its wide scales into E4M3 bytes with `narrow`."""
        for operand, is_transposed in ((rowwise, False), (transposed, True)):
            if operand is None:
                continue
            spec, out, wide_scales = operand.spec, operand.out, operand.wide_scales
            assert isinstance(out, Packed) and wide_scales is not None
            out.tensor_scale.copy_(tensor_scale(spec, operand.amax).decode)
            for group, (_, padded) in enumerate(groups.extents()):
                blocks = slice(padded.start // BLOCK, block_count(padded.stop))
                region = (slice(None), blocks) if is_transposed else (padded,)
                out.scales[region] = narrow(wide_scales[region], out.tensor_scale[group], spec.random)

    def _encode_operand(
        self,
        x: torch.Tensor,
        groups: RowGroups,
        operand: Operand,
        transposed: bool,
        draw: torch.Tensor | None,
        placement: Placement,
    ) -> None:
        spec, out = operand.spec, operand.out
        assert out is not None
        out_scales = out.scales if operand.wide_scales is None else operand.wide_scales
        if not spec.power_of_two:
            out.tensor_scale.copy_(tensor_scale(spec, operand.amax).decode)
        # Without the rotation both layouts hold the same tiles, so they are quantized as they lie and then
        # transposed.
        transpose_codes = transposed and spec.tiled and not spec.hadamard
        transpose_values = transposed and not transpose_codes
        for group, padded, matrix in _padded_groups(x, groups):
            values = _oriented(matrix, operand, transpose_values)
            amax = _group_amax(operand, transposed, group, padded)
            if spec.tensor_scale == "row":
                amax = F.pad(amax, (0, len(values) - len(amax)))
            noise = None
            if spec.random:
                rows = placement.rows.indices(matrix.shape[0], x.device)
                cols = placement.cols.indices(matrix.shape[1], x.device)
                signed_key = (operand.key + 2**63) % 2**64 - 2**63
                key = signed_key if draw is None else draw + signed_key
                noise_rows, noise_cols = (cols, rows) if transpose_values else (rows, cols)
                noise = draw_noise(spec, key, placement.first_group + group, noise_rows, noise_cols)
            codes, scales = quantize_matrix(values, spec, amax, noise)
            if transpose_codes:
                codes, scales = codes.t(), scales[::BLOCK].t().repeat_interleave(BLOCK, dim=0)
            if transposed:
                first, end = padded.start // BLOCK, block_count(padded.stop)
                out.codes[:, first * BLOCK // 2 : end * BLOCK // 2] = pack_codes(codes[: x.shape[1]])
                out_scales[:, first:end] = scales[: x.shape[1]]
            else:
                out.codes[padded] = pack_codes(codes[: padded.stop - padded.start])
                out_scales[padded] = scales[: padded.stop - padded.start]

    def statistics(
        self, x: torch.Tensor, groups: RowGroups, spec: QuantSpec, operand: Packed, transposed: bool, sums: torch.Tensor
    ) -> None:
        """Fill each row of `sums` by running `matrix_sums` on one group of `x` and its part of `operand`."""
        sums.zero_()
        scaled = Operand(spec, operand.tensor_scale)
        for group, (plain, padded) in enumerate(groups.extents()):
            rows, cols = x[plain].shape
            if not rows or not cols:
                continue
            values = _oriented(F.pad(x[plain], (0, -cols % BLOCK, 0, -rows % BLOCK)), scaled, transposed)
            unpadded = slice(padded.start, padded.start + rows)
            if transposed:
                first, end = unpadded.start // BLOCK, block_count(unpadded.stop)
                codes, scales = operand.codes[:, first * BLOCK // 2 : end * BLOCK // 2], operand.scales[:, first:end]
            else:
                codes, scales = operand.codes[unpadded], operand.scales[unpadded]
            scale = _group_amax(scaled, transposed, group, unpadded).unsqueeze(1)
            sums[group] = matrix_sums(values, codes, scales, scale, rows if transposed else cols, spec.tiled)

    def dequantize(self, source: Packed, out: torch.Tensor) -> None:
        """Fill `out` with code × block scale × tensor scale of `source`, multiplied in float32."""
        out.copy_(decode_values(source.codes, source.scales)[:, : out.shape[1]] * source.tensor_scale.t())

    def gemm(
        self,
        a: Packed | torch.Tensor,
        b: Packed,
        groups: RowGroups,
        over_contraction: bool,
        out: torch.Tensor,
        accumulate: bool,
    ) -> None:
        """Write or add `a @ b.T` to `out` for each group: decode, multiply in float64, then apply the tensor scales."""
        whole = slice(None)
        for group, (plain, padded) in enumerate(groups.extents()):
            if over_contraction:
                first = padded.start // BLOCK
                blocks = slice(first, first + block_count(plain.stop - plain.start))
                code_bytes = slice(blocks.start * BLOCK // 2, blocks.stop * BLOCK // 2)
                rows, target = whole, out[group]
                right = decode_values(b.codes[:, code_bytes], b.scales[:, blocks])
            else:
                blocks = code_bytes = whole
                rows, target = slice(padded.start, padded.start + plain.stop - plain.start), out[plain]
                right = (
                    decode_values(b.codes[group], b.scales[group])
                    if b.codes.dim() == 3
                    else decode_values(b.codes, b.scales)
                )
            left = (
                decode_values(a.codes[rows, code_bytes], a.scales[rows, blocks]) if isinstance(a, Packed) else a[plain]
            )
            # float64 keeps autocast and TF32 out of the definition, and has the range for both tensor scales.
            product = left.double() @ right.double().t()
            if isinstance(a, Packed):
                product = product * _scale_column(a, group, rows)
            product = (product * _scale_column(b, group, whole).t()).float()
            target.copy_(product + target if accumulate else product)

    def pad_rows(self, source: torch.Tensor, out: torch.Tensor, groups: RowGroups, to_padded: bool) -> None:
        """Zero `out`, then copy each group's rows of `source` to their padded place, or back without `to_padded`."""
        out.zero_()
        for plain, padded in groups.extents():
            unpadded = slice(padded.start, padded.start + plain.stop - plain.start)
            out[unpadded if to_padded else plain] = source[plain if to_padded else unpadded]


def create(name: str, variant: str | None) -> Backend:
    """Return the reference backend, which was asked for as `name`. It has no variants, so `variant` must be None."""
    if variant is not None:
        raise ValueError(f"the {name!r} backend has one code path, got {variant!r}")
    return ReferenceBackend()
