// The Python objects of one call, and the entries that stand for them.
//
// Ordinary tensors and NumPy arrays are read here, in nanoseconds. Anything else goes to arrays.describe in
// Python, which unwraps it into a StandIn or says why it is refused.
#pragma once

#include <pybind11/pybind11.h>

#include <memory>
#include <optional>

#include "arrays/entries.h"

namespace gradsan {

namespace py = pybind11;

enum class Access { kRead, kWrite, kWriteGradients };

class Batch {
 public:
  // Takes over `items`, and replaces each (name, array) pair in it by the array.
  Batch(py::list items, py::object names, Access access, py::handle describe);
  static std::unique_ptr<Batch> of_gradients(py::handle parameters, py::object names, py::handle describe);

  Entries entries;
  py::object names;  // a key for each position, or None
  py::list places;   // "cpu", "cuda:0", "cupy:0" and so on, in order of appearance

  bool has_format(FormatId format) const { return formats_ >> format & 1; }
  i64 bytes_in(FormatId format) const;
  bool is_touched() const;
  // The array as the portable backend takes it.
  py::object array(size_t position) const;
  std::unique_ptr<Batch> only(size_t position) const;

  // These are for the backends in Python; _native.pyi describes them.
  py::set formats_in(int place) const;
  py::list members_of(int place);
  py::list unrepaired() const;
  py::list tangled();
  py::dict fills_by_format(const py::tuple& replacements) const;

  // Checks (nan, posinf, neginf), if they are given, against every entry in every place.
  std::optional<Fills> fills_for(const std::optional<py::tuple>& replacements) const;

  // Tells the owners of the touched entries that they have changed.
  void commit() const;

 private:
  Batch() = default;

  PyObject* unpair(size_t position);
  bool add_tensor(PyObject* item, Entry& entry, Access access);
  bool add_numpy(PyObject* item, Entry& entry, Access access);
  void add_stand_in(size_t position, const py::object& stand_in);
  int place_named(const py::str& name);
  py::object key(size_t position) const;
  py::object stand_in(size_t position) const;
  [[noreturn]] void refuse(size_t position, const std::string& reason) const;

  py::list items_;        // keeps the memory alive
  py::object stand_ins_;  // by position, if there are any
  u32 formats_ = 0;
  bool paired_ = false;             // whether the names came from pairs
  std::optional<int> last_device_;  // as torch_api::inspect numbers them
  int last_place_ = 0;
};

}  // namespace gradsan
