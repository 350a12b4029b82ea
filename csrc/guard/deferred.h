// A step that is judged where its gradients are, and that leaves a report for the host to read later.
//
// It takes three launches: the scan of the gradients; `judge_step`, whose blocks measure the buffers and
// whose last block judges; and the scale of the gradients, which also saves or restores the buffers. One
// block of threads runs each function here. On the CPU the block is a single thread.
#pragma once

#include "guard/pieces.h"
#include "guard/votes.h"

namespace gradsan {

// Two rings lie in memory that the host can read without a word to the device. One has a Report for every
// step. The other has the evidence of the steps that there is something to say about.
constexpr i64 kReportSlots = 256;
constexpr i64 kEvidenceSlots = 64;
constexpr i64 kMostTermsInVote = 64;

struct Report {
  Verdict verdict;
  Consensus consensus;
  i64 ticket;    // tells the host which call of step() this was, or is a replay of
  i64 evidence;  // the number of its evidence, from 1; 0 if it has none
};

// Ranks that must agree launch `judge_step` twice, before and after their all-reduce.
enum class Stage : i64 { alone, vote, count };

struct Ballot {
  Votes votes;
  LateVotes late;
};

struct JudgeArgs {
  Stage stage;

  // The guard's own, from step to step.
  GuardRecord* record;
  i64* evidence_count;
  Report* reports;
  u8* evidence;
  i64 evidence_bytes;
  i64 check_every;  // steps between two copies of the large buffers

  // The small buffers. Both arrays of Sums hold pairs: one for the live values, and one for the copy.
  const BufferKind* buffer_kinds;
  i64 buffer_count;
  const Piece* pieces;
  const i64* first_pieces;  // of each buffer, and then the end of the last
  Sums *piece_sums, *buffer_sums;
  u32* arrivals;

  // For the kernels that follow.
  double* factor;
  float* found_inf;
  float* divisor;   // for a fused optimizer's `grad_scale`, or null if it cannot take one
  Action* actions;  // one for each buffer, and one more for all the large ones

  // This step's findings. A ledger is the total and then each entry; it is null where there are no values.
  i64 ticket;
  const Record* gradients;
  i64 gradient_count, has_float64;
  const double *term_sums, *term_means;
  i64 term_count;

  // GradScaler's, or null. It reads `backs_off` when it updates its scale.
  const float *grad_scale, *loss_scale, *overflow;
  float* backs_off;

