// Brings results to the host with one synchronization for each stream that they come from.
#pragma once

#include "cuda/runtime/pools.h"

namespace gradsan::cuda {

class Readback {
 public:
  Readback(const Gpu& gpu, Mailboxes& mailboxes) : gpu_(gpu), mailboxes_(mailboxes) {}
  Readback(const Readback&) = delete;
  ~Readback() { mailboxes_.give_back(staging_, false); }

  // These two note what `run` is to do. The bytes are filled in by then.
  void wait_for(const Stream& stream);
  py::bytes copy(DevicePointer source, size_t size, const Stream& stream);

  bool is_empty() const { return streams_.empty(); }

  // Releases the GIL while it waits.
  void run();

 private:
  struct Copy {
    DevicePointer source;
    size_t size;
    StreamHandle stream;
    char* destination;
    u8* staged;  // where it lands first, or null
  };

  // False for the default stream of another thread or context, whose handle means a different stream here.
  // Throws if one is being captured.
  bool are_streams_within_reach() const;
  void copy_and_synchronize() const;

  const Gpu& gpu_;
  Mailboxes& mailboxes_;
  std::vector<Stream> streams_;
  std::vector<Copy> copies_;
  // A copy to pageable memory blocks until it is done, so copies that fit go through a mailbox.
  std::optional<Mailbox> staging_;
  size_t staged_bytes_ = 0;
};

}  // namespace gradsan::cuda
