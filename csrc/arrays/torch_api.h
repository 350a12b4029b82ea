// Everything that the module asks of torch. It is looked up at run time, so one build serves every version.
#pragma once

#include <pybind11/pybind11.h>

#include "arrays/view.h"

namespace gradsan::torch_api {

void connect();

// False if this torch lacks something that `inspect` needs. Python then describes every tensor, more slowly.
bool can_inspect();

bool is_plain_tensor(PyObject* object);

// Starts to load what `inspect` will read of an object. In a training step none of it is in the cache.
void prefetch(PyObject* object);

// What `inspect` returns, other than the index of a CUDA device.
constexpr int kOnHost = -1, kIntegers = -2, kUnusual = -3;

// For an exact Tensor or Parameter. Fills `view` for ordinary ones alone, and leaves the reasons to Python.
int inspect(PyObject* tensor, bool must_be_leaf, View& view);

// Whether `target.copy_(source)` is a memcpy on the host, whatever the dtype. If so, the views get their
// bytes.
bool inspect_copy(PyObject* target, PyObject* source, View& to, View& from);

// Appends the tensor's number of axes, and their sizes.
void append_shape(PyObject* tensor, std::vector<i64>& numbers);

// For a tensor that `inspect` or `inspect_copy` has described. Tells autograd that its values have changed.
void increment_version(PyObject* tensor);

using Task = void (*)(int64_t begin, int64_t end, void* context);

// Splits [0, size) over torch's own threads, with the GIL released.
void parallel_for(i64 size, i64 grain, Task task, void* context);

}  // namespace gradsan::torch_api
