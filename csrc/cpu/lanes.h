// A vector of one format's bits: how it is read from memory, turned into values, and counted.
#pragma once

#include "core/edits.h"
#include "cpu/simd.h"

namespace gradsan::cpu {
namespace {

template <class F>
struct Lanes {
  using Bits = Vector<typename F::Bits>;
  using Words = Vector<typename F::Word>;
  using Reals = Vector<typename F::Real>;

  // Calls visit(bits, offset) for each vector of a range; the last is filled up with `padding`.
  template <class Visit>
  static GRADSAN_SHARED void for_each(const u8* data, i64 bytes, typename F::Bits padding, Visit visit) {
    i64 at = 0;
    for (; at + kVectorBytes <= bytes; at += kVectorBytes) visit(load<Bits>(data + at), at);
    if (at < bytes) visit(load_first(data + at, bytes - at, splat(padding)), at);
  }

  // Calls visit(values) for F::kPerWord vectors that hold the values in some order.
  template <class Visit>
  static GRADSAN_SHARED void decode(Bits bits, Visit visit) {
#ifdef GRADSAN_HAS_FLOAT16
    if constexpr (std::is_same_v<F, Float16>) {
      const auto [low, high] = halves_of(bits);
      return visit(from_float16(low)), visit(from_float16(high));
    } else if constexpr (F::kWidth == 8) {
      return decode_high_bytes(Vector<u16>(bits) << 8, visit), decode_high_bytes(Vector<u16>(bits), visit);
    }
#endif
    for (int part = 0; part < F::kPerWord; ++part) {
      visit(F::template decode<Reals>(Words(bits) >> (part * F::kWidth)));
    }
  }

  // For a sum of squares, which needs no signs and can be rescaled once at its end. That spares float8 a
  // third of its instructions. Like `decode`, but the values are in units of square_unit()'s root.
  template <class Visit>
  static GRADSAN_SHARED void decode_to_square(Bits bits, Visit visit) {
    if constexpr (kThroughFloat16) {
      const auto [even, odd] = widen_bytes<10 - F::kMantissaBits>(bits & F::kMagnitude);
      Lanes<Float16>::decode(even, visit), Lanes<Float16>::decode(odd, visit);
    } else {
      decode(bits, visit);
    }
  }
  static GRADSAN_SHARED double square_unit() {
    return kThroughFloat16 ? power_of_two<double>(2 * (Float16::kBias - F::kBias)) : 1;
  }

  static GRADSAN_SHARED Reals magnitude(Reals values) {
    return Reals(Words(values) & ~typename F::Word{} >> 1);
  }

  static GRADSAN_SHARED Bits times(Bits bits, const Multiplier<F>& multiplier) {
#ifdef GRADSAN_HAS_FLOAT16
    if constexpr (std::is_same_v<F, Float16>) {
      const auto [low, high] = halves_of(bits);
      return to_float16(multiplier.times(from_float16(low)), multiplier.times(from_float16(high)));
    }
#endif
    return Bits(multiplier.template times_packed<Reals>(Words(bits)));
  }

 private:
#ifdef GRADSAN_HAS_FLOAT16
  static constexpr bool kThroughFloat16 = F::kWidth == 8;
#else
  static constexpr bool kThroughFloat16 = false;
#endif

  // With its mantissa in line with float16's, a float8 differs from a float16 only in its bias.
  template <class Visit>
  static GRADSAN_SHARED void decode_high_bytes(Vector<u16> pairs, Visit visit) {
    constexpr int kShift = F::kMantissaBits - 2;
    constexpr u16 kKept = 0x8000 | 0x7f00 >> kShift;
    const auto float16 = Vector<u16>(Vector<short>(pairs) >> kShift) & kKept;
    Lanes<Float16>::decode(float16, [&](Vector<float> values) {
      visit(values * power_of_two<float>(Float16::kBias - F::kBias));
    });
  }
};

// Counts the lanes in which a comparison held, over at most one block.
template <class F>
class Counter {
  // A byte would overflow, so neighbouring bytes are counted in one wider lane.
  using Counts = Vector<std::conditional_t<F::kWidth == 8, u16, typename F::Bits>>;

 public:
  template <class Mask>
  GRADSAN_SHARED void add(Mask mask) {
    if constexpr (F::kWidth == 8) {
      counts_ += (Counts(mask) & 1) + (Counts(mask) >> 15);
    } else {
      counts_ = mask ? counts_ + 1 : counts_;
    }
  }
  GRADSAN_SHARED double total() const { return double(sum_of(counts_)); }

 private:
  Counts counts_{};
};

}  // namespace
}  // namespace gradsan::cpu
