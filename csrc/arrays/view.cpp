#include "arrays/view.h"

#include <algorithm>

namespace gradsan {

void View::describe_strided(const Layout& layout) {
  for (int a = 0; a < layout.rank; ++a) {
    if (layout.shape[a] == 1) continue;
    const Axis axis{layout.shape[a], layout.strides[a] * layout.stride_bytes};
    if (axis.stride < 0) data += (axis.size - 1) * axis.stride;
    if (axis.stride == 0) {
      repeats *= double(axis.size);
    } else {
      axes.push_back({axis.size, std::abs(axis.stride)});
    }
  }
  std::sort(axes.begin(), axes.end(), [](Axis a, Axis b) { return a.stride < b.stride; });
  // Innermost whatever the strides, so that imaginary parts have the odd indices.
  if (layout.complex) axes.insert(axes.begin(), {2, value_bytes()});

  count = 1;
  size_t kept = 0;
  for (const Axis axis : axes) {
    count *= axis.size;
    if (kept > 0 && axes[kept - 1].size * axes[kept - 1].stride == axis.stride) {
      axes[kept - 1].size *= axis.size;
    } else {
      axes[kept++] = axis;
    }
  }
  axes.resize(kept == 1 && axes[0].stride == value_bytes() ? 0 : kept);
}

i64 View::strided_extent() const {
  i64 last = 0;
  for (const Axis axis : axes) last += (axis.size - 1) * axis.stride;
  return last + value_bytes();
}

}  // namespace gradsan
