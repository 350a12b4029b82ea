// A step that is judged where its gradients are, and that leaves a report for the host to read later.
//
// One block of threads runs each function. On the CPU the block is a single thread.
#pragma once

#include "guard/buffers.h"

namespace gradsan {

// Two rings lie in memory that the host can read without a word to the device. One has a Report for every
// step. The other has the evidence of the steps that there is something to say about.
constexpr i64 kReportSlots = 256;
constexpr i64 kEvidenceSlots = 64;

struct Report {
  Verdict verdict;
  i64 ticket;    // tells the host which call of step() this was, or is a replay of
  i64 evidence;  // the number of its evidence, from 1; 0 if it has none
};

struct JudgeArgs {
  // The guard's own, from step to step.
  GuardRecord* record;
  i64* evidence_count;
  Report* reports;
  u8* evidence;
  i64 evidence_bytes;
  const BufferKind* buffer_kinds;
  i64 buffer_count;
  i64 check_every;  // steps between two copies of the large buffers

  // For the kernels that follow.
  double* factor;
  float* found_inf;
  Action* actions;  // one for each buffer, and one more for all the large ones

  // This step's findings. A ledger is the total and then each entry; it is null where there are no values.
  i64 ticket;
  const Record* gradients;
  i64 gradient_count, has_float64;
  const Record* buffers;  // each buffer, and then each copy
  const double *term_sums, *term_means;
  i64 term_count;

  // GradScaler's, or null. It reads `backs_off` when it updates its scale.
  const float *grad_scale, *loss_scale, *overflow;
  float* backs_off;
};

// Part of a buffer, and the same part of its copy.
struct Piece {
  u8 *live, *copy;
  i64 bytes, action;  // the latter is an index
  // For a merge, which must tell NaN: the size of a value, and the bits of its Inf.
  i64 value_bytes;
  u64 infinity_bits;
};

struct SettleArgs {
  const Piece* pieces;
  const Action* actions;
};

// What the threads of the judging block share.
struct Hearing {
  Report report;
  bool was_running;
  u32 bad_buffers, buffers_in_the_news;
};

GRADSAN_SHARED Record row_of(const Record* ledger, i64 row) { return ledger ? ledger[row] : Record{}; }

GRADSAN_SHARED Totals totals_of(const JudgeArgs& args) {
  Totals totals =
      totals_of(row_of(args.gradients, 0), args.has_float64, args.grad_scale ? *args.grad_scale : 1);
  if (args.loss_scale) totals.loss_scale = *args.loss_scale;
  if (args.overflow) totals.overflow = *args.overflow != 0;
  for (i64 i = 0; i < args.term_count; ++i) add_term(totals, args.term_sums[i], args.term_means[i]);
  return totals;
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
  for (i64 i = block.thread; i <= args.buffer_count; i += block.size)
    named[i] = row_of(i > 0 && is_named(args.actions[i - 1]) ? args.buffers : nullptr, i);
}

template <class Block>
GRADSAN_SHARED void judge_deferred(const JudgeArgs& args, Hearing& hearing, Block block) {
  Report& report = hearing.report;
  const Verdict& verdict = report.verdict;
  const i64 found = 1, kept = 1 + args.buffer_count;  // where each half of the buffers' ledger starts

  if (block.thread == 0) hearing.bad_buffers = hearing.buffers_in_the_news = 0;
  block.sync();
  for (i64 i = block.thread; i < args.buffer_count; i += block.size) {
    if (has_turned_bad(args.buffer_kinds[i], row_of(args.buffers, found + i), row_of(args.buffers, kept + i)))
      block.increment(hearing.bad_buffers);
  }
  block.sync();

  if (block.thread == 0) {
    Totals totals = totals_of(args);
    totals.bad_buffers = hearing.bad_buffers > 0;
    hearing.was_running = args.record->stop == Stop::none;
    report = {judge(*args.record, totals), args.ticket, 0};
    *args.factor = verdict.factor;
    *args.found_inf = verdict.skipped ? 1 : 0;
    if (args.backs_off && verdict.keeps_scale) *args.backs_off = 0;
    const bool checks = verdict.skipped || verdict.counts.steps % args.check_every == 0;
    args.actions[args.buffer_count] = checks ? Action::merge : Action::leave;
  }
  block.sync();

  for (i64 i = block.thread; i < args.buffer_count; i += block.size) {
    args.actions[i] = judge_buffer(args.buffer_kinds[i], row_of(args.buffers, found + i),
                                   row_of(args.buffers, kept + i), verdict, hearing.bad_buffers > 0);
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

template <class Word, class Block>
GRADSAN_SHARED void copy_words(u8* to, const u8* from, i64 bytes, Block block) {
  for (i64 i = block.thread; i < bytes / i64(sizeof(Word)); i += block.size)
    reinterpret_cast<Word*>(to)[i] = reinterpret_cast<const Word*>(from)[i];
}

template <class Bits, class Block>
GRADSAN_SHARED void merge_values(const Piece& piece, Block block) {
  Bits *live = reinterpret_cast<Bits*>(piece.live), *copy = reinterpret_cast<Bits*>(piece.copy);
  for (i64 i = block.thread; i < piece.bytes / i64(sizeof(Bits)); i += block.size) {
    const Bits magnitude = Bits(live[i] << 1) >> 1;
    if (magnitude > piece.infinity_bits) {
      live[i] = copy[i];
    } else {
      copy[i] = live[i];
    }
  }
}

template <class Block>
GRADSAN_SHARED void settle_piece(const SettleArgs& args, i64 number, Block block) {
  struct alignas(16) Wide {
    u64 low, high;
  };
  const Piece piece = args.pieces[number];
  const Action action = args.actions[piece.action];
  if (action == Action::leave) return;
  if (action == Action::merge) {
    if (piece.value_bytes == 2) merge_values<u16>(piece, block);
    if (piece.value_bytes == 4) merge_values<u32>(piece, block);
    if (piece.value_bytes == 8) merge_values<u64>(piece, block);
    return;
  }
  u8* to = action == Action::save ? piece.copy : piece.live;
  const u8* from = action == Action::save ? piece.live : piece.copy;

  const bool aligned = (reinterpret_cast<u64>(to) | reinterpret_cast<u64>(from)) % sizeof(Wide) == 0;
  const i64 wide = aligned ? piece.bytes - piece.bytes % i64(sizeof(Wide)) : 0;
  copy_words<Wide>(to, from, wide, block);
  copy_words<u8>(to + wide, from + wide, piece.bytes - wide, block);
}

}  // namespace gradsan
