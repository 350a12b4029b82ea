// How a device reads, saves and restores buffers by itself. They are cut into pieces, for a block of threads
// each, and the list of pieces stays on the device. So one launch serves any number of buffers, of any
// dtypes.
#pragma once

#include "guard/buffers.h"

namespace gradsan {

// Part of a buffer, and the same part of its copy.
struct Piece {
  u8 *live, *copy;
  i64 bytes;
  i64 action;  // an index
  i64 format;  // a position in GRADSAN_FORMATS, or -1 for integers
};

struct SettleArgs {
  const Piece* pieces;
  const Action* actions;
  i64 piece_count;
};

template <class Work>
GRADSAN_SHARED void with_format(i64 format, Work work) {
  i64 position = 0;
#define GRADSAN_CASE(F, name) \
  if (format == position++) work(F{});
  GRADSAN_FORMATS(GRADSAN_CASE)
#undef GRADSAN_CASE
}

// Of the values that fall to this thread. A piece is small, so the second pass finds it in the cache.
template <class F, class Block>
GRADSAN_SHARED Sums measure_values(const u8* data, i64 bytes, Block block) {
  using Word = typename F::Word;
  const auto* values = reinterpret_cast<const typename F::Bits*>(data);
  const i64 count = bytes / i64(sizeof *values);
  u32 nan = 0, posinf = 0, neginf = 0, numel = 0;
  Word top = 0;
  for (i64 i = block.thread; i < count; i += block.size, ++numel) {
    const Word bits = values[i];
    nan += F::is_nan(bits), posinf += F::is_posinf(bits), neginf += F::is_neginf(bits);
    top = larger(top, F::is_finite(bits) ? Word(bits & F::kMagnitude) : 0);
  }
  Sums sums{double(nan), double(posinf), double(neginf), double(numel), F::decode(top), 0};
  const double scale = scale_of<double>(sums.tier());
  for (i64 i = block.thread; i < count; i += block.size) {
    const Word bits = values[i];
    const double scaled = F::decode(F::is_finite(bits) ? bits : 0) * scale;
    sums.squares += scaled * scaled;
  }
  return sums;
}

// The whole block calls this, and thread 0 gets the answer.
template <class Block>
GRADSAN_SHARED Sums measure_piece(const Piece& piece, bool of_copy, Block block) {
  Sums sums{};
  if (piece.format < 0) return sums;
  with_format(piece.format, [&](auto format) {
    sums = measure_values<decltype(format)>(of_copy ? piece.copy : piece.live, piece.bytes, block);
  });
  return block.merged(sums);
}

template <class Word, class Block>
GRADSAN_SHARED void copy_words(u8* to, const u8* from, i64 bytes, Block block) {
  for (i64 i = block.thread; i < bytes / i64(sizeof(Word)); i += block.size)
    reinterpret_cast<Word*>(to)[i] = reinterpret_cast<const Word*>(from)[i];
}

template <class F, class Block>
GRADSAN_SHARED void merge_values(const Piece& piece, Block block) {
  using Bits = typename F::Bits;
  Bits *live = reinterpret_cast<Bits*>(piece.live), *copy = reinterpret_cast<Bits*>(piece.copy);
  for (i64 i = block.thread; i < piece.bytes / i64(sizeof(Bits)); i += block.size) {
    if (F::is_nan(live[i])) {
      live[i] = copy[i];
    } else {
      copy[i] = live[i];
    }
  }
}

template <class Block>
GRADSAN_SHARED void settle_piece(const SettleArgs& args, i64 number, Block block) {
  struct alignas(16) Wide {
    u64 low, high;
  };
  const Piece piece = args.pieces[number];
  const Action action = args.actions[piece.action];
  if (action == Action::leave) return;
  if (action == Action::merge)
    return with_format(piece.format, [&](auto format) { merge_values<decltype(format)>(piece, block); });
  u8* to = action == Action::save ? piece.copy : piece.live;
  const u8* from = action == Action::save ? piece.live : piece.copy;

  const bool aligned = (reinterpret_cast<u64>(to) | reinterpret_cast<u64>(from)) % sizeof(Wide) == 0;
  const i64 wide = aligned ? piece.bytes - piece.bytes % i64(sizeof(Wide)) : 0;
  copy_words<Wide>(to, from, wide, block);
  copy_words<u8>(to + wide, from + wide, piece.bytes - wide, block);
}

}  // namespace gradsan
