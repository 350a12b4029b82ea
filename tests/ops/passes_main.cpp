// The CPU passes with no Python round them, so that they can run under ThreadSanitizer and under qemu.
//
// Standard input has the fills, the factor, the memory and the views of it. Standard output gets the figures
// of a detailed scan, those of a repairing one, and the memory after the repair and after the scaling.
#include <cstdio>
#include <thread>

#include "cpu/float_mode.h"
#include "cpu/levels.h"
#include "cpu/memory.h"
#include "cpu/passes.h"

using namespace gradsan;

const i64 cpu::stream_look_ahead_bytes = cpu::kLookAheadBytes;

const cpu::Level& cpu::current_level() {
  static const Level level{"", GRADSAN_LEVEL};
  return level;
}

namespace {

template <class T>
std::vector<T> read(size_t count) {
  std::vector<T> items(count);
  if (fread(items.data(), sizeof(T), count, stdin) != count) abort();
  return items;
}

i64 read_number() { return read<i64>(1)[0]; }

template <class T>
void write(const std::vector<T>& items) {
  fwrite(items.data(), sizeof(T), items.size(), stdout);
}

// What torch.set_flush_denormal(True) does. New threads inherit it.
void flush_denormals() {
#if defined(__x86_64__)
  __builtin_ia32_ldmxcsr(__builtin_ia32_stmxcsr() | 0x8040);
#else
  __builtin_aarch64_set_fpcr(__builtin_aarch64_get_fpcr() | 1 << 24);
#endif
}

void on_four_threads(i64 size, i64, void (*task)(int64_t, int64_t, void*), void* context) {
  std::vector<std::thread> threads;
  for (i64 t = 0; t < 4; ++t) threads.emplace_back(task, size * t / 4, size * (t + 1) / 4, context);
  for (std::thread& thread : threads) thread.join();
  fputs("threaded\n", stderr);
}

void scan(Entries& entries, bool detail, const std::optional<Fills>& fills) {
  std::vector<Record> ledger(entries.size() + 1);
  cpu::scan(entries, 0, detail, fills, ledger.data(), on_four_threads);
  const cpu::ExactFloatMode exact;
  for (const Record& record : ledger) write(std::vector{figures_of(record)});
}

}  // namespace

int main() {
  flush_denormals();
  const Fills fills = read<Fills>(1)[0];
  const double factor = read<double>(1)[0];
  std::vector<u8> memory = read<u8>(read_number());
  Entries entries;
  for (i64 left = read_number(); left > 0; --left) {
    const i64 format = read_number(), complex = read_number(), offset = read_number(), rank = read_number();
    const std::vector<i64> shape = read<i64>(rank), strides = read<i64>(rank);
    Entry& entry = entries.emplace_back();
    entry.place = 0;
    entry.view.describe(
        {&memory[offset], FormatId(format), bool(complex), int(rank), shape.data(), strides.data(), 1});
  }

  scan(entries, true, {});
  scan(entries, false, fills);
  write(memory);
  cpu::scale(entries, 0, factor, on_four_threads);
  write(memory);
}
