#include "arrays/torch_api.h"

#include <dlfcn.h>
#include <pthread.h>

#include <algorithm>
#include <optional>

namespace py = pybind11;

namespace gradsan::torch_api {
namespace {

// The parts of DLPack 1.x that are used here.
struct DLTensor {
  enum Device : int32_t { kCpu = 1, kCuda = 2 };
  enum Code : u8 {
    kInt = 0,
    kUInt = 1,
    kFloat = 2,
    kBfloat = 4,
    kComplex = 5,
    kBool = 6,
    kE4M3 = 10,
    kE5M2 = 12
  };
  void* data;
  Device device;
  int32_t device_index, rank;
  Code code;
  u8 bits;
  u16 lanes;
  const i64 *shape, *strides;
  u64 byte_offset;
};

struct DLPackExchangeApi {
  u32 major, minor;
  void *older_api, *allocate, *export_owned, *import_owned;
  int (*export_borrowed)(PyObject*, DLTensor*);
};

// An at::Tensor, which is also what torch's stable C interface takes as a handle.
struct Tensor {
  void* impl;
};

PyTypeObject *tensor_type, *parameter_type;
const DLPackExchangeApi* exchange;
size_t tensor_offset;  // of the at::Tensor in its Python object
int32_t (*storage_size)(const Tensor*, int64_t*), (*storage_offset)(const Tensor*, int64_t*);
int32_t (*torch_parallel_for)(int64_t, int64_t, int64_t, Task, void*);
// DLPack drops these three facts, and asking through Python would cost more than scanning a small tensor.
bool (*is_neg)(const Tensor&), (*is_conj)(const Tensor&), (*is_leaf)(const Tensor&);
// What torch.autograd.graph.increment_version does for each tensor, in a tenth of its time.
bool (*is_inference)(const Tensor&);
void (*bump_version)(const Tensor&);
// What `export_borrowed` calls, after it has spent as long again on a reference to the tensor. Older
// releases have it under another signature, and so another name.
void (*export_directly)(const Tensor&, DLTensor*, bool read_only);
bool complete, forked;

template <class Function>
bool look_up(void* library, const char* name, Function*& function) {
  function = reinterpret_cast<Function*>(dlsym(library, name));
  return function != nullptr;
}

const Tensor& tensor_in(PyObject* object) {
  return *reinterpret_cast<const Tensor*>(reinterpret_cast<const char*>(object) + tensor_offset);
}

// Found rather than assumed: it is the word that holds what the tensor reports as `_cdata`.
bool find_tensor_offset(const py::object& probe) {
  const auto impl = py::getattr(probe, "_cdata", py::int_(1)).cast<uintptr_t>();
  const size_t end = std::min<size_t>(tensor_type->tp_basicsize, sizeof(PyObject) + 2 * sizeof(void*));
  for (tensor_offset = sizeof(PyObject); tensor_offset < end; tensor_offset += sizeof(void*)) {
    if (uintptr_t(tensor_in(probe.ptr()).impl) == impl) return true;
  }
  return false;
}

bool find_exchange_api(const py::object& type) {
  const py::object capsule = py::getattr(type, "__dlpack_c_exchange_api__", py::none());
  if (!PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api")) return false;
  exchange = capsule.cast<py::capsule>().get_pointer<DLPackExchangeApi>();
  return exchange->major == 1 && exchange->export_borrowed != nullptr;
}

bool export_tensor(PyObject* object, DLTensor& exported) {
  if (export_directly == nullptr) {
    if (exchange->export_borrowed(object, &exported) == 0) return true;
    PyErr_Clear();
    return false;
  }
  try {
    export_directly(tensor_in(object), &exported, false);
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

std::optional<FormatId> format_of(const DLTensor& tensor) {
  const int bits = tensor.code == DLTensor::kComplex ? tensor.bits / 2 : tensor.bits;
  switch (tensor.code) {
    case DLTensor::kFloat:
    case DLTensor::kComplex:
      return bits == 32 ? kFloat32 : bits == 16 ? kFloat16 : kFloat64;
    case DLTensor::kBfloat:
      return kBFloat16;
    case DLTensor::kE4M3:
      return kFloat8E4M3;
    case DLTensor::kE5M2:
      return kFloat8E5M2;
    default:
      return std::nullopt;
  }
}

// FSDP frees the storage under live tensors, and the export does not notice.
bool has_storage_for(const Tensor& tensor, const View& view, i64 element_bytes) {
  int64_t bytes, offset;
  if (storage_size(&tensor, &bytes) != 0 || storage_offset(&tensor, &offset) != 0) return false;
  offset *= element_bytes;
  return u64(view.data) != u64(offset) && offset + view.extent() <= bytes;
}

// Whether the tensor is one run of bytes on the host that spell its values. Only the size of a value counts.
bool inspect_bytes(PyObject* object, DLTensor& exported, View& view) {
  if (!complete || !is_plain_tensor(object) || !export_tensor(object, exported)) return false;
  const Tensor& tensor = tensor_in(object);
  if (exported.device != DLTensor::kCpu || exported.code == DLTensor::kComplex || is_neg(tensor))
    return false;
  const auto format = std::find_if(std::begin(kFormats), std::end(kFormats),
                                   [&](const FormatInfo& info) { return 8 * info.bytes == exported.bits; });
  if (format == std::end(kFormats) || exported.lanes != 1) return false;
  view.describe({static_cast<u8*>(exported.data) + exported.byte_offset, FormatId(format - kFormats), false,
                 exported.rank, exported.shape, exported.strides, format->bytes});
  return view.is_plain() && view.repeats == 1 &&
         (view.count == 0 || has_storage_for(tensor, view, format->bytes));
}

}  // namespace

void connect() {
  const py::module_ torch = py::module_::import("torch");
  const py::object type = torch.attr("Tensor");
  tensor_type = reinterpret_cast<PyTypeObject*>(type.inc_ref().ptr());
  parameter_type =
      reinterpret_cast<PyTypeObject*>(torch.attr("nn").attr("Parameter").cast<py::object>().release().ptr());

  // Torch's libraries are not in the global scope, but are found through the module that loaded them.
  const py::bytes path = py::module_::import("os").attr("fsencode")(torch.attr("_C").attr("__file__"));
  void* const library = dlopen(std::string(path).c_str(), RTLD_NOW | RTLD_NOLOAD);
  if (library == nullptr || !look_up(library, "torch_parallel_for", torch_parallel_for)) {
    throw py::import_error("gradsan needs torch 2.10 or later, and found " +
                           std::string(py::str(torch.attr("__version__"))));
  }
  complete = look_up(library, "aoti_torch_get_storage_size", storage_size) &&
             look_up(library, "aoti_torch_get_storage_offset", storage_offset) &&
             look_up(library, "_ZN2at6native6is_negERKNS_6TensorE", is_neg) &&
             look_up(library, "_ZN2at6native7is_conjERKNS_6TensorE", is_conj) &&
             look_up(library, "_ZN2at6native7is_leafERKNS_6TensorE", is_leaf) &&
             look_up(library, "_ZN2at6native12is_inferenceERKNS_6TensorE", is_inference) &&
             look_up(library, "_ZN5torch8autograd4impl12bump_versionERKN2at6TensorE", bump_version) &&
             find_exchange_api(type) && find_tensor_offset(torch.attr("empty")(0, py::arg("device") = "cpu"));
  look_up(library, "_ZN2at17toDLPackNonOwningERKNS_6TensorEP8DLTensorb", export_directly);

  // OpenMP's threads do not survive a fork, and a child that waits for them hangs.
  pthread_atfork(nullptr, nullptr, [] { forked = true; });
}

bool can_inspect() { return complete; }

bool is_plain_tensor(PyObject* object) {
  return Py_TYPE(object) == tensor_type || Py_TYPE(object) == parameter_type;
}

void prefetch(PyObject* object) {
  if (!complete || !is_plain_tensor(object)) return;
  const char* const impl = static_cast<const char*>(tensor_in(object).impl);
  for (int offset = 0; offset < 256; offset += 64) __builtin_prefetch(impl + offset);
}

int inspect(PyObject* object, bool must_be_leaf, View& view) {
  DLTensor exported;
  if (!complete || !export_tensor(object, exported)) return kUnusual;
  if (exported.device != DLTensor::kCpu && exported.device != DLTensor::kCuda) return kUnusual;
  if (exported.code == DLTensor::kInt || exported.code == DLTensor::kUInt ||
      exported.code == DLTensor::kBool) {
    return kIntegers;
  }

  const Tensor& tensor = tensor_in(object);
  const std::optional<FormatId> format = format_of(exported);
  const bool complex = exported.code == DLTensor::kComplex;
  if (!format || is_neg(tensor) || (complex && is_conj(tensor)) || (must_be_leaf && !is_leaf(tensor))) {
    return kUnusual;
  }
  const i64 element_bytes = exported.bits / 8;
  view.describe({static_cast<u8*>(exported.data) + exported.byte_offset, *format, complex, exported.rank,
                 exported.shape, exported.strides, element_bytes});
  if (view.count > 0 && !has_storage_for(tensor, view, element_bytes)) {
    view = {};
    return kUnusual;
  }
  return exported.device == DLTensor::kCpu ? kOnHost : exported.device_index;
}

bool inspect_copy(PyObject* target, PyObject* source, View& to, View& from) {
  DLTensor a, b;
  if (!inspect_bytes(target, a, to) || !inspect_bytes(source, b, from)) return false;
  if (a.code != b.code || a.bits != b.bits || a.rank != b.rank) return false;
  for (int axis = 0; axis < a.rank; ++axis) {
    if (a.shape[axis] != b.shape[axis] || (a.shape[axis] > 1 && a.strides[axis] != b.strides[axis]))
      return false;
  }
  return true;
}

void append_shape(PyObject* object, std::vector<i64>& numbers) {
  DLTensor exported;
  if (complete && is_plain_tensor(object) && export_tensor(object, exported)) {
    numbers.push_back(exported.rank);
    numbers.insert(numbers.end(), exported.shape, exported.shape + exported.rank);
  } else {
    const py::tuple shape = py::handle(object).attr("shape");
    numbers.push_back(shape.size());
    // An int is its own hash, and the size of a ragged axis is no int.
    for (const py::handle size : shape) numbers.push_back(py::hash(size));
  }
}

void increment_version(PyObject* object) {
  if (!is_inference(tensor_in(object))) bump_version(tensor_in(object));
}

void parallel_for(i64 size, i64 grain, Task task, void* context) {
  const py::gil_scoped_release release;
  if (forked) return task(0, size, context);
  if (torch_parallel_for(0, size, grain, task, context) != 0)
    throw std::runtime_error("torch's threads failed");
}

}  // namespace gradsan::torch_api
