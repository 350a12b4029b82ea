// What `detail` adds to the sums of a block, which is in the cache by then.
#pragma once

#include "core/record.h"
#include "cpu/lanes.h"

namespace gradsan::cpu {
namespace {

// The lowest and the highest of some finite values, found on their bits, which need no decoding.
template <class F>
class Range {
  using One = typename F::Bits;
  using Signed = Vector<std::make_signed_t<One>>;

 public:
  GRADSAN_SHARED explicit Range(One first)
      : most_(splat(first)), least_(most_), most_signed_(Signed(most_)) {}

  GRADSAN_SHARED void add(Vector<One> bits) {
    most_ = larger(most_, bits), least_ = smaller(least_, bits);
    most_signed_ = larger(most_signed_, Signed(bits));
  }

  // Unsigned, the bits are largest at the negative end; signed, at the positive one. Where there is no value
  // of that sign, the end is the one nearest to zero.
  GRADSAN_SHARED double low() const { return end(largest_of(most_), F::kSign); }
  GRADSAN_SHARED double high() const { return end(largest_of(most_signed_), 0); }

 private:
  GRADSAN_SHARED double end(One bits, One sign) const {
    return F::decode(typename F::Word((bits & F::kSign) == sign ? bits : One(~largest_of(~least_))));
  }

  Vector<One> most_, least_;
  Signed most_signed_;
};

// For values that lie close together. Their distances from one of them lose nothing to a large mean.
template <class F>
void take_moments_about(typename F::Bits pivot, const u8* data, i64 bytes, int tier, Record& record) {
  using Real = typename F::Real;
  const Real scale = scale_of<Real>(tier);
  const double centre = F::decode(typename F::Word(pivot)) * scale;
  Vector<double> distances{}, spread{};
  Lanes<F>::for_each(data, bytes, pivot, [&](typename Lanes<F>::Bits bits, i64) {
    Vector<double> near = empty_sum<double>(), far = near;
    Lanes<F>::decode(F::is_finite(bits) ? bits : splat(pivot), [&](Vector<Real> values) {
      as_doubles(values * scale, [&](Vector<double> wide) {
        near += wide - centre;
        far += (wide - centre) * (wide - centre);
      });
    });
    distances += near, spread += far;
  });
  const double unit = to_record_units<Real>(tier), shift = sum_of(distances) / record.finite();
  record.mean = (centre + shift) * unit;
  record.m2 = larger(sum_of(spread) - shift * sum_of(distances), 0.0) * unit * unit;
}

// A whole block of plain, finite values needs no care.
template <class F, bool kCareful>
Record with_detail(const u8* data, i64 bytes, const Sums& sums) {
  using Real = typename F::Real;
  using Bits = typename Lanes<F>::Bits;
  Record record{sums, 0, 0, 0, 0, 0, 0};
  if (record.finite() == 0) return record;

  const u8* first = data;
  while (!F::is_finite(load<typename F::Bits>(first))) first += sizeof(typename F::Bits);
  const auto pivot = load<typename F::Bits>(first);
  const int tier = kCareful ? tier_of(Real(sums.max_abs)) : 0;
  const Real scale = scale_of<Real>(tier);

  const auto finite_or = [](typename F::Bits stand_in, Bits bits) {
    if (kCareful) bits = F::is_finite(bits) ? bits : stand_in;
    return bits;
  };

  Counter<F> zeros;
  Range<F> range(pivot);
  Vector<Real> l1{};
  Vector<double> total{};  // wide, so that the mean survives cancellation
  Lanes<F>::for_each(data, bytes, F::kOnes, [&](Bits bits, i64 at) {
    prefetch<kVectorBytes, Cache::kFirst>(data + at);  // for the next scan, or memory would stand idle
    zeros.add((bits & F::kMagnitude) == 0);
    range.add(finite_or(pivot, bits));
    // Summed by vector first, so that the long chains of additions have one link for each.
    Vector<Real> sizes = empty_sum<Real>();
    Vector<double> sum = empty_sum<double>();
    Lanes<F>::decode(finite_or(0, bits), [&](Vector<Real> values) {
      sizes += Lanes<F>::magnitude(values) * scale;
      as_doubles(values * scale, [&](Vector<double> wide) { sum += wide; });
    });
    l1 += sizes, total += sum;
  });

  const double unit = to_record_units<Real>(tier), sum = sum_of(total) * unit;
  record.min = range.low(), record.max = range.high(), record.zeros = zeros.total();
  record.l1 = sum_of(l1) * unit;
  record.mean = sum / record.finite();
  record.m2 = sums.squares - sum * record.mean;
  // That difference magnifies the error of the squares. Eight times 1e-6 is as much as may pass.
  if (record.m2 < sums.squares / 8) take_moments_about<F>(pivot, data, bytes, tier, record);
  return record;
}

}  // namespace
}  // namespace gradsan::cpu
