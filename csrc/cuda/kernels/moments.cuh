// What `detail` adds, for the tiles of one thread that share a tier. Only the last step takes float64.
#pragma once

#include "cuda/kernels/tile.cuh"

namespace gradsan {

// A value in the units of a tier, or 0 for a bad one.
template <class F>
GRADSAN_SHARED typename F::Real scaled_value(typename F::Word bits, typename F::Real scale) {
  return F::decode(F::is_finite(bits) ? bits : 0) * scale;
}

template <class F>
class Moments {
  using Real = typename F::Real;
  // Distances can be 2^-24 of the values; widened a little, their squares cannot vanish either.
  static constexpr Real kWiden = 64;

 public:
  int count = 0;  // of the finite values

  GRADSAN_SHARED void add(const Tile<F>& tile, Real scale) {
    const bool is_first = count == 0;
    Real l1 = 0, spread = 0;  // short chains of additions lose less
#pragma unroll
    for (int i = 0; i < Tile<F>::kValues; ++i) {
      if (F::is_finite(tile[i])) {
        ++count, low_ = fmin(low_, F::decode(tile[i])), high_ = fmax(high_, F::decode(tile[i]));
      }
      zeros_ += (tile[i] & F::kMagnitude) == 0;
      // Knuth's two-sum keeps what each addition rounds away, so the mean survives cancellation.
      const Real value = scaled_value<F>(tile[i], scale), next = sum_ + value, taken = next - sum_;
      lost_ += (sum_ - (next - taken)) + (value - taken);
      sum_ = next;
      l1 += fabs(value);
    }
    // The spread is taken about the first tile's mean, so a large mean costs no accuracy.
    if (is_first && count > 0) centre_ = (sum_ + lost_) / Real(count);
#pragma unroll
    for (int i = 0; i < Tile<F>::kValues; ++i) {
      const Real distance = (scaled_value<F>(tile[i], scale) - centre_) * kWiden;
      if (F::is_finite(tile[i])) spread += distance * distance;
    }
    l1_ += l1, spread_ += spread;
  }

  GRADSAN_SHARED Record with(const Sums& sums) const {
    if (count == 0) return {sums, 0, 0, 0, 0, 0, 0};
    // Divided with its remainder, so that the mean of a constant is that constant.
    const double n = count, rough = sum_ * (1 / n);
    const double mean = rough + (fma(-rough, n, double(sum_)) + lost_) * (1 / n);
    const double m2 = double(spread_) / (kWiden * kWiden) - n * (mean - centre_) * (mean - centre_);
    return {sums, low_, high_, double(zeros_), l1_, mean, low_ == high_ ? 0 : larger(m2, 0.0)};
  }

 private:
  Real low_ = Real(infinity()), high_ = -Real(infinity());
  Real l1_ = 0, sum_ = 0, lost_ = 0, centre_ = 0, spread_ = 0;
  int zeros_ = 0;
};

}  // namespace gradsan
