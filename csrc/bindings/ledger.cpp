// The results of a scan, once they are on the host.
#include "arrays/ledger.h"
#include "bindings/bindings.h"
#include "cpu/float_mode.h"

namespace gradsan {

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
  module.def("ledger_of_tallies",
             [](const std::vector<TallyRow>& tallies, const std::vector<double>& max_abs) {
               return Ledger::of_tallies(tallies, max_abs).bytes();
             });
  module.def("merge_ledgers", [](size_t entries, const std::vector<py::bytes>& ledgers,
                                 const std::vector<LooseRecord>& records) {
    return Ledger::sum_of(entries, ledgers, records).bytes();
  });
  module.def("clip_factor", [](double max_norm, double unit, double size) {
    const cpu::ExactFloatMode exact;
    return clip_factor(max_norm, unit, size);
  });
  module.def("clipping", [](py::bytes ledger, double max_norm, double order) {
    const cpu::ExactFloatMode exact;
    const Clipping clipping = clipping_of(Ledger(std::move(ledger)).total(), max_norm, order);
    return std::pair(clipping.norm, clipping.factor);
  });
  module.attr("RECORD_BYTES") = sizeof(Record);
  module.attr("TIERS") =
      py::dict(py::arg("float32") = std::pair(Arithmetic<float>::kPlain, Arithmetic<float>::kShift),
               py::arg("float64") = std::pair(Arithmetic<double>::kPlain, Arithmetic<double>::kShift));
}

}  // namespace gradsan
