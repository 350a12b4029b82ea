// What a step does to a model's buffers, and to the guard's copies of them.
#pragma once

#include "guard/verdict.h"

namespace gradsan {

// A running statistic of torch's normalisation layers is written by the forward pass alone, so it can be put
// back whole. Any other buffer may hold the user's own edit, or a cache, and is put back only if it looks
// bad.
enum class BufferKind : u8 { other, statistic };

enum class Action : i64 {
  leave,
  save,
  restore,  // a statistic, after a bad step
  mend,     // restores a buffer that turned non-finite
  revert,   // restores one that gained Inf or grew in a bad step; that may undo an edit, so it is reported
  merge,    // for a large buffer: saves its good values, and mends its NaN
};

constexpr double kBufferGrowth = 1000;

// `found` is a scan of the buffer, and `kept` of its copy. A copy that holds NaN is never put back.
GRADSAN_SHARED bool has_turned_bad(BufferKind kind, const Sums& found, const Sums& kept) {
  const bool gained_inf = found.nonfinite() > kept.nonfinite();
  return kept.nan == 0 && (found.nan > 0 || (kind == BufferKind::statistic && gained_inf));
}

GRADSAN_SHARED bool has_blown_up(const Sums& found, const Sums& kept) {
  const bool gained_inf = found.posinf > kept.posinf || found.neginf > kept.neginf;
  // A table that is built or extended has larger values, and a mask has more Inf.
  if (found.numel != kept.numel) return gained_inf && kept.numel > 0 && kept.nonfinite() == 0;
  return gained_inf || (kept.max_abs > 0 && found.max_abs >= kBufferGrowth * kept.max_abs);
}

// `any_turned_bad` tells a bad batch from a routine overflow, after which the bare run keeps its statistics.
GRADSAN_SHARED Action judge_buffer(BufferKind kind, const Sums& found, const Sums& kept,
                                   const Verdict& verdict, bool any_turned_bad) {
  if (has_turned_bad(kind, found, kept)) return Action::mend;
  if (!verdict.skipped || kept.nan > 0) return Action::save;
  if (kind == BufferKind::statistic)
    return verdict.reason != Reason::overflow || any_turned_bad ? Action::restore : Action::save;
  if (!has_blown_up(found, kept)) return Action::save;
  return verdict.suspects_forward ? Action::revert : Action::leave;  // a later step will tell
}

GRADSAN_SHARED bool is_named(Action action) { return action == Action::mend || action == Action::revert; }

// NaN in buffers is part of an overflow, and as routine as that.
GRADSAN_SHARED bool is_news(Action action, const Verdict& verdict) {
  return action == Action::revert || (action == Action::mend && verdict.reason != Reason::overflow);
}

}  // namespace gradsan
