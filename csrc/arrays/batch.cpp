#include "arrays/batch.h"

#include <pybind11/stl.h>

#include <algorithm>
#include <string_view>

#include "arrays/torch_api.h"

namespace gradsan {
namespace {

constexpr double kMostValues = 1LL << 53;
constexpr size_t kLookAhead = 8;

// Never released, since the module may outlive the interpreter.
py::handle interned(const char* text) { return PyUnicode_InternFromString(text); }

py::str host_place() {
  static const py::handle name = interned("cpu");
  return py::reinterpret_borrow<py::str>(name);
}

FormatId format_named(const std::string& name) {
  for (u8 id = 0; id < kFormatCount; ++id) {
    if (name == kFormats[id].name) return FormatId(id);
  }
  throw py::value_error("unknown format " + name);
}

}  // namespace

Batch::Batch(py::list items, py::object names, Access access, py::handle describe)
    : names(std::move(names)), items_(std::move(items)) {
  entries.resize(items_.size());
  for (size_t position = 0; position < entries.size(); ++position) {
    Entry& entry = entries[position];
    if (position + kLookAhead < entries.size())
      torch_api::prefetch(PyList_GET_ITEM(items_.ptr(), position + kLookAhead));
    PyObject* const item = unpair(position);
    if (item == Py_None) continue;
    if (!add_tensor(item, entry, access) && !add_numpy(item, entry, access)) {
      add_stand_in(position, describe(key(position), py::handle(item), access != Access::kRead,
                                      access == Access::kWrite));
    }
    if (entry.place == Entry::kNowhere) continue;

    const View& view = entry.view;
    formats_ |= 1u << view.format;
    if (double(view.count) * view.repeats > kMostValues) refuse(position, "has over 2^53 values");
    // Autograd makes expanded gradients, and there is no doubt what scaling one means.
    if ((access == Access::kWrite && view.repeats > 1) ||
        (access != Access::kRead && !view.axes.empty() && overlaps_itself(view))) {
      refuse(position, "overlaps itself, as an expanded view does, so it cannot be written; pass a copy");
    }
  }
}

std::unique_ptr<Batch> Batch::of_gradients(py::handle parameters, py::object names, py::handle describe) {
  static const py::handle grad = interned("grad");
  const auto items = py::reinterpret_steal<py::list>(PySequence_List(parameters.ptr()));
  if (!items) throw py::error_already_set();
  for (size_t position = 0; position < items.size(); ++position) {
    const py::handle parameter = PyList_GET_ITEM(items.ptr(), position);
    if (position + kLookAhead < items.size())
      torch_api::prefetch(PyList_GET_ITEM(items.ptr(), position + kLookAhead));
    PyObject* const gradient = PyObject_GetAttr(parameter.ptr(), grad.ptr());
    if (gradient == nullptr) {
      if (!PyErr_ExceptionMatches(PyExc_AttributeError)) throw py::error_already_set();
      PyErr_Clear();
      throw py::type_error("parameter " + std::to_string(position) + " is a " +
                           Py_TYPE(parameter.ptr())->tp_name + ", not a tensor");
    }
    PyList_SetItem(items.ptr(), position, gradient);
  }
  return std::make_unique<Batch>(items, std::move(names), Access::kWriteGradients, describe);
}

PyObject* Batch::unpair(size_t position) {
  PyObject* const item = PyList_GET_ITEM(items_.ptr(), position);
  if (!(PyTuple_Check(item) || PyList_Check(item)) || PySequence_Fast_GET_SIZE(item) != 2) return item;
  const py::handle name = PySequence_Fast_GET_ITEM(item, 0), array = PySequence_Fast_GET_ITEM(item, 1);
  if (!PyUnicode_Check(name.ptr()) && !PyLong_Check(name.ptr())) return item;
  if (names.is_none()) {
    py::list positions(entries.size());
    for (size_t other = 0; other < entries.size(); ++other) positions[other] = other;
    names = positions;
    paired_ = true;
  }
  if (!paired_) return item;  // a pair is no value for a mapping to hold
  names[py::int_(position)] = name;
  items_[position] = array;
  return array.ptr();
}

bool Batch::add_tensor(PyObject* item, Entry& entry, Access access) {
  if (!torch_api::is_plain_tensor(item)) return false;
  const int device = torch_api::inspect(item, access == Access::kWrite, entry.view);
  if (device == torch_api::kUnusual || device == torch_api::kIntegers) return device == torch_api::kIntegers;
  if (device != last_device_) {
    last_place_ =
        place_named(device == torch_api::kOnHost ? host_place() : py::str("cuda:" + std::to_string(device)));
    last_device_ = device;
  }
  entry.place = last_place_;
  return true;
}

bool Batch::add_numpy(PyObject* item, Entry& entry, Access access) {
  if (std::string_view(Py_TYPE(item)->tp_name) != "numpy.ndarray") return false;
  Py_buffer buffer;
  if (PyObject_GetBuffer(item, &buffer, access == Access::kRead ? PyBUF_RECORDS_RO : PyBUF_RECORDS) != 0) {
    PyErr_Clear();
    return false;
  }
  // The array's memory outlives the buffer; its shape and strides do not.
  const std::unique_ptr<Py_buffer, decltype(&PyBuffer_Release)> release(&buffer, PyBuffer_Release);
  const bool complex = buffer.format[0] == 'Z';
  const std::string_view code = buffer.format + complex;
  if (code != "d" && code != "f" && code != "e") return false;
  static_assert(sizeof(Py_ssize_t) == sizeof(i64));
  entry.view.describe({buffer.buf,
                       code == "d"   ? kFloat64
                       : code == "f" ? kFloat32
                                     : kFloat16,
                       complex, buffer.ndim, reinterpret_cast<i64*>(buffer.shape),
                       reinterpret_cast<i64*>(buffer.strides), 1});
  entry.place = place_named(host_place());
  return true;
}

void Batch::add_stand_in(size_t position, const py::object& stand_in) {
  if (stand_in.is_none()) return;
  const auto shape = stand_in.attr("shape").cast<std::vector<i64>>();
  const auto strides = stand_in.attr("strides").cast<std::vector<i64>>();
  entries[position].view.describe({reinterpret_cast<void*>(stand_in.attr("address").cast<uintptr_t>()),
                                   format_named(stand_in.attr("format").cast<std::string>()),
                                   stand_in.attr("is_complex").cast<bool>(), int(shape.size()), shape.data(),
                                   strides.data(), 1, stand_in.attr("signs").cast<u8>()});
  entries[position].place = place_named(stand_in.attr("place"));
  if (!stand_ins_) stand_ins_ = py::dict();
  stand_ins_[py::int_(position)] = stand_in;
}

int Batch::place_named(const py::str& name) {
  int place = 0;
  for (const py::handle known : places) {
    if (known.is(name) || known.equal(name)) return place;
    ++place;
  }
  places.append(name);
  return place;
}

py::object Batch::key(size_t position) const {
  return names.is_none() ? py::object(py::int_(position)) : py::object(names[py::int_(position)]);
}

void Batch::refuse(size_t position, const std::string& reason) const {
  throw py::value_error("entry " + std::string(py::repr(key(position))) + " " + reason);
}

py::object Batch::stand_in(size_t position) const {
  return stand_ins_ ? stand_ins_.attr("get")(position) : py::none();
}

i64 Batch::bytes_in(FormatId format) const {
  i64 bytes = 0;
  for (const Entry& entry : entries) bytes += entry.view.format == format ? entry.view.bytes() : 0;
  return bytes;
}

bool Batch::is_touched() const {
  return std::any_of(entries.begin(), entries.end(), [](const Entry& entry) { return entry.touched; });
}

py::object Batch::array(size_t position) const {
  const py::object described = stand_in(position);
  return described.is_none() ? py::object(items_[position]) : py::object(described.attr("array"));
}

std::unique_ptr<Batch> Batch::only(size_t position) const {
  std::unique_ptr<Batch> part(new Batch);
  const Entry& entry = entries.at(position);
  part->entries.push_back({entry.view, 0});
  part->names = py::none();
  part->places.append(places[entry.place]);
  part->items_.append(array(position));
  part->formats_ = 1u << entry.view.format;
  return part;
}

py::set Batch::formats_in(int place) const {
  py::set formats;
  for (const Entry& entry : entries) {
    if (entry.place == place) formats.add(kFormats[entry.view.format].name);
  }
  return formats;
}

py::list Batch::members_of(int place) {
  entries.find_sharing();
  py::list members;
  for (const Entry& entry : entries) {
    if (entry.place != place) continue;
    members.append(
        py::make_tuple(entries.position_of(entry), entry.is_repaired_in_scan(), entry.is_scaled_in_place()));
  }
  return members;
}

py::list Batch::unrepaired() const {
  py::list positions;
  for (const Entry& entry : entries) {
    if (entry.touched && !entry.is_repaired_in_scan() && entry.sharing != Sharing::kTwin)
      positions.append(entries.position_of(entry));
  }
  return positions;
}

py::list Batch::tangled() {
  entries.find_sharing();
  py::list positions;
  for (const Entry& entry : entries) {
    if (entry.sharing == Sharing::kTangled) positions.append(entries.position_of(entry));
  }
  return positions;
}

void Batch::commit() const {
  for (size_t position = 0; position < entries.size(); ++position) {
    if (!entries[position].touched) continue;
    const py::handle item = PyList_GET_ITEM(items_.ptr(), position);
    if (const py::object described = stand_in(position); !described.is_none()) {
      described.attr("commit")();
    } else if (torch_api::is_plain_tensor(item.ptr())) {
      torch_api::increment_version(item.ptr());
    }
  }
}

}  // namespace gradsan
