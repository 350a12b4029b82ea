// The arrays of one call.
#include "arrays/batch.h"
#include "arrays/torch_api.h"
#include "bindings/bindings.h"

namespace gradsan {

void bind_batch(py::module_& module) {
  py::class_<Batch>(module, "Batch")
      .def_readonly("names", &Batch::names)
      .def_readonly("places", &Batch::places)
      .def_property_readonly("touched", &Batch::is_touched)
      .def_property_readonly("has_float64", [](const Batch& batch) { return batch.has_format(kFloat64); })
      .def_property_readonly("float32_bytes", [](const Batch& batch) { return batch.bytes_in(kFloat32); })
      .def("__len__", [](const Batch& batch) { return batch.entries.size(); })
      .def("array", &Batch::array)
      .def("only", &Batch::only)
      .def("commit", &Batch::commit)
      .def("touch", [](Batch& batch, size_t position) { batch.entries.at(position).touched = true; })
      .def("formats", &Batch::formats_in)
      .def("members", &Batch::members_of)
      .def("unrepaired", &Batch::unrepaired)
      .def("tangled", &Batch::tangled)
      .def("fills", &Batch::fills_by_format);

  module.def("collect", [](py::list items, py::object names, bool write, py::handle describe) {
    return std::make_unique<Batch>(std::move(items), std::move(names), write ? Access::kWrite : Access::kRead,
                                   describe);
  });
  module.def("collect_gradients", &Batch::of_gradients);
  module.def("can_inspect_tensors", &torch_api::can_inspect);
  py::list names;
  for (const FormatInfo& format : kFormats) names.append(format.name);
  module.attr("FORMATS") = py::tuple(names);
}

}  // namespace gradsan
