// Which thread gets which values. That depends on their indices alone, so results do not depend on addresses.
//
// A block of kThreads works on one chunk of one array, in kRounds rounds. In each, a thread loads kPacks
// packs before it looks at any, and then takes them a tile at a time. The constants come from the backend's
// Tuning.
#pragma once

#include "cuda/kernels/array.cuh"

namespace gradsan {

// Up to 16 values. Their packs lie a block's width apart, so that each load of a warp is 512 adjacent bytes.
template <class F>
struct Tile {
  static constexpr int kPerPack = Pack<F>::kValues, kPackStep = kThreads * kPerPack;
  static constexpr int kPackCount = kPerPack < 4 ? 4 : 16 / kPerPack;
  static constexpr int kValues = kPackCount * kPerPack, kStep = kPackCount * kPackStep;
  Pack<F> packs[kPackCount];

  GRADSAN_SHARED typename F::Word operator[](int i) const { return packs[i / kPerPack][i % kPerPack]; }

  // For loops that are not unrolled, in which an index would move the tile to local memory.
  GRADSAN_SHARED Pack<F> pop() {
    const Pack<F> first = packs[0];
#pragma unroll
    for (int p = 1; p < kPackCount; ++p) packs[p - 1] = packs[p];
    return first;
  }
};

// Offsets count values from the start of the chunk.
template <class F>
class Chunk {
 public:
  static constexpr int kTilesPerRound = kPacks / Tile<F>::kPackCount;
  static constexpr int kRoundStep = kTilesPerRound * Tile<F>::kStep, kValues = kRounds * kRoundStep;
  static_assert(kPacks % Tile<F>::kPackCount == 0);

  template <class Table>
  GRADSAN_SHARED Chunk(const Table& table, u32 number) : Chunk(table, number, slot_of(table, number)) {}

  static GRADSAN_SHARED int first_offset() { return threadIdx.x * Tile<F>::kPerPack; }

  // Whether this many of a thread's tiles, from `offset` on, are made of whole, aligned packs.
  GRADSAN_SHARED bool is_whole(int offset, int tiles) const { return end_of(offset, tiles) <= packed_size_; }

  GRADSAN_SHARED Tile<F> load_whole(int offset) const {
    return tile_at(offset, [&](i64 index) { return array.pack_at(index); });
  }

  // The first two ways have no branch between their loads, so that all of those are in flight together.
  GRADSAN_SHARED Tile<F> load(int offset, typename F::Word padding) const {
    if (is_whole(offset, 1)) return load_whole(offset);
    if (end_of(offset, 1) <= size && array.is_spaced())
      return tile_at(offset, [&](i64 index) { return array.load_spaced(index); });
    return tile_at(offset, [&](i64 index) { return array.load(index, padding); });
  }

  const u32 slot;  // of its array in the table
  const Array<F> array;
  const i64 begin;
  const int size;

 private:
  template <class Table>
  GRADSAN_SHARED Chunk(const Table& table, u32 number, u32 slot)
      : slot(slot),
        array(table.spans[slot], table.axes),
        begin(i64(number - table.first_chunk[slot]) * kValues),
        size(int(smaller<i64>(kValues, array.span().count - begin))),
        packed_size_(array.is_packed() ? size : 0) {}

  static GRADSAN_SHARED int end_of(int offset, int tiles) {
    return offset + tiles * Tile<F>::kStep - Tile<F>::kPackStep + Tile<F>::kPerPack;
  }

  template <class Load>
  GRADSAN_SHARED Tile<F> tile_at(int offset, Load load) const {
    Tile<F> tile;
#pragma unroll
    for (int p = 0; p < Tile<F>::kPackCount; ++p) tile.packs[p] = load(begin + offset + p * tile.kPackStep);
    return tile;
  }

  template <class Table>
  static GRADSAN_SHARED u32 slot_of(const Table& table, u32 number) {
    u32 low = 0, high = table.size;
    while (high - low > 1) {
      const u32 middle = (low + high) / 2;
      if (table.first_chunk[middle] <= number) {
        low = middle;
      } else {
        high = middle;
      }
    }
    return low;
  }

  const int packed_size_;
};

}  // namespace gradsan
