#include "cuda/runtime/plan.h"

#include <algorithm>
#include <stdexcept>

namespace gradsan::cuda {
namespace {

// Blocks that have nothing to scale still take time to start.
constexpr u32 kMostScaleBlocks = 4096;
constexpr i64 kMostChunks = (1LL << 31) - 1;

}  // namespace

std::string Kernel::name() const {
  const std::string type = kFormats[format].type_name, table = has_long_table ? "LongTable" : "ShortTable";
  if (operation == Operation::kScale) return "scale<" + type + ", " + table + ">";
  return "scan<" + type + (operation == Operation::kScan ? ", Sums, " : ", Record, ") + table + ">";
}

Plan::Plan(const Entries& entries, int place, Operation operation, Geometry geometry)
    : entries_(entries), place_(place), operation_(operation), geometry_(geometry) {
  size_t axes = 0;
  for (const Entry& entry : entries) {
    formats_ |= u32(entry.place == place) << entry.view.format;
    axes += entry.view.axes.size();
    chunks_ += chunks_of(entry);
    if (chunks_ > kMostChunks)
      throw std::invalid_argument("the arrays hold more values than one call can take");
  }
  has_long_table_ = entries.size() > ShortTable::kSpans || axes > ShortTable::kAxes;
}

// An entry that lies elsewhere has one empty chunk, so that a scan writes its row too.
i64 Plan::chunks_of(const Entry& entry) const {
  const i64 bytes = entry.place == place_ ? entry.view.bytes() : 0;
  return bytes <= geometry_.chunk_bytes ? 1 : (bytes - 1) / geometry_.chunk_bytes + 1;
}

i64 Plan::partial_bytes() const {
  return chunks_ * (operation_ == Operation::kScanInDetail ? sizeof(Record) : sizeof(Sums));
}

// Fills `table` format by format, and calls flush(format) for each load of it.
template <class Table, class Flush>
void Plan::pack(Table& table, bool repairs, Flush flush) const {
  const View nothing;
  const bool scales = operation_ == Operation::kScale;
  for (u8 format = 0; format < kFormatCount; ++format) {
    if (!has_format(FormatId(format))) continue;
    const bool takes_empty_rows = !scales && format == __builtin_ctz(formats_);
    size_t axes = 0;
    const auto send = [&] {
      if (table.size > 0) flush(FormatId(format));
      table.size = table.chunks = axes = 0;
    };
    for (const Entry& entry : entries_) {
      const bool here = entry.place == place_;
      if (!(here ? entry.view.format == format : takes_empty_rows)) continue;
      if (scales && !entry.is_scaled_in_place()) continue;
      const View& view = here ? entry.view : nothing;
      if (table.size == Table::kSpans || axes + view.axes.size() > Table::kAxes) send();
      table.first_chunk[table.size] = table.chunks;
      table.spans[table.size++] = {
          view.data, view.count,           view.repeats, u32(entries_.position_of(entry)),
          u8(axes),  u8(view.axes.size()), view.signs,   repairs && entry.is_repaired_in_scan()};
      table.chunks += u32(chunks_of(entry));
      for (const Axis axis : view.axes) table.axes[axes++] = axis;
    }
    send();
  }
}

void Plan::scan(const Outputs& outputs, const std::optional<Fills>& fills, const Launch& launch) const {
  const auto send = [&](auto&& args) {
    args.outputs = outputs;
    pack(args.table, fills.has_value(), [&](FormatId format) {
      if (fills) args.fill = (*fills)[format];
      launch(format, args.table.chunks, &args);
    });
  };
  has_long_table_ ? send(ScanArgs<LongTable>{}) : send(ScanArgs<ShortTable>{});
}

void Plan::scale(double factor, const double* device_factor, SettleArgs buffers, const Launch& launch) const {
  const auto send = [&](auto&& args) {
    args.factor = factor, args.device_factor = device_factor, args.buffers = buffers;
    pack(args.table, false, [&](FormatId format) {
      const u32 work = std::max(args.table.chunks, u32(args.buffers.piece_count));
      launch(format, std::min(work, kMostScaleBlocks), &args);
      args.buffers = {};  // the first launch has settled them
    });
  };
  has_long_table_ ? send(ScaleArgs<LongTable>{}) : send(ScaleArgs<ShortTable>{});
}

}  // namespace gradsan::cuda
