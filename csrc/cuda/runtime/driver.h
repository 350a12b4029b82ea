// The part of CUDA's driver API that the runtime calls, declared here so that the build needs no toolkit.
// tests/cuda/driver_declarations.cpp holds every line of it against the toolkit's cuda.h.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include <stdexcept>
#include <string>

#include "core/shared.h"

struct CUctx_st;
struct CUstream_st;
struct CUmod_st;
struct CUfunc_st;

namespace gradsan::cuda {

using Context = CUctx_st*;
using StreamHandle = CUstream_st*;
using Module = CUmod_st*;
using Function = CUfunc_st*;
using DevicePointer = u64;

enum class Status : int { kSuccess = 0, kOutOfMemory = 2 };
enum class Attribute : int { kCapabilityMajor = 75, kCapabilityMinor = 76 };
enum class CaptureStatus : int { kNone = 0 };
enum class CaptureMode : int { kRelaxed = 2 };
enum class SymbolStatus : int {};

// The statuses of a fault, after which nothing runs in the context.
constexpr int kFaults[] = {214, 226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911};
constexpr unsigned kHostAllocDeviceMap = 2;
constexpr uint64_t kDefaultSymbols = 0;  // for which stream 0 is the legacy stream, as in torch

// Each function's name, the CUDA version whose signature this is, and its parameters. One name can stand for
// several signatures, so the driver is asked for the name and the version together.
#define GRADSAN_DRIVER_FUNCTIONS(X)                                                                       \
  X(cuGetErrorName, 6000, Status, const char**)                                                           \
  X(cuInit, 2000, unsigned)                                                                               \
  X(cuDriverGetVersion, 2020, int*)                                                                       \
  X(cuDeviceGet, 2000, int*, int)                                                                         \
  X(cuDeviceGetAttribute, 2000, int*, Attribute, int)                                                     \
  X(cuDevicePrimaryCtxRetain, 7000, Context*, int)                                                        \
  X(cuCtxGetCurrent, 4000, Context*)                                                                      \
  X(cuCtxGetDevice, 2000, int*)                                                                           \
  X(cuCtxPushCurrent, 4000, Context)                                                                      \
  X(cuCtxPopCurrent, 4000, Context*)                                                                      \
  X(cuCtxSynchronize, 2000, void)                                                                         \
  X(cuThreadExchangeStreamCaptureMode, 10010, CaptureMode*)                                               \
  X(cuModuleLoadData, 2000, Module*, const void*)                                                         \
  X(cuModuleGetFunction, 2000, Function*, Module, const char*)                                            \
  X(cuMemHostAlloc, 2020, void**, size_t, unsigned)                                                       \
  X(cuMemHostGetDevicePointer, 3020, DevicePointer*, void*, unsigned)                                     \
  X(cuMemsetD8Async, 3020, DevicePointer, unsigned char, size_t, StreamHandle)                            \
  X(cuMemcpyDtoHAsync, 3020, void*, DevicePointer, size_t, StreamHandle)                                  \
  X(cuStreamIsCapturing, 10000, StreamHandle, CaptureStatus*)                                             \
  X(cuStreamGetId, 12000, StreamHandle, u64*)                                                             \
  X(cuStreamSynchronize, 2000, StreamHandle)                                                              \
  X(cuLaunchKernel, 4000, Function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, \
    StreamHandle, void**, void**)

// What libcuda exports as cuGetProcAddress_v2.
using GetProcAddress = Status (*)(const char*, void**, int, uint64_t, SymbolStatus*);

// Python's exceptions of the same names; see _native.pyi.
struct CudaError : std::runtime_error {
  using runtime_error::runtime_error;
};
struct ContextLostError : std::runtime_error {
  using runtime_error::runtime_error;
};
struct OutOfMemoryError : std::runtime_error {
  using runtime_error::runtime_error;
};
struct WaitInCaptureError : std::runtime_error {
  using runtime_error::runtime_error;
};

// Has a method for each function, which throws where that fails.
class Driver {
 public:
  explicit Driver(GetProcAddress get_proc_address);

#define GRADSAN_METHOD(name, version, ...)                                                            \
  template <class... Arguments>                                                                       \
  void name(Arguments... arguments) const {                                                           \
    if (const Status status = name##_(arguments...); status != Status::kSuccess) fail(#name, status); \
  }
  GRADSAN_DRIVER_FUNCTIONS(GRADSAN_METHOD)
#undef GRADSAN_METHOD

 private:
  [[noreturn]] void fail(const char* function, Status status) const;

#define GRADSAN_POINTER(name, version, ...) Status (*name##_)(__VA_ARGS__);
  GRADSAN_DRIVER_FUNCTIONS(GRADSAN_POINTER)
#undef GRADSAN_POINTER
};

}  // namespace gradsan::cuda
