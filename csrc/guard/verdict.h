// The guard's verdict: from one step's totals and a fixed-size record to "skip, stop, or scale by this much".
#pragma once

#include "core/record.h"
#include "guard/limits.h"

namespace gradsan {

// What host and device exchange has only 8-byte fields, which no two compilers lay out differently.
enum class Policy : i64 { skip, zero, raise };
enum class Reason : i64 { none, loss, gradient, spike, overflow, caller };
enum class Stop : i64 { none, first_fault, patience, majority, overflows, buffer, damage };
// The worst that holds of any watched loss term. A term is bad when none of its values is finite.
enum class Terms : i64 { unwatched, finite, partly_finite, bad };

// A loss scale that overflows have halved to this cannot be taken out again, and so never recovers.
constexpr double kCollapsedScale = 0x1p-127;
constexpr i64 kMaxOverflows = 50;
constexpr i64 kBadStepWindow = 512;

struct Counts {
  i64 steps, skipped, clipped, repaired, overflows;
  i64 dropped, rollbacks;  // backward passes, and returns to an earlier state

  GRADSAN_SHARED i64 updates() const { return steps - skipped - overflows; }
};

// All that the guard carries from one step to the next.
struct GuardRecord {
  Policy policy;
  double max_norm, skip_norm;
  i64 patience;         // 0: never stop
  i64 stops_are_final;  // for a host that hears late, and meanwhile queues more steps

