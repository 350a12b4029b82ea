// What the loops assume of caches and pages.
#pragma once

#include "core/shared.h"

namespace gradsan::cpu {

constexpr i64 kLineBytes = 64, kPageBytes = 4096;  // or multiples

// Fetches the kBytes that lie `ahead` into the second-level cache. They need not exist.
template <i64 kBytes>
GRADSAN_SHARED void prefetch(const u8* data, i64 ahead) {
  for (i64 line = 0; line < kBytes; line += kLineBytes)
    __builtin_prefetch(reinterpret_cast<const void*>(u64(data) + ahead + line), 0, 2);
}

}  // namespace gradsan::cpu
