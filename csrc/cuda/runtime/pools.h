// Memory that calls reuse, so that in steady state they allocate nothing.
//
// One rule makes that safe without events: memory that a stream may still be using goes only to later work on
// that stream. The GIL guards the pools.
#pragma once

#include <pybind11/pybind11.h>

#include <algorithm>
#include <optional>
#include <vector>

#include "core/record.h"
#include "cuda/runtime/gpu.h"

namespace gradsan::cuda {

namespace py = pybind11;

// Removes the most recently returned item that fits, which is the likeliest to be in a cache.
template <class Item, class Fits>
std::optional<Item> take_latest(std::vector<Item>& idle, Fits fits) {
  const auto found = std::find_if(idle.rbegin(), idle.rend(), fits);
  if (found == idle.rend()) return std::nullopt;
  std::optional<Item> item = std::move(*found);
  idle.erase(std::next(found).base());
  return item;
}

// Device memory, in rows as wide as a Record. It is an array of torch or CuPy, since their caches may hold
// all the memory that the driver has.
struct Workspace {
  py::object array;
  DevicePointer address;
  i64 rows;
  u64 stream;  // the id of the one that it was allocated on
};

class Workspaces {
 public:
  // Powers of two, so that calls of similar size share.
  static i64 rounded(i64 rows) { return rows <= 4 ? 4 : i64(2) << (63 - __builtin_clzll(rows - 1)); }

  // A graph needs memory of its own, so a capture finds none here.
  std::optional<Workspace> take(i64 rows, const Stream& stream) {
    if (stream.is_capturing) return std::nullopt;
    return take_latest(
        idle_, [&](const Workspace& idle) { return idle.stream == stream.id && idle.rows == rounded(rows); });
  }

  void give_back(Workspace workspace) {
    idle_.push_back(std::move(workspace));
    if (idle_.size() <= kMostIdle) return;
    // Freeing an array can let another thread run, so that happens once the pool is in order again.
    const Workspace oldest = std::move(idle_.front());
    idle_.erase(idle_.begin());
  }

 private:
  static constexpr size_t kMostIdle = 16;
  std::vector<Workspace> idle_;
};

// Pinned host memory that a scan writes its ledger to, so that reading it takes a synchronization and no
// copy.
struct Mailbox {
  static constexpr u32 kRecords = 256;  // more take longer to send than a later copy would
  static constexpr size_t kBytes = kRecords * sizeof(Record);

  Pinned memory;
  std::optional<u64> writer;  // the id of a stream that may not have finished with it
};

// A fixed number, since pinning memory is slow. A call that finds none is read by a copy.
class Mailboxes {
 public:
  explicit Mailboxes(const Gpu& gpu) {
    const Pinned all = gpu.pin(kCount * Mailbox::kBytes);
    for (size_t offset = 0; offset < kCount * Mailbox::kBytes; offset += Mailbox::kBytes)
      idle_.push_back({{all.host + offset, all.on_device + offset}, std::nullopt});
  }

  std::optional<Mailbox> take(const Stream& stream) {
    if (stream.is_capturing) return std::nullopt;
    auto mailbox = take_latest(idle_, [&](const Mailbox& idle) { return idle.writer == stream.id; });
    if (!mailbox) mailbox = take_latest(idle_, [](const Mailbox& idle) { return !idle.writer; });
    if (mailbox) mailbox->writer = stream.id;
    return mailbox;
  }

  // Empties `mailbox`, which may be empty already.
  void give_back(std::optional<Mailbox>& mailbox, bool is_synchronized) {
    if (mailbox) idle_.push_back({mailbox->memory, is_synchronized ? std::nullopt : mailbox->writer});
    mailbox.reset();
  }

 private:
  static constexpr size_t kCount = 32;
  std::vector<Mailbox> idle_;
};

}  // namespace gradsan::cuda
