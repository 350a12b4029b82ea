#include "cuda/runtime/runtime.h"

#include "cuda/runtime/device_ledger.h"

namespace gradsan::cuda {
namespace {

// With a name that is interned once and never released, since the module may outlive the interpreter.
py::object call_method(const py::object& object, PyObject* name) {
  PyObject* const result = PyObject_CallMethodNoArgs(object.ptr(), name);
  if (result == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

// A launch blocks while the driver's queue is full, and what the queue waits for may need the GIL.
template <class Work>
void without_gil(const Gpu& gpu, Work work) {
  const py::gil_scoped_release release;
  gpu.in_context(work);
}

}  // namespace

void Runtime::connect(GetProcAddress get_proc_address, int index) {
  if (gpu_) return;
  const Gpu gpu(get_proc_address, index);
  mailboxes_.emplace(gpu);
  gpu_.emplace(gpu);
}

const Gpu& Runtime::gpu() const {
  if (!gpu_) throw std::logic_error("the CUDA runtime is not connected to the driver");
  return *gpu_;
}

CurrentStream Runtime::current_stream() const {
  static PyObject* const kStream = PyUnicode_InternFromString("stream");
  py::object owner = call_method(device, kStream);
  const size_t handle = PyLong_Check(owner.ptr()) ? owner.cast<size_t>() : owner.attr("ptr").cast<size_t>();
  return {gpu().describe(reinterpret_cast<StreamHandle>(handle)), std::move(owner)};
}

std::optional<Runtime::Functions> Runtime::functions_for(const Plan& plan, py::handle admit) const {
  Functions functions{};
  for (u8 format = 0; format < kFormatCount; ++format) {
    if (!plan.has_format(FormatId(format))) continue;
    const Kernel kernel = plan.kernel(FormatId(format));
    Function& function = functions[format] = trusted_[kernel.index()];
    if (!function) function = reinterpret_cast<Function>(admit(Kernel(kernel)).cast<size_t>());
    if (!function) return std::nullopt;
  }
  return functions;
}

Workspace Runtime::allocate(i64 rows, const Stream& stream) const {
  rows = Workspaces::rounded(rows);
  const py::tuple made = device.attr("empty")(rows, sizeof(Record) / sizeof(double));
  if (stream.is_capturing) device.attr("keep_for_graph")(made[0]);
  return {made[0], made[1].cast<DevicePointer>(), rows, stream.id};
}

std::unique_ptr<DeviceLedger> Runtime::scan(Entries& entries, int place, bool detail,
                                            const std::optional<Fills>& fills, ClipRequest clip,
                                            py::handle admit) {
  const Plan plan(entries, place, detail ? Operation::kScanInDetail : Operation::kScan, geometry_);
  const std::optional<Functions> functions = functions_for(plan, admit);
  if (!functions) return nullptr;

  auto ledger =
      std::make_unique<DeviceLedger>(shared_from_this(), u32(entries.size()), current_stream(), !clip.norm);
  const Stream& stream = ledger->stream;
  const i64 scratch_rows = (sizeof(Arrivals) + plan.partial_bytes() - 1) / sizeof(Record) + 1;
  std::optional<Workspace> scratch = scratch_.take(scratch_rows, stream);
  const bool is_new = !scratch;
  if (is_new) scratch = allocate(scratch_rows, stream);

  if (fills) entries.touch_all_in(place);
  const Outputs outputs = ledger->outputs(*scratch, clip);
  const auto launch = [&](FormatId format, u32 blocks, const void* argument) {
    gpu_->launch((*functions)[format], blocks, geometry_.threads, argument, stream.handle);
  };
  without_gil(*gpu_, [&] {
    if (is_new) gpu_->driver.cuMemsetD8Async(scratch->address, u8(0), sizeof(Arrivals), stream.handle);
    plan.scan(outputs, fills, std::ref(launch));
  });
  // Not reached after a failure, which may have left the counters anywhere.
  if (!stream.is_capturing) scratch_.give_back(std::move(*scratch));
  return ledger;
}

bool Runtime::scale(Entries& entries, int place, double factor, const double* device_factor,
                    SettleArgs buffers, py::handle admit) {
  const Plan plan(entries, place, Operation::kScale, geometry_);
  const std::optional<Functions> functions = functions_for(plan, admit);
  if (!functions) return false;

  const CurrentStream stream = current_stream();
  entries.touch_all_in(place);
  const auto launch = [&](FormatId format, u32 blocks, const void* argument) {
    gpu_->launch((*functions)[format], blocks, geometry_.threads, argument, stream.handle);
  };
  without_gil(*gpu_, [&] { plan.scale(factor, device_factor, buffers, std::ref(launch)); });
  return true;
}

bool Runtime::launch(Function function, u32 blocks, u32 threads, const void* argument) const {
  const CurrentStream stream = current_stream();
  without_gil(*gpu_, [&] { gpu_->launch(function, blocks, threads, argument, stream.handle); });
  return stream.is_capturing;
}

void Runtime::wait(Readback& readback) const {
  static PyObject* const kBeforeWait = PyUnicode_InternFromString("before_wait");
  if (readback.is_empty()) return;
  call_method(device, kBeforeWait);
  readback.run();
}

std::vector<py::bytes> Runtime::read(const std::vector<DeviceLedger*>& ledgers,
                                     const std::vector<std::pair<DevicePointer, size_t>>& ranges) {
  const CurrentStream stream = current_stream();
  Readback readback(*gpu_, *mailboxes_);
  std::vector<py::object> requested;
  for (const DeviceLedger* ledger : ledgers) {
    if (!ledger || ledger->runtime.get() != this) throw py::value_error("that is no ledger of this device");
    requested.push_back(ledger->request(ledger->entries + 1, readback));
  }
  std::vector<py::bytes> results(ledgers.size());
  for (const auto& [address, size] : ranges) results.push_back(readback.copy(address, size, stream));
  wait(readback);
  for (size_t i = 0; i < ledgers.size(); ++i) results[i] = ledgers[i]->receive(requested[i]);
  return results;
}

}  // namespace gradsan::cuda
