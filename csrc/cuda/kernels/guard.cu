// The kernels of guard(wait=False). Their logic is in guard/deferred.h, where the CPU shares it.
#include "cuda/kernels/finish.cuh"
#include "cuda/kernels/thread_block.cuh"
#include "guard/deferred.h"

namespace gradsan {

// A block for each half to measure, and at least one. The last to finish judges, so none waits for another.
__global__ void __launch_bounds__(kThreads) judge_step(const __grid_constant__ JudgeArgs args) {
  __shared__ Hearing hearing;
  if (blockIdx.x < halves_to_measure(args)) measure_half(args, blockIdx.x, ThreadBlock{});
  if (is_last_of(gridDim.x, args.arrivals)) judge_deferred(args, hearing, ThreadBlock{});
}

// A block for each piece. It serves only the steps in which no launch of `scale` can do this on its way.
__global__ void __launch_bounds__(kThreads) settle_buffers(const __grid_constant__ SettleArgs args) {
  settle_piece(args, blockIdx.x, ThreadBlock{});
}

}  // namespace gradsan
