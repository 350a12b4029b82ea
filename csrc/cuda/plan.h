// Packs the entries of a call into kernel launches. Host code, with no CUDA in it: Python does the launching.
#pragma once

#include <string>
#include <vector>

#include "arrays/entries.h"
#include "cuda/table.h"

namespace gradsan::cuda {

struct Launch {
  const char* source;
  std::string kernel;
  u32 blocks, threads;
  std::string parameter;  // the bytes of the kernel's one argument
};

// How the kernels were compiled.
struct Geometry {
  u32 threads;
  i64 chunk_bytes;
};

// What clip_grad_norm_ adds to a scan.
struct ClipRequest {
  double max_norm, order;
  u64 norm_address;
  bool norm_is_double;
};

i64 scratch_rows(const Entries& entries, int place, bool detail, Geometry geometry);

// `result` gets rows of 12 doubles: the ledger, then the figures, then one that starts with the clip factor.
std::vector<Launch> plan_scan(Entries& entries, int place, bool detail, const std::optional<Fills>& fills,
                              Geometry geometry, u64 result, u64 scratch,
                              const std::optional<ClipRequest>& clip);

std::vector<Launch> plan_scale(Entries& entries, int place, Geometry geometry, double factor,
                               u64 device_factor);

}  // namespace gradsan::cuda
