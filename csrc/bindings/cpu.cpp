#include <pybind11/stl.h>

#include "bindings/tensors.h"
#include "cpu/kernels.h"

namespace py = pybind11;
using namespace megafp4;

template <class Args>
py::cpp_function bound(void (*kernel)(const Args&, int)) {
  return py::cpp_function([kernel](py::handle fields, int threads) {
    const Args args = bindings::read<Args>(fields);
    const py::gil_scoped_release unlocked;
    kernel(args, threads);
  });
}

PYBIND11_MODULE(_cpu, module) {
  module.def("instruction_sets", &cpu::instruction_sets);
  module.def("kernels", [](const std::string& instruction_set) {
    using namespace py::literals;
    const cpu::Kernels& kernels = cpu::kernels_for(instruction_set);
    return py::dict("amax"_a = bound(kernels.amax), "encode"_a = bound(kernels.encode),
                    "encode_produced"_a = bound(kernels.encode_produced), "produce"_a = bound(kernels.produce),
                    "place_rows"_a = bound(kernels.place_rows), "sum_rows"_a = bound(kernels.sum_rows),
                    "narrow_scales"_a = bound(kernels.narrow_scales), "statistics"_a = bound(kernels.statistics),
                    "dequantize"_a = bound(kernels.dequantize), "gemm"_a = bound(kernels.gemm),
                    "pad_rows"_a = bound(cpu::pad_rows));
  });
}
