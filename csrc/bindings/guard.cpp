// Python's view of the guard's verdict.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <cstring>
#include <string>
#include <string_view>
#include <vector>

#include "cpu/float_mode.h"
#include "guard/deferred.h"
#include "guard/verdict.h"

namespace gradsan {
namespace py = pybind11;

namespace {

template <typename T>
T from_bytes(std::string_view bytes) {
  if (bytes.size() != sizeof(T)) throw py::value_error("wrong number of bytes");
  T value;
  std::memcpy(&value, bytes.data(), sizeof value);
  return value;
}

// A plain struct whose bytes can go to a device and come back.
template <typename T>
py::class_<T> bind_struct(py::module_& module, const char* name) {
  return py::class_<T>(module, name)
      .def(py::init([] { return T{}; }))
      .def_property_readonly_static("size", [](const py::object&) { return sizeof(T); })
      .def("__bytes__",
           [](const T& self) { return py::bytes(reinterpret_cast<const char*>(&self), sizeof self); })
      .def_static("from_bytes", &from_bytes<T>);
}

template <typename T, i64 Capacity>
void bind_series(py::class_<GuardRecord>& record, const char* name,
                 Latest<T, Capacity> GuardRecord::* member) {
  record.def_property(
      name,
      [member](const GuardRecord& self) {
        return std::vector<T>((self.*member).values, (self.*member).values + (self.*member).size);
      },
      [member](GuardRecord& self, const std::vector<T>& values) {
        (self.*member).size = std::min<i64>(values.size(), Capacity);
        std::copy_n(values.begin(), (self.*member).size, (self.*member).values);
      });
}

// Enumerations cross as their names, and `none` as None.
template <typename Enum, size_t N>
py::object name_of(Enum value, const char* const (&names)[N]) {
  const auto index = static_cast<size_t>(value);
  if (index >= N || names[index] == nullptr) return py::none();
  return py::str(names[index]);
}

constexpr const char* kReasons[] = {nullptr, "loss", "gradient", "spike", "overflow"};
constexpr const char* kStops[] = {nullptr, "first fault", "patience", "majority", "overflows", "weights"};
constexpr const char* kActions[] = {"leave", "save", "restore", "mend"};

// Whether these lists and dicts, end to end, hold exactly these objects. Asked of every parameter, module
// and buffer at every step, where a loop in Python would cost more than the scan.
bool holds(const py::list& containers, const py::list& expected) {
  Py_ssize_t matched = 0;
  const Py_ssize_t total = PyList_GET_SIZE(expected.ptr());
  const auto is_next = [&](PyObject* item) {
    return matched < total && item == PyList_GET_ITEM(expected.ptr(), matched++);
  };
  for (const py::handle container : containers) {
    if (PyList_Check(container.ptr())) {
      for (Py_ssize_t i = 0; i < PyList_GET_SIZE(container.ptr()); ++i)
        if (!is_next(PyList_GET_ITEM(container.ptr(), i))) return false;
    } else if (PyDict_CheckExact(container.ptr())) {
      PyObject* item;
      for (Py_ssize_t position = 0; PyDict_Next(container.ptr(), &position, nullptr, &item);)
        if (!is_next(item)) return false;
    } else {
      for (const py::handle item : container.attr("values")())
        if (!is_next(item.ptr())) return false;
    }
  }
  return matched == total;
}

void bind_record(py::module_& module) {
  bind_struct<Counts>(module, "Counts")
      .def_readwrite("steps", &Counts::steps)
      .def_readwrite("skipped", &Counts::skipped)
      .def_readwrite("clipped", &Counts::clipped)
      .def_readwrite("repaired", &Counts::repaired)
      .def_readwrite("overflows", &Counts::overflows);

  bind_struct<Verdict>(module, "Verdict")
      .def_readwrite("counts", &Verdict::counts)
      .def_readonly("repaired", &Verdict::repaired)
      .def_readonly("norm", &Verdict::norm)
      .def_readonly("max_norm", &Verdict::max_norm)
      .def_readonly("skip_norm", &Verdict::skip_norm)
      .def_readonly("factor", &Verdict::factor)
      .def_property_readonly("step", [](const Verdict& self) { return self.counts.steps; })
      .def_property_readonly("skipped", [](const Verdict& self) { return self.skipped != 0; })
      .def_property_readonly("clipped", [](const Verdict& self) { return self.clipped != 0; })
      .def_property_readonly("reason", [](const Verdict& self) { return name_of(self.reason, kReasons); })
      .def_property_readonly("stop", [](const Verdict& self) { return name_of(self.stop, kStops); });

  auto record = bind_struct<GuardRecord>(module, "GuardRecord");
  record
      .def(py::init([](const std::string& policy, double max_norm, double skip_norm, i64 patience) {
        GuardRecord made{};
        made.policy = policy == "zero" ? Policy::zero : policy == "raise" ? Policy::raise : Policy::skip;
        made.max_norm = max_norm;
        made.skip_norm = skip_norm;
        made.patience = std::clamp<i64>(patience, 0, i64{1} << 56);
        return made;
      }))
      .def_readwrite("counts", &GuardRecord::counts)
      .def_readwrite("bad_streak", &GuardRecord::bad_streak)
      .def_readwrite("overflow_streak", &GuardRecord::overflow_streak)
      .def_readwrite("spike_streak", &GuardRecord::spike_streak)
      .def_readwrite("highest_norm", &GuardRecord::highest_norm)
      .def_readwrite("last_spike", &GuardRecord::last_spike)
      .def("halt",
           [](GuardRecord& self) {
             if (self.stop == Stop::none) self.stop = Stop::weights;
           })
      .def("resume", [](GuardRecord& self) { self.stop = Stop::none; })
      .def("judge", [](GuardRecord& self, double norm, double max_abs, double nonfinite, double loss_scale,
                       bool overflow, bool bad_terms, bool broken_weights) {
        const cpu::ExactFloatMode exact;
        return judge(self, {norm, max_abs, nonfinite, loss_scale, overflow, bad_terms, broken_weights});
      });
  bind_series(record, "norms", &GuardRecord::norms);
  bind_series(record, "bad_steps", &GuardRecord::bad_steps);
  module.attr("NO_LIMIT") = kNoLimit;
  module.attr("AUTO_LIMIT") = kAutoLimit;
  module.attr("SQUARE_OVERFLOWS") = kSquareOverflows;
  module.attr("COLLAPSED_SCALE") = kCollapsedScale;
  module.attr("MAX_OVERFLOWS") = kMaxOverflows;
}

void bind_buffer_record(py::module_& module) {
  bind_struct<BufferRecord>(module, "BufferRecord")
      .def(py::init([](double nan, double posinf, double neginf, double numel, double norm, bool changes) {
        return BufferRecord{{nan, posinf, neginf, numel, norm}, changes, posinf, neginf};
      }))
      .def_property(
          "changes", [](const BufferRecord& self) { return self.changes != 0; },
          [](BufferRecord& self, bool changes) { self.changes = changes; })
      .def_property_readonly(
          "finite",
          [](const BufferRecord& self) { return self.kept.nan + self.kept.posinf + self.kept.neginf == 0; })
      .def("judge", [](BufferRecord& self, double nan, double posinf, double neginf, double numel,
                       double norm, bool skipped) {
        return name_of(judge_buffer(self, {nan, posinf, neginf, numel, norm}, skipped), kActions);
      });
}

struct OneThread {
  static constexpr i64 thread = 0, size = 1;
  void sync() const {}
  void increment(u32& count) const { ++count; }
};

// The kernels of csrc/cuda/guard.cu, for tensors on the CPU. The argument holds addresses, and is trusted.
void run_kernel(std::string_view kernel, i64 blocks, std::string_view argument) {
  const cpu::ExactFloatMode exact;
  if (kernel == "judge_step") {
    Hearing hearing;
    judge_deferred(from_bytes<JudgeArgs>(argument), hearing, OneThread{});
  } else {
    const auto args = from_bytes<SettleArgs>(argument);
    for (i64 piece = 0; piece < blocks; ++piece) settle_piece(args, piece, OneThread{});
  }
}

}  // namespace

void bind_guard(py::module_& module) {
  bind_record(module);
  bind_buffer_record(module);
  module.def("holds", &holds);
  module.def("run_guard_kernel", &run_kernel);
  module.attr("JOURNAL_STEPS") = kJournalSteps;
  module.attr("JOURNAL_EVENTS") = kJournalEvents;
}

}  // namespace gradsan
