#include "cpu/staging.h"

#include "cpu/memory.h"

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
void flip_signs(Bits* values, i64 count, u8 signs) {
  if (signs == 0) return;
  const Bits even = sign_flip<Bits>(signs, 0), odd = sign_flip<Bits>(signs, 1);
  for (i64 i = 0; i + 1 < count; i += 2) values[i] ^= even, values[i + 1] ^= odd;
  if (count % 2) values[count - 1] ^= even;
}

// Calls move(address in the view, value in the block) for each value. Stores alone would leave memory idle,
// so on the way back the next sheet is fetched meanwhile.
template <bool kFetchesNext, class Bits, class Move>
void pair_up(const View& view, i64 first, i64 count, Bits* block, Move move) {
  for_each_sheet(view, first, count, [&](const Sheet sheet) {
    const auto [data, columns, rows, done] = sheet;
    const i64 to_next = rows.size > 1 ? rows.size * rows.stride : columns.size * columns.stride;
    const auto line = [&](u8* address, Axis axis, Bits* value, i64 step) {
#pragma GCC unroll 8
      for (i64 i = 0; i < axis.size; ++i) {
        if (kFetchesNext) prefetch<1, Cache::kSecond>(address + i * axis.stride, to_next);
        move(address + i * axis.stride, value[i * step]);
      }
    };
    if (columns.size < 8 && rows.size > columns.size) {  // such a row would not fill the unrolled loop
      for (i64 c = 0; c < columns.size; ++c)
        line(data + c * columns.stride, rows, block + done + c, columns.size);
    } else {
      for (i64 r = 0; r < rows.size; ++r)
        line(data + r * rows.stride, columns, block + done + r * columns.size, 1);
    }
  });
}

}  // namespace

void gather(const View& view, i64 first, i64 count, u8* block) {
  with_bits_of(view, [&](auto bits) {
    using Bits = decltype(bits);
    Bits* const values = reinterpret_cast<Bits*>(block);
    if (has_long_rows(view)) {
      for_each_sheet(view, first, count, [&](const Sheet sheet) {
        const auto [data, columns, rows, done] = sheet;
        for (i64 r = 0; r < rows.size; ++r) {
          memcpy(values + done + r * columns.size, data + r * rows.stride, columns.size * sizeof(Bits));
        }
      });
    } else {
      pair_up<false>(view, first, count, values,
                     [](const u8* from, Bits& value) { memcpy(&value, from, sizeof value); });
    }
    flip_signs(values, count, view.signs);
  });
}

void scatter(const View& view, i64 first, i64 count, u8* block, Writes writes) {
  with_bits_of(view, [&](auto bits) {
    using Bits = decltype(bits);
    Bits* const values = reinterpret_cast<Bits*>(block);
    flip_signs(values, count, view.signs);
    if (writes == Writes::kAll) {
      pair_up<true>(view, first, count, values, [](u8* to, Bits value) { memcpy(to, &value, sizeof value); });
    } else {
      // An unchanged value is written onto itself in the block, since a branch here is hard to predict.
      pair_up<true>(view, first, count, values, [](u8* to, Bits& value) {
        memmove(memcmp(to, &value, sizeof value) != 0 ? to : static_cast<void*>(&value), &value,
                sizeof value);
      });
    }
  });
}

}  // namespace gradsan::cpu
