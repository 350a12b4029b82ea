// The results of one scan, which the GPU may still be writing. Python knows it as CudaLedger.
#pragma once

#include "cuda/runtime/runtime.h"

namespace gradsan::cuda {

// Its workspace holds the ledger, then the figures, then a row that starts with the clip factor. No other
// scan gets that memory while this object lives.
class DeviceLedger {
 public:
  // Without `is_mailed`, as when nobody will read it, the scan sends nothing to the host.
  DeviceLedger(std::shared_ptr<Runtime> runtime, u32 entries, CurrentStream stream, bool is_mailed);
  DeviceLedger(const DeviceLedger&) = delete;
  ~DeviceLedger();

  const std::shared_ptr<Runtime> runtime;
  const u32 entries;
  const CurrentStream stream;

  DevicePointer address() const { return workspace_.address; }
  Outputs outputs(const Workspace& scratch, ClipRequest clip) const;

  // Views of the workspace. The figures may outlive this object, and the clip factor must not.
  py::object figures();
  py::object clip_factor() const;

  // Waits, and returns at least this many records.
  py::bytes read(u32 records);

  // The two halves of `read`, on either side of a wait that several ledgers share.
  py::object request(u32 records, Readback& readback) const;
  py::bytes receive(const py::object& requested);

 private:
  u32 mailed() const { return !mailbox_ ? 0 : entries < Mailbox::kRecords ? entries + 1 : 1; }

  Workspace workspace_;
  std::optional<Mailbox> mailbox_;
  bool is_reusable_;
  py::bytes known_;  // the records that the host has so far
};

}  // namespace gradsan::cuda
