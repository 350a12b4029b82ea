// Vectors of the widest registers that this file is compiled for, and the few operations on them that
// vector extensions lack or compile badly. All that differs between instruction sets is here.
#pragma once

#include <array>
#include <type_traits>
#include <utility>

#include "core/formats.h"
#include "cpu/memory.h"

#if defined(__x86_64__)
// GCC 12 takes the deliberately undefined vectors in its own header for mistakes.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace gradsan::cpu {
namespace {  // each build keeps its own copy

#if defined(__AVX512BW__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

template <class T, int kBytes>
struct VectorOf {
  typedef T type __attribute__((vector_size(kBytes)));
};
template <class T, int kBytes = kVectorBytes>
using Vector = typename VectorOf<T, kBytes>::type;

template <class V>
using Lane = std::decay_t<decltype(V{}[0])>;

template <class T>
GRADSAN_SHARED Vector<T> splat(T value) {
  return value - Vector<T>{};
}

// The compiler drops an addition to -0.0, but not one to 0.0.
template <class T>
GRADSAN_SHARED Vector<T> empty_sum() {
  return -Vector<T>{};
}

template <class V>
GRADSAN_SHARED V load(const u8* data) {
  V vector;
  memcpy(&vector, data, sizeof vector);
  return vector;
}

// Reads no byte past the first `bytes`; the rest come from `padding`.
template <class V>
GRADSAN_SHARED V load_first(const u8* data, i64 bytes, V padding) {
#if defined(__AVX512BW__)
  return V(_mm512_mask_loadu_epi8(__m512i(padding), (1ULL << bytes) - 1, data));
#else
  memcpy(&padding, data, bytes);
  return padding;
#endif
}

template <class V>
GRADSAN_SHARED bool any(V mask) {
#if defined(__AVX512BW__)
  return _mm512_movepi8_mask(__m512i(mask)) != 0;
#elif defined(__AVX2__)
  return _mm256_movemask_epi8(__m256i(mask)) != 0;
#else
  const auto words = Vector<u64>(mask);
  return (words[0] | words[1]) != 0;
#endif
}

// Changes the chosen lanes, and writes neither past `end` nor to a page that holds none of them.
template <class Mask, class V>
GRADSAN_SHARED void store_where(Mask chosen, V values, u8* data, [[maybe_unused]] const u8* end) {
#if defined(__AVX512BW__)
  if (any(chosen)) _mm512_mask_storeu_epi8(data, _mm512_movepi8_mask(__m512i(chosen)), __m512i(values));
#else
  if (!any(chosen)) return;
  if (end - data >= kVectorBytes && u64(data) % kPageBytes <= kPageBytes - kVectorBytes) {
    values = chosen ? values : load<V>(data);
    memcpy(data, &values, sizeof values);
    return;
  }
  for (u32 lane = 0; lane < sizeof(V) / sizeof(Lane<V>); ++lane) {
    if (const Lane<V> value = values[lane]; chosen[lane])
      memcpy(data + lane * sizeof value, &value, sizeof value);
  }
#endif
}

template <class V>
struct Halves {
  Vector<Lane<V>, sizeof(V) / 2> low, high;
};

template <class V, std::size_t... kLane>
GRADSAN_SHARED Halves<V> halves_of(V vector, std::index_sequence<kLane...>) {
  return {__builtin_shufflevector(vector, vector, kLane...),
          __builtin_shufflevector(vector, vector, (kLane + sizeof...(kLane))...)};
}

template <class V>
GRADSAN_SHARED Halves<V> halves_of(V vector) {
  return halves_of(vector, std::make_index_sequence<sizeof(V) / sizeof(Lane<V>) / 2>());
}

// The even bytes and the odd ones, each in 16 bits and shifted left. They must be below 128.
template <int kShift>
GRADSAN_SHARED std::array<Vector<u16>, 2> widen_bytes(Vector<u8> bytes) {
#if defined(__AVX2__)
  if constexpr (kShift < 8) {  // one multiplication for each, in place of two shifts
    const auto times = [&](u16 factors) {
#if defined(__AVX512BW__)
      return Vector<u16>(_mm512_maddubs_epi16(__m512i(splat(factors)), __m512i(bytes)));
#else
      return Vector<u16>(_mm256_maddubs_epi16(__m256i(splat(factors)), __m256i(bytes)));
#endif
    };
    return {times(1 << kShift), times(0x100 << kShift)};
  }
#endif
  const auto pairs = Vector<u16>(bytes);
  return {(pairs << 8) >> (8 - kShift), (pairs & 0xff00) >> (8 - kShift)};
}

// Combines all lanes into one, as a tree.
template <class V, class Combine>
GRADSAN_SHARED Lane<V> fold(V vector, Combine combine) {
  if constexpr (sizeof(V) == 2 * sizeof(Lane<V>)) {
    return combine(vector[0], vector[1]);
  } else {
    const auto [low, high] = halves_of(vector);
    return fold(combine(low, high), combine);
  }
}

template <class V>
GRADSAN_SHARED Lane<V> sum_of(V vector) {
  return fold(vector, [](auto a, auto b) { return a + b; });
}
template <class V>
GRADSAN_SHARED Lane<V> largest_of(V vector) {
  return fold(vector, [](auto a, auto b) { return larger(a, b); });
}

// Calls visit with the lanes as doubles, a vector at a time.
template <class Visit>
GRADSAN_SHARED void as_doubles(Vector<double> values, Visit visit) {
  visit(values);
}

template <class Visit>
GRADSAN_SHARED void as_doubles(Vector<float> values, Visit visit) {
  const auto [low, high] = halves_of(values);
#if defined(__AVX512BW__)
  visit(_mm512_cvtps_pd(low)), visit(_mm512_cvtps_pd(high));
#elif defined(__AVX2__)
  visit(_mm256_cvtps_pd(low)), visit(_mm256_cvtps_pd(high));
#else
  visit(__builtin_convertvector(low, Vector<double>)), visit(__builtin_convertvector(high, Vector<double>));
#endif
}

// Float16 in hardware. Format::decode multiplies subnormal floats, which is very slow on some CPUs.
using HalfVector = Vector<u16, kVectorBytes / 2>;
#if defined(__AVX512BW__)
#define GRADSAN_HAS_FLOAT16
GRADSAN_SHARED Vector<float> from_float16(HalfVector bits) { return _mm512_cvtph_ps(__m256i(bits)); }
GRADSAN_SHARED Vector<u16> to_float16(Vector<float> low, Vector<float> high) {
  return Vector<u16>(
      _mm512_inserti64x4(_mm512_castsi256_si512(_mm512_cvtps_ph(low, 0)), _mm512_cvtps_ph(high, 0), 1));
}
#elif defined(__AVX2__)
#define GRADSAN_HAS_FLOAT16
GRADSAN_SHARED Vector<float> from_float16(HalfVector bits) { return _mm256_cvtph_ps(__m128i(bits)); }
GRADSAN_SHARED Vector<u16> to_float16(Vector<float> low, Vector<float> high) {
  return Vector<u16>(_mm256_set_m128i(_mm256_cvtps_ph(high, 0), _mm256_cvtps_ph(low, 0)));
}
#elif defined(__aarch64__)
#define GRADSAN_HAS_FLOAT16
GRADSAN_SHARED Vector<float> from_float16(HalfVector bits) { return vcvt_f32_f16(float16x4_t(bits)); }
GRADSAN_SHARED Vector<u16> to_float16(Vector<float> low, Vector<float> high) {
  return Vector<u16>(vcvt_high_f16_f32(vcvt_f16_f32(low), high));
}
#endif

}  // namespace
}  // namespace gradsan::cpu
