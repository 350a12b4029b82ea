#include "cpu/levels.h"

#include <atomic>
#include <stdexcept>

#include "cpu/memory.h"

namespace gradsan::cpu {
namespace {

std::atomic<size_t> current{0};

// The features match the flags in setup.py. Every CPU with AVX2 has F16C.
std::vector<Level> find_levels() {
#if defined(__x86_64__)
  std::vector<Level> found;
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    found.push_back({"avx512", avx512});
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) found.push_back({"avx2", avx2});
  found.push_back({"baseline", baseline});
  return found;
#else
  return {{"neon", neon}};
#endif
}

// On a Zen 4, a scan or a scaling of float32 is 20% to 40% faster with 512 bytes than with two pages.
i64 find_stream_look_ahead() {
#if defined(__x86_64__)
  __builtin_cpu_init();
  if (__builtin_cpu_is("amdfam19h")) return 512;
#endif
  return kLookAheadBytes;
}

}  // namespace

const i64 stream_look_ahead_bytes = find_stream_look_ahead();

const std::vector<Level>& levels() {
  static const std::vector<Level> found = find_levels();
  return found;
}

const Level& current_level() { return levels()[current]; }

void set_level(const std::string& name) {
  std::string known;
  for (size_t i = 0; i < levels().size(); ++i) {
    if (name == levels()[i].name) return void(current = i);
    known += (i == 0 ? "" : ", ") + std::string(levels()[i].name);
  }
  throw std::invalid_argument("this CPU has no level '" + name + "'; it has " + known);
}

}  // namespace gradsan::cpu
