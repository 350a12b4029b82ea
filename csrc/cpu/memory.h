// What the loops assume of caches and pages.
#pragma once

#include "core/shared.h"

namespace gradsan::cpu {

constexpr i64 kLineBytes = 64, kPageBytes = 4096;  // or multiples

// The hardware's own prefetching stops at the end of a page. On a Zen 5, looking one page ahead and not two
// makes clipping 12% slower from the last-level cache, and repairs 8% slower from memory.
constexpr i64 kLookAheadBytes = 2 * kPageBytes;

// For the loops that only stream, on this CPU.
extern const i64 stream_look_ahead_bytes;

// Where a prefetch puts its line. Loops that do more than stream gain a tenth from the first level there.
enum class Cache { kSecond = 2, kFirst = 3 };

// Fetches the kBytes that lie `ahead`. They need not exist.
template <i64 kBytes, Cache kCache>
GRADSAN_SHARED void prefetch(const u8* data, i64 ahead = kLookAheadBytes) {
  for (i64 line = 0; line < kBytes; line += kLineBytes)
    __builtin_prefetch(reinterpret_cast<const void*>(u64(data) + ahead + line), 0, int(kCache));
}

}  // namespace gradsan::cpu
