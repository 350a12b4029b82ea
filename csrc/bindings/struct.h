// How a plain struct crosses between C++ and Python: by named fields, or whole as bytes.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <cstring>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "guard/limits.h"

namespace gradsan {
namespace py = pybind11;

// Enumerations cross as their names, and `none` as None.
using Names = std::vector<std::optional<std::string>>;

// Binds a plain struct, whose bytes can go to a device and come back. A new one is all zeros.
template <typename T>
class Struct : public py::class_<T> {
 public:
  Struct(py::module_& module, const char* name) : py::class_<T>(module, name) {
    this->def(py::init([] { return T{}; }));
    this->attr("size") = sizeof(T);
    this->def("__bytes__",
              [](const T& self) { return py::bytes(reinterpret_cast<const char*>(&self), sizeof self); });
    this->def_static("from_bytes", [](std::string_view bytes) {
      if (bytes.size() != sizeof(T)) throw py::value_error("wrong number of bytes");
      T value;
      std::memcpy(&value, bytes.data(), sizeof value);
      return value;
    });
  }

  // A pointer crosses as its address.
  template <typename Field>
  Struct& field(const char* name, Field T::* member) {
    if constexpr (std::is_pointer_v<Field>) {
      this->def_property(
          name, [member](const T& self) { return reinterpret_cast<u64>(self.*member); },
          [member](T& self, u64 address) { self.*member = reinterpret_cast<Field>(address); });
    } else {
      this->def_readwrite(name, member);
    }
    return *this;
  }

  Struct& flag(const char* name, i64 T::* member) {
    this->def_property(
        name, [member](const T& self) { return self.*member != 0; },
        [member](T& self, bool value) { self.*member = value; });
    return *this;
  }

  template <typename Enum>
  Struct& named(const char* name, Enum T::* member, const Names& names) {
    this->def_property(
        name, [member, &names](const T& self) { return names.at(size_t(self.*member)); },
        [member, &names](T& self, const Names::value_type& value) {
          const auto found = std::find(names.begin(), names.end(), value);
          if (found == names.end()) throw py::value_error("no such name");
          self.*member = Enum(found - names.begin());
        });
    return *this;
  }

  template <typename Value, i64 Capacity>
  Struct& series(const char* name, Latest<Value, Capacity> T::* member) {
    this->def_property(
        name,
        [member](const T& self) {
          return std::vector<Value>((self.*member).values, (self.*member).values + (self.*member).size);
        },
        [member](T& self, const std::vector<Value>& values) {
          (self.*member).size = std::min<i64>(values.size(), Capacity);
          std::copy_n(values.begin(), (self.*member).size, (self.*member).values);
        });
    return *this;
  }
};

}  // namespace gradsan
