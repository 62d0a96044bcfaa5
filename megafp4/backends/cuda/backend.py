"""What the CUDA backend does alike on a GPU and in the emulator."""

from __future__ import annotations

from abc import abstractmethod

import torch

from megafp4.backends.base import Backend, Operand, fits_grouped_mm, float_product_shape, product_shape
from megafp4.backends.cuda import torch_gemms
from megafp4.backends.cuda.library import LibraryProducts, float32_sums
from megafp4.backends.cuda.paths import LARGE_GROUP, LARGE_SIDE, MOST_GROUPS, Gemm, Paths
from megafp4.backends.cuda.self_check import KERNELS, Findings, check_paths
from megafp4.backends.cuda.trials import FAST_GRADIENT, FAST_INPUT
from megafp4.backends.native import NativeBackend, float_gemm_args, gemm_args, matrix_args, operand_args
from megafp4.format import BLOCK, Form, Packed, Placement, QuantSpec, RowGroups
from megafp4.format.checks import PLAIN_TENSORS
from megafp4.format.layout import SWIZZLE_BLOCKS, SWIZZLE_ROWS
from megafp4.format.producers import DraftedRows, Normalized, Producer, SwiGLU, SwiGLUGradient

# Decoding needs to know only whether each row has a tensor scale of its own.
_DECODED_SPECS = QuantSpec(), QuantSpec(tensor_scale="row")
# The pairs of specs that csrc/cuda/encode_produced.cu has a kernel for.
_FUSED_SPECS: dict[type, list[tuple[QuantSpec | None, ...]]] = {
    SwiGLU: [FAST_INPUT],
    Normalized: [FAST_INPUT],
    SwiGLUGradient: [FAST_GRADIENT],
    DraftedRows: [(None, FAST_INPUT[1]), (None, FAST_GRADIENT[1])],
}
_TORCH_GEMMS = {
    Gemm.CUBLAS: torch_gemms.decode_then_mm,
    Gemm.SCALED_MM: torch_gemms.scaled_mm,
    Gemm.SCALED_GROUPED_MM: torch_gemms.scaled_grouped_mm,
}


def _aligned(tensor: torch.Tensor) -> torch.Tensor:
    """A view into a user's buffer may start anywhere, and the kernels load 16 bytes at a time."""
    return tensor if tensor.data_ptr() % 16 == 0 else tensor.clone()


def _by_rows(matrix: torch.Tensor) -> torch.Tensor:
    return matrix if matrix.stride(-1) == 1 else matrix.contiguous()


def _aligned_codes(packed: Packed) -> Packed:
    return packed if packed.codes.data_ptr() % 16 == 0 else packed._replace(codes=packed.codes.clone())


def _aligned_operand(a: Packed | torch.Tensor) -> Packed | torch.Tensor:
    return _aligned_codes(a) if isinstance(a, Packed) else _aligned(a)


def _has_fused_kernel(producer: Producer, operands: tuple[Operand | None, ...], placement: Placement) -> bool:
    """Return whether one has these specs. They take bfloat16 in aligned pieces of 8 elements."""
    (rows, cols), dtype, _ = producer.like
    activation = producer.activation if isinstance(producer, SwiGLUGradient) else producer
    matrices = [activation.gate, activation.up] if isinstance(activation, SwiGLU) else []
    matrices += [producer.x, producer.gain[None]] if isinstance(producer, Normalized) else []
    matrices += [producer.upstream] if isinstance(producer, SwiGLUGradient) else []
    return (
        dtype == torch.bfloat16
        and rows * cols > 0
        and cols % 8 == placement.rows.segment % BLOCK == placement.cols.segment % BLOCK == 0
        and all(matrix.data_ptr() % 16 == matrix.stride(0) % 8 == matrix.shape[1] % 8 == 0 for matrix in matrices)
        and any(
            all(operand is None or operand.spec == spec for operand, spec in zip(operands, specs, strict=True))
            for specs in _FUSED_SPECS[type(producer)]
        )
    )


