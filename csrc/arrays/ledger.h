// The result of a scan on the host: the total's Record, then one for each entry. To Python it is plain bytes,
// which are quick to make, hold no tensor alive, and come back from a GPU as they are.
#pragma once

#include <pybind11/pybind11.h>

#include <array>
#include <tuple>
#include <vector>

#include "core/tally.h"

namespace gradsan {

// A Record or Figures, as Python passes it.
using Row = std::array<double, sizeof(Record) / sizeof(double)>;

using TallyRow = std::array<double, sizeof(Tally) / sizeof(double)>;

// A record for one entry, made outside the kernels: its position, its fields, how often its values stand in
// the entry, and whether its sums are in a tier of float32.
using LooseRecord = std::tuple<size_t, Row, double, bool>;

class Ledger {
 public:
  explicit Ledger(pybind11::bytes bytes) : bytes_(std::move(bytes)) {
    const size_t size = PyBytes_GET_SIZE(bytes_.ptr());
    if (size == 0 || size % sizeof(Record) != 0) throw pybind11::value_error("these bytes are no ledger");
  }

  // Not yet filled in.
  static Ledger for_entries(size_t count) {
    return Ledger(pybind11::bytes(nullptr, (count + 1) * sizeof(Record)));
  }

  static Ledger sum_of(size_t entries, const std::vector<pybind11::bytes>& ledgers,
                       const std::vector<LooseRecord>& records);

  // An entry for each tally. Sums do not tell the largest magnitudes, so those are right only where given.
  static Ledger of_tallies(const std::vector<TallyRow>& tallies, const std::vector<double>& max_abs);

  size_t entries() const { return PyBytes_GET_SIZE(bytes_.ptr()) / sizeof(Record) - 1; }
  Record* records() const { return reinterpret_cast<Record*>(PyBytes_AS_STRING(bytes_.ptr())); }
  Record& total() const { return records()[0]; }
  // Position -1 is the total.
  Record& at(i64 position) const {
    if (position < -1 || position >= i64(entries())) throw pybind11::index_error("no such entry");
    return records()[position + 1];
  }
  const pybind11::bytes& bytes() const { return bytes_; }

  double figure(i64 position, size_t column) const;
  pybind11::bytearray figure_rows() const;
  std::vector<size_t> bad_positions() const;

  // Of some positions, each counting by its weight, with the values measured in `unit`.
  TallyRow tally(const std::vector<std::pair<i64, double>>& weighted, double unit) const;

 private:
  pybind11::bytes bytes_;
};

}  // namespace gradsan
