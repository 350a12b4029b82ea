// Python's view of the guard's verdict.
#include "arrays/ledger.h"
#include "arrays/torch_api.h"
#include "bindings/struct.h"
#include "cpu/float_mode.h"
#include "guard/buffers.h"

namespace gradsan {

void bind_deferred(py::module_& module);

namespace {

const Names kPolicies = {"skip", "zero", "raise"};
const Names kReasons = {std::nullopt, "loss", "gradient", "spike", "overflow", "caller"};
const Names kStops = {std::nullopt, "first fault", "patience", "majority", "overflows", "buffer", "damage"};
const Names kTerms = {"unwatched", "finite", "partly finite", "bad"};
const Names kActions = {"leave", "save", "restore", "mend", "revert", "merge"};

void bind_record(py::module_& module) {
  Struct<Counts>(module, "Counts")
      .field("steps", &Counts::steps)
      .field("skipped", &Counts::skipped)
      .field("clipped", &Counts::clipped)
      .field("repaired", &Counts::repaired)
      .field("overflows", &Counts::overflows)
      .field("dropped", &Counts::dropped)
      .field("rollbacks", &Counts::rollbacks);
  Struct<PastNorms>(module, "PastNorms")
      .field("count", &PastNorms::count)
      .series("latest", &PastNorms::latest)
      .series("peaks", &PastNorms::peaks)
      .series("highest", &PastNorms::highest)
      .field("recent_spikes", &PastNorms::recent_spikes)
      .field("recurring_spikes", &PastNorms::recurring_spikes)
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
  Struct<Dropped>(module, "Dropped")
      .field("passes", &Dropped::passes)
      .field("overflows", &Dropped::overflows)
      .field("spike_share", &Dropped::spike_share)
      .field("spike_norm", &Dropped::spike_norm)
      .named("costs_step", &Dropped::costs_step, kReasons);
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
      .field("dropped", &Totals::dropped)
      .def("add_term", [](Totals& self, double sum, double mean) { add_term(self, sum, mean); });
  Struct<Verdict>(module, "Verdict")
      .field("counts", &Verdict::counts)
      .named("reason", &Verdict::reason, kReasons)
      .named("stop", &Verdict::stop, kStops)
      .flag("skipped", &Verdict::skipped)
      .flag("clipped", &Verdict::clipped)
      .field("repaired", &Verdict::repaired)
      .field("dropped", &Verdict::dropped)
      .field("norm", &Verdict::norm)
      .field("loss", &Verdict::loss)
      .field("loss_scale", &Verdict::loss_scale)
      .field("max_norm", &Verdict::max_norm)
      .field("skip_norm", &Verdict::skip_norm)
      .field("factor", &Verdict::factor)
      .field("rise", &Verdict::rise)
      .flag("is_recurring", &Verdict::is_recurring)
      .flag("keeps_scale", &Verdict::keeps_scale)
      .flag("lowers_scale", &Verdict::lowers_scale)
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

// Asked of every buffer at every step too. Python would make an object for each shape.
py::bytes shapes_of(const py::list& tensors) {
  std::vector<i64> numbers;
  numbers.reserve(2 * tensors.size());
  for (const py::handle tensor : tensors) torch_api::append_shape(tensor.ptr(), numbers);
  return {reinterpret_cast<const char*>(numbers.data()), numbers.size() * sizeof(i64)};
}

}  // namespace

void bind_guard(py::module_& module) {
  bind_record(module);
  bind_verdict(module);
  bind_buffers(module);
  bind_deferred(module);
  module.def("holds", &holds);
  module.def("shapes_of", &shapes_of);
}

}  // namespace gradsan