class CudaBackend(LibraryProducts):
    """Chooses between our CUDA kernels and PyTorch's products. `Backend` describes the methods' arguments."""

    decodes_operands = has_graphs = fuses_plain_swiglu = True

    @abstractmethod
    def paths(self, device: torch.device) -> Paths:
        """Return which kernel or product does each kind of work on `device`."""

    @abstractmethod
    def on_paths(self, device: torch.device, paths: Paths) -> CudaBackend:
        """Return a backend that takes these paths without checking them first, for the self-checks."""

    def findings(self, device: torch.device) -> Findings:
        """Run the self-checks on `device`, and return what they found."""
        return check_paths(self.on_paths, device, self.paths(device))

    def swizzles(self, device: torch.device) -> bool:
        """Return whether a path on `device` ends in one of PyTorch's FP4 products."""
        paths = self.paths(device)
        return paths.grouped is Gemm.SCALED_GROUPED_MM or Gemm.SCALED_MM in (paths.small_dense, paths.large_dense)

    def group_alignment(self, device: torch.device) -> int:
        """Return 128 rows where the scales are swizzled, and 64 elsewhere."""
        # The quantizers take 64 rows at a time.
        return SWIZZLE_ROWS if self.swizzles(device) else SWIZZLE_BLOCKS * BLOCK

    def best_form(self, tokens: RowGroups, weight: torch.Tensor, dtype: torch.dtype) -> Form:
        """Return the form that PyTorch's product takes, where the sizes make that the fastest path."""
        paths, sides = self.paths(weight.device), weight.shape[-2:]
        if tokens.offsets is None:
            to_library = paths.large_dense is Gemm.CUBLAS and min(tokens.rows, *sides) >= LARGE_SIDE
        elif paths.grouped is Gemm.SCALED_GROUPED_MM:
            return Form.COMPACT
        else:
            fits = sides[0] % 8 == sides[1] % 8 == 0 and min(sides) > 0 and tokens.size < MOST_GROUPS
            to_library = paths.grouped_floats is Gemm.GROUPED_MM and fits and tokens.rows >= LARGE_GROUP * tokens.size
        return Form.DECODED if to_library and paths.writes_values and dtype == torch.bfloat16 else Form.PACKED

    def group_offsets(
        self, splits: torch.Tensor, offsets: torch.Tensor, rows: int, capacity: int, align: int
    ) -> torch.Tensor | None:
        """Find the offsets and their ends in one launch."""
        ends = offsets.new_empty(2, len(splits), dtype=torch.int32)
        args = (splits.data_ptr(), offsets.data_ptr(), len(splits), rows, capacity, align, ends.data_ptr())
        self._launch("group_offsets", args, offsets.device)
        return ends

    def seal_records(self, x: torch.Tensor, codes: torch.Tensor, wide_scales: torch.Tensor) -> torch.Tensor:
        """Take one launch for whole blocks of bfloat16."""
        if not self._has_row_kernel(x, BLOCK):
            return super().seal_records(x, codes, wide_scales)
        records = codes.new_empty(len(x), DraftedRows.record_bytes(x.shape[1]))
        args = matrix_args(x), codes.data_ptr(), wide_scales.data_ptr(), records.data_ptr(), records.shape[1]
        self._launch("seal_records", args, x.device)
        return records

    def sum_rows(self, rows: torch.Tensor, order: torch.Tensor, weights: torch.Tensor | None) -> torch.Tensor:
        """Take one launch for bfloat16, which reads 16 bytes a thread."""
        return (NativeBackend if self._has_row_kernel(rows, 8) else Backend).sum_rows(self, rows, order, weights)

    def _has_row_kernel(self, x: torch.Tensor, multiple: int) -> bool:
        fits = type(x) in PLAIN_TENSORS and x.dtype == torch.bfloat16 and x.is_contiguous() and x.numel() > 0
        return fits and x.shape[1] % multiple == x.data_ptr() % 16 == 0 and self.paths(x.device).fused

    def encode_produced(
        self,
        producer: Producer,
        groups: RowGroups,
        rowwise: Operand | None,
        transposed: Operand | None,
        draw: torch.Tensor | None,
        placement: Placement,
    ) -> None:
        """Take one launch for the specs of `fast` in bfloat16. Otherwise write the matrix, and encode that."""
        paths = self.paths(producer.like[2])
        fused = paths.fused and paths.specialised and _has_fused_kernel(producer, (rowwise, transposed), placement)
        encode = NativeBackend.encode_produced if fused else Backend.encode_produced
        encode(self, producer, groups, rowwise, transposed, draw, placement)

    def statistics(
        self, x: torch.Tensor, groups: RowGroups, spec: QuantSpec, operand: Packed, transposed: bool, sums: torch.Tensor
    ) -> None:
        """Compare all groups in one launch, from an aligned copy of the codes if need be."""
        super().statistics(x, groups, spec, _aligned_codes(operand), transposed, sums)

    def dequantize(self, source: Packed, out: torch.Tensor) -> None:
        """Decode in one launch, from an aligned copy of the codes if need be."""
        super().dequantize(_aligned_codes(source), out)

    def decode_operand(
        self,
        codes: torch.Tensor,
        scales: torch.Tensor,
        tensor_scale: torch.Tensor | None,
        groups: RowGroups,
        cols: int,
        transposed: bool,
        out: torch.Tensor,
    ) -> None:
        """Decode all groups in one launch."""
        spec = _DECODED_SPECS[tensor_scale is not None and tensor_scale.shape[1] > 1]
        # An empty tensor is a null pointer to the kernel, which reads no amax.
        scale = scales[:0] if tensor_scale is None else tensor_scale
        operand = Operand(spec, scale, Packed(_aligned(codes), scales, scale), values=out)
        args = operand_args(groups, cols, None if transposed else operand, operand if transposed else None, out.dtype)
        self._launch("decode_operand", args, out.device)

    def gemm(
        self,
        a: Packed | torch.Tensor,
        b: Packed,
        groups: RowGroups,
        over_contraction: bool,
        out: torch.Tensor,
        accumulate: bool,
    ) -> None:
        """Multiply on the path that these operands and sizes have on this GPU."""
        paths = self.paths(out.device)
        path = paths.choose(isinstance(a, Packed), groups.offsets is not None, *out.shape[-2:])
        a, b = _aligned_operand(a), _aligned_codes(b)
        product = torch_gemms.Product(a, b, groups, over_contraction, out.dtype, out, accumulate)
        if paths.adds_in_cudnn and self.swizzles(out.device) and torch_gemms.fits_cudnn(product):
            torch_gemms.add_in_cudnn(self, product)
        elif path in KERNELS:
            self._launch(KERNELS[path], gemm_args(a, b, groups, over_contraction, out, accumulate), out.device)
        else:
            _TORCH_GEMMS[path](self, product)

    def product(
        self, a: Packed | torch.Tensor, b: Packed, groups: RowGroups, over_contraction: bool, dtype: torch.dtype
    ) -> torch.Tensor:
        """Multiply as `gemm` does, and keep the result of one of PyTorch's products without a copy."""
        packed = isinstance(a, Packed)
        shape = product_shape(a.codes if isinstance(a, Packed) else a, b.codes, groups, over_contraction)
        path = self.paths(b.codes.device).choose(packed, groups.offsets is not None, *shape[-2:])
        if path in KERNELS or 0 in shape or b.codes.numel() == 0:
            return super().product(a, b, groups, over_contraction, dtype)
        product = torch_gemms.Product(_aligned_operand(a), _aligned_codes(b), groups, over_contraction, dtype)
        # Autograd forbids changing a layer's output in place while it counts as a view.
        return _TORCH_GEMMS[path](self, product).view(shape).detach()

    def float_product(
        self, a: torch.Tensor, b: torch.Tensor, groups: RowGroups, total: torch.Tensor | None
    ) -> torch.Tensor:
        """Multiply in PyTorch where it takes the operands, and else in our own kernel. Neither waits for the device."""
        paths = self.paths(a.device)
        if groups.offsets is None:
            if total is not None and total.dtype == torch.float32 != a.dtype and paths.adds_in_cublas and a.numel():
                return self.add_mm_float32(a, b, total)
            with float32_sums():
                return super().float_product(a, b, groups, total)
        if any(type(tensor) not in PLAIN_TENSORS for tensor in (a, b)):
            # A fake tensor or a subclass may have no memory for a kernel to read.
            return super().float_product(a, b, groups, total)
        if total is not None and not total.is_contiguous():
            return total.add_(self.float_product(a, b, groups, None))
        length = len(b) if b.dim() == 2 else len(a)
        fits = a.dtype == torch.bfloat16 and groups.size < MOST_GROUPS and fits_grouped_mm(a, b)
        adds_little = total is not None and groups.rows < LARGE_GROUP * groups.size
        if paths.grouped_floats is Gemm.GROUPED_MM and fits and not adds_little:
            result = self.grouped_mm(a, b, groups.ends(padded=length != groups.rows))
            self.fill_unwritten(result, groups)
            return result if total is None else total.add_(result)
        out = a.new_empty(float_product_shape(a, b, groups)) if total is None else total
        if out.numel():
            self.float_gemm_kernel(a, b, groups.starts_along(length), out, total is not None)
        return out

    def float_gemm_kernel(
        self, a: torch.Tensor, b: torch.Tensor, offsets: torch.Tensor, out: torch.Tensor, accumulate: bool
    ) -> None:
        """Write or add `F.grouped_mm(a, b)` to `out`, given the groups' starts and then their end as int64 `offsets`.

        Either [rows, k] · [groups, k, n] gives [rows, n], or [m, rows] · [rows, n] gives [groups, m, n]. If the last
        offset is not `rows`, all of `out` becomes NaN.
        """
        # The kernel reads tokens as rows, and a weight by rows or by columns.
        if b.dim() == 2:
            a, b = _by_rows(a.t()).t(), _by_rows(b)
        else:
            a, b = _by_rows(a), b if b.stride(1) == 1 else _by_rows(b)
        self._launch("gemm_floats", float_gemm_args(a, b, offsets, out, accumulate), out.device)
