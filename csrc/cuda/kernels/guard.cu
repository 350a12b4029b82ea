// The kernels of guard(wait=False). Their logic is in guard/deferred.h, where the CPU shares it.
#include "guard/deferred.h"

namespace gradsan {

struct ThreadBlock {
  i64 thread = threadIdx.x, size = blockDim.x;
  GRADSAN_SHARED void sync() const { __syncthreads(); }
  GRADSAN_SHARED void increment(u32& count) const { atomicAdd(&count, 1u); }
};

// One block.
__global__ void judge_step(const __grid_constant__ JudgeArgs args) {
  __shared__ Hearing hearing;
  judge_deferred(args, hearing, ThreadBlock{});
}

// A block for each piece.
__global__ void settle_buffers(const __grid_constant__ SettleArgs args) {
  settle_piece(args, blockIdx.x, ThreadBlock{});
}

}  // namespace gradsan
