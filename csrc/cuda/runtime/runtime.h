// The host's side of every call on one GPU, from the entries to the launch and from the wait to the bytes.
// Python compiles the kernels, and speaks for the array library: see `Device` in backends/cuda/device.py.
#pragma once

#include <memory>

#include "cuda/runtime/plan.h"
#include "cuda/runtime/readback.h"

namespace gradsan::cuda {

class DeviceLedger;

// The array library's current stream.
struct CurrentStream : Stream {
  py::object owner;  // CuPy destroys a stream with its object
};

class Runtime : public std::enable_shared_from_this<Runtime> {
 public:
  Runtime(py::object device, Geometry geometry) : device(std::move(device)), geometry_(geometry) {}

  const py::object device;

  // The first use of the driver. It does nothing once it has succeeded.
  void connect(GetProcAddress get_proc_address, int index);
  const Gpu& gpu() const;

  // A kernel that is not yet trusted goes to `admit`, which returns its function, or 0 to decline the call.
  // Nothing has been launched by then.
  void trust(Kernel kernel, Function function) { trusted_[kernel.index()] = function; }
  void distrust_all() { trusted_ = {}; }

  // Null and false mean declined.
  std::unique_ptr<DeviceLedger> scan(Entries& entries, int place, bool detail,
                                     const std::optional<Fills>& fills, ClipRequest clip, py::handle admit);
  bool scale(Entries& entries, int place, double factor, const double* device_factor, SettleArgs buffers,
             py::handle admit);

  // Returns whether a graph captured the launch.
  bool launch(Function function, u32 blocks, u32 threads, const void* argument) const;

  // The whole of each ledger, then the bytes of each (address, size) as the current stream leaves them.
  std::vector<py::bytes> read(const std::vector<DeviceLedger*>& ledgers,
                              const std::vector<std::pair<DevicePointer, size_t>>& ranges);

  CurrentStream current_stream() const;

 private:
  friend class DeviceLedger;
  using Functions = std::array<Function, kFormatCount>;

  std::optional<Functions> functions_for(const Plan& plan, py::handle admit) const;
  Workspace allocate(i64 rows, const Stream& stream) const;
  void wait(Readback& readback) const;

  const Geometry geometry_;
  std::optional<Gpu> gpu_;
  std::optional<Mailboxes> mailboxes_;
  Workspaces results_, scratch_;  // apart, since idle scratch keeps its counters at zero
  std::array<Function, Kernel::kCount> trusted_{};
};

}  // namespace gradsan::cuda
