// How a thread moves 16 bytes between its registers and an array of any layout.
#pragma once

#include "cuda/kernels/arguments.h"

namespace gradsan {

template <class F>
struct alignas(16) Pack {
  using Word = typename F::Word;
  static constexpr int kWords = 16 / sizeof(Word), kValues = kWords * F::kPerWord;
  Word words[kWords];

  // Words are masked, not indexed: an index unknown when compiling would move the pack to local memory.
  GRADSAN_SHARED Word operator[](int i) const {
    Word word = 0;
#pragma unroll
    for (int w = 0; w < kWords; ++w) word |= words[w] & -Word(w == i / F::kPerWord);
    return word >> (i % F::kPerWord * F::kWidth) & F::kOnes;
  }

  GRADSAN_SHARED void flip(int i, Word bits) {
#pragma unroll
    for (int w = 0; w < kWords; ++w)
      words[w] ^= w == i / F::kPerWord ? bits << (i % F::kPerWord * F::kWidth) : 0;
  }

  static GRADSAN_SHARED Pack of(Word bits) {
    Pack pack{};
#pragma unroll
    for (int i = 0; i < kValues; ++i) pack.flip(i, bits);
    return pack;
  }
};

template <class F>
class Array {
  using Bits = typename F::Bits;
  using Word = typename F::Word;
  static constexpr int kValues = Pack<F>::kValues;

 public:
  GRADSAN_SHARED Array(const Span& span, const Axis* axes) : span_(span), axes_(axes) {}

  GRADSAN_SHARED const Span& span() const { return span_; }

  // Whether pack_at serves, for the packs that lie wholly inside.
  GRADSAN_SHARED bool is_packed() const {
    return span().rank == 0 && span().signs == 0 && u64(span().data) % 16 == 0;
  }

  GRADSAN_SHARED Pack<F>& pack_at(i64 index) const {
    return *reinterpret_cast<Pack<F>*>(span().data + index * sizeof(Bits));
  }

  // Whether load_spaced serves, for the packs that lie wholly inside. It does for any slice of a flat buffer.
  GRADSAN_SHARED bool is_spaced() const { return span().rank <= 1 && is_even({span().data, kValues}); }

  GRADSAN_SHARED Pack<F> load_spaced(i64 index) const { return load_even(span().data + index * step()); }

  // Values past the end read as `padding`.
  GRADSAN_SHARED Pack<F> load(i64 index, Word padding) const {
    Pack<F> pack = Pack<F>::of(padding);
    if (index >= span().count) return pack;
    const Run run = locate(index);
    if (is_pack(run)) return *reinterpret_cast<const Pack<F>*>(run.address);
    if (is_even(run)) return load_even(run.address);
#pragma unroll 1
    for (int i = 0; i < kValues && index + i < span().count; ++i) pack.flip(i, padding ^ load_one(index + i));
    return pack;
  }

  GRADSAN_SHARED void store(i64 index, Pack<F> pack) const {
    if (index >= span().count) return;
    const Run run = locate(index);
    if (is_pack(run)) {
      *reinterpret_cast<Pack<F>*>(run.address) = pack;
    } else if (is_even(run)) {
#pragma unroll
      for (int i = 0; i < kValues; ++i) *reinterpret_cast<Bits*>(run.address + i * step()) = Bits(pack[i]);
    } else {
#pragma unroll 1
      for (int i = 0; i < kValues && index + i < span().count; ++i) store_one(index + i, pack[i]);
    }
  }

  GRADSAN_SHARED void store_one(i64 index, Word bits) const {
    u8* const address = locate(index).address;
    bits ^= sign_flip<Bits>(span().signs, index);
    if (u64(address) % sizeof(Bits) == 0) {
      *reinterpret_cast<Bits*>(address) = Bits(bits);
    } else {
#pragma unroll
      for (u32 b = 0; b < sizeof(Bits); ++b) address[b] = u8(bits >> 8 * b);
    }
  }

 private:
  // A value's address, and how many values from it on lie one step() apart.
  struct Run {
    u8* address;
    i64 length;
  };

  GRADSAN_SHARED const Axis& axis(int a) const { return axes_[span().first_axis + a]; }
  GRADSAN_SHARED i64 step() const { return span().rank == 0 ? i64(sizeof(Bits)) : axis(0).stride; }

  GRADSAN_SHARED Run locate(i64 index) const {
    if (span().rank == 0) return {span().data + index * sizeof(Bits), span().count - index};
    Run run{span().data, 0};
#pragma unroll 1
    for (int a = 0; a < span().rank; ++a) {
      const i64 outer = a + 1 < span().rank ? u64(index) / u64(axis(a).size) : 0;
      const i64 inner = index - outer * axis(a).size;
      if (a == 0) run.length = axis(a).size - inner;
      run.address += inner * axis(a).stride;
      index = outer;
    }
    return run;
  }

  // Whether a pack can move value by value with no further thought, or even all at once.
  GRADSAN_SHARED bool is_even(Run run) const {
    return run.length >= kValues && span().signs == 0 && (u64(run.address) | step()) % sizeof(Bits) == 0;
  }
  GRADSAN_SHARED bool is_pack(Run run) const {
    return is_even(run) && step() == sizeof(Bits) && u64(run.address) % 16 == 0;
  }

  GRADSAN_SHARED Pack<F> load_even(const u8* address) const {
    Pack<F> pack{};
#pragma unroll
    for (int i = 0; i < kValues; ++i) pack.flip(i, *reinterpret_cast<const Bits*>(address + i * step()));
    return pack;
  }

  // By bytes: CuPy can view any address as floats, and a misaligned access would poison the context.
  GRADSAN_SHARED Word load_one(i64 index) const {
    const u8* const address = locate(index).address;
    Word bits = 0;
#pragma unroll
    for (u32 b = 0; b < sizeof(Bits); ++b) bits |= Word(address[b]) << 8 * b;
    return bits ^ sign_flip<Bits>(span().signs, index);
  }

  const Span& span_;
  const Axis* const axes_;  // of the whole table
};

}  // namespace gradsan
