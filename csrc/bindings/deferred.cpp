// Python's view of the kernels that judge a step on the device, and of the votes that hosts share with them.
#include "guard/deferred.h"

#include "arrays/batch.h"
#include "arrays/ledger.h"
#include "bindings/struct.h"
#include "cpu/float_mode.h"

namespace gradsan {
namespace {

struct OneThread {
  static constexpr i64 thread = 0, size = 1;
  void sync() const {}
  void increment(u32& count) const { ++count; }
  Sums merged(Sums own) const { return own; }
};

const Names kStages = {"alone", "vote", "count"};

// Votes cross as the numbers that the all-reduce adds: those of Votes, and then any of LateVotes.
template <class T>
using Numbers = std::array<double, sizeof(T) / sizeof(double)>;

void bind_votes(py::module_& module) {
  Struct<Consensus>(module, "Consensus")
      .flag("all_wait", &Consensus::all_wait)
      .flag("failed", &Consensus::failed)
      .flag("bad_buffers", &Consensus::bad_buffers)
      .flag("hangs_on_terms", &Consensus::hangs_on_terms);
  module.def("votes_of",
             [](const Totals& totals, py::bytes gradients, const std::vector<double>& weights, bool is_idle) {
               const cpu::ExactFloatMode exact;
               const Ledger ledger(std::move(gradients));
               if (weights.size() > 1 && weights.size() != ledger.entries())
                 throw py::value_error("wrong number of weights");
               Votes votes = votes_of(totals, ledger.records(), {weights.data(), i64(weights.size())});
               votes.idle = is_idle;
               return bit_cast<Numbers<Votes>>(votes);
             });
  module.def("late_votes_of", [](const std::vector<std::pair<u64, double>>& terms) {
    LateVotes late{1, {}};
    for (const auto& [name_hash, mean] : terms) late.add_term(name_hash, mean);
    return bit_cast<Numbers<LateVotes>>(late);
  });
  module.def("count_votes", [](Totals& totals, std::vector<double> numbers, i64 ranks) {
    const cpu::ExactFloatMode exact;
    const bool is_late = numbers.size() > Numbers<Votes>().size();
    numbers.resize(Numbers<Ballot>().size());
    Ballot ballot;
    std::memcpy(&ballot, numbers.data(), sizeof ballot);
    return count_votes(totals, ballot.votes, is_late ? &ballot.late : nullptr, ranks);
  });
  module.attr("BALLOT_SIZE") = Numbers<Ballot>().size();
  module.attr("MOST_TERMS_IN_VOTE") = kMostTermsInVote;
}

void bind_arguments(py::module_& module) {
  Struct<Report>(module, "Report")
      .field("verdict", &Report::verdict)
      .field("consensus", &Report::consensus)
      .field("ticket", &Report::ticket)
      .field("evidence", &Report::evidence);
  Struct<JudgeArgs>(module, "JudgeArgs")
      .named("stage", &JudgeArgs::stage, kStages)
      .field("record", &JudgeArgs::record)
      .field("evidence_count", &JudgeArgs::evidence_count)
      .field("reports", &JudgeArgs::reports)
      .field("evidence", &JudgeArgs::evidence)
      .field("evidence_bytes", &JudgeArgs::evidence_bytes)
      .field("buffer_kinds", &JudgeArgs::buffer_kinds)
      .field("buffer_count", &JudgeArgs::buffer_count)
      .field("pieces", &JudgeArgs::pieces)
      .field("first_pieces", &JudgeArgs::first_pieces)
      .field("piece_sums", &JudgeArgs::piece_sums)
      .field("buffer_sums", &JudgeArgs::buffer_sums)
      .field("arrivals", &JudgeArgs::arrivals)
      .field("check_every", &JudgeArgs::check_every)
      .field("factor", &JudgeArgs::factor)
      .field("found_inf", &JudgeArgs::found_inf)
      .field("divisor", &JudgeArgs::divisor)
      .field("actions", &JudgeArgs::actions)
      .field("ticket", &JudgeArgs::ticket)
      .field("gradients", &JudgeArgs::gradients)
      .field("gradient_count", &JudgeArgs::gradient_count)
      .flag("has_float64", &JudgeArgs::has_float64)
      .field("term_sums", &JudgeArgs::term_sums)
      .field("term_means", &JudgeArgs::term_means)
      .field("term_count", &JudgeArgs::term_count)
      .field("grad_scale", &JudgeArgs::grad_scale)
      .field("loss_scale", &JudgeArgs::loss_scale)
      .field("overflow", &JudgeArgs::overflow)
      .field("backs_off", &JudgeArgs::backs_off)
      .field("ballot", &JudgeArgs::ballot)
      .field("share_weights", &JudgeArgs::share_weights)
      .field("share_count", &JudgeArgs::share_count)
      .field("ranks", &JudgeArgs::ranks)
      .series("term_hashes", &JudgeArgs::term_hashes);
  Struct<Piece>(module, "Piece")
      .field("live", &Piece::live)
      .field("copy", &Piece::copy)
      .field("bytes", &Piece::bytes)
      .field("action", &Piece::action)
      .field("format", &Piece::format);
  Struct<SettleArgs>(module, "SettleArgs")
      .field("pieces", &SettleArgs::pieces)
      .field("actions", &SettleArgs::actions)
      .field("piece_count", &SettleArgs::piece_count);
}

// Whether each gradient is memory of its own, end to end. A fused optimizer writes its quotients back, and so
// would divide anything else twice, or in a copy.
bool are_plain_and_apart(Batch& gradients) {
  gradients.entries.find_sharing();
  return std::all_of(gradients.entries.begin(), gradients.entries.end(), [](const Entry& entry) {
    return entry.sharing == Sharing::kAlone && entry.view.is_plain() && entry.view.repeats == 1;
  });
}

}  // namespace

void bind_deferred(py::module_& module) {
  bind_votes(module);
  bind_arguments(module);

  // The kernels of cuda/kernels/guard.cu, for tensors on the CPU. The addresses in their arguments are
  // trusted.
  module.def("judge_step", [](const JudgeArgs& args) {
    const cpu::ExactFloatMode exact;
    for (i64 half = 0; half < halves_to_measure(args); ++half) measure_half(args, half, OneThread{});
    Hearing hearing;
    judge_deferred(args, hearing, OneThread{});
  });
  module.def("settle_buffers", [](const SettleArgs& args) {
    for (i64 piece = 0; piece < args.piece_count; ++piece) settle_piece(args, piece, OneThread{});
  });
  module.def("divisor_for", [](const Verdict& verdict, double grad_scale) {
    const cpu::ExactFloatMode exact;
    return divisor_for(verdict, grad_scale);
  });
  module.def("are_plain_and_apart", &are_plain_and_apart);
  module.attr("SUMS_BYTES") = sizeof(Sums);
  module.attr("REPORT_SLOTS") = kReportSlots;
  module.attr("EVIDENCE_SLOTS") = kEvidenceSlots;
  module.attr("ACTION_BYTES") = sizeof(Action);
}

}  // namespace gradsan
