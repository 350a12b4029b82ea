// The arrays of one call, as the CPU and CUDA code see them.
#pragma once

#include <array>
#include <mutex>
#include <optional>
#include <vector>

#include "arrays/view.h"

namespace gradsan {

enum class Sharing : u8 {
  kAlone,
  kOriginal,  // others are the very same view
  kTwin,      // one of those others
  kTangled,   // has some memory in common with a different view
};

struct Entry {
  static constexpr int kNowhere = -1;  // None and integers

  View view;
  int place = kNowhere;
  Sharing sharing = Sharing::kAlone;  // known after Entries::find_sharing
  bool touched = false;               // written, or due to be

  // Every entry must count shared memory before it is repaired, so the caller does that afterwards.
  bool is_repaired_in_scan() const { return sharing == Sharing::kAlone; }
  // The caller also scales tangled memory, which takes a copy.
  bool is_scaled_in_place() const { return sharing == Sharing::kAlone || sharing == Sharing::kOriginal; }
};

using Fills = std::array<Fill, kFormatCount>;

struct Entries : std::vector<Entry> {
  size_t position_of(const Entry& entry) const { return &entry - data(); }

  // For a write that the host will not hear the result of, or that changes every value.
  void touch_all_in(int place) {
    find_sharing();
    for (Entry& entry : *this) entry.touched |= entry.place == place;
  }

  // Does its work once, on whichever thread first has something to write. A clean scan never pays for it.
  void find_sharing();

 private:
  std::once_flag sharing_found_;
};

// Apart from its repeats.
bool overlaps_itself(const View& view);

}  // namespace gradsan
