#include "arrays/ledger.h"

#include "cpu/float_mode.h"
#include "cpu/passes.h"

namespace gradsan {

Ledger Ledger::sum_of(size_t entries, const std::vector<pybind11::bytes>& ledgers,
                      const std::vector<LooseRecord>& records) {
  const cpu::ExactFloatMode exact;
  const Ledger sum = for_entries(entries);
  for (size_t position = 0; position < entries; ++position) {
    sum.at(position) = {};
    for (const pybind11::bytes& ledger : ledgers) merge(sum.at(position), Ledger(ledger).at(position));
  }
  for (const auto& [position, row, repeats, in_float32] : records) {
    auto record = bit_cast<Record>(row);
    record.repeat(repeats);
    if (in_float32) record.rescale(to_record_units<float>(tier_of(float(record.max_abs))));
    merge(sum.at(position), record);
  }
  sum.total() = cpu::merge_all(sum.records() + 1, entries, true);
  return sum;
}

Ledger Ledger::of_tallies(const std::vector<TallyRow>& tallies, const std::vector<double>& max_abs) {
  const cpu::ExactFloatMode exact;
  const Ledger ledger = for_entries(tallies.size());
  for (size_t position = 0; position < tallies.size(); ++position) {
    const Sums sums = bit_cast<Tally>(tallies[position]).sums(max_abs.empty() ? 0 : max_abs.at(position));
    ledger.at(position) = {sums, 0, 0, 0, 0, 0, 0};
  }
  ledger.total() = cpu::merge_all(ledger.records() + 1, tallies.size(), false);
  return ledger;
}

double Ledger::figure(i64 position, size_t column) const {
  const cpu::ExactFloatMode exact;
  return bit_cast<Row>(figures_of(at(position))).at(column);
}

pybind11::bytearray Ledger::figure_rows() const {
  const cpu::ExactFloatMode exact;
  std::vector<Figures> rows;
  for (size_t position = 0; position < entries(); ++position) rows.push_back(figures_of(at(position)));
  return {reinterpret_cast<const char*>(rows.data()), rows.size() * sizeof(Figures)};
}

std::vector<size_t> Ledger::bad_positions() const {
  std::vector<size_t> positions;
  for (size_t position = 0; position < entries(); ++position) {
    if (at(position).nonfinite() > 0) positions.push_back(position);
  }
  return positions;
}

TallyRow Ledger::tally(const std::vector<std::pair<i64, double>>& weighted, double unit) const {
  const cpu::ExactFloatMode exact;
  Tally tally{};
  for (const auto& [position, weight] : weighted) tally.add(at(position), weight, unit);
  return bit_cast<TallyRow>(tally);
}

}  // namespace gradsan
