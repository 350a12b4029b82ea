// One GPU through the driver: its primary context, which torch and CuPy use too, and what runs in it.
#pragma once

#include "cuda/runtime/driver.h"

namespace gradsan::cuda {

struct Stream {
  StreamHandle handle;
  bool is_capturing;
  // Unlike the handle it is never reused, and tells the default streams of threads apart. Unset in a capture.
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

  // Calls `work` with the context current. A fresh thread has none, and another device's may be current.
  template <class Work>
  void in_context(Work work) const {
    Context current = nullptr;
    driver.cuCtxGetCurrent(&current);
    if (current == context_) return work();
    driver.cuCtxPushCurrent(context_);
    and_then(work, [&] { driver.cuCtxPopCurrent(&current); });
  }

  // These three make the context current themselves.
  Stream describe(StreamHandle handle) const;
  Function load(const char* cubin, const char* symbol) const;
  Pinned pin(size_t bytes) const;

  // In the context. The driver copies the kernel's one argument before it returns.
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
  void beside_captures(Work work) const;

  Context context_ = nullptr;
};

}  // namespace gradsan::cuda
