// Entries are cut into chunks of a fixed size, whose results merge in a fixed order. Which thread took a
// chunk therefore leaves no mark on the bits.
#include "cpu/passes.h"

#include <algorithm>
#include <memory>

#include "cpu/float_mode.h"
#include "cpu/levels.h"
#include "cpu/staging.h"

namespace gradsan::cpu {
namespace {

// Small enough to share out evenly, and large enough that the records of chunks take little memory.
constexpr i64 kChunkBytes = 128 << 10;
// Beginning a chunk takes about as long as reading this many bytes.
constexpr i64 kChunkOverhead = 1 << 10;
// A value that is gathered by itself takes about as long as this many.
constexpr i64 kGatheredValueBytes = 24;
// Less is not worth waking a thread for.
constexpr i64 kLeastThreadBytes = 128 << 10;

// Its multiples spread evenly over [0, 1), also if one takes every nth, as a model's repeating layers do.
constexpr double kGoldenRatio = 0.6180339887498949;

struct Chunk {
  Entry* entry;
  i64 first, count;
  double place;  // in [0, 1): which thread takes it
};

// Torch gives each thread the same part of every tensor, and so does a pass. Where cores do not share a
// cache, the optimizer would else wait for lines that another core has just read: on two dies of an EPYC,
// that made a clipped AdamW step of ResNet-50 take 20 ms and not 12.
class Pass {
 public:
  template <class Wanted>
  Pass(Entries& entries, Wanted wanted) {
    chunks.reserve(entries.size());
    double offset = 0.5;  // within a chunk; it deals out small entries, and what is left over of the others
    for (Entry& entry : entries) {
      if (!wanted(entry)) continue;
      const View& view = entry.view;
      const i64 most = view.values_in(kChunkBytes);
      for (i64 first = 0; first < view.count; first += most) {
        const i64 count = std::min(most, view.count - first);
        const double place = count == view.count ? offset : (first + offset * count) / view.count;
        chunks.emplace_back() = {&entry, first, count, place};  // push_back stalls on its own copy
        work_ += count * (has_long_rows(view) ? view.value_bytes() : kGatheredValueBytes) + kChunkOverhead;
      }
      offset += offset < 1 - kGoldenRatio ? kGoldenRatio : kGoldenRatio - 1;
    }
  }

  // Calls visit(chunk) for each chunk.
  template <class Visit>
  void run(ParallelFor parallel_for, Visit visit) const {
    auto task = [&](i64 begin, i64 end) {
      const ExactFloatMode exact;
      for (const Chunk& chunk : chunks) {
        const i64 at = std::min(i64(chunk.place * work_), work_ - 1);
        if (at >= begin && at < end) visit(chunk);
      }
    };
    // For tiny tensors, to move their entries and records between cores can cost several times their scan.
    const bool is_mostly_overhead = work_ < 2 * kChunkOverhead * i64(chunks.size());
    if (work_ < 2 * kLeastThreadBytes || is_mostly_overhead) return task(0, work_);
    const auto call = [](int64_t begin, int64_t end, void* it) {
      (*static_cast<decltype(task)*>(it))(begin, end);
    };
    parallel_for(work_, kLeastThreadBytes, call, &task);
  }

  std::vector<Chunk> chunks;

