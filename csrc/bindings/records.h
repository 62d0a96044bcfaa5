// The structs of core/args.h as Python classes with positional constructors. Pointers and enums arrive as integers.
#pragma once

#include <pybind11/pybind11.h>

#include <type_traits>

#include "core/args.h"

namespace megafp4::bindings {

namespace py = pybind11;

template <class Field>
using Wire =
    std::conditional_t<std::is_pointer_v<Field>, uintptr_t, std::conditional_t<std::is_enum_v<Field>, int, Field>>;

template <class Record, class... Fields>
void record(py::module_& module, const char* name) {
  py::class_<Record>(module, name, py::module_local()).def(py::init([](Wire<Fields>... fields) {
    return Record{(Fields)fields...};
  }));
}

inline void bind_records(py::module_& module) {
  record<Spec, Rule, Error, bool, bool, Rounding, bool, Scaling, float>(module, "Spec");
  record<Matrix, void*, DType, int64_t, int64_t>(module, "Matrix");
  record<Groups, const int64_t*, int, int64_t, int64_t>(module, "Groups");
  record<Axis, uint32_t, uint32_t, uint32_t>(module, "Axis");
  record<Placement, Axis, Axis, uint32_t>(module, "Placement");
  record<Operand, bool, Spec, float*, uint8_t*, uint8_t*, float*, uint8_t*, uint64_t>(module, "Operand");
  record<QuantizeArgs, Matrix, Groups, Operand, Operand, const int64_t*, Placement>(module, "QuantizeArgs");
  record<StatisticsArgs, QuantizeArgs, double*>(module, "StatisticsArgs");
  record<Strided<uint8_t>, const uint8_t*, int64_t, int64_t>(module, "Bytes");
  record<Strided<float>, const float*, int64_t, int64_t>(module, "Floats");
  record<Packed, Strided<uint8_t>, Strided<uint8_t>, Strided<float>>(module, "Packed");
  record<DequantizeArgs, Packed, Matrix>(module, "DequantizeArgs");
  record<GemmArgs, Packed, Matrix, Packed, Groups, bool, int64_t, int64_t, int64_t, Matrix, bool>(module, "GemmArgs");
  record<PadArgs, const uint8_t*, uint8_t*, int64_t, Groups, bool>(module, "PadArgs");
  record<OffsetsArgs, const int64_t*, int64_t*, int, int64_t, int64_t, int64_t>(module, "OffsetsArgs");
  record<SwizzleArgs, Strided<uint8_t>, uint8_t*, int, int64_t, int64_t>(module, "SwizzleArgs");
}

}  // namespace megafp4::bindings
