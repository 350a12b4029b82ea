// Strided and sign-flipped views reach the kernels through a buffer of one block, so none is copied whole.
#pragma once

#include "arrays/view.h"
#include "cpu/kernels.h"

namespace gradsan::cpu {

// Whether the view's rows are adjacent values, and enough of them to be worth a call each.
inline bool has_long_rows(const View& view) {
  constexpr i64 kLeastBytes = 64;
  if (view.axes.empty()) return true;
  return view.axes[0].stride == view.value_bytes() && view.axes[0].size * view.value_bytes() >= kLeastBytes;
}

// Neighbouring rows, or a part of one. A row runs along the innermost axis.
struct Sheet {
  u8* data;
  Axis columns, rows;
  i64 done;  // how many values of the range come before it
};

// Calls visit(sheet) until it has seen all of [first, first + count).
template <class Visit>
void for_each_sheet(const View& view, i64 first, i64 count, Visit visit) {
  const std::vector<Axis>& axes = view.axes;
  if (axes.size() < 2) {
    const i64 step = axes.empty() ? view.value_bytes() : axes[0].stride;
    return visit(Sheet{view.data + first * step, {count, step}, {1, 0}, 0});
  }
  i64 index[64];  // every axis has at least two values, and a view at most 2^53
  i64 offset = 0;
  for (size_t a = 0; a < axes.size(); first /= axes[a++].size) {
    index[a] = first % axes[a].size;
    offset += index[a] * axes[a].stride;
  }
  for (i64 done = 0; done < count;) {
    const i64 columns = smaller(axes[0].size - index[0], count - done);
    i64 rows = columns < axes[0].size ? 1 : axes[1].size - index[1];
    if (rows * columns > count - done) rows = (count - done) / columns;
    visit(Sheet{view.data + offset, {columns, axes[0].stride}, {rows, axes[1].stride}, done});
    done += rows * columns;
    offset -= index[0] * axes[0].stride, index[0] = 0;
    for (size_t a = 1; a < axes.size(); ++a, rows = 1) {
      offset += rows * axes[a].stride;
      if ((index[a] += rows) < axes[a].size) break;
      offset -= axes[a].size * axes[a].stride, index[a] = 0;
    }
  }
}

// Copies `count` values, from index `first` on, into `block`.
void gather(const View& view, i64 first, i64 count, u8* block);

// What goes back from a block. A repair must not write to a page on which it changed nothing.
enum class Writes { kAll, kChanges };

// The way back, which spoils `block`.
void scatter(const View& view, i64 first, i64 count, u8* block, Writes writes);

// Calls read(data, bytes, index of the first value) for each block of [first, first + count).
template <class Read>
void read_blocks(const View& view, i64 first, i64 count, const Read& read) {
  alignas(64) u8 block[kBlockBytes];
  const i64 size = view.value_bytes(), most = view.values_in(kBlockBytes);
  for (const i64 end = first + count; first < end; first += most) {
    const i64 taken = smaller(most, end - first);
    if (!view.is_plain()) gather(view, first, taken, block);
    read(view.is_plain() ? view.data + first * size : block, taken * size, first);
  }
}

// Calls change(data, bytes) on all of [first, first + count). Unlike a sum, that does not depend on where
// the values are cut, so long rows are changed where they lie.
template <class Change>
void edit(const View& view, i64 first, i64 count, Writes writes, Change change) {
  if (view.signs == 0 && has_long_rows(view)) {
    for_each_sheet(view, first, count, [&](const Sheet& sheet) {
      for (i64 row = 0; row < sheet.rows.size; ++row)
        change(sheet.data + row * sheet.rows.stride, sheet.columns.size * view.value_bytes());
    });
  } else {
    read_blocks(view, first, count, [&](u8* block, i64 bytes, i64 index) {
      change(block, bytes);
      scatter(view, index, view.values_in(bytes), block, writes);
    });
  }
}

}  // namespace gradsan::cpu
