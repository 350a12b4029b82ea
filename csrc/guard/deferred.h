// A step that is judged where its gradients are, and that leaves a report for the host to read later.
//
// One block of threads runs each function. On the CPU the block is a single thread.
#pragma once

#include "core/record.h"
#include "guard/verdict.h"

namespace gradsan {

// The journal is two rings in memory that the host can read without a word to the device. One has a Report
// for every step. The other has the evidence of the steps that there is something to say about.
constexpr i64 kJournalSteps = 256;
constexpr i64 kJournalEvents = 64;

struct Report {
  Verdict verdict;
  i64 ticket;  // tells the host which call of step() this was, or is a replay of
  i64 event;   // the number of its evidence, from 1; 0 if it has none
};

struct JudgeArgs {
  // The guard's own, from step to step.
  GuardRecord* record;
  BufferRecord* buffer_records;
  i64* event_count;
  Report* reports;
  u8* events;
  i64 event_bytes;

  // For the kernels that follow.
  double* factor;
  float* found_inf;
  Action* actions;

  // This step's findings. A ledger is the total and then each entry; it is null where there are no values.
  i64 ticket;
  const Record* gradients;
  i64 gradient_count;
  const Record* buffers;
  i64 buffer_count;
  const double* terms;
  i64 term_count;
  const Record* weights;  // null unless they were scanned after the previous step
  i64 excused_inf;
  const float* loss_scale;  // these two are GradScaler's, or null
  const float* overflow;
};

// Part of a buffer, and the same part of its copy.
struct Piece {
  u8 *live, *copy;
  i64 bytes, buffer;
};

struct SettleArgs {
  const Piece* pieces;
  const Action* actions;
};

// Python fills these three as arrays of 8-byte words.
static_assert(sizeof(JudgeArgs) == 20 * 8 && sizeof(Piece) == 4 * 8 && sizeof(SettleArgs) == 2 * 8);
static_assert(sizeof(Report) == 16 * 8 && sizeof(BufferRecord) == 8 * 8);
static_assert(sizeof(GuardRecord) == (17 + kNormWindow + kBadStepWindow) * 8);

// What the threads of the judging block share.
struct Hearing {
  Report report;
  bool was_running;
  u32 mended_buffers;
};

GRADSAN_SHARED Record row_of(const Record* ledger, i64 row) { return ledger ? ledger[row] : Record{}; }

GRADSAN_SHARED Totals totals_of(const JudgeArgs& args) {
  const Record total = row_of(args.gradients, 0);
  Totals totals{total.norm(), total.max_abs, total.nonfinite(), 1, false, false, false};
  if (args.loss_scale) totals.loss_scale = *args.loss_scale;
  if (args.overflow) totals.overflow = *args.overflow != 0;
  for (i64 i = 0; i < args.term_count; ++i) totals.bad_terms |= !(fabs(args.terms[i]) < infinity());
  if (args.weights)
    totals.broken_weights = args.weights->nan > 0 || args.weights->nonfinite() > double(args.excused_inf);
  return totals;
}

// An event is a Report, the loss terms, the gradients' ledger, and a ledger of the buffers that were mended.
template <class Block>
GRADSAN_SHARED void write_event(const JudgeArgs& args, const Report& report, Block block) {
  Report* head = reinterpret_cast<Report*>(args.events + report.event % kJournalEvents * args.event_bytes);
  double* terms = reinterpret_cast<double*>(head + 1);
  Record* gradients = reinterpret_cast<Record*>(terms + args.term_count);
  Record* mended = gradients + 1 + args.gradient_count;

  if (block.thread == 0) *head = report;
  for (i64 i = block.thread; i < args.term_count; i += block.size) terms[i] = args.terms[i];
  for (i64 i = block.thread; i <= args.gradient_count; i += block.size)
    gradients[i] = row_of(args.gradients, i);
  for (i64 i = block.thread; i <= args.buffer_count; i += block.size)
    mended[i] = row_of(i > 0 && args.actions[i - 1] == Action::mend ? args.buffers : nullptr, i);
}

template <class Block>
GRADSAN_SHARED void judge_deferred(const JudgeArgs& args, Hearing& hearing, Block block) {
  Report& report = hearing.report;
  const Verdict& verdict = report.verdict;
  if (block.thread == 0) {
    hearing.was_running = args.record->stop == Stop::none;
    hearing.mended_buffers = 0;
    report = {judge(*args.record, totals_of(args)), args.ticket, 0};
    *args.factor = verdict.factor;
    *args.found_inf = verdict.skipped ? 1 : 0;
  }
  block.sync();

  for (i64 i = block.thread; i < args.buffer_count; i += block.size) {
    const Record found = row_of(args.buffers, 1 + i);
    const BufferFigures figures{found.nan, found.posinf, found.neginf, found.numel, found.norm()};
    args.actions[i] = judge_buffer(args.buffer_records[i], figures, verdict.skipped);
    if (args.actions[i] == Action::mend) block.increment(hearing.mended_buffers);
  }
  block.sync();

  if (block.thread == 0) {
    const bool unclean = verdict.skipped || verdict.repaired || hearing.mended_buffers > 0;
    const bool routine = verdict.reason == Reason::overflow && verdict.stop == Stop::none;
    // After a stop there is no more to say, so the ring keeps the evidence of the stop.
    if (hearing.was_running && unclean && !routine) report.event = ++*args.event_count;
    args.reports[verdict.counts.steps % kJournalSteps] = report;
  }
  block.sync();
  if (report.event) write_event(args, report, block);
}

template <class Word, class Block>
GRADSAN_SHARED void copy_words(u8* to, const u8* from, i64 bytes, Block block) {
  for (i64 i = block.thread; i < bytes / i64(sizeof(Word)); i += block.size)
    reinterpret_cast<Word*>(to)[i] = reinterpret_cast<const Word*>(from)[i];
}

template <class Block>
GRADSAN_SHARED void settle_piece(const SettleArgs& args, i64 number, Block block) {
  struct alignas(16) Wide {
    u64 low, high;
  };
  const Piece piece = args.pieces[number];
  const Action action = args.actions[piece.buffer];
  if (action == Action::leave) return;
  u8* to = action == Action::save ? piece.copy : piece.live;
  const u8* from = action == Action::save ? piece.live : piece.copy;

  const bool aligned = (reinterpret_cast<u64>(to) | reinterpret_cast<u64>(from)) % sizeof(Wide) == 0;
  const i64 wide = aligned ? piece.bytes - piece.bytes % i64(sizeof(Wide)) : 0;
  copy_words<Wide>(to, from, wide, block);
  copy_words<u8>(to + wide, from + wide, piece.bytes - wide, block);
}

}  // namespace gradsan
