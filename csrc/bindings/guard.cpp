// Python's view of the guard's verdict. What crosses is a struct with named fields, checked on both sides.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <cstring>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "arrays/ledger.h"
#include "cpu/float_mode.h"
#include "guard/deferred.h"

namespace gradsan {
namespace py = pybind11;

namespace {

// Enumerations cross as their names, and `none` as None.
using Names = std::vector<std::optional<std::string>>;
const Names kPolicies = {"skip", "zero", "raise"};
const Names kReasons = {std::nullopt, "loss", "gradient", "spike", "overflow", "caller"};
const Names kStops = {std::nullopt, "first fault", "patience", "majority", "overflows", "buffer", "damage"};
const Names kTerms = {"unwatched", "finite", "partly finite", "bad"};
const Names kActions = {"leave", "save", "restore", "mend", "revert", "merge"};

// Binds a plain struct, whose bytes can go to a device and come back. A new one is all zeros.
template <typename T>
class Struct : public py::class_<T> {
 public:
  Struct(py::module_& module, const char* name) : py::class_<T>(module, name) {
    this->def(py::init([] { return T{}; }));
    this->attr("size") = sizeof(T);
    this->def("__bytes__",
              [](const T& self) { return py::bytes(reinterpret_cast<const char*>(&self), sizeof self); });
    this->def_static("from_bytes", [](std::string_view bytes) {
      if (bytes.size() != sizeof(T)) throw py::value_error("wrong number of bytes");
      T value;
      std::memcpy(&value, bytes.data(), sizeof value);
      return value;
    });
  }

  // A pointer crosses as its address.
  template <typename Field>
  Struct& field(const char* name, Field T::* member) {
    if constexpr (std::is_pointer_v<Field>) {
      this->def_property(
          name, [member](const T& self) { return reinterpret_cast<u64>(self.*member); },
          [member](T& self, u64 address) { self.*member = reinterpret_cast<Field>(address); });
    } else {
      this->def_readwrite(name, member);
    }
    return *this;
  }

  Struct& flag(const char* name, i64 T::* member) {
    this->def_property(
        name, [member](const T& self) { return self.*member != 0; },
        [member](T& self, bool value) { self.*member = value; });
    return *this;
  }

  template <typename Enum>
  Struct& named(const char* name, Enum T::* member, const Names& names) {
    this->def_property(
        name, [member, &names](const T& self) { return names.at(size_t(self.*member)); },
        [member, &names](T& self, const Names::value_type& value) {
          const auto found = std::find(names.begin(), names.end(), value);
          if (found == names.end()) throw py::value_error("no such name");
          self.*member = Enum(found - names.begin());
        });
    return *this;
  }