  Counts counts;
  i64 bad_streak, overflow_streak;
  i64 mend_streak;            // updates in a row whose forward pass made a buffer non-finite
  i64 has_harmless_nan_loss;  // a term was once partly finite, and the gradient finite
  PastNorms norms;
  Latest<i64, kBadStepWindow> bad_steps;
  Stop stop;
};

// The backward passes of a step that accumulate() has taken back.
struct Dropped {
  i64 passes;
  i64 overflows;                   // those that a GradScaler's scale can explain
  double spike_share, spike_norm;  // of all passes, and the norm of the latest such pass
  Reason costs_step;               // as when no pass is left
};

// What one step found, on all ranks together.
struct Totals {
  double norm, nonfinite;  // the norm of the finite values, still multiplied by `grad_scale`
  double grad_scale;       // 1 without a GradScaler, or after unscale_
  i64 square_overflows;    // of some value, in the format in which optimizers keep its second moment
  double loss_scale;       // GradScaler's, or 0
  i64 overflow;            // as GradScaler found
  Terms terms;
  double loss;      // the mean of the first term's finite values, or NaN
  i64 bad_buffers;  // one has turned non-finite
  i64 damage;       // weights or settings are broken
  i64 given_up;     // the caller's own code failed in this step
  Dropped dropped;
};

GRADSAN_SHARED Totals totals_of(const Sums& gradients, bool has_float64, double grad_scale) {
  Totals totals{};
  totals.norm = gradients.norm();
  totals.nonfinite = gradients.nonfinite();
  totals.grad_scale = grad_scale;
  totals.square_overflows = gradients.max_abs / grad_scale >= (has_float64 ? 0x1p512 : 0x1p64);
  totals.loss = not_a_number();
  return totals;
}

// `sum` is that of all the term's values, and `mean` that of its finite ones.
GRADSAN_SHARED void add_term(Totals& totals, double sum, double mean) {
  if (totals.terms == Terms::unwatched) totals.loss = fabs(mean) < infinity() ? mean : not_a_number();
  const Terms found = fabs(sum) < infinity()    ? Terms::finite
                      : fabs(mean) < infinity() ? Terms::partly_finite
                                                : Terms::bad;
  totals.terms = larger(totals.terms, found);
}

struct Verdict {
  Counts counts;  // this step included
  Reason reason;
  Stop stop;
  i64 skipped, clipped, repaired, dropped;
  double norm, loss, loss_scale;
  double max_norm, skip_norm;  // the limits in force, or kNoLimit
  double factor;               // for the gradients; 0 clears them
  double rise;                 // if a lasting rise was accepted, by how much it raised `skip_norm`
  i64 is_recurring;            // a spike that is clipped, since such spikes keep coming
  i64 keeps_scale;             // a batch is to blame for the overflow, so GradScaler must not back off
  i64 lowers_scale;            // it must, though it may have seen no overflow itself
  i64 suspects_forward;        // what the forward pass wrote to buffers may be bad
  i64 is_news;                 // there is something to tell the user
};

namespace verdict_detail {

GRADSAN_SHARED Reason nonfinite_reason(const GuardRecord& record, const Totals& totals) {
  if (totals.given_up) return Reason::caller;
  if (totals.dropped.costs_step != Reason::none) return totals.dropped.costs_step;
  if (totals.terms == Terms::bad) return Reason::loss;
  if (totals.terms == Terms::partly_finite && (totals.nonfinite > 0 || totals.overflow)) {
    // Where masked samples give such a loss at most steps, the scale must still be able to come down.
    const bool may_be_usual = record.has_harmless_nan_loss || record.norms.count == 0;
    if (!(record.overflow_streak > 1 && may_be_usual)) return Reason::loss;
  }
  if (totals.overflow || !(totals.grad_scale > kCollapsedScale)) return Reason::overflow;
  const bool repairable = record.policy == Policy::zero && totals.norm > 0;
  return totals.nonfinite > 0 && !repairable ? Reason::gradient : Reason::none;
}

// Halving the scale for each corrupt batch would in time round every gradient to zero.
GRADSAN_SHARED bool blames_batch(const GuardRecord& record, const Totals& totals, Reason reason) {
  if (reason != Reason::overflow) return true;
  if (totals.loss_scale == 0) return false;
  // Under a scaled norm of 1, float16 has room for values 65,000 times the usual. Chance seldom puts five
  // bad batches in a row.
  const PastNorms& norms = record.norms;
  const bool has_room = norms.latest.size > 0 && norms.latest.values[0] * totals.loss_scale <= 1;
  return (totals.loss_scale <= 1 && record.overflow_streak <= 1) || (has_room && record.overflow_streak < 5);
}

// Sets the limits in force, and says whether the step is beyond them.
GRADSAN_SHARED bool is_spike(GuardRecord& record, const Totals& totals, Verdict& verdict) {
  PastNorms& norms = record.norms;
  const bool auto_clip = record.max_norm == kAutoLimit && norms.latest.size > 0;
  const bool auto_skip = record.skip_norm == kAutoLimit && norms.is_learned();
  const Level level = auto_clip || auto_skip ? norms.level() : Level{};
  verdict.max_norm = auto_clip ? level.median * level.clip_margin() : larger(record.max_norm, kNoLimit);
  verdict.skip_norm = auto_skip ? level.median * level.skip_margin() : larger(record.skip_norm, kNoLimit);

  const bool clips = is_number(record.max_norm) || (auto_clip && norms.is_learned());
  const bool unbounded = !clips && !is_number(record.skip_norm);
  if (unbounded && !auto_skip) verdict.skip_norm = norms.spike_limit();

  if (verdict.reason != Reason::none) return false;
  if (unbounded && totals.square_overflows) return true;
  if (clips && verdict.norm == infinity()) return true;  // no factor can clip it
  if (!is_number(verdict.skip_norm) || verdict.norm <= verdict.skip_norm) return false;
  if (is_number(record.skip_norm)) return true;

  // Skipped steps teach nothing, so a lasting rise would be skipped for ever. Once it has outlasted a burst,
  // or patience is about to run out, and two spikes agree on where it is, it becomes the new level.
  const bool last_chance = norms.recent_spikes >= 1 && record.bad_streak + 1 == record.patience;
  const double new_level = smaller(norms.last_spike, verdict.norm);
  const double new_limit = new_level * (auto_skip ? level.skip_margin() : kSpikeMargin);
  if ((norms.recent_spikes >= kLastingRise || last_chance) && verdict.norm <= new_limit) {
    if (auto_clip || auto_skip) norms.move_level(level.median, new_level);
    if (auto_clip) verdict.max_norm = new_level * level.clip_margin();
    verdict.rise = new_limit / verdict.skip_norm;
    verdict.skip_norm = new_limit;
    norms.recent_spikes = norms.recurring_spikes = 0;
    return false;
  }
  // To skip a spike that keeps coming might starve a second task, and to accept it might let corrupt batches
  // in. Clipped to the size of other steps, the first still learns and the second does no harm.
  verdict.is_recurring =
      !auto_skip && norms.recurring_spikes >= kRecurringSpikes && verdict.norm < infinity();
  if (verdict.is_recurring && !auto_clip) verdict.max_norm = norms.peak();
  norms.add_spike(verdict.norm, 1);
  return !verdict.is_recurring;
}

GRADSAN_SHARED void accept(GuardRecord& record, const Totals& totals, Verdict& verdict) {
  record.bad_streak = 0;
  record.has_harmless_nan_loss |= totals.terms == Terms::partly_finite;
  verdict.repaired = static_cast<i64>(totals.nonfinite);
  record.counts.repaired += verdict.repaired > 0;
  if (verdict.norm == 0 || verdict.norm == infinity()) return;
  if (!verdict.is_recurring) record.norms.add(verdict.norm);

  // A given limit clips as torch does. A learned one may lie below torch's epsilon, and does without.
  const double clip =
      clip_factor(verdict.max_norm, 1, verdict.norm, is_number(record.max_norm) ? kClipEpsilon : 0);
  if (is_number(verdict.max_norm) && clip < 1) {
    verdict.factor *= clip;
    verdict.clipped = 1;
    ++record.counts.clipped;
  }
}

// Whether over half of the last 10 * patience steps were bad. Where the window cannot hold that many, it
// holds every few, and the answer comes a few bad steps late.
GRADSAN_SHARED bool mostly_bad(GuardRecord& record) {
  const i64 half = 5 * record.patience;
  const i64 stride = half / kBadStepWindow + 1;
  if (record.counts.skipped % stride != 0) return false;
  const i64 back = (half + stride - 1) / stride - 1;
  const bool mostly =
      back < record.bad_steps.size && record.counts.steps - record.bad_steps.values[back] < 2 * half;
  record.bad_steps.push(record.counts.steps);
  return mostly;
}

GRADSAN_SHARED Stop reject(GuardRecord& record) {
  ++record.counts.skipped;
  ++record.bad_streak;
  const bool majority = record.patience > 0 && mostly_bad(record);
  if (record.policy == Policy::raise) return Stop::first_fault;
  if (record.patience > 0 && record.bad_streak >= record.patience) return Stop::patience;
  return majority ? Stop::majority : Stop::none;
}

// A buffer that is put back at every update no longer follows the weights.
GRADSAN_SHARED bool never_recovers(GuardRecord& record, const Totals& totals) {
  record.mend_streak = totals.bad_buffers ? record.mend_streak + 1 : 0;
  return record.patience > 0 && record.mend_streak >= 10 * record.patience;
}

}  // namespace verdict_detail

GRADSAN_SHARED Verdict judge(GuardRecord& record, const Totals& totals) {
  using namespace verdict_detail;
  ++record.counts.steps;
  record.overflow_streak =
      totals.overflow || !(totals.grad_scale > kCollapsedScale) ? record.overflow_streak + 1 : 0;
  if (!record.stops_are_final) record.stop = Stop::none;

  Verdict verdict{};
  // Rounded as GradScaler does.
  verdict.factor = totals.grad_scale > kCollapsedScale ? static_cast<float>(1 / totals.grad_scale) : 1;
  verdict.norm = totals.norm * verdict.factor;
  verdict.loss = totals.loss;
  verdict.loss_scale = totals.loss_scale;
  verdict.reason = nonfinite_reason(record, totals);
  if (is_spike(record, totals, verdict)) verdict.reason = Reason::spike;
  verdict.keeps_scale = totals.overflow && blames_batch(record, totals, verdict.reason);
  verdict.lowers_scale =
      totals.overflow ? !verdict.keeps_scale
                      : totals.dropped.overflows > 0 && !blames_batch(record, totals, Reason::overflow);

  const bool was_running = record.stop == Stop::none;
  if (was_running && totals.damage) record.stop = Stop::damage;
  if (record.stop == Stop::none && verdict.reason == Reason::none && never_recovers(record, totals))
    record.stop = Stop::buffer;

  if (record.stop != Stop::none) {
    ++record.counts.skipped;
  } else if (verdict.reason == Reason::overflow) {
    ++record.counts.overflows;
    if (record.overflow_streak >= kMaxOverflows) record.stop = Stop::overflows;
  } else if (verdict.reason != Reason::none) {
    record.stop = reject(record);
  } else {
    accept(record, totals, verdict);
  }

  // A pass that was a spike counts towards a lasting rise by its share, so that one can be accepted too.
  if (totals.dropped.spike_share > 0)
    record.norms.add_spike(totals.dropped.spike_norm, totals.dropped.spike_share);
  record.counts.dropped += verdict.dropped = totals.dropped.passes;

  verdict.counts = record.counts;
  verdict.stop = record.stop;
  verdict.skipped = verdict.reason != Reason::none || record.stop != Stop::none;
  if (verdict.skipped) verdict.factor = 0;

  const bool routine =
      verdict.reason == Reason::overflow && !verdict.keeps_scale && verdict.stop == Stop::none;
  // A finite loss clears the forward pass. So does a scale that is still coming down to its first good step.
  const bool cleared = routine && (totals.terms != Terms::unwatched || record.counts.updates() == 0);
  verdict.suspects_forward = verdict.skipped && (!cleared || totals.bad_buffers);
  const bool unclean = verdict.skipped || verdict.repaired || verdict.rise > 0 || verdict.is_recurring ||
                       totals.bad_buffers || totals.terms == Terms::partly_finite ||
                       verdict.dropped > (verdict.lowers_scale ? totals.dropped.overflows : 0);
  verdict.is_news = was_running && unclean && !routine;  // after a final stop there is no more to say
  return verdict;
}

}  // namespace gradsan
