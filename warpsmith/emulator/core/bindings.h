// What the two halves of the Python module share.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "machine.h"

namespace nb = nanobind;

template <class E>
void bind_enum(nb::module_& m, const char* name) {
  nb::enum_<E> type(m, name, nb::is_arithmetic());
  for (size_t i = 0; i < ws::kMemberCount<E>; ++i) type.value(std::string(ws::spelling(E(i))).c_str(), E(i));
}

template <class T>
nb::bytes to_bytes(const std::vector<T>& items) {
  return nb::bytes(items.data(), items.size() * sizeof(T));
}

void bind_timing(nb::module_& m);
