// Compiles only if csrc/cuda/runtime/driver.h agrees with the toolkit's headers.
#include <cuda.h>
#include <cudaTypedefs.h>

#include <type_traits>

// cuda.h renames some functions by macros, which must not reach the names in the table.
#undef cuCtxPushCurrent
#undef cuCtxPopCurrent
#undef cuMemHostGetDevicePointer
#undef cuMemcpyDtoHAsync

#include "cuda/runtime/driver.h"

namespace gradsan::cuda {

// The toolkit's type for one of ours. All but the enumerations must be the very same.
template <class Ours>
struct Theirs {
  using Type = Ours;
};

template <class Ours>
struct Theirs<Ours*> {
  using Type = typename Theirs<Ours>::Type*;
};

template <class Result, class... Parameters>
struct Theirs<Result(Parameters...)> {
  using Type = typename Theirs<Result>::Type(typename Theirs<Parameters>::Type...);
};

#define STANDS_FOR(ours, theirs)                                                     \
  static_assert(sizeof(ours) == sizeof(theirs) && alignof(ours) == alignof(theirs)); \
  template <>                                                                        \
  struct Theirs<ours> {                                                              \
    using Type = theirs;                                                             \
  };

STANDS_FOR(Status, CUresult)
STANDS_FOR(Attribute, CUdevice_attribute)
STANDS_FOR(CaptureStatus, CUstreamCaptureStatus)
STANDS_FOR(CaptureMode, CUstreamCaptureMode)
STANDS_FOR(SymbolStatus, CUdriverProcAddressQueryResult)

#define HAS_ITS_SIGNATURE(name, version, ...) \
  static_assert(std::is_same_v<Theirs<Status (*)(__VA_ARGS__)>::Type, PFN_##name##_v##version>, #name);
GRADSAN_DRIVER_FUNCTIONS(HAS_ITS_SIGNATURE)

static_assert(std::is_same_v<Theirs<GetProcAddress>::Type, decltype(&cuGetProcAddress_v2)>);

static_assert(int(Status::kSuccess) == CUDA_SUCCESS);
static_assert(int(Status::kOutOfMemory) == CUDA_ERROR_OUT_OF_MEMORY);
static_assert(int(Attribute::kCapabilityMajor) == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
static_assert(int(Attribute::kCapabilityMinor) == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
static_assert(int(CaptureStatus::kNone) == CU_STREAM_CAPTURE_STATUS_NONE);
static_assert(int(CaptureMode::kRelaxed) == CU_STREAM_CAPTURE_MODE_RELAXED);
static_assert(kHostAllocDeviceMap == CU_MEMHOSTALLOC_DEVICEMAP);
static_assert(kDefaultSymbols == CU_GET_PROC_ADDRESS_DEFAULT);

// Only the header's comments tell which statuses belong in kFaults, so test_driver_declarations.py reads
// those.

}  // namespace gradsan::cuda
