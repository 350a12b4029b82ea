// The CPU kernels, which work on adjacent values on one thread.
#pragma once

#include "core/edits.h"
#include "core/record.h"

namespace gradsan::cpu {

// A block stays in the first-level cache for whatever follows its scan.
constexpr i64 kBlockBytes = 8192;

// Some of a block's groups of bytes, a bit for each.
using Groups = u32;
constexpr i64 kGroupBytes = kBlockBytes / (8 * sizeof(Groups));

struct Kernels {
  // Merges at most one block into `record`. Returns the groups that hold a bad value.
  Groups (*scan)(const u8* data, i64 bytes, bool detail, Record& record);
  void (*repair)(u8* data, i64 bytes, const Fill& fill);
  // For finite values, except that a factor of 0 clears any.
  void (*scale)(u8* data, i64 bytes, double factor);
};

// kernels.cpp is compiled once for each instruction set. Each table is in the order of GRADSAN_FORMATS.
extern const Kernels avx512[], avx2[], baseline[], neon[];

}  // namespace gradsan::cpu
