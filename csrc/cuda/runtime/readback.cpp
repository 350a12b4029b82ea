#include "cuda/runtime/readback.h"

namespace gradsan::cuda {

void Readback::wait_for(const Stream& stream) {
  const auto is_same = [&](const Stream& other) {
    return other.handle == stream.handle && other.id == stream.id;
  };
  if (std::none_of(streams_.begin(), streams_.end(), is_same)) streams_.push_back(stream);
}

py::bytes Readback::copy(DevicePointer source, size_t size, const Stream& stream) {
  py::bytes bytes(nullptr, size);
  if (size == 0) return bytes;
  wait_for(stream);
  if (!staging_) staging_ = mailboxes_.take(stream);
  u8* staged = nullptr;
  if (staging_ && staging_->writer == stream.id && staged_bytes_ + size <= Mailbox::kBytes) {
    staged = staging_->memory.host + staged_bytes_;
    staged_bytes_ += size;
  }
  copies_.push_back({source, size, stream.handle, PyBytes_AS_STRING(bytes.ptr()), staged});
  return bytes;
}

void Readback::run() {
  {
    const py::gil_scoped_release release;
    gpu_.in_context([&] {
      if (!are_streams_within_reach()) gpu_.synchronize_all_streams();
      copy_and_synchronize();
    });
  }
  for (const Copy& copy : copies_) {
    if (copy.staged) memcpy(copy.destination, copy.staged, copy.size);
  }
  mailboxes_.give_back(staging_, true);
}

bool Readback::are_streams_within_reach() const {
  bool are_all = true;
  for (const Stream& stream : streams_) {
    const Stream now = gpu_.describe(stream.handle);
    // The driver would refuse too, but would also ruin the capture.
    if (now.is_capturing)
      throw WaitInCaptureError("a number cannot be read while its stream is captured in a CUDA graph");
    are_all &= now.id == stream.id;
  }
  return are_all;
}

void Readback::copy_and_synchronize() const {
  const Driver& driver = gpu_.driver;
  for (const Copy& copy : copies_) {
    void* const target = copy.staged ? static_cast<void*>(copy.staged) : copy.destination;
    driver.cuMemcpyDtoHAsync(target, copy.source, copy.size, copy.stream);
  }
  for (const Stream& stream : streams_) driver.cuStreamSynchronize(stream.handle);
}

}  // namespace gradsan::cuda
