// Strided and sign-flipped views reach the kernels through a buffer of one block, so none is copied whole.
#pragma once

#include "arrays/view.h"
#include "cpu/kernels.h"

namespace gradsan::cpu {

// For a shorter row, a call of a kernel costs more than the way through the buffer.
constexpr i64 kLeastRowBytes = 64;

// Calls visit(address, step, done, length) for each stretch of the range along the innermost axis.
template <class Visit>
void for_each_run(const View& view, i64 first, i64 count, Visit visit) {
  if (view.axes.empty()) return visit(view.data + first * view.value_bytes(), view.value_bytes(), 0, count);
  const Axis* const axes = view.axes.data();
  const size_t rank = view.axes.size();
  i64 index[64] = {};  // every axis has at least two values, and a view at most 2^53
  i64 row = 0;
  for (size_t a = 0; a < rank; ++a) {
    index[a] = first % axes[a].size;
    first /= axes[a].size;
    if (a > 0) row += index[a] * axes[a].stride;
  }
  for (i64 done = 0; done < count; index[0] = 0) {
    const i64 length = smaller(axes[0].size - index[0], count - done);
    visit(view.data + row + index[0] * axes[0].stride, axes[0].stride, done, length);
    done += length;
    for (size_t a = 1; a < rank; ++a) {
      row += axes[a].stride;
      if (++index[a] < axes[a].size) break;
      row -= axes[a].size * axes[a].stride;
      index[a] = 0;
    }
  }
}

// Copies `count` values, from index `first` on, into `block`.
void gather(const View& view, i64 first, i64 count, u8* block);

// Writes back the values that differ from those in the view.
void scatter_changes(const View& view, i64 first, i64 count, const u8* block);

// Calls read(data, bytes, index of the first value) for each block of [first, first + count).
template <class Read>
void read_blocks(const View& view, i64 first, i64 count, Read read) {
  alignas(64) u8 block[kBlockBytes];
  const i64 size = view.value_bytes(), most = view.values_in(kBlockBytes);
  for (const i64 end = first + count; first < end; first += most) {
    const i64 taken = smaller(most, end - first);
    if (!view.is_plain()) gather(view, first, taken, block);
    read(view.is_plain() ? view.data + first * size : block, taken * size, first);
  }
}

// Calls change(data, bytes) on all of [first, first + count). Unlike a sum, that does not depend on where
// the values are cut, so rows of adjacent values are changed where they lie.
template <class Change>
void edit(const View& view, i64 first, i64 count, Change change) {
  const i64 size = view.value_bytes();
  if (view.is_plain() ||
      (view.signs == 0 && view.axes[0].stride == size && view.axes[0].size * size >= kLeastRowBytes)) {
    return for_each_run(view, first, count,
                        [&](u8* row, i64, i64, i64 length) { change(row, length * size); });
  }
  read_blocks(view, first, count, [&](u8* block, i64 bytes, i64 index) {
    change(block, bytes);
    scatter_changes(view, index, view.values_in(bytes), block);
  });
}

}  // namespace gradsan::cpu
