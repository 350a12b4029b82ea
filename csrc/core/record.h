// What a scan learns about some values, and how two such records merge.
#pragma once

#include "core/formats.h"

namespace gradsan {

// Values are summed in units that keep their squares in range. Their largest magnitude picks one of three
// tiers: -1 for tiny values and zero, 0 for plain ones, 1 for huge ones.
template <class Real>
GRADSAN_SHARED int tier_of(Real max_abs) {
  using A = Arithmetic<Real>;
  const int exponent = int(bit_cast<typename A::Word>(max_abs) >> A::kMantissaBits) - A::kBias;
  return (exponent >= A::kPlain) - (exponent < -A::kPlain);
}

template <class Real>
GRADSAN_SHARED Real scale_of(int tier) {
  return power_of_two<Real>(-tier * Arithmetic<Real>::kShift);
}

// Takes sums that were made in a tier of Real to the units of a record. Every float is plain as a double.
template <class Real>
GRADSAN_SHARED double to_record_units(int tier) {
  return sizeof(Real) == 8 ? 1.0 : double(scale_of<Real>(-tier));
}

// All zero bits is the record of no values. Counts are doubles, which are exact up to 2^53.
struct Sums {
  double nan, posinf, neginf, numel;
  double max_abs;  // of the finite values, like all that follows
  double squares;  // in the units of tier()

  GRADSAN_SHARED double nonfinite() const { return nan + posinf + neginf; }
  GRADSAN_SHARED int tier() const { return tier_of(max_abs); }
  GRADSAN_SHARED double unscaled(double sum) const { return sum * scale_of<double>(-tier()); }
  GRADSAN_SHARED double norm() const { return unscaled(sqrt(squares)); }

  GRADSAN_SHARED void rescale(double ratio) { squares = squares * ratio * ratio; }

  // As if each value had been met this many times.
  GRADSAN_SHARED void repeat(double times) {
    nan *= times, posinf *= times, neginf *= times, numel *= times, squares *= times;
  }

  // For a record in the same units; merge() sees to that.
  GRADSAN_SHARED void add(const Sums& other) {
    nan += other.nan, posinf += other.posinf, neginf += other.neginf, numel += other.numel;
    max_abs = larger(max_abs, other.max_abs);
    squares += other.squares;
  }
};

// Sums, and what `detail` adds.
struct Record : Sums {
  double min, max, zeros;
  double l1, mean, m2;  // in the units of tier(); m2 sums the squared distances from the mean

  // By fields: for `= {}` GCC starts a string instruction, which takes as long as a tiny scan.
  GRADSAN_SHARED void clear() {
    nan = posinf = neginf = numel = max_abs = squares = min = max = zeros = l1 = mean = m2 = 0;
  }

  GRADSAN_SHARED double finite() const { return numel - nonfinite(); }

  GRADSAN_SHARED void rescale(double ratio) {
    Sums::rescale(ratio);
    l1 *= ratio, mean *= ratio, m2 = m2 * ratio * ratio;
  }

  GRADSAN_SHARED void repeat(double times) {
    Sums::repeat(times);
    zeros *= times, l1 *= times, m2 *= times;
  }

  GRADSAN_SHARED void add(const Record& other) {
    const double mine = finite(), theirs = other.finite();
    Sums::add(other);
    if (theirs == 0) return;
    min = mine == 0 ? other.min : smaller(min, other.min);
    max = mine == 0 ? other.max : larger(max, other.max);
    zeros += other.zeros;
    l1 += other.l1;
    // Chan's update, which unlike a difference of sums holds under a large mean.
    const double gap = other.mean - mean, share = theirs / (mine + theirs);
    mean += gap * share;
    m2 += other.m2 + gap * gap * mine * share;
  }
};

template <class Result>
GRADSAN_SHARED void merge(Result& into, Result other) {
  if (const int rise = other.tier() - into.tier(); rise != 0) {
    // Two tiers down, all is lost in rounding.
    const double ratio = rise == 1 || rise == -1 ? scale_of<double>(1) : 0;
    into.rescale(rise > 0 ? ratio : 1);
    other.rescale(rise < 0 ? ratio : 1);
  }
  into.add(other);
}

// A row of Stats.tensor.
struct Figures {
  double nan, posinf, neginf, numel, norm, max_abs, l1, min, max, mean, std, zeros;
};

GRADSAN_SHARED Figures figures_of(const Record& r) {
  // Rounding could otherwise take it past the largest double.
  const double deviation = r.m2 > 0 ? smaller(r.unscaled(sqrt(r.m2 / r.finite())), r.max_abs) : 0;
  return {r.nan, r.posinf, r.neginf,           r.numel,   r.norm(), r.max_abs, r.unscaled(r.l1),
          r.min, r.max,    r.unscaled(r.mean), deviation, r.zeros};
}

constexpr double kClipEpsilon = 1e-6;  // torch's

// What clips a norm of `unit` times `size`, whose product may overflow.
GRADSAN_SHARED double clip_factor(double max_norm, double unit, double size, double epsilon = kClipEpsilon) {
  const double norm = unit * size;
  return smaller(norm < infinity() ? max_norm / (norm + epsilon) : max_norm / size / unit, 1.0);
}

// What clip_grad_norm_ returns, and what it multiplies by.
struct Clipping {
  double norm, factor;
};

// `order` is 1, 2 or infinity.
GRADSAN_SHARED Clipping clipping_of(const Record& total, double max_norm, double order) {
  if (total.nonfinite() > 0) return {total.nan > 0 ? not_a_number() : infinity(), 1};
  const double scaled = order == 2   ? sqrt(total.squares)
                        : order == 1 ? total.l1
                                     : total.max_abs * scale_of<double>(total.tier());
  return {total.unscaled(scaled), clip_factor(max_norm, total.unscaled(1), scaled)};
}

static_assert(sizeof(Sums) == 48 && sizeof(Record) == 96 && sizeof(Figures) == 96);

}  // namespace gradsan