  template <typename Value, i64 Capacity>
  Struct& series(const char* name, Latest<Value, Capacity> T::* member) {
    this->def_property(
        name,
        [member](const T& self) {
          return std::vector<Value>((self.*member).values, (self.*member).values + (self.*member).size);
        },
        [member](T& self, const std::vector<Value>& values) {
          (self.*member).size = std::min<i64>(values.size(), Capacity);
          std::copy_n(values.begin(), (self.*member).size, (self.*member).values);
        });
    return *this;
  }
};

void bind_record(py::module_& module) {
  Struct<Counts>(module, "Counts")
      .field("steps", &Counts::steps)
      .field("skipped", &Counts::skipped)
      .field("clipped", &Counts::clipped)
      .field("repaired", &Counts::repaired)
      .field("overflows", &Counts::overflows);
  Struct<PastNorms>(module, "PastNorms")
      .field("count", &PastNorms::count)
      .series("latest", &PastNorms::latest)
      .series("peaks", &PastNorms::peaks)
      .series("highest", &PastNorms::highest)
      .field("recent_spikes", &PastNorms::recent_spikes)
      .field("last_spike", &PastNorms::last_spike);
  Struct<GuardRecord>(module, "GuardRecord")
      .named("policy", &GuardRecord::policy, kPolicies)
      .field("max_norm", &GuardRecord::max_norm)
      .field("skip_norm", &GuardRecord::skip_norm)
      .field("patience", &GuardRecord::patience)
      .flag("stops_are_final", &GuardRecord::stops_are_final)
      .field("counts", &GuardRecord::counts)
      .field("bad_streak", &GuardRecord::bad_streak)
      .field("overflow_streak", &GuardRecord::overflow_streak)
      .field("mend_streak", &GuardRecord::mend_streak)
      .flag("has_harmless_nan_loss", &GuardRecord::has_harmless_nan_loss)
      .field("norms", &GuardRecord::norms)
      .series("bad_steps", &GuardRecord::bad_steps)
      .named("stop", &GuardRecord::stop, kStops);
  module.attr("NO_LIMIT") = kNoLimit;
  module.attr("AUTO_LIMIT") = kAutoLimit;
}

void bind_verdict(py::module_& module) {
  Struct<Totals>(module, "Totals")
      .field("norm", &Totals::norm)
      .field("nonfinite", &Totals::nonfinite)
      .field("grad_scale", &Totals::grad_scale)
      .flag("square_overflows", &Totals::square_overflows)
      .field("loss_scale", &Totals::loss_scale)
      .flag("overflow", &Totals::overflow)
      .named("terms", &Totals::terms, kTerms)
      .field("loss", &Totals::loss)
      .flag("bad_buffers", &Totals::bad_buffers)
      .flag("damage", &Totals::damage)
      .flag("given_up", &Totals::given_up)
      .def("add_term", [](Totals& self, double sum, double mean) { add_term(self, sum, mean); });
  Struct<Verdict>(module, "Verdict")
      .field("counts", &Verdict::counts)
      .named("reason", &Verdict::reason, kReasons)
      .named("stop", &Verdict::stop, kStops)
      .flag("skipped", &Verdict::skipped)
      .flag("clipped", &Verdict::clipped)
      .field("repaired", &Verdict::repaired)
      .field("norm", &Verdict::norm)
      .field("loss", &Verdict::loss)
      .field("loss_scale", &Verdict::loss_scale)
      .field("max_norm", &Verdict::max_norm)
      .field("skip_norm", &Verdict::skip_norm)
      .field("factor", &Verdict::factor)
      .field("rise", &Verdict::rise)
      .flag("keeps_scale", &Verdict::keeps_scale)
      .flag("suspects_forward", &Verdict::suspects_forward)
      .flag("is_news", &Verdict::is_news)
      .def_property_readonly("step", [](const Verdict& self) { return self.counts.steps; });

  module.def("totals_of", [](py::bytes gradients, bool has_float64, double grad_scale) {
    const cpu::ExactFloatMode exact;
    return totals_of(Ledger(std::move(gradients)).total(), has_float64, grad_scale);
  });
  module.def("judge", [](GuardRecord& record, const Totals& totals) {
    const cpu::ExactFloatMode exact;
    return judge(record, totals);
  });
  module.attr("COLLAPSED_SCALE") = kCollapsedScale;
  module.attr("MAX_OVERFLOWS") = kMaxOverflows;
}

// With no ledger of the copies, they are taken to be finite.
bool any_turned_bad(std::string_view kinds, const Ledger& found, const std::optional<py::bytes>& copies) {
  for (size_t i = 0; i < kinds.size(); ++i) {
    const Sums kept = copies ? Sums(Ledger(*copies).at(i)) : Sums{};
    if (has_turned_bad(BufferKind(kinds[i]), found.at(i), kept)) return true;
  }
  return false;
}

void bind_buffers(py::module_& module) {
  module.def("any_turned_bad", [](std::string_view kinds, py::bytes found, std::optional<py::bytes> kept) {
    return any_turned_bad(kinds, Ledger(std::move(found)), kept);
  });
  module.def("judge_buffers", [](std::string_view kinds, py::bytes found, py::bytes kept, Verdict& verdict) {
    const cpu::ExactFloatMode exact;
    const Ledger buffers(found), copies(kept);
    const bool any = any_turned_bad(kinds, buffers, kept);
    Names actions;
    for (size_t i = 0; i < kinds.size(); ++i) {
      const Action action = judge_buffer(BufferKind(kinds[i]), buffers.at(i), copies.at(i), verdict, any);
      verdict.is_news |= is_news(action, verdict);
      actions.push_back(kActions[size_t(action)]);
    }
    return actions;
  });
  module.attr("BUFFER_GROWTH") = kBufferGrowth;
}

struct OneThread {
  static constexpr i64 thread = 0, size = 1;
  void sync() const {}
  void increment(u32& count) const { ++count; }
};

void bind_deferred(py::module_& module) {
  Struct<Report>(module, "Report")
      .field("verdict", &Report::verdict)
      .field("ticket", &Report::ticket)
      .field("evidence", &Report::evidence);
  Struct<JudgeArgs>(module, "JudgeArgs")
      .field("record", &JudgeArgs::record)
      .field("evidence_count", &JudgeArgs::evidence_count)
      .field("reports", &JudgeArgs::reports)
      .field("evidence", &JudgeArgs::evidence)
      .field("evidence_bytes", &JudgeArgs::evidence_bytes)
      .field("buffer_kinds", &JudgeArgs::buffer_kinds)
      .field("buffer_count", &JudgeArgs::buffer_count)
      .field("check_every", &JudgeArgs::check_every)
      .field("factor", &JudgeArgs::factor)
      .field("found_inf", &JudgeArgs::found_inf)
      .field("actions", &JudgeArgs::actions)
      .field("ticket", &JudgeArgs::ticket)
      .field("gradients", &JudgeArgs::gradients)
      .field("gradient_count", &JudgeArgs::gradient_count)
      .flag("has_float64", &JudgeArgs::has_float64)
      .field("buffers", &JudgeArgs::buffers)
      .field("term_sums", &JudgeArgs::term_sums)
      .field("term_means", &JudgeArgs::term_means)
      .field("term_count", &JudgeArgs::term_count)
      .field("grad_scale", &JudgeArgs::grad_scale)
      .field("loss_scale", &JudgeArgs::loss_scale)
      .field("overflow", &JudgeArgs::overflow)
      .field("backs_off", &JudgeArgs::backs_off);
  Struct<Piece>(module, "Piece")
      .field("live", &Piece::live)
      .field("copy", &Piece::copy)
      .field("bytes", &Piece::bytes)
      .field("action", &Piece::action)
      .field("value_bytes", &Piece::value_bytes)
      .field("infinity_bits", &Piece::infinity_bits);
  Struct<SettleArgs>(module, "SettleArgs")
      .field("pieces", &SettleArgs::pieces)
      .field("actions", &SettleArgs::actions);

  // The kernels of cuda/kernels/guard.cu, for tensors on the CPU. The addresses in their arguments are
  // trusted.
  module.def("judge_step", [](const JudgeArgs& args) {
    const cpu::ExactFloatMode exact;
    Hearing hearing;
    judge_deferred(args, hearing, OneThread{});
  });
  module.def("settle_buffers", [](const SettleArgs& args, i64 pieces) {
    for (i64 piece = 0; piece < pieces; ++piece) settle_piece(args, piece, OneThread{});
  });
  module.attr("REPORT_SLOTS") = kReportSlots;
  module.attr("EVIDENCE_SLOTS") = kEvidenceSlots;
  module.attr("ACTION_BYTES") = sizeof(Action);
}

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

}  // namespace

void bind_guard(py::module_& module) {
  bind_record(module);
  bind_verdict(module);
  bind_buffers(module);
  bind_deferred(module);
  module.def("holds", &holds);
}

}  // namespace gradsan
