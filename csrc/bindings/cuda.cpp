// The CUDA runtime. Addresses and the driver's handles cross as integers, and are trusted.
#include "arrays/batch.h"
#include "bindings/bindings.h"
#include "cuda/runtime/device_ledger.h"

namespace gradsan {
namespace {

using namespace cuda;

void bind_errors(py::module_& module) {
  py::register_local_exception<CudaError>(module, "CudaError", PyExc_RuntimeError);
  py::register_local_exception<ContextLostError>(module, "ContextLostError", PyExc_RuntimeError);
  py::register_local_exception<WaitInCaptureError>(module, "WaitInCaptureError", PyExc_RuntimeError);
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(thrown);
    } catch (const OutOfMemoryError& error) {  // as torch's own, which trainers know how to survive
      py::set_error(py::module_::import("torch").attr("OutOfMemoryError"), error.what());
    }
  });
}

void bind_kernel(py::module_& module) {
  py::class_<Kernel>(module, "CudaKernel")
      .def_property_readonly("source", &Kernel::source)
      .def_property_readonly("name", &Kernel::name)
      .def_property_readonly("format", [](Kernel kernel) { return kFormats[kernel.format].name; })
      .def_property_readonly("detail", [](Kernel k) { return k.operation == Operation::kScanInDetail; })
      .def_property_readonly("scales", [](Kernel kernel) { return kernel.operation == Operation::kScale; })
      .def_property_readonly("fewest_entries",
                             [](Kernel k) { return k.has_long_table ? ShortTable::kSpans + 1 : 1; });
}

void bind_device_ledger(py::module_& module) {
  py::class_<DeviceLedger>(module, "CudaLedger")
      .def_readonly("entries", &DeviceLedger::entries)
      .def_property_readonly("device", [](const DeviceLedger& ledger) { return ledger.runtime->device; })
      .def_property_readonly("address", &DeviceLedger::address)
      .def_property_readonly("captured",
                             [](const DeviceLedger& ledger) { return ledger.stream.is_capturing; })
      .def("figures", &DeviceLedger::figures)
      .def("clip_factor", &DeviceLedger::clip_factor)
      .def("read", [](DeviceLedger& ledger) { return ledger.read(ledger.entries + 1); })
      .def("read_total", [](DeviceLedger& ledger) { return ledger.read(1); });
}

void bind_runtime(py::module_& module) {
  py::class_<Runtime, std::shared_ptr<Runtime>>(module, "CudaRuntime")
      .def(py::init([](py::object device, u32 threads, i64 chunk_bytes) {
        return std::make_shared<Runtime>(std::move(device), Geometry{threads, chunk_bytes});
      }))
      .def("connect",
           [](Runtime& runtime, size_t get_proc_address, int index) {
             runtime.connect(reinterpret_cast<GetProcAddress>(get_proc_address), index);
           })
      .def_property_readonly("capability", [](const Runtime& runtime) { return runtime.gpu().capability; })
      .def_property_readonly("driver_version",
                             [](const Runtime& runtime) { return runtime.gpu().driver_version; })
      .def("is_capturing", [](const Runtime& runtime) { return runtime.current_stream().is_capturing; })
      .def("load",
           [](const Runtime& runtime, const std::string& cubin, const std::string& symbol) {
             const Gpu& gpu = runtime.gpu();
             const py::gil_scoped_release release;
             return size_t(gpu.load(cubin.c_str(), symbol.c_str()));
           })
      .def("trust", [](Runtime& runtime, Kernel kernel,
                       size_t function) { runtime.trust(kernel, reinterpret_cast<Function>(function)); })
      .def("distrust_all", &Runtime::distrust_all)
      .def("scan",
           [](Runtime& runtime, Batch& batch, int place, bool detail, const Replacements& replacements,
              py::handle admit) {
             return runtime.scan(batch.entries, place, detail, batch.fills_for(replacements), {}, admit);
           })
      .def("scan_for_clip",
           [](Runtime& runtime, Batch& batch, double max_norm, double order, size_t norm, bool norm_is_double,
              py::handle admit) {
             const ClipRequest clip{max_norm, order, reinterpret_cast<void*>(norm), norm_is_double};
             return runtime.scan(batch.entries, 0, order == 1, std::nullopt, clip, admit);
           })
      .def("scale",
           [](Runtime& runtime, Batch& batch, int place, double factor, size_t address, py::handle admit) {
             return runtime.scale(batch.entries, place, factor, reinterpret_cast<double*>(address), {},
                                  admit);
           })
      .def("scale_and_settle",
           [](Runtime& runtime, Batch& batch, size_t address, const SettleArgs& buffers, py::handle admit) {
             return runtime.scale(batch.entries, 0, 1, reinterpret_cast<double*>(address), buffers, admit);
           })
      .def("launch",
           [](const Runtime& runtime, size_t function, u32 blocks, u32 threads, const py::bytes& argument) {
             return runtime.launch(reinterpret_cast<Function>(function), blocks, threads,
                                   PyBytes_AS_STRING(argument.ptr()));
           })
      .def("read", &Runtime::read);
}

}  // namespace

void bind_cuda(py::module_& module) {
  bind_errors(module);
  bind_kernel(module);
  bind_device_ledger(module);
  bind_runtime(module);
}

}  // namespace gradsan
