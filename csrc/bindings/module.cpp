// The bindings of gradsan._native. python/gradsan/_native.pyi describes them.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "arrays/batch.h"
#include "arrays/ledger.h"
#include "arrays/torch_api.h"
#include "cpu/float_mode.h"
#include "cpu/levels.h"
#include "cpu/passes.h"
#include "cuda/plan.h"

namespace gradsan {

void bind_guard(py::module_& module);

namespace {

using Replacements = std::optional<py::tuple>;  // for NaN, +Inf and -Inf

void bind_batch(py::module_& module) {
  py::class_<Batch>(module, "Batch")
      .def_readonly("names", &Batch::names)
      .def_readonly("places", &Batch::places)
      .def_property_readonly("touched", &Batch::is_touched)
      .def_property_readonly("has_float64", [](const Batch& batch) { return batch.has_format(kFloat64); })
      .def("__len__", [](const Batch& batch) { return batch.entries.size(); })
      .def("array", &Batch::array)
      .def("only", &Batch::only)
      .def("commit", &Batch::commit)
      .def("touch", [](Batch& batch, size_t position) { batch.entries.at(position).touched = true; })
      .def("formats", &Batch::formats_in)
      .def("members", &Batch::members_of)
      .def("unrepaired", &Batch::unrepaired)
      .def("tangled", &Batch::tangled)
      .def("fills", &Batch::fills_by_format);

  module.def("collect", [](py::list items, py::object names, bool write, py::handle describe) {
    return std::make_unique<Batch>(std::move(items), std::move(names), write ? Access::kWrite : Access::kRead,
                                   describe);
  });
  module.def("collect_gradients", &Batch::of_gradients);
  module.def("can_inspect_tensors", &torch_api::can_inspect);
  py::list names;
  for (const FormatInfo& format : kFormats) names.append(format.name);
  module.attr("FORMATS") = py::tuple(names);
}

void bind_ledger(py::module_& module) {
  module.def("figure", [](py::bytes ledger, i64 position, size_t column) {
    return Ledger(std::move(ledger)).figure(position, column);
  });
  module.def("nonfinite", [](py::bytes ledger, i64 position) {
    return py::int_(py::float_(Ledger(std::move(ledger)).at(position).nonfinite()));
  });
  module.def("figure_rows", [](py::bytes ledger) { return Ledger(std::move(ledger)).figure_rows(); });
  module.def("bad_positions", [](py::bytes ledger) { return Ledger(std::move(ledger)).bad_positions(); });
  module.def("tally", [](py::bytes ledger, const std::vector<std::pair<i64, double>>& weighted, double unit) {
    return Ledger(std::move(ledger)).tally(weighted, unit);
  });
  module.def("ledger_of_tallies", [](const std::vector<Tally>& tallies, const std::vector<double>& max_abs) {
    return Ledger::of_tallies(tallies, max_abs).bytes();
  });
  module.def("merge_ledgers", [](size_t entries, const std::vector<py::bytes>& ledgers,
                                 const std::vector<LooseRecord>& records) {
    return Ledger::sum_of(entries, ledgers, records).bytes();
  });
  module.def("ledger_totals", [](py::bytes bytes) {
    const cpu::ExactFloatMode exact;
    const Sums total = Ledger(std::move(bytes)).total();
    return std::tuple(total.norm(), total.max_abs, total.nonfinite());
  });
  module.def("clipping", [](py::bytes ledger, double max_norm, double order) {
    const cpu::ExactFloatMode exact;
    const Clipping clipping = clipping_of(Ledger(std::move(ledger)).total(), max_norm, order);
    return std::pair(clipping.norm, clipping.factor);
  });
  module.attr("RECORD_BYTES") = sizeof(Record);
  module.attr("TALLY_SIZE") = Tally().size();
  module.attr("TIERS") =
      py::dict(py::arg("float32") = std::pair(Arithmetic<float>::kPlain, Arithmetic<float>::kShift),
               py::arg("float64") = std::pair(Arithmetic<double>::kPlain, Arithmetic<double>::kShift));
}

void bind_cpu(py::module_& module) {
  module.def("cpu_scan", [](Batch& batch, int place, bool detail, const Replacements& replacements) {
    const std::optional<Fills> fills = batch.fills_for(replacements);
    const Ledger ledger = Ledger::for_entries(batch.entries.size());
    cpu::scan(batch.entries, place, detail, fills, ledger.records(), torch_api::parallel_for);
    return ledger.bytes();
  });
  module.def("cpu_scale", [](Batch& batch, int place, double factor) {
    cpu::scale(batch.entries, place, factor, torch_api::parallel_for);
  });
  module.def("cpu_levels", [] {
    std::vector<std::string> names;
    for (const cpu::Level& level : cpu::levels()) names.push_back(level.name);
    return names;
  });
  module.def("cpu_level", [] { return cpu::current_level().name; });
  module.def("set_cpu_level", &cpu::set_level);
}

py::list to_python(const std::vector<cuda::Launch>& launches) {
  py::list list;
  for (const cuda::Launch& l : launches) {
    list.append(py::make_tuple(l.source, l.kernel, l.blocks, l.threads, py::bytes(l.parameter)));
  }
  return list;
}

void bind_cuda(py::module_& module) {
  py::class_<cuda::Geometry>(module, "Geometry").def(py::init<u32, i64>());
  py::class_<cuda::ClipRequest>(module, "ClipRequest").def(py::init<double, double, u64, bool>());
  module.def("cuda_scratch_rows", [](const Batch& batch, int place, bool detail, cuda::Geometry geometry) {
    return cuda::scratch_rows(batch.entries, place, detail, geometry);
  });
  module.def("cuda_plan_scan", [](Batch& batch, int place, bool detail, const Replacements& replacements,
                                  cuda::Geometry geometry, u64 result, u64 scratch,
                                  const std::optional<cuda::ClipRequest>& clip) {
    const std::optional<Fills> fills = batch.fills_for(replacements);
    return to_python(cuda::plan_scan(batch.entries, place, detail, fills, geometry, result, scratch, clip));
  });
  module.def("cuda_plan_scale",
             [](Batch& batch, int place, cuda::Geometry geometry, double factor, u64 address) {
               return to_python(cuda::plan_scale(batch.entries, place, geometry, factor, address));
             });
}

}  // namespace
}  // namespace gradsan

PYBIND11_MODULE(_native, module) {
  gradsan::torch_api::connect();
  gradsan::bind_batch(module);
  gradsan::bind_ledger(module);
  gradsan::bind_cpu(module);
  gradsan::bind_cuda(module);
  gradsan::bind_guard(module);
}
