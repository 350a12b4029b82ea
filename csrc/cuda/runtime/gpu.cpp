#include "cuda/runtime/gpu.h"

namespace gradsan::cuda {

Gpu::Gpu(GetProcAddress get_proc_address, int index) : driver(get_proc_address) {
  int major = 0, minor = 0;
  driver.cuInit(0u);
  driver.cuDriverGetVersion(&driver_version);
  driver.cuDeviceGet(&device_, index);
  driver.cuDeviceGetAttribute(&major, Attribute::kCapabilityMajor, device_);
  driver.cuDeviceGetAttribute(&minor, Attribute::kCapabilityMinor, device_);
  capability = 10 * major + minor;
  driver.cuDevicePrimaryCtxRetain(&primary_, device_);
}

int Gpu::current_device() const {
  int device = 0;
  driver.cuCtxGetDevice(&device);
  return device;
}

// A capture, even another thread's, is ruined by a call that allocates, in case the graph depended on that
// call being replayed. What is made here lasts for ever, so no graph does.
template <class Work>
void Gpu::beside_captures(Work work) const {
  in_primary_context([&] {
    CaptureMode mode = CaptureMode::kRelaxed;
    driver.cuThreadExchangeStreamCaptureMode(&mode);
    and_then(work, [&] { driver.cuThreadExchangeStreamCaptureMode(&mode); });
  });
}

Stream Gpu::describe(StreamHandle handle) const {
  Stream stream{handle, false, 0};
  in_context([&] {
    CaptureStatus status = CaptureStatus::kNone;
    driver.cuStreamIsCapturing(handle, &status);
    stream.is_capturing = status != CaptureStatus::kNone;
    if (!stream.is_capturing) driver.cuStreamGetId(handle, &stream.id);
  });
  return stream;
}

Function Gpu::load(const char* cubin, const char* symbol) const {
  Function function = nullptr;
  beside_captures([&] {
    Module module = nullptr;
    driver.cuModuleLoadData(&module, cubin);
    driver.cuModuleGetFunction(&function, module, symbol);
  });
  return function;
}

Pinned Gpu::pin(size_t bytes) const {
  void* host = nullptr;
  DevicePointer on_device = 0;
  beside_captures([&] {
    driver.cuMemHostAlloc(&host, bytes, kHostAllocDeviceMap);
    driver.cuMemHostGetDevicePointer(&on_device, host, 0u);
  });
  return {static_cast<u8*>(host), on_device};
}

// The primary context's wait covers its green contexts too.
void Gpu::synchronize_all_streams() const {
  in_primary_context([&] { driver.cuCtxSynchronize(); });
}

}  // namespace gradsan::cuda
