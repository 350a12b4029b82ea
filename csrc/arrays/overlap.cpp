// Which views have memory in common. Their ranges do not tell: two slices of columns interleave.
#include <algorithm>

#include "arrays/entries.h"

namespace gradsan {
namespace {

// Whether some choice of an index on each axis gives an offset within [low, high]. That is a knapsack
// problem, but for views cut from one array each axis leaves a few choices. Out of budget, the answer is yes.
class OffsetSearch {
 public:
  explicit OffsetSearch(i64 budget) : budget_(budget) {}

  bool exhausted() const { return budget_ < 0; }
  void spend(i64 steps) { budget_ -= steps; }

  bool reaches(std::vector<Axis> axes, i64 low, i64 high) {
    std::sort(axes.begin(), axes.end(), [](Axis a, Axis b) { return a.stride > b.stride; });
    axes_.clear();
    i64 reach = 0;
    for (const Axis axis : axes) {
      reach += (axis.size - 1) * axis.stride;
      if (!axes_.empty() && axes_.back().stride == axis.stride) {
        axes_.back().size += axis.size - 1;
      } else {
        axes_.push_back(axis);
      }
    }
    return search(0, reach, low, high);
  }

 private:
  bool search(size_t depth, i64 reach, i64 low, i64 high) {
    if (high < 0 || low > reach) return false;
    if (depth == axes_.size() || --budget_ < 0) return true;
    const auto [size, stride] = axes_[depth];
    const i64 rest = reach - (size - 1) * stride;
    const i64 first = (std::max(low - rest, 0LL) + stride - 1) / stride,
              last = std::min(size - 1, high / stride);
    for (i64 i = first; i <= last; ++i) {
      if (search(depth + 1, rest, low - i * stride, high - i * stride)) return true;
    }
    return false;
  }

  std::vector<Axis> axes_;
  i64 budget_;
};

constexpr i64 kBudget = 1 << 20;

bool is_same(const View& a, const View& b) {
  return a.data == b.data && a.count == b.count && a.format == b.format && a.signs == b.signs &&
         std::equal(a.axes.begin(), a.axes.end(), b.axes.begin(), b.axes.end(),
                    [](Axis x, Axis y) { return x.size == y.size && x.stride == y.stride; });
}

// Counting b's indices backwards from its last value puts the axes of both views on one side of the equation.
bool overlap(const View& a, const View& b, OffsetSearch& search) {
  std::vector<Axis> axes;
  for (const View* view : {&a, &b}) {
    axes.insert(axes.end(), view->axes.begin(), view->axes.end());
    if (view->axes.empty()) axes.push_back({view->count, view->value_bytes()});
  }
  const i64 to_last = i64(u64(b.data) - u64(a.data)) + b.extent() - b.value_bytes();
  return search.reaches(std::move(axes), to_last - a.value_bytes() + 1, to_last + b.value_bytes() - 1);
}

struct Range {
  u64 begin, end;
  Entry* entry;
};

void mark_sharing(Entries& entries) {
  std::vector<Range> ranges;
  ranges.reserve(entries.size());
  for (Entry& entry : entries) {
    const View& view = entry.view;
    if (view.count > 0) ranges.push_back({u64(view.data), u64(view.data) + view.extent(), &entry});
  }
  std::sort(ranges.begin(), ranges.end(), [](const Range& a, const Range& b) {
    return a.begin != b.begin ? a.begin < b.begin : a.entry < b.entry;
  });
  const auto meet = [](const Range& a, const Range& next) { return a.end > next.begin; };
  if (std::adjacent_find(ranges.begin(), ranges.end(), meet) == ranges.end()) return;

  OffsetSearch search(kBudget);
  std::vector<Range> open;  // those that reach the current address
  for (const Range& range : ranges) {
    Entry& entry = *range.entry;
    open.erase(std::remove_if(open.begin(), open.end(), [&](const Range& r) { return r.end <= range.begin; }),
               open.end());
    const auto same = std::find_if(open.begin(), open.end(), [&](const Range& r) {
      return r.entry->place == entry.place && is_same(r.entry->view, entry.view);
    });
    if (same != open.end()) {
      entry.sharing = Sharing::kTwin;
      if (same->entry->sharing == Sharing::kAlone) same->entry->sharing = Sharing::kOriginal;
      continue;
    }
    search.spend(open.size());
    for (const Range& other : open) {
      if (search.exhausted() || overlap(other.entry->view, entry.view, search)) {
        entry.sharing = other.entry->sharing = Sharing::kTangled;
      }
    }
    open.push_back(range);
    // From here on any two ranges that meet count as tangled, and the longest can speak for the rest.
    if (search.exhausted()) {
      open = {*std::max_element(open.begin(), open.end(),
                                [](const Range& a, const Range& b) { return a.end < b.end; })};
    }
  }
}

}  // namespace

void Entries::find_sharing() {
  if (size() > 1) std::call_once(sharing_found_, mark_sharing, *this);
}

// Two indices meet if a step forward on some axis is undone by steps, either way, on the axes inside it.
bool overlaps_itself(const View& view) {
  OffsetSearch search(kBudget);
  std::vector<Axis> inside;
  i64 back = 0;
  for (const Axis axis : view.axes) {
    const i64 target = back - axis.stride, slack = view.value_bytes() - 1;
    inside.push_back({axis.size - 1, axis.stride});
    if (search.reaches(inside, target - slack, target + slack)) return true;
    inside.back().size = 2 * axis.size - 1;
    back += (axis.size - 1) * axis.stride;
  }
  return false;
}

}  // namespace gradsan
