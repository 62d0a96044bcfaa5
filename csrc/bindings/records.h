// The structs of core/args.h, read from nested tuples of their fields. Pointers and enums arrive as integers.
// A tuple costs a tenth of a bound class to make. tensors.h reads the most common structs in other ways.
#pragma once

#include <pybind11/pybind11.h>

#include <type_traits>
#include <utility>

#include "core/args.h"

namespace megafp4::bindings {

namespace py = pybind11;

template <class Record>
Record read(py::handle value);

// Converts to whichever field it initializes.
struct Field {
  py::handle value;

  template <class Type>
  operator Type() const {
    return read<Type>(value);
  }
};

template <class Record, size_t... kIndex>
constexpr auto takes(std::index_sequence<kIndex...>) -> decltype(Record{(void(kIndex), Field{})...}, true) {
  return true;
}

template <class Record>
constexpr bool takes(...) {
  return false;
}

template <class Record, size_t kCount = 16>
constexpr size_t field_count() {
  if constexpr (takes<Record>(std::make_index_sequence<kCount>())) {
    return kCount;
  } else {
    return field_count<Record, kCount - 1>();
  }
}

template <class Record, size_t... kIndex>
Record read_fields(py::handle tuple, std::index_sequence<kIndex...>) {
  if (!PyTuple_Check(tuple.ptr()) || PyTuple_GET_SIZE(tuple.ptr()) != sizeof...(kIndex)) {
    throw py::type_error(py::type_id<Record>() + " must be a tuple of " + std::to_string(sizeof...(kIndex)));
  }
  return Record{Field{PyTuple_GET_ITEM(tuple.ptr(), kIndex)}...};
}

template <class Record>
Record read(py::handle value) {
  if constexpr (std::is_pointer_v<Record>) {
    return reinterpret_cast<Record>(value.cast<uintptr_t>());
  } else if constexpr (std::is_enum_v<Record>) {
    return static_cast<Record>(value.cast<int>());
  } else if constexpr (std::is_arithmetic_v<Record>) {
    return value.cast<Record>();
  } else {
    return read_fields<Record>(value, std::make_index_sequence<field_count<Record>()>());
  }
}

}  // namespace megafp4::bindings
