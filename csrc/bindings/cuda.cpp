// Built twice: as _cuda, and against the emulator as _cuda_emulated.
#include "bindings/records.h"
#include "cuda/kernels.h"
#ifdef MEGAFP4_EMULATED
#include "emulator/emulator.h"
#endif

using namespace megafp4;

PYBIND11_MODULE(MEGAFP4_MODULE, module) {
  bindings::bind_records(module);
  bindings::record<cuda::Target, int, void*>(module, "Target");
  module.def("amax", &cuda::amax);
  module.def("encode", &cuda::encode);
  module.def("statistics", &cuda::statistics);
  module.def("dequantize", &cuda::dequantize);
  module.def("swizzle_scales", &cuda::swizzle_scales);
  module.def("pad_rows", &cuda::pad_rows);
  module.def("group_offsets", &cuda::group_offsets);
  module.def("gemm_decoding", &cuda::gemm_decoding);
  module.def("gemm_block_scaled", &cuda::gemm_block_scaled);
  module.def("gemm_few_rows", &cuda::gemm_few_rows);
#ifdef MEGAFP4_EMULATED
  module.def("configure", [](int sm, bool reversed) { emulator::settings() = {sm, reversed}; });
#else
  module.attr("architectures") = MEGAFP4_ARCHITECTURES;
#endif
}
