// The CPU backend.
#include "arrays/batch.h"
#include "arrays/ledger.h"
#include "arrays/torch_api.h"
#include "bindings/bindings.h"
#include "cpu/levels.h"
#include "cpu/passes.h"

namespace gradsan {
namespace {

bool copy_on_host(const py::list& targets, const py::list& sources) {
  if (targets.size() != sources.size()) return false;
  Entries from;
  from.resize(sources.size());
  std::vector<u8*> to(sources.size());
  for (size_t i = 0; i < to.size(); ++i) {
    View target;
    if (!torch_api::inspect_copy(PyList_GET_ITEM(targets.ptr(), i), PyList_GET_ITEM(sources.ptr(), i), target,
                                 from[i].view))
      return false;
    to[i] = target.data;
  }
  cpu::copy(from, to, torch_api::parallel_for);
  for (const py::handle target : targets) torch_api::increment_version(target.ptr());
  return true;
}

}  // namespace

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
  module.def("cpu_copy", &copy_on_host);
  module.def("cpu_levels", [] {
    std::vector<std::string> names;
    for (const cpu::Level& level : cpu::levels()) names.push_back(level.name);
    return names;
  });
  module.def("cpu_level", [] { return cpu::current_level().name; });
  module.def("set_cpu_level", &cpu::set_level);
}

}  // namespace gradsan
