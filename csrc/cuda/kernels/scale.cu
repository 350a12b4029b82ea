// Multiplies arrays of finite values by a factor that the host need not know. 0 clears bad values too.
#include "cuda/kernels/thread_block.cuh"
#include "cuda/kernels/tile.cuh"

namespace gradsan {

// The grid may be smaller than the work, since in the usual step every block returns at once.
// Left to aim for more than two blocks on a multiprocessor, the compiler spills registers for bfloat16.
template <class F, class Table>
__global__ void __launch_bounds__(kThreads, 2) scale(const __grid_constant__ ScaleArgs<Table> args) {
  for (u32 piece = blockIdx.x; piece < args.buffers.piece_count; piece += gridDim.x)
    settle_piece(args.buffers, piece, ThreadBlock{});

  const double factor = args.device_factor ? *args.device_factor : args.factor;
  if (factor == 1) return;
  const Multiplier<F> multiplier(factor);
  const bool clears = factor == 0;
  const auto scaled = [&](Pack<F> pack) {
#pragma unroll
    for (auto& word : pack.words)
      word = clears ? 0 : multiplier.template times_packed<typename F::Real>(word);
    return pack;
  };

  constexpr int kStep = Tile<F>::kPackStep;
  for (u32 number = blockIdx.x; number < args.table.chunks; number += gridDim.x) {
    const Chunk<F> chunk(args.table, number);
    int offset = chunk.first_offset();
#pragma unroll 1
    for (; chunk.is_whole(offset, chunk.kTilesPerRound); offset += chunk.kRoundStep) {
      Pack<F> packs[kPacks];
#pragma unroll
      for (int p = 0; p < kPacks; ++p) packs[p] = chunk.array.pack_at(chunk.begin + offset + p * kStep);
      // Zeros need no write. Asking also keeps the compiler from putting off some of the loads.
      typename F::Word any = 0;
#pragma unroll
      for (int p = 0; p < kPacks; ++p) {
#pragma unroll
        for (const auto word : packs[p].words) any |= word;
      }
      if (any == 0) continue;
#pragma unroll
      for (int p = 0; p < kPacks; ++p)
        chunk.array.pack_at(chunk.begin + offset + p * kStep) = scaled(packs[p]);
    }
#pragma unroll 1
    for (; offset < chunk.size; offset += Tile<F>::kStep) {
      Tile<F> tile = chunk.load(offset, 0);
#pragma unroll 1
      for (int p = 0; p < Tile<F>::kPackCount; ++p)
        chunk.array.store(chunk.begin + offset + p * kStep, scaled(tile.pop()));
    }
  }
}

}  // namespace gradsan
