// Python's view of the kernels that judge a step on the device.
#include "guard/deferred.h"

#include "bindings/struct.h"
#include "cpu/float_mode.h"

namespace gradsan {
namespace {

struct OneThread {
  static constexpr i64 thread = 0, size = 1;
  void sync() const {}
  void increment(u32& count) const { ++count; }
};

}  // namespace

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

}  // namespace gradsan
