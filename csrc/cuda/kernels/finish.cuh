// How a scan ends without a second launch. The last block of an array merges that array's partial results,
// while other blocks still read theirs, and the last block of all merges the rows.
//
// Which block is last varies, but what it merges and in what order does not, so neither do the bits. No block
// ever waits for another.
#pragma once

#include "cuda/kernels/arguments.h"
#include "cuda/kernels/reduce.cuh"

namespace gradsan {

// So that it moves 16 bytes at a time.
template <class Result>
struct alignas(16) Aligned {
  Result result;
};

// The whole block calls this, and thread 0 gets the answer.
template <class Result, class Stored>
GRADSAN_SHARED Result merge_all(const Aligned<Stored>* results, u32 count) {
  // This is all latency, so each thread has as many loads in flight as the scan's registers allow.
  constexpr u32 kAtOnce = sizeof(Result) == sizeof(Sums) ? 3 : 2;
  Result merged{};
#pragma unroll 1
  for (u32 first = threadIdx.x; first < count; first += kAtOnce * kThreads) {
    Result loaded[kAtOnce] = {};
#pragma unroll
    for (u32 i = 0; i < kAtOnce; ++i) {
      if (first + i * kThreads < count) loaded[i] = results[first + i * kThreads].result;
    }
#pragma unroll
    for (const Result& result : loaded) merge(merged, result);
  }
  return merge_warps(merge_lanes(merged));
}

// True in all threads of the last of `blocks` blocks to get here, which then see what each thread 0 wrote
// before. That block's increment wraps the counter to zero, ready for the next launch.
GRADSAN_SHARED bool is_last_of(u32 blocks, u32* arrivals) {
  __shared__ bool last;
  if (threadIdx.x == 0) {
    __threadfence();
    last = atomicInc(arrivals, blocks - 1) == blocks - 1;
    // The others read nothing more, and a block that waits on a fence keeps the next one from starting.
    if (last) __threadfence();
  }
  __syncthreads();
  return last;
}

template <class Result>
GRADSAN_SHARED Record as_record(const Result& result) {
  Record record{};
  static_cast<Result&>(record) = result;
  return record;
}

GRADSAN_SHARED void write_total(const Record& total, const Outputs& outputs) {
  outputs.ledger[0] = total;
  const ClipRequest& clip = outputs.clip;
  if (clip.norm == nullptr) return;
  const Clipping clipping = clipping_of(total, clip.max_norm, clip.order);
  *outputs.factor = clipping.factor;
  if (clip.norm_is_double) {
    *static_cast<double*>(clip.norm) = clipping.norm;
  } else {
    *static_cast<float*>(clip.norm) = float(clipping.norm);
  }
}

// Neighbouring threads write neighbouring bytes, so that they cross the bus in few packets.
GRADSAN_SHARED void mail_to_host(const Outputs& outputs) {
  struct alignas(16) Piece {
    double words[2];
  };
  const u32 pieces = outputs.mailed * u32(sizeof(Record) / sizeof(Piece));
  for (u32 i = threadIdx.x; i < pieces; i += kThreads)
    reinterpret_cast<Piece*>(outputs.mailbox)[i] = reinterpret_cast<const Piece*>(outputs.ledger)[i];
}

// The array that a block works on.
struct Part {
  u32 slot, row;
  u32 first_block, blocks;

  template <class Table>
  static GRADSAN_SHARED Part of(const Table& table, u32 slot) {
    const u32 first = table.first_chunk[slot];
    const u32 end = slot + 1 < table.size ? table.first_chunk[slot + 1] : table.chunks;
    return {slot, table.spans[slot].row, first, end - first};
  }
};

// The whole block calls this, with the result of its chunk in thread 0.
template <class Result>
GRADSAN_SHARED void finish(Result result, Part part, const Outputs& outputs) {
  if (part.blocks > 1) {
    auto* const partials = static_cast<Aligned<Result>*>(outputs.partials);
    if (threadIdx.x == 0) partials[blockIdx.x] = {result};
    if (!is_last_of(part.blocks, &outputs.arrivals->chunks[part.slot])) return;
    result = merge_all<Result>(partials + part.first_block, part.blocks);
  }
  if (threadIdx.x == 0) {
    outputs.ledger[1 + part.row] = as_record(result);
    outputs.figures[part.row] = figures_of(as_record(result));
  }

  if (outputs.rows > 1) {
    if (!is_last_of(outputs.rows, &outputs.arrivals->rows)) return;
    result = merge_all<Result>(reinterpret_cast<const Aligned<Record>*>(outputs.ledger + 1), outputs.rows);
  }
  if (threadIdx.x == 0) write_total(as_record(result), outputs);
  __syncthreads();
  mail_to_host(outputs);
}

}  // namespace gradsan
