#include "cpu/staging.h"

namespace gradsan::cpu {
namespace {

template <class Work>
void with_bits_of(const View& view, Work work) {
  switch (view.value_bytes()) {
    case 1:
      return work(u8{});
    case 2:
      return work(u16{});
    case 4:
      return work(u32{});
    default:
      return work(u64{});
  }
}

// Blocks start at even indices, so an index in the block has the parity of that in the view.
template <class Bits>
void flip_signs(u8* block, i64 count, u8 signs) {
  Bits* const values = reinterpret_cast<Bits*>(block);
  const Bits even = sign_flip<Bits>(signs, 0), odd = sign_flip<Bits>(signs, 1);
  for (i64 i = 0; i + 1 < count; i += 2) values[i] ^= even, values[i + 1] ^= odd;
  if (count % 2) values[count - 1] ^= even;
}

}  // namespace

void gather(const View& view, i64 first, i64 count, u8* block) {
  with_bits_of(view, [&](auto bits) {
    constexpr i64 kSize = sizeof bits;
    for_each_run(view, first, count, [&](const u8* from, i64 step, i64 done, i64 length) {
      u8* const to = block + done * kSize;
      if (step == kSize && length > 4) return void(memcpy(to, from, length * kSize));
      for (i64 i = 0; i < length; ++i) memcpy(to + i * kSize, from + i * step, kSize);
    });
    if (view.signs != 0) flip_signs<decltype(bits)>(block, count, view.signs);
  });
}

void scatter_changes(const View& view, i64 first, i64 count, const u8* block) {
  with_bits_of(view, [&](auto bits) {
    using Bits = decltype(bits);
    for_each_run(view, first, count, [&](u8* to, i64 step, i64 done, i64 length) {
      for (i64 i = done; i < done + length; ++i, to += step) {
        memcpy(&bits, block + i * sizeof bits, sizeof bits);
        bits ^= sign_flip<Bits>(view.signs, i);
        if (memcmp(to, &bits, sizeof bits) != 0) memcpy(to, &bits, sizeof bits);
      }
    });
  });
}

}  // namespace gradsan::cpu