  // For the ranks.
  Ballot* ballot;
  const double* share_weights;
  i64 share_count, ranks;
  Latest<u64, kMostTermsInVote> term_hashes;
};

// What the threads of the judging block share.
struct Hearing {
  Report report;
  bool was_running;
  u32 bad_buffers, buffers_in_the_news;
};

// A fused optimizer divides by its `grad_scale` as it reads the gradients, which saves a pass over them.
// Returns what stands for the verdict's factor there, or 0 if no normal float32 does.
GRADSAN_SHARED float divisor_for(const Verdict& verdict, double grad_scale) {
  if (verdict.skipped) return 0;
  const double divisor = verdict.clipped ? 1 / verdict.factor : grad_scale;
  return divisor >= 0x1p-126 && divisor <= 0x1p126 ? float(divisor) : 0;
}

GRADSAN_SHARED Record row_of(const Record* ledger, i64 row) { return ledger ? ledger[row] : Record{}; }

GRADSAN_SHARED Totals totals_of(const JudgeArgs& args, const Hearing& hearing) {
  Totals totals =
      totals_of(row_of(args.gradients, 0), args.has_float64, args.grad_scale ? *args.grad_scale : 1);
  if (args.loss_scale) totals.loss_scale = *args.loss_scale;
  if (args.overflow) totals.overflow = *args.overflow != 0;
  for (i64 i = 0; i < args.term_count; ++i) add_term(totals, args.term_sums[i], args.term_means[i]);
  totals.bad_buffers = hearing.bad_buffers > 0;
  return totals;
}

// There are two halves to measure for each piece of a small buffer. Thread 0 writes the answer.
template <class Block>
GRADSAN_SHARED void measure_half(const JudgeArgs& args, i64 half, Block block) {
  const Sums sums = measure_piece(args.pieces[half / 2], half % 2, block);
  if (block.thread == 0) args.piece_sums[half] = sums;
}

template <class Block>
GRADSAN_SHARED void find_bad_buffers(const JudgeArgs& args, Hearing& hearing, Block block) {
  if (block.thread == 0) hearing.bad_buffers = hearing.buffers_in_the_news = 0;
  block.sync();
  for (i64 i = block.thread; i < args.buffer_count; i += block.size) {
    Sums found{}, kept{};
    for (i64 piece = args.first_pieces[i]; piece < args.first_pieces[i + 1]; ++piece)
      merge(found, args.piece_sums[2 * piece]), merge(kept, args.piece_sums[2 * piece + 1]);
    args.buffer_sums[2 * i] = found, args.buffer_sums[2 * i + 1] = kept;
    if (has_turned_bad(args.buffer_kinds[i], found, kept)) block.increment(hearing.bad_buffers);
  }
  block.sync();
}

template <class Block>
GRADSAN_SHARED void cast_votes(const JudgeArgs& args, const Hearing& hearing, Block block) {
  LateVotes& late = args.ballot->late;
  for (i64 i = block.thread; i < late.kSlots; i += block.size) late.slots[i] = 0;
  block.sync();
  if (block.thread != 0) return;
  const Shares shares{args.share_weights, args.share_count};
  args.ballot->votes = votes_of(totals_of(args, hearing), args.gradients, shares);
  late.waits = 0;
  for (i64 i = 0; i < args.term_count; ++i) late.add_term(args.term_hashes.values[i], args.term_means[i]);
}

// One thread does this.
GRADSAN_SHARED void reach_verdict(const JudgeArgs& args, Hearing& hearing) {
  Totals totals = totals_of(args, hearing);
  Consensus consensus{};
  if (args.stage == Stage::count)
    consensus = count_votes(totals, args.ballot->votes, &args.ballot->late, args.ranks);
  hearing.was_running = args.record->stop == Stop::none;
  hearing.report = {judge(*args.record, totals), consensus, args.ticket, 0};

  const Verdict& verdict = hearing.report.verdict;
  const float divisor = args.divisor ? divisor_for(verdict, totals.grad_scale) : 0;
  if (args.divisor) *args.divisor = divisor != 0 ? divisor : 1;
  *args.factor = divisor != 0 ? 1 : verdict.factor;
  *args.found_inf = verdict.skipped ? 1 : 0;
  if (args.backs_off && totals.overflow) *args.backs_off = verdict.lowers_scale ? 1 : 0;
  const bool checks = verdict.skipped || verdict.counts.steps % args.check_every == 0;
  args.actions[args.buffer_count] = checks ? Action::merge : Action::leave;
}

// Evidence is a Report, the terms' sums and means, the gradients' ledger, and one of the buffers to name.
template <class Block>
GRADSAN_SHARED void write_evidence(const JudgeArgs& args, const Report& report, Block block) {
  Report* head =
      reinterpret_cast<Report*>(args.evidence + report.evidence % kEvidenceSlots * args.evidence_bytes);
  double* terms = reinterpret_cast<double*>(head + 1);
  Record* gradients = reinterpret_cast<Record*>(terms + 2 * args.term_count);
  Record* named = gradients + 1 + args.gradient_count;

  if (block.thread == 0) *head = report;
  for (i64 i = block.thread; i < args.term_count; i += block.size) {
    terms[2 * i] = args.term_sums[i];
    terms[2 * i + 1] = args.term_means[i];
  }
  for (i64 i = block.thread; i <= args.gradient_count; i += block.size)
    gradients[i] = row_of(args.gradients, i);
  for (i64 i = block.thread; i <= args.buffer_count; i += block.size) {
    Record row{};
    if (i > 0 && is_named(args.actions[i - 1])) static_cast<Sums&>(row) = args.buffer_sums[2 * (i - 1)];
    named[i] = row;
  }
}

// Once every half has been measured.
template <class Block>
GRADSAN_SHARED void judge_deferred(const JudgeArgs& args, Hearing& hearing, Block block) {
  Report& report = hearing.report;
  const Verdict& verdict = report.verdict;

  find_bad_buffers(args, hearing, block);
  if (args.stage == Stage::vote) return cast_votes(args, hearing, block);
  if (block.thread == 0) reach_verdict(args, hearing);
  block.sync();

  for (i64 i = block.thread; i < args.buffer_count; i += block.size) {
    args.actions[i] = judge_buffer(args.buffer_kinds[i], args.buffer_sums[2 * i], args.buffer_sums[2 * i + 1],
                                   verdict, hearing.bad_buffers > 0);
    if (is_news(args.actions[i], verdict)) block.increment(hearing.buffers_in_the_news);
  }
  block.sync();

  if (block.thread == 0) {
    // After a stop nothing is news, so the ring keeps the evidence of the stop.
    if (hearing.was_running && hearing.buffers_in_the_news > 0) report.verdict.is_news = 1;
    if (verdict.is_news) report.evidence = ++*args.evidence_count;
    args.reports[verdict.counts.steps % kReportSlots] = report;
  }
  block.sync();
  if (report.evidence) write_evidence(args, report, block);
}

// How many halves a launch measures, a block for each. The second launch of a step finds that done.
GRADSAN_SHARED i64 halves_to_measure(const JudgeArgs& args) {
  return args.stage == Stage::count ? 0 : 2 * args.first_pieces[args.buffer_count];
}

}  // namespace gradsan
