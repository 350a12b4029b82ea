// An array of any library, reduced to what the kernels need: real values, in the order of memory.
#pragma once

#include <iterator>
#include <vector>

#include "core/edits.h"

namespace gradsan {

#define GRADSAN_ID(F, name) k##F,
enum FormatId : u8 { GRADSAN_FORMATS(GRADSAN_ID) kFormatCount };
#undef GRADSAN_ID

struct FormatInfo {
  const char* name;       // in torch
  const char* type_name;  // in the kernels
  int bytes;
};

#define GRADSAN_INFO(F, name) {name, #F, sizeof(F::Bits)},
inline constexpr FormatInfo kFormats[] = {GRADSAN_FORMATS(GRADSAN_INFO)};
#undef GRADSAN_INFO

// An array as its library describes it.
struct Layout {
  void* data;
  FormatId format;
  bool complex;
  int rank;
  const i64* shape;
  const i64* strides;
  i64 stride_bytes;  // the unit of the strides
  u8 signs = 0;      // see sign_flip
};

struct View {
  u8* data = nullptr;      // the lowest address
  i64 count = 0;           // without repeats
  double repeats = 1;      // how often each value stands in the array, through axes of stride 0
  std::vector<Axis> axes;  // innermost first, with positive strides; none when the values are adjacent
  FormatId format = kFloat32;
  u8 signs = 0;

  // For a view that is still as constructed. In place, since a copy would take as long again.
  void describe(const Layout& layout);

  i64 value_bytes() const { return kFormats[format].bytes; }
  i64 values_in(i64 bytes) const { return bytes >> __builtin_ctz(kFormats[format].bytes); }
  i64 bytes() const { return count * value_bytes(); }
  // Whether the bytes in memory are the values, one after another.
  bool is_plain() const { return axes.empty() && signs == 0; }
  // From `data` to the end of the last value.
  i64 extent() const { return axes.empty() ? bytes() : strided_extent(); }

 private:
  void describe_strided(const Layout& layout);
  i64 strided_extent() const;
};

inline void View::describe(const Layout& layout) {
  data = static_cast<u8*>(layout.data), format = layout.format, signs = layout.signs;
  // Nearly every array is contiguous, and then nothing is allocated.
  count = layout.complex ? 2 : 1;
  bool contiguous = true;
  for (int a = layout.rank - 1; a >= 0; --a) {
    contiguous &=
        layout.shape[a] == 1 || u64(layout.strides[a]) * layout.stride_bytes == u64(count) * value_bytes();
    count = i64(u64(count) * layout.shape[a]);
  }
  if (!contiguous && count != 0) describe_strided(layout);
}

}  // namespace gradsan
