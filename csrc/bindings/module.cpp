#include "arrays/torch_api.h"
#include "bindings/bindings.h"

PYBIND11_MODULE(_native, module) {
  gradsan::torch_api::connect();
  gradsan::bind_batch(module);
  gradsan::bind_ledger(module);
  gradsan::bind_cpu(module);
  gradsan::bind_cuda(module);
  gradsan::bind_guard(module);
}
