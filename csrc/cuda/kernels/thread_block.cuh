// A block of threads, as the code in csrc/guard sees it. On the CPU one thread stands in for it.
#pragma once

#include "cuda/kernels/reduce.cuh"

namespace gradsan {

struct ThreadBlock {
  i64 thread = threadIdx.x, size = blockDim.x;
  GRADSAN_SHARED void sync() const { __syncthreads(); }
  GRADSAN_SHARED void increment(u32& count) const { atomicAdd(&count, 1u); }
  GRADSAN_SHARED Sums merged(Sums own) const { return merge_warps(merge_lanes(own)); }
};

}  // namespace gradsan
