#include <pybind11/stl.h>

#include "bindings/records.h"
#include "cpu/kernels.h"

namespace py = pybind11;
using namespace megafp4;

PYBIND11_MODULE(_cpu, module) {
  bindings::bind_records(module);
  const py::call_guard<py::gil_scoped_release> unlocked;
  module.def("instruction_sets", &cpu::instruction_sets);
  py::class_<cpu::Kernels>(module, "Kernels")
      .def(py::init([](const std::string& instruction_set) { return cpu::kernels_for(instruction_set); }))
      .def(
          "amax", [](cpu::Kernels& k, const QuantizeArgs& args, int threads) { k.amax(args, threads); }, unlocked)
      .def(
          "encode", [](cpu::Kernels& k, const QuantizeArgs& args, int threads) { k.encode(args, threads); }, unlocked)
      .def(
          "statistics", [](cpu::Kernels& k, const StatisticsArgs& args, int threads) { k.statistics(args, threads); },
          unlocked)
      .def(
          "dequantize", [](cpu::Kernels& k, const DequantizeArgs& args, int threads) { k.dequantize(args, threads); },
          unlocked)
      .def(
          "gemm", [](cpu::Kernels& k, const GemmArgs& args, int threads) { k.gemm(args, threads); }, unlocked)
      .def("pad_rows", [](cpu::Kernels&, const PadArgs& args, int threads) { cpu::pad_rows(args, threads); }, unlocked);
}
