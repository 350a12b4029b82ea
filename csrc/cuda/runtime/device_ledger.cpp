#include "cuda/runtime/device_ledger.h"

namespace gradsan::cuda {

DeviceLedger::DeviceLedger(std::shared_ptr<Runtime> owner, u32 entries, CurrentStream current, bool is_mailed)
    : runtime(std::move(owner)),
      entries(entries),
      stream(std::move(current)),
      is_reusable_(!stream.is_capturing) {
  const i64 rows = 2 * i64(entries) + 2;
  std::optional<Workspace> idle = runtime->results_.take(rows, stream);
  workspace_ = idle ? std::move(*idle) : runtime->allocate(rows, stream);
  if (is_mailed) mailbox_ = runtime->mailboxes_->take(stream);
}

DeviceLedger::~DeviceLedger() {
  runtime->mailboxes_->give_back(mailbox_, false);
  if (is_reusable_) runtime->results_.give_back(std::move(workspace_));
}

Outputs DeviceLedger::outputs(const Workspace& scratch, ClipRequest clip) const {
  auto* const arrivals = reinterpret_cast<Arrivals*>(scratch.address);
  auto* const ledger = reinterpret_cast<Record*>(address());
  auto* const figures = reinterpret_cast<Figures*>(ledger + entries + 1);
  auto* const factor = reinterpret_cast<double*>(figures + entries);
  auto* const mailbox = reinterpret_cast<Record*>(mailbox_ ? mailbox_->memory.on_device : 0);
  return {arrivals, arrivals + 1, ledger, figures, factor, mailbox, entries, mailed(), clip};
}

py::object DeviceLedger::figures() {
  is_reusable_ = false;  // the array library frees it after the last view
  return workspace_.array[py::slice(entries + 1, 2 * py::ssize_t(entries) + 1, 1)];
}

py::object DeviceLedger::clip_factor() const {
  return workspace_.array[py::make_tuple(2 * i64(entries) + 1, 0)];
}

py::bytes DeviceLedger::read(u32 records) {
  Readback readback(runtime->gpu(), *runtime->mailboxes_);
  const py::object requested = request(records, readback);
  runtime->wait(readback);
  return receive(requested);
}

// Returns the bytes that a copy will fill, or nothing where none is needed.
py::object DeviceLedger::request(u32 records, Readback& readback) const {
  const size_t size = records * sizeof(Record);
  // Each replay of a graph writes it anew, on the stream that is current then.
  if (stream.is_capturing) return readback.copy(address(), size, runtime->current_stream());
  if (size_t(PyBytes_GET_SIZE(known_.ptr())) >= size) return {};
  if (mailed() >= records) {
    readback.wait_for(stream);
    return {};
  }
  // A few more records cost less than a second wait would.
  return readback.copy(address(), entries < Mailbox::kRecords ? (entries + 1) * sizeof(Record) : size,
                       stream);
}

// Another thread may have received the same while this one waited.
py::bytes DeviceLedger::receive(const py::object& requested) {
  if (stream.is_capturing) return py::reinterpret_borrow<py::bytes>(requested);
  if (mailbox_) {
    known_ = py::bytes(reinterpret_cast<const char*>(mailbox_->memory.host), mailed() * sizeof(Record));
    runtime->mailboxes_->give_back(mailbox_, true);
  }
  if (requested && PyBytes_GET_SIZE(requested.ptr()) > PyBytes_GET_SIZE(known_.ptr()))
    known_ = py::reinterpret_borrow<py::bytes>(requested);
  return known_;
}

}  // namespace gradsan::cuda
