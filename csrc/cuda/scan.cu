// The first stage of a scan: each block reads a chunk once, repairs it, and leaves one partial result.
#include "cuda/careful.cuh"
#include "cuda/reduce.cuh"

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

// Enough blocks on each multiprocessor to keep memory busy; `detail` needs the registers more.
template <class F, class Result>
constexpr int kBlocksAtOnce = !kHasDetail<Result> ? kResident
                              : F::kWidth < 64    ? 512 / kThreads
                                                  : 1;

template <class F, class Result>
__global__ void __launch_bounds__(kThreads, kBlocksAtOnce<F, Result>)
    scan(const __grid_constant__ ScanArgs args) {
  constexpr bool kDetail = kHasDetail<Result>;
  // Zeros add nothing to Sums. They would to a Record, so there the padding is NaN, and is uncounted below.
  constexpr typename F::Word kPadding = kDetail ? F::kOnes : 0;
  const Chunk<F> chunk(args.table, blockIdx.x);
  const Span& span = chunk.array.span();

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
      hopeless = measure_and_repair(chunk.array, chunk.begin + offset, tile, args.fill, result);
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
  if (threadIdx.x != 0) return;
  if (kDetail) result.nan -= result.numel - chunk.size;
  result.numel = chunk.size;
  result.repeat(span.repeats);

  const u32 partial = u32(args.first_partial) + blockIdx.x;
  static_cast<Aligned<Result>*>(args.scratch.partials)[partial] = {result};
  if (chunk.begin + chunk.size == span.count) {
    const u32 earlier = u32(chunk.begin / chunk.kValues);
    args.scratch.extents[span.row] = {partial - earlier, earlier + 1};
  }
  if (partial == 0) *args.scratch.rows_done = 0;
}

}  // namespace gradsan
