// One GPU through the driver: its contexts, and what runs in them.
#pragma once

#include "cuda/runtime/driver.h"

namespace gradsan::cuda {

struct Stream {
  StreamHandle handle;
  bool is_capturing;
  // Unlike the handle it is never reused, and tells apart the default streams of threads and of contexts.
  // Unset in a capture.
  u64 id;
};

// Host memory that kernels can write.
struct Pinned {
  u8* host;
  DevicePointer on_device;
};

// Nothing here is ever given back to the driver: a graph may hold a kernel for as long as the process lives.
class Gpu {
 public:
  Gpu(GetProcAddress get_proc_address, int index);

  const Driver driver;
  int driver_version = 0;  // 12010 for CUDA 12.1
  int capability = 0;      // 90 for 9.0

  // Calls `work` in the context where the array library's own work would go. That is the current one if it
  // is on this device: in a green context, stream 0 is a stream that the primary context's does not wait for.
  // A fresh thread has no context, and another device's may be current.
  template <class Work>
  void in_context(Work work) const {
    Context current = nullptr;
    driver.cuCtxGetCurrent(&current);
    current == primary_ || (current && current_device() == device_) ? work() : in_primary_context(work);
  }

  // These four make a context current themselves.
  Stream describe(StreamHandle handle) const;
  Function load(const char* cubin, const char* symbol) const;
  Pinned pin(size_t bytes) const;
  void synchronize_all_streams() const;

  // In a context. The driver copies the kernel's one argument before it returns.
  void launch(Function function, u32 blocks, u32 threads, const void* argument, StreamHandle stream) const {
    void* parameters[] = {const_cast<void*>(argument)};
    driver.cuLaunchKernel(function, blocks, 1u, 1u, threads, 1u, 1u, 0u, stream, parameters, nullptr);
  }

 private:
  // Not a destructor, since `undo` can fail too.
  template <class Work, class Undo>
  static void and_then(Work work, Undo undo) {
    try {
      work();
    } catch (const std::exception&) {
      undo();
      throw;
    }
    undo();
  }

  template <class Work>
  void in_primary_context(Work work) const {
    Context popped = nullptr;
    driver.cuCtxPushCurrent(primary_);
    and_then(work, [&] { driver.cuCtxPopCurrent(&popped); });
  }

  template <class Work>
  void beside_captures(Work work) const;

  int current_device() const;

  int device_ = 0;
  Context primary_ = nullptr;  // torch and CuPy use it too, and green contexts are parts of it
};

}  // namespace gradsan::cuda
