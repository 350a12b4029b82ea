// The parts of gradsan._native, a file for each. python/gradsan/_native.pyi describes them.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <optional>

namespace gradsan {

namespace py = pybind11;

using Replacements = std::optional<py::tuple>;  // for NaN, +Inf and -Inf

void bind_batch(py::module_& module);
void bind_ledger(py::module_& module);
void bind_cpu(py::module_& module);
void bind_cuda(py::module_& module);
void bind_guard(py::module_& module);

}  // namespace gradsan
