// Packs the entries of a call into the arguments of kernels. It calls neither the driver nor Python.
#pragma once

#include <functional>
#include <string>

#include "arrays/entries.h"
#include "cuda/kernels/arguments.h"

namespace gradsan::cuda {

// How the kernels were compiled.
struct Geometry {
  u32 threads;
  i64 chunk_bytes;
};

enum class Operation : u8 { kScan, kScanInDetail, kScale };

// One instance of the templates in scan.cu and scale.cu.
struct Kernel {
  static constexpr int kCount = 3 * kFormatCount * 2;

  Operation operation;
  FormatId format;
  bool has_long_table;

  int index() const { return (int(operation) * kFormatCount + format) * 2 + has_long_table; }
  const char* source() const { return operation == Operation::kScale ? "scale.cu" : "scan.cu"; }
  std::string name() const;
};

// One operation on the entries that lie in one place. It takes a launch for each format and tableful.
class Plan {
 public:
  using Launch = std::function<void(FormatId format, u32 blocks, const void* argument)>;

  Plan(const Entries& entries, int place, Operation operation, Geometry geometry);

  bool has_format(FormatId format) const { return formats_ >> format & 1; }
  Kernel kernel(FormatId format) const { return {operation_, format, has_long_table_}; }
  i64 partial_bytes() const;

  void scan(const Outputs& outputs, const std::optional<Fills>& fills, const Launch& launch) const;
  void scale(double factor, const double* device_factor, SettleArgs buffers, const Launch& launch) const;

 private:
  i64 chunks_of(const Entry& entry) const;

  template <class Table, class Flush>
  void pack(Table& table, bool repairs, Flush flush) const;

  const Entries& entries_;
  const int place_;
  const Operation operation_;
  const Geometry geometry_;
  u32 formats_ = 0;
  i64 chunks_ = 0;
  bool has_long_table_;
};

}  // namespace gradsan::cuda
