// What a scan does with a tile that holds bad, huge or tiny values.
#pragma once

#include "cuda/kernels/moments.cuh"

namespace gradsan {

template <class Result>
constexpr bool kHasDetail = sizeof(Result) == sizeof(Record);

// Which values of a pack or a tile are bad, a bit for each, and the largest magnitude of the others.
template <class F>
struct Triage {
  u32 nan = 0, posinf = 0, neginf = 0;
  typename F::Word top = 0;

  template <class Values>
  GRADSAN_SHARED explicit Triage(const Values& values) {
#pragma unroll
    for (int i = 0; i < Values::kValues; ++i) {
      if (F::is_finite(values[i])) top = larger(top, values[i] & F::kMagnitude);
      if (F::is_nan(values[i])) nan |= 1u << i;
      if (F::is_posinf(values[i])) posinf |= 1u << i;
      if (F::is_neginf(values[i])) neginf |= 1u << i;
    }
  }
};

template <class Result, class Values, class F>
GRADSAN_SHARED Result measure(const Values& values, const Triage<F>& triage) {
  using Real = typename F::Real;
  const int tier = tier_of(F::decode(triage.top));
  const Real scale = scale_of<Real>(tier);
  Real squares = 0;
#pragma unroll
  for (int i = 0; i < Values::kValues; ++i) {
    const Real value = scaled_value<F>(values[i], scale);
    squares += value * value;
  }
  Result result{};
  result.nan = __popc(triage.nan);
  result.posinf = __popc(triage.posinf);
  result.neginf = __popc(triage.neginf);
  result.numel = Values::kValues;
  result.max_abs = F::decode(triage.top);
  result.squares = squares;
  if constexpr (kHasDetail<Result>) {
    Moments<F> moments;
    moments.add(values, scale);
    result = moments.with(result);
  }
  result.rescale(to_record_units<Real>(tier));
  return result;
}

// Writes the bad values of the pack at `index`, and no others.
template <class F>
GRADSAN_SHARED void repair(const Array<F>& array, i64 index, const Triage<F>& triage, const Fill& fill) {
  using Word = typename F::Word;
  const u32 nan = fill.nan == Fill::kKeep ? 0 : triage.nan;
  const u32 posinf = fill.posinf == Fill::kKeep ? 0 : triage.posinf;
  const u32 neginf = fill.neginf == Fill::kKeep ? 0 : triage.neginf;
  for (u32 left = nan | posinf | neginf; left != 0; left &= left - 1) {
    const int i = __ffs(left) - 1;
    array.store_one(index + i, Word(nan >> i & 1 ? fill.nan : posinf >> i & 1 ? fill.posinf : fill.neginf));
  }
}

// The usual failure.
template <class F>
GRADSAN_SHARED bool is_all_nan(const Pack<F>& pack) {
  typename F::Word bottom = F::kMagnitude;
#pragma unroll
  for (int i = 0; i < Pack<F>::kValues; ++i) bottom = smaller(bottom, pack[i] & F::kMagnitude);
  return F::is_nan(bottom);
}

// A pack at a time: a whole tile at once would need more registers than the hot loop, and so slow that down.
// Returns whether the tile held nothing but NaN.
template <class F>
GRADSAN_SHARED bool measure_and_repair(const Array<F>& array, i64 index, Tile<F> tile, const Fill& fill,
                                       Sums& sums) {
  int all_nan = 0;
#pragma unroll 1
  for (int p = 0; p < Tile<F>::kPackCount; ++p, index += Tile<F>::kPackStep) {
    const Pack<F> pack = tile.pop();
    if (is_all_nan(pack)) {
      ++all_nan;
      if (array.span().writable && fill.nan != Fill::kKeep)
        array.store(index, Pack<F>::of(typename F::Word(fill.nan)));
    } else {
      const Triage<F> triage(pack);
      merge(sums, measure<Sums>(pack, triage));
      if (array.span().writable) repair(array, index, triage, fill);
    }
  }
  sums.nan += all_nan * Pack<F>::kValues;
  return all_nan == Tile<F>::kPackCount;
}

}  // namespace gradsan
