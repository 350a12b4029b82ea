// Each block reads a chunk of an array once and repairs it. finish.cuh merges what the blocks found.
#include "cuda/kernels/careful.cuh"
#include "cuda/kernels/finish.cuh"

namespace gradsan {

// All that there is to know of healthy tiles.
template <class F>
struct Tally {
  using Word = typename F::Word;
  using Real = typename F::Real;
  Word top = 0;
  Word suspects = 0;  // tiles that were left out
  double squares = 0;

  // Assumes health. The largest magnitude, taken on the bits, tells afterwards whether that was right;
  // if not, the tally is unchanged.
  GRADSAN_SHARED bool add(const Tile<F>& tile) {
    Word largest = 0;
    Real sum = 0;
#pragma unroll
    for (int i = 0; i < Tile<F>::kValues; ++i) {
      const Word magnitude = tile[i] & F::kMagnitude;
      const Real value = F::decode(magnitude);
      largest = larger(largest, magnitude << F::kMantissaGap);  // the shift that decode makes anyway
      sum += value * value;
    }
    largest >>= F::kMantissaGap;
    if (!F::is_finite(largest) || (tier_of(F::decode(largest)) != 0 && largest != 0)) return false;
    top = larger(top, largest);
    squares += sum;
    return true;
  }

  GRADSAN_SHARED Sums sums(double numel) const { return {0, 0, 0, numel, F::decode(top), squares}; }

  // The hot loop. Returns how many tiles it took before one that needs care.
  GRADSAN_SHARED int add_round(const Chunk<F>& chunk, int offset) {
    Tile<F> tiles[Chunk<F>::kTilesPerRound];
#pragma unroll
    for (int t = 0; t < Chunk<F>::kTilesPerRound; ++t)
      tiles[t] = chunk.load_whole(offset + t * Tile<F>::kStep);
    int taken = 0;
#pragma unroll
    for (int t = 0; t < Chunk<F>::kTilesPerRound; ++t) {
      Tally next = *this;  // no early return, which would let the compiler put off the later loads
      if (next.add(tiles[t]) & (taken == t)) *this = next, ++taken;
    }
    return taken;
  }
};

template <class F>
GRADSAN_SHARED void merge(Tally<F>& into, Tally<F> other) {
  into.top = larger(into.top, other.top);
  into.suspects += other.suspects;
  into.squares += other.squares;
}

// The whole block calls this, and thread 0 gets the answer.
template <class Result, class F>
GRADSAN_SHARED Result scan_chunk(const Chunk<F>& chunk, const Fill& fill) {
  constexpr bool kDetail = kHasDetail<Result>;
  // Zeros add nothing to Sums. They would to a Record, so there the padding is NaN, and is uncounted below.
  constexpr typename F::Word kPadding = kDetail ? F::kOnes : 0;

  Tally<F> tally;
  Moments<F> moments;     // of the same tiles
  Result result{};        // of the others
  bool hopeless = false;  // after a tile of NaN, the next is seldom healthy
  for (int offset = chunk.first_offset(); offset < chunk.size;) {
    if (!kDetail && !hopeless && chunk.is_whole(offset, chunk.kTilesPerRound)) {
      const int taken = tally.add_round(chunk, offset);
      offset += taken * Tile<F>::kStep;
      if (taken == chunk.kTilesPerRound) continue;
    }
    // A ragged or strided tile, or a suspect one, which is still in the cache.
    const Tile<F> tile = chunk.load(offset, kPadding);
    hopeless = false;
    if (tally.add(tile)) {
      if constexpr (kDetail) moments.add(tile, 1);
    } else if constexpr (kDetail) {
      merge(result, measure<Record>(tile, Triage<F>(tile)));
    } else {
      ++tally.suspects;
      hopeless = measure_and_repair(chunk.array, chunk.begin + offset, tile, fill, result);
    }
    offset += Tile<F>::kStep;
  }

  // A block reads nothing while it merges, so a healthy warp merges only its small tallies.
  if constexpr (kDetail) {
    merge(result, moments.with(tally.sums(moments.count)));
    result = merge_lanes(result);
  } else {
    tally = merge_lanes(tally);
    if (tally.suspects > 0) result = merge_lanes(result);
    merge(result, tally.sums(0));
  }
  result = merge_warps(result);
  if (kDetail) result.nan -= result.numel - chunk.size;
  result.numel = chunk.size;
  result.repeat(chunk.array.span().repeats);
  return result;
}

// Enough blocks on each multiprocessor to keep memory busy; `detail` needs the registers more.
template <class F, class Result>
constexpr int kBlocksAtOnce = !kHasDetail<Result> ? kResident
                              : F::kWidth < 64    ? 512 / kThreads
                                                  : 1;

template <class F, class Result, class Table>
__global__ void __launch_bounds__(kThreads, kBlocksAtOnce<F, Result>)
    scan(const __grid_constant__ ScanArgs<Table> args) {
  const Chunk<F> chunk(args.table, blockIdx.x);
  // The hot loop has no register to spare for this. The barrier that ends scan_chunk shows it to all threads.
  __shared__ u32 slot;
  if (threadIdx.x == 0) slot = chunk.slot;
  const Result result = scan_chunk<Result>(chunk, args.fill);
  finish(result, Part::of(args.table, slot), args.outputs);
}

}  // namespace gradsan
