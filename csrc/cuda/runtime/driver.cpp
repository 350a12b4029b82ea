#include "cuda/runtime/driver.h"

#include <algorithm>
#include <iterator>

namespace gradsan::cuda {
namespace {

void* look_up(GetProcAddress get_proc_address, const char* name, int version) {
  void* function = nullptr;
  // A function that the driver lacks is a success with a null pointer.
  if (get_proc_address(name, &function, version, kDefaultSymbols, nullptr) != Status::kSuccess || !function)
    throw CudaError(std::string("cuGetProcAddress did not find ") + name + " in the driver");
  return function;
}

}  // namespace

Driver::Driver(GetProcAddress get_proc_address) {
#define GRADSAN_LOOK_UP(name, version, ...) \
  name##_ = reinterpret_cast<decltype(name##_)>(look_up(get_proc_address, #name, version));
  GRADSAN_DRIVER_FUNCTIONS(GRADSAN_LOOK_UP)
#undef GRADSAN_LOOK_UP
}

void Driver::fail(const char* function, Status status) const {
  const char* name = nullptr;
  const bool is_named = cuGetErrorName_(status, &name) == Status::kSuccess;
  const std::string message =
      std::string(function) + " failed with " + (is_named ? name : "status " + std::to_string(int(status)));
  if (status == Status::kOutOfMemory) throw OutOfMemoryError("CUDA out of memory: " + message);
  if (std::count(std::begin(kFaults), std::end(kFaults), int(status)) > 0) throw ContextLostError(message);
  throw CudaError(message);
}

}  // namespace gradsan::cuda
