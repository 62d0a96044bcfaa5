// The structs that every launch needs, read straight from the Python objects that hold their tensors. Going through
// Python to flatten those first would cost more than a small kernel. Only a tensor's Python methods are used.
#pragma once

#include "bindings/records.h"

namespace megafp4::bindings {

inline py::handle item(py::handle tuple, Py_ssize_t index) {
  PyObject* found = PyTuple_GetItem(tuple.ptr(), index);
  if (!found) throw py::error_already_set();
  return found;
}

inline py::object checked(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

// Null for None, and for a tensor without elements. An integer is an address already.
template <class T>
T* address_of(py::handle tensor) {
  static PyObject* const name = PyUnicode_InternFromString("data_ptr");
  if (tensor.is_none()) return nullptr;
  if (PyLong_CheckExact(tensor.ptr())) return read<T*>(tensor);
  return read<T*>(checked(PyObject_CallMethodNoArgs(tensor.ptr(), name)));
}

inline py::object strides_of(py::handle tensor) {
  static PyObject* const name = PyUnicode_InternFromString("stride");
  return checked(PyObject_CallMethodNoArgs(tensor.ptr(), name));
}

inline py::object shape_of(py::handle tensor) {
  static PyObject* const name = PyUnicode_InternFromString("shape");
  return checked(PyObject_GetAttr(tensor.ptr(), name));
}

// From RowGroups, whose offsets may also be just the plain starts.
template <>
inline Groups read<Groups>(py::handle groups) {
  const py::handle offsets = item(groups, 0);
  int count = 1;
  if (!offsets.is_none()) {
    const py::object shape = shape_of(offsets);
    count = read<int>(item(shape, py::len(shape) - 1)) - 1;
  }
  return {address_of<const int64_t>(offsets), count, read<int64_t>(item(groups, 1)), read<int64_t>(item(groups, 2))};
}

// From a matrix of bytes, or a stack of them.
template <>
inline Strided<uint8_t> read<Strided<uint8_t>>(py::handle tensor) {
  const py::object strides = strides_of(tensor);
  const bool stack = py::len(strides) == 3;
  return {address_of<const uint8_t>(tensor), stack ? read<int64_t>(item(strides, 0)) : 0,
          read<int64_t>(item(strides, stack))};
}

// From Packed, or None. Its tensor scale broadcasts to [groups, rows].
template <>
inline Packed read<Packed>(py::handle packed) {
  if (packed.is_none()) return {};
  const py::handle scale = item(packed, 2);
  const py::object shape = shape_of(scale);
  const auto stride = [&](int dim) {
    return read<int64_t>(item(shape, dim)) > 1 ? read<int64_t>(item(strides_of(scale), dim)) : 0;
  };
  return {read<Strided<uint8_t>>(item(packed, 0)),
          read<Strided<uint8_t>>(item(packed, 1)),
          {address_of<const float>(scale), stride(0), stride(1)}};
}

// From Operand of megafp4/backends/base.py, or None.
template <>
inline Operand read<Operand>(py::handle fields) {
  static PyObject* const record = PyUnicode_InternFromString("record");
  Operand operand{};
  if (fields.is_none()) return operand;
  operand.wanted = true;
  operand.spec = read<Spec>(checked(PyObject_GetAttr(item(fields, 0).ptr(), record)));
  operand.amax = address_of<float>(item(fields, 1));
  if (const py::handle out = item(fields, 2); !out.is_none()) {
    operand.codes = address_of<uint8_t>(item(out, 0));
    operand.scales = address_of<uint8_t>(item(out, 1));
    operand.tensor_scale = address_of<float>(item(out, 2));
    operand.swizzled = address_of<uint8_t>(item(out, 3));
  }
  operand.key = PyLong_AsUnsignedLongLongMask(item(fields, 3).ptr());
  if (PyErr_Occurred()) throw py::error_already_set();
  operand.values = address_of<void>(item(fields, 4));
  operand.compact = read<bool>(item(fields, 5));
  operand.wide_scales = address_of<uint16_t>(item(fields, 6));
  return operand;
}

}  // namespace megafp4::bindings
