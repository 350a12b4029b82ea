// A libcuda that does no work and counts its calls, for launch_cost.py. Every function succeeds.
#include <stdlib.h>

#include <string_view>

extern "C" {
long launches, synchronizations, pinnings, context_pushes;
}

namespace {

char handle;  // for the context, and for each module and kernel

int succeed() { return 0; }

template <long* counter>
int count() {
  return ++*counter, 0;
}

template <int kAnswer>
int answer(int* result) {
  return *result = kAnswer, 0;
}

int give_handle(void** result) { return *result = &handle, 0; }
int give_capability(int* result, int attribute) { return *result = attribute == 75 ? 9 : 0, 0; }  // major
int say_not_capturing(void*, int* status) { return *status = 0, 0; }
int give_stream_id(void*, long* id) { return *id = 1, 0; }
int pin(void** host, size_t bytes) { return ++pinnings, *host = calloc(1, bytes), 0; }
int map(void** on_device, void* host) { return *on_device = host, 0; }

const struct {
  std::string_view name;
  void* function;
} kFunctions[] = {
    {"cuDriverGetVersion", (void*)answer<99000>},
    {"cuDeviceGet", (void*)answer<0>},
    {"cuDeviceGetAttribute", (void*)give_capability},
    {"cuDevicePrimaryCtxRetain", (void*)give_handle},
    {"cuCtxGetCurrent", (void*)give_handle},
    {"cuCtxPushCurrent", (void*)count<&context_pushes>},
    {"cuModuleLoadData", (void*)give_handle},
    {"cuModuleGetFunction", (void*)give_handle},
    {"cuMemHostAlloc", (void*)pin},
    {"cuMemHostGetDevicePointer", (void*)map},
    {"cuStreamIsCapturing", (void*)say_not_capturing},
    {"cuStreamGetId", (void*)give_stream_id},
    {"cuStreamSynchronize", (void*)count<&synchronizations>},
    {"cuLaunchKernel", (void*)count<&launches>},
    {"cuLaunchKernelEx", (void*)count<&launches>},
};

}  // namespace

extern "C" int cuGetProcAddress_v2(const char* name, void** function) {
  *function = (void*)succeed;
  for (const auto& known : kFunctions) {
    if (known.name == name) *function = known.function;
  }
  return 0;
}
