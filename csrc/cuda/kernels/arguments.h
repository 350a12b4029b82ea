// The arguments of the kernels. They travel by value, so that a CUDA graph that captures a launch holds them.
#pragma once

#include "core/edits.h"
#include "core/record.h"
#include "guard/pieces.h"

namespace gradsan {

// One array, as the kernels see it.
struct Span {
  u8* data;
  i64 count;
  double repeats;  // how often each value stands in the array, through axes of stride 0
  u32 row;         // its position in the call
  u8 first_axis;   // in Table::axes, innermost first
  u8 rank;         // 0 when the values are adjacent
  u8 signs;        // see sign_flip
  bool writable;
};

// The arrays of one launch, all of one format. Each is cut into chunks, and has at least one.
template <int kSpanCount, int kAxisCount>
struct Table {
  static constexpr int kSpans = kSpanCount, kAxes = kAxisCount;
  u32 size, chunks;
  u32 first_chunk[kSpans];  // apart from the spans, so that the search for a chunk reads few cache lines
  Span spans[kSpans];
  Axis axes[kAxes];
};

// A launch sends its whole argument to the device, used or not, so a few arrays get a kernel of their own.
using ShortTable = Table<16, 16>;
using LongTable = Table<384, 128>;

// How many blocks have ended their part of a merge. Each counter is zero before a scan, and again after it.
struct alignas(16) Arrivals {
  u32 rows;                       // over all launches of the scan
  u32 chunks[LongTable::kSpans];  // of each span of the launch that is running
};

// What clip_grad_norm_ adds to a scan.
struct ClipRequest {
  double max_norm, order;
  void* norm;  // null for no request
  bool norm_is_double;
};

// Where a scan works and leaves its results. All of its launches get the same.
struct Outputs {
  Arrivals* arrivals;
  void* partials;    // a Sums or a Record for each chunk of a launch
  Record* ledger;    // the total, then one for each row
  Figures* figures;  // one for each row
  double* factor;    // for `clip`
  Record* mailbox;   // host memory, which gets the first `mailed` records of the ledger
  u32 rows, mailed;
  ClipRequest clip;
};

template <class Table>
struct ScanArgs {
  Outputs outputs;
  Fill fill;
  Table table;
};

template <class Table>
struct ScaleArgs {
  const double* device_factor;  // where null, `factor` holds
  double factor;
  SettleArgs buffers;  // the guard's, which ride along to save a launch
  Table table;
};

// Two compilers lay these out, and no test without a GPU could see them disagree.
static_assert(sizeof(Span) == 32 && sizeof(Outputs) == 88 && sizeof(Arrivals) == 1552);
static_assert(sizeof(ShortTable) == 840 && sizeof(LongTable) == 15880);
static_assert(sizeof(ScanArgs<LongTable>) == sizeof(LongTable) + 112);
static_assert(sizeof(ScaleArgs<LongTable>) == sizeof(LongTable) + 40);
static_assert(sizeof(ScanArgs<LongTable>) <= 32764, "the limit on kernel parameters from CUDA 12.1");

}  // namespace gradsan
