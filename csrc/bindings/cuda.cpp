// Built twice: as _cuda, and against the emulator as _cuda_emulated.
#include "bindings/tensors.h"
#include "cuda/kernels.h"
#ifdef MEGAFP4_EMULATED
#include "emulator/emulator.h"
#endif

using namespace megafp4;

template <class Args>
auto bound(void (*kernel)(const Args&, const cuda::Target&)) {
  return [kernel](pybind11::handle args, pybind11::handle target) {
    kernel(bindings::read<Args>(args), bindings::read<cuda::Target>(target));
  };
}

PYBIND11_MODULE(MEGAFP4_MODULE, module) {
  module.def("amax", bound(cuda::amax));
  module.def("encode", bound(cuda::encode));
  module.def("encode_produced", bound(cuda::encode_produced));
  module.def("produce", bound(cuda::produce));
  module.def("place_rows", bound(cuda::place_rows));
  module.def("seal_records", bound(cuda::seal_records));
  module.def("sum_rows", bound(cuda::sum_rows));
  module.def("narrow_scales", bound(cuda::narrow_scales));
  module.def("decode_operand", bound(cuda::decode_operand));
  module.def("fill_unwritten", bound(cuda::fill_unwritten));
  module.def("statistics", bound(cuda::statistics));
  module.def("dequantize", bound(cuda::dequantize));
  module.def("swizzle_scales", bound(cuda::swizzle_scales));
  module.def("pad_rows", bound(cuda::pad_rows));
  module.def("group_offsets", bound(cuda::group_offsets));
  module.def("gemm_decoding", bound(cuda::gemm_decoding));
  module.def("gemm_block_scaled", bound(cuda::gemm_block_scaled));
  module.def("gemm_few_rows", bound(cuda::gemm_few_rows));
  module.def("gemm_floats", bound(cuda::gemm_floats));
#ifdef MEGAFP4_EMULATED
  module.def("configure", [](int sm, bool reversed) { emulator::settings() = {sm, reversed}; });
  module.def("last_launch", [] { return emulator::last_launch; });
#else
  module.attr("architectures") = MEGAFP4_ARCHITECTURES;
#endif
}
