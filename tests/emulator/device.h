// CUDA's keywords and built-ins for a host compiler. Included ahead of an unchanged kernel source.
#pragma once

#include <link.h>
#include <math.h>
#include <string.h>

#include <utility>

#include "block.h"

#define __CUDACC__
#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __grid_constant__
// A library's thread-local variables lie side by side where the loader can find them, to be poisoned.
#define __shared__ static thread_local

#define threadIdx (emulator::position.thread)
#define blockIdx (emulator::position.block)
#define blockDim (emulator::position.block_size)
#define gridDim (emulator::position.grid_size)
#define __syncthreads() emulator::barrier(__LINE__)

template <class T>
T __shfl_sync(unsigned mask, T value, unsigned lane) {
  static_assert(sizeof(T) == 4 || sizeof(T) == 8);
  unsigned long long bits = 0;
  memcpy(&bits, &value, sizeof value);
  bits = emulator::shuffle(mask, bits, lane);
  memcpy(&value, &bits, sizeof value);
  return value;
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  return __shfl_sync(mask, value, threadIdx.x ^ distance);
}

// One thread runs at a time, so every access is atomic and in order.
inline void __threadfence() {}

template <class T>
T atomicAdd(T* address, T value) {
  return std::exchange(*address, *address + value);
}

inline unsigned atomicInc(unsigned* address, unsigned most) {
  return std::exchange(*address, *address >= most ? 0 : *address + 1);
}

inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }

namespace emulator {

// Bytes of 0x7f make huge counts, doubles and offsets. NaN would be lost in the first maximum.
inline void poison_shared_memory() {
  static thread_local volatile char inside;
  static thread_local struct Range {
    char* begin;
    size_t size;
  } range;
  inside = 0;  // the loader allocates the variables at first use
  if (range.size == 0) {
    dl_iterate_phdr(
        [](dl_phdr_info* library, size_t, void*) {
          for (int h = 0; h < library->dlpi_phnum; ++h) {
            const Range found{static_cast<char*>(library->dlpi_tls_data), library->dlpi_phdr[h].p_memsz};
            const bool is_ours = size_t(&inside) - size_t(found.begin) < found.size;
            if (library->dlpi_phdr[h].p_type == PT_TLS && is_ours) range = found;
          }
          return 0;
        },
        nullptr);
  }
  const Range kept = range;
  memset(kept.begin, 0x7f, kept.size);
  range = kept;
}

template <class Argument>
Argument argument_of(void (*kernel)(Argument));

template <auto kKernel, class Argument = decltype(argument_of(kKernel))>
constexpr Kernel export_kernel() {
  return {sizeof(Argument), [](const void* bytes) { kKernel(*static_cast<const Argument*>(bytes)); },
          poison_shared_memory};
}

}  // namespace emulator

#define EMULATOR_EXPORT(symbol, ...)                                                \
  extern "C" __attribute__((visibility("default"))) const emulator::Kernel symbol = \
      emulator::export_kernel<__VA_ARGS__>();
