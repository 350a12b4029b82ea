// Merges the results of a block's threads. The order is fixed, so unlike with atomics the bits are too.
#pragma once

#include "core/record.h"

namespace gradsan {

// The whole warp calls this, and its first `lanes` lanes all get the merge of theirs.
template <class Result>
GRADSAN_SHARED Result merge_lanes(Result result, int lanes = 32) {
  struct Words {
    u32 words[sizeof(Result) / sizeof(u32)];
  };
#pragma unroll 1
  for (int distance = 1; distance < lanes; distance *= 2) {
    Words other = bit_cast<Words>(result);
#pragma unroll
    for (u32& word : other.words) word = __shfl_xor_sync(0xffffffffu, word, distance);
    merge(result, bit_cast<Result>(other));
  }
  return result;
}

// The whole block calls this with a result in each warp's first lane, and thread 0 gets the answer.
// A barrier must part two calls.
template <class Result>
GRADSAN_SHARED Result merge_warps(Result result) {
  __shared__ Result warps[32];
  const u32 warp_count = blockDim.x / 32;
  if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = result;
  __syncthreads();
  if (threadIdx.x >= 32) return result;
  return merge_lanes(threadIdx.x < warp_count ? warps[threadIdx.x] : Result{}, warp_count);
}

}  // namespace gradsan
