#include "cuda/plan.h"

#include <algorithm>
#include <stdexcept>

namespace gradsan::cuda {
namespace {

// Blocks that have nothing to scale still take time to start.
constexpr u32 kMostScaleBlocks = 4096;
constexpr i64 kMostChunks = (1LL << 31) - 1;

// An entry that lies elsewhere has one empty chunk, so that a kernel writes its row too.
i64 chunks_of(const Entry& entry, int place, Geometry geometry) {
  const i64 bytes = entry.place == place ? entry.view.bytes() : 0;
  return bytes <= geometry.chunk_bytes ? 1 : (bytes + geometry.chunk_bytes - 1) / geometry.chunk_bytes;
}

// Scratch is counted in rows as wide as the result's, so that one buffer can hold both.
i64 rows_for(i64 bytes) { return (bytes + sizeof(Record) - 1) / sizeof(Record); }
i64 header_rows(const Entries& entries) { return rows_for(sizeof(u64) + entries.size() * sizeof(Extent)); }

template <class Args>
Launch launch_of(const char* source, std::string kernel, u32 blocks, u32 threads, const Args& args) {
  return {source, std::move(kernel), blocks, threads,
          std::string(reinterpret_cast<const char*>(&args), sizeof args)};
}

// Fills `table` with the wanted entries, format by format, and calls flush(format) for each load of it.
template <class Wanted, class Flush>
void pack(const Entries& entries, int place, Geometry geometry, bool repairs, Table& table, Wanted wanted,
          Flush flush) {
  const View nothing;
  u32 formats = 0;
  for (const Entry& entry : entries) formats |= u32(entry.place == place) << entry.view.format;

  for (u8 format = 0; format < kFormatCount; ++format) {
    if (!(formats >> format & 1)) continue;
    const bool takes_empty_rows = format == __builtin_ctz(formats);
    size_t axes = 0;
    const auto send = [&] {
      if (table.size > 0) flush(FormatId(format));
      table.size = table.chunks = axes = 0;
    };
    for (const Entry& entry : entries) {
      const bool here = entry.place == place;
      if (!(here ? entry.view.format == format : takes_empty_rows) || !wanted(entry)) continue;
      const View& view = here ? entry.view : nothing;
      if (table.size == Table::kSpans || axes + view.axes.size() > Table::kAxes) send();
      table.first_chunk[table.size] = table.chunks;
      table.spans[table.size++] = {
          view.data, view.count,           view.repeats, u32(entries.position_of(entry)),
          u8(axes),  u8(view.axes.size()), view.signs,   repairs && entry.is_repaired_in_scan()};
      table.chunks += u32(chunks_of(entry, place, geometry));
      for (const Axis axis : view.axes) table.axes[axes++] = axis;
    }
    send();
  }
}

// Enough threads for the longest merge, but few for thousands of tiny rows.
u32 finish_threads(const Entries& entries, int place, Geometry geometry) {
  i64 longest = entries.size() / 16;
  for (const Entry& entry : entries) longest = std::max(longest, chunks_of(entry, place, geometry));
  u32 threads = 32;
  while (threads < kMostFinishThreads && threads < longest) threads *= 2;
  return threads;
}

}  // namespace

i64 scratch_rows(const Entries& entries, int place, bool detail, Geometry geometry) {
  i64 chunks = 0;
  for (const Entry& entry : entries) {
    chunks += chunks_of(entry, place, geometry);
    if (chunks > kMostChunks)
      throw std::invalid_argument("the arrays hold more values than one call can scan");
  }
  return header_rows(entries) + rows_for(chunks * (detail ? sizeof(Record) : sizeof(Sums)));
}

std::vector<Launch> plan_scan(Entries& entries, int place, bool detail, const std::optional<Fills>& fills,
                              Geometry geometry, u64 result, u64 scratch,
                              const std::optional<ClipRequest>& clip) {
  const u32 rows = u32(entries.size());
  const std::string result_type = detail ? "Record" : "Sums";
  if (fills) entries.touch_all_in(place);

  std::vector<Launch> launches;
  ScanArgs scan{};
  scan.scratch.rows_done = reinterpret_cast<u32*>(scratch);
  scan.scratch.extents = reinterpret_cast<Extent*>(scratch + sizeof(u64));
  scan.scratch.partials = reinterpret_cast<Record*>(scratch) + header_rows(entries);
  pack(
      entries, place, geometry, fills.has_value(), scan.table, [](const Entry&) { return true; },
      [&](FormatId format) {
        if (fills) scan.fill = (*fills)[format];
        const std::string kernel =
            std::string("scan<") + kFormats[format].type_name + ", " + result_type + ">";
        launches.push_back(launch_of("scan.cu", kernel, scan.table.chunks, geometry.threads, scan));
        scan.first_partial += scan.table.chunks;
      });

  FinishArgs finish{};
  finish.scratch = scan.scratch;
  finish.ledger = reinterpret_cast<Record*>(result);
  finish.figures = reinterpret_cast<Figures*>(finish.ledger + rows + 1);
  if (clip) {
    finish.factor = reinterpret_cast<double*>(finish.figures + rows);
    finish.norm = reinterpret_cast<void*>(clip->norm_address);
    finish.max_norm = clip->max_norm, finish.order = clip->order,
    finish.norm_is_double = clip->norm_is_double;
  }
  launches.push_back(launch_of("finish.cu", "finish<" + result_type + ">", rows,
                               finish_threads(entries, place, geometry), finish));
  return launches;
}

std::vector<Launch> plan_scale(Entries& entries, int place, Geometry geometry, double factor,
                               u64 device_factor) {
  entries.touch_all_in(place);

  std::vector<Launch> launches;
  ScaleArgs scale{};
  scale.device_factor = reinterpret_cast<const double*>(device_factor);
  scale.factor = factor;
  pack(
      entries, place, geometry, false, scale.table,
      [&](const Entry& entry) { return entry.place == place && entry.is_scaled_in_place(); },
      [&](FormatId format) {
        launches.push_back(launch_of("scale.cu", std::string("scale<") + kFormats[format].type_name + ">",
                                     std::min(scale.table.chunks, kMostScaleBlocks), geometry.threads,
                                     scale));
      });
  return launches;
}

}  // namespace gradsan::cuda