 private:
  i64 work_ = 0;
};

bool needs_repair(const Sums& sums, const Fill& fill) {
  return (sums.nan > 0 && fill.nan != Fill::kKeep) || (sums.posinf > 0 && fill.posinf != Fill::kKeep) ||
         (sums.neginf > 0 && fill.neginf != Fill::kKeep);
}

// Repairs the bad groups of the block that starts at index `first`, neighbours together.
void repair(const View& view, i64 first, i64 bytes, u64 groups, const Kernels& kernel, const Fill& fill) {
  while (groups != 0) {
    const u64 carried = groups + (groups & -groups);  // the carry clears the lowest run, and stops after it
    const i64 begin = __builtin_ctzll(groups) * kGroupBytes;
    const i64 end = std::min(__builtin_ctzll(carried) * kGroupBytes, bytes);
    edit(view, first + view.values_in(begin), view.values_in(end - begin), Writes::kChanges,
         [&](u8* data, i64 size) { kernel.repair(data, size, fill); });
    groups &= carried;
  }
}

template <class Result>
Result merge_pairwise(const Record* records, size_t count) {
  if (count > 64) {
    Result merged = merge_pairwise<Result>(records, count / 2);
    merge(merged, merge_pairwise<Result>(records + count / 2, count - count / 2));
    return merged;
  }
  Result merged{};
  for (size_t i = 0; i < count; ++i) merge<Result>(merged, records[i]);
  return merged;
}

}  // namespace

Record merge_all(const Record* records, size_t count, bool detail) {
  if (count == 1) return records[0];
  if (detail) return merge_pairwise<Record>(records, count);
  return {merge_pairwise<Sums>(records, count), 0, 0, 0, 0, 0, 0};
}

void scan(Entries& entries, int place, bool detail, const std::optional<Fills>& fills, Record* ledger,
          ParallelFor parallel_for) {
  const ExactFloatMode exact;
  const Kernels* const kernels = current_level().kernels;
  const Pass pass(entries, [&](const Entry& entry) { return entry.place == place; });
  const std::unique_ptr<Record[]> partials(new Record[pass.chunks.size()]);

  pass.run(parallel_for, [&](const Chunk& chunk) {
    const View& view = chunk.entry->view;
    const Kernels& kernel = kernels[view.format];
    const bool is_all = chunk.count == view.count;
    Record& record =
        is_all ? ledger[1 + entries.position_of(*chunk.entry)] : partials[&chunk - pass.chunks.data()];
    record.clear();
    // Each block is repaired at once, so that memory takes its writes while it serves the next one's reads.
    read_blocks(view, chunk.first, chunk.count, [&](const u8* data, i64 bytes, i64 first) {
      const Groups bad = kernel.scan(data, bytes, detail, record);
      if (bad == 0 || !fills || !needs_repair(record, (*fills)[view.format])) return;
      entries.find_sharing();
      if (chunk.entry->is_repaired_in_scan()) repair(view, first, bytes, bad, kernel, (*fills)[view.format]);
    });
  });

  Record* row = ledger + 1;
  size_t next = 0;
  for (Entry& entry : entries) {
    const size_t first = next;
    while (next < pass.chunks.size() && pass.chunks[next].entry == &entry) ++next;
    if (next - first != 1) *row = merge_all(partials.get() + first, next - first, detail);
    if (entry.view.repeats > 1) row->repeat(entry.view.repeats);
    if (fills && needs_repair(*row, (*fills)[entry.view.format])) entry.touched = true;
    ++row;
  }
  ledger[0] = merge_all(ledger + 1, entries.size(), detail);
}

void scale(Entries& entries, int place, double factor, ParallelFor parallel_for) {
  const Kernels* const kernels = current_level().kernels;
  entries.touch_all_in(place);
  const Pass pass(entries,
                  [&](const Entry& entry) { return entry.place == place && entry.is_scaled_in_place(); });
  pass.run(parallel_for, [&](const Chunk& chunk) {
    const View& view = chunk.entry->view;
    edit(view, chunk.first, chunk.count, Writes::kAll,
         [&](u8* data, i64 bytes) { kernels[view.format].scale(data, bytes, factor); });
  });
}

void copy(Entries& sources, const std::vector<u8*>& targets, ParallelFor parallel_for) {
  Pass(sources, [](const Entry&) { return true; }).run(parallel_for, [&](const Chunk& chunk) {
    const View& view = chunk.entry->view;
    const i64 at = chunk.first * view.value_bytes();
    memcpy(targets[sources.position_of(*chunk.entry)] + at, view.data + at, chunk.count * view.value_bytes());
  });
}

}  // namespace gradsan::cpu
