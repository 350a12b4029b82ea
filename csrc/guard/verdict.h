// The guard's verdict: from one step's totals and a fixed-size record to "skip, or scale by this much".
//
// Host and device compile this same source. It uses no log or exp, whose last bits differ between the two,
// so both reach the same limits and the same weights.
#pragma once

#include "core/shared.h"

namespace gradsan {

// What host and device exchange has only 8-byte fields, which no two compilers lay out differently.
enum class Policy : i64 { skip, zero, raise };
enum class Reason : i64 { none, loss, gradient, spike, overflow };
enum class Stop : i64 { none, first_fault, patience, majority, overflows, weights };

// A limit on the norm is a positive number or one of these.
constexpr double kNoLimit = 0;
constexpr double kAutoLimit = -1;

constexpr double kSquareOverflows = 0x1p64;  // in float32, where optimizers keep their second moments
constexpr double kExplosion = 1e4;           // times the highest norm accepted so far
// A loss scale that overflows have halved to this cannot be taken out again, and so never recovers.
constexpr double kCollapsedScale = 0x1p-127;
constexpr i64 kMaxOverflows = 50;
constexpr i64 kLongestBurst = 6;  // more spikes in a row than this are a new level
constexpr i64 kNormWindow = 32;
constexpr i64 kBadStepWindow = 512;

// The latest values of a series, newest first.
template <typename T, i64 Capacity>
struct Latest {
  i64 size;
  T values[Capacity];

  GRADSAN_SHARED void push(T value) {
    if (size < Capacity) ++size;
    for (i64 i = size - 1; i > 0; --i) values[i] = values[i - 1];
    values[0] = value;
  }
};

// The usual norm and how widely it varies. Quartiles ignore outliers, and their ratio ignores scale.
struct Level {
  double median;
  double spread;  // upper quartile over lower quartile

  // For a log-normal norm, the spread's square is 2.7 deviations.
  GRADSAN_SHARED double clip_margin() const { return smaller(larger(spread * spread, 1.5), 8.0); }
  // Near the geometric mean of a usual step and a 100x spike. In benchmarks/auto_limits.py a cap of 25 misses
  // 3% of the spikes of the noisiest models, and one of 10 skips 0.6% of their healthy steps late in a run.
  GRADSAN_SHARED double skip_margin() const { return smaller(8 * spread, 12.0); }
};

GRADSAN_SHARED Level level_of(const double (&norms)[kNormWindow]) {
  // Ranking by counting needs no scratch array, which a GPU thread would keep in slow memory.
  double lower = 0, median = 0, upper = 0;
  for (i64 i = 0; i < kNormWindow; ++i) {
    i64 rank = 0;
    for (i64 j = 0; j < kNormWindow; ++j) rank += norms[j] < norms[i] || (norms[j] == norms[i] && j < i);
    if (rank == kNormWindow / 4) lower = norms[i];
    if (rank == kNormWindow / 2) median = norms[i];
    if (rank == kNormWindow * 3 / 4) upper = norms[i];
  }
  return {median, upper / lower};
}

struct Counts {
  i64 steps, skipped, clipped, repaired, overflows;
};

// All that the guard carries from one step to the next.
struct GuardRecord {
  Policy policy;
  double max_norm, skip_norm;
  i64 patience;  // 0: never stop

  Counts counts;
  i64 bad_streak, overflow_streak, spike_streak;
  double highest_norm, last_spike;
  Latest<double, kNormWindow> norms;  // of accepted steps, zeros left out
  Latest<i64, kBadStepWindow> bad_steps;
  Stop stop;  // while set, every step is skipped
};

// What one step found. `norm` and `max_abs` are those of the finite values, still under the loss scale.
struct Totals {
  double norm, max_abs, nonfinite;
  double loss_scale;
  bool overflow, bad_terms, broken_weights;
};

struct Verdict {
  Counts counts;  // this step included
  Reason reason;
  Stop stop;
  i64 skipped, clipped, repaired;
  double norm;
  double max_norm, skip_norm;  // the limits in force, or kNoLimit
  double factor;               // for the gradients; 0 clears them
};

namespace verdict_detail {

GRADSAN_SHARED bool is_number(double limit) { return limit > 0; }

// Sets the limits in force, and says whether the step is beyond them.
GRADSAN_SHARED bool is_spike(GuardRecord& record, double max_abs, Verdict& verdict) {
  const bool learned = record.norms.size == kNormWindow;
  const bool auto_clip = learned && record.max_norm == kAutoLimit;
  const bool auto_skip = learned && record.skip_norm == kAutoLimit;
  const Level level = auto_clip || auto_skip ? level_of(record.norms.values) : Level{};
  verdict.max_norm = auto_clip ? level.median * level.clip_margin() : larger(record.max_norm, kNoLimit);
  verdict.skip_norm = auto_skip ? level.median * level.skip_margin() : larger(record.skip_norm, kNoLimit);

  const bool clips = is_number(verdict.max_norm);
  const bool unbounded = !clips && !is_number(record.skip_norm);
  if (unbounded && !auto_skip && record.highest_norm > 0)
    verdict.skip_norm = kExplosion * larger(record.highest_norm, 1.0);

  if (verdict.reason != Reason::none) return false;
  if (unbounded && max_abs >= kSquareOverflows) return true;
  if (clips && verdict.norm == infinity()) return true;  // no factor can clip it
  if (!is_number(verdict.skip_norm) || verdict.norm <= verdict.skip_norm) return false;
  if (!auto_skip) return true;

  // Skipped steps teach nothing, so a lasting rise would be skipped for ever. Once it has outlasted a burst,
  // or patience is about to run out, and two spikes agree on where it is, the window moves up to it.
  const bool last_chance = record.spike_streak > 0 && record.bad_streak + 1 == record.patience;
  const double new_median = smaller(record.last_spike, verdict.norm);
  const double new_limit = new_median * level.skip_margin();
  if ((record.spike_streak >= kLongestBurst || last_chance) && verdict.norm <= new_limit) {
    for (double& norm : record.norms.values) norm = norm / level.median * new_median;
    verdict.skip_norm = new_limit;
    if (auto_clip) verdict.max_norm = new_median * level.clip_margin();
    return false;
  }
  ++record.spike_streak;
  record.last_spike = verdict.norm;
  return true;
}

GRADSAN_SHARED void accept(GuardRecord& record, const Totals& totals, Verdict& verdict) {
  record.bad_streak = 0;
  verdict.repaired = static_cast<i64>(totals.nonfinite);
  record.counts.repaired += verdict.repaired > 0;
  if (verdict.norm == 0 || verdict.norm == infinity()) return;

  record.spike_streak = 0;
  record.highest_norm = larger(record.highest_norm, verdict.norm);
  record.norms.push(verdict.norm);

  // A given limit clips as torch does. A learned one may lie below torch's epsilon, and does without.
  const double clip = verdict.max_norm / (verdict.norm + (is_number(record.max_norm) ? 1e-6 : 0));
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

}  // namespace verdict_detail

GRADSAN_SHARED Verdict judge(GuardRecord& record, const Totals& totals) {
  using namespace verdict_detail;
  ++record.counts.steps;

  Verdict verdict{};
  const bool collapsed = !(totals.loss_scale > kCollapsedScale);
  verdict.factor = collapsed ? 1 : static_cast<float>(1 / totals.loss_scale);  // rounded as GradScaler does
  verdict.norm = totals.norm * verdict.factor;

  const bool repairable = record.policy == Policy::zero && totals.max_abs > 0;
  if (totals.nonfinite > 0 && !repairable) verdict.reason = Reason::gradient;
  if (totals.overflow || collapsed) verdict.reason = Reason::overflow;
  if (totals.bad_terms) verdict.reason = Reason::loss;
  if (is_spike(record, totals.max_abs * verdict.factor, verdict)) verdict.reason = Reason::spike;

  record.overflow_streak = verdict.reason == Reason::overflow ? record.overflow_streak + 1 : 0;
  if (record.stop != Stop::none || totals.broken_weights) {
    ++record.counts.skipped;
    if (record.stop == Stop::none) record.stop = Stop::weights;
  } else if (verdict.reason == Reason::overflow) {
    ++record.counts.overflows;
    if (record.overflow_streak >= kMaxOverflows) record.stop = Stop::overflows;
  } else if (verdict.reason != Reason::none) {
    record.stop = reject(record);
  } else {
    accept(record, totals, verdict);
  }

  verdict.stop = record.stop;
  verdict.skipped = verdict.reason != Reason::none || record.stop != Stop::none;
  if (verdict.skipped) verdict.factor = 0;
  verdict.counts = record.counts;
  return verdict;
}

// What becomes of a buffer and of the guard's copy of it. `mend` restores one that turned non-finite.
enum class Action : i64 { leave, save, restore, mend };

struct BufferFigures {
  double nan, posinf, neginf, numel, norm;
};

struct BufferRecord {
  BufferFigures kept;  // of the copy
  i64 changes;         // 0 for a large buffer that was never seen to change, and so is not copied
  double excused_posinf, excused_neginf;  // held when wrapped or loaded, which a reset may bring back
};

GRADSAN_SHARED Action judge_buffer(BufferRecord& record, const BufferFigures& found, bool skipped) {
  const BufferFigures& kept = record.kept;
  const bool resized = found.numel != kept.numel;
  if (resized || found.norm != kept.norm || found.nan != kept.nan || found.posinf != kept.posinf ||
      found.neginf != kept.neginf)
    record.changes = 1;
  if (!record.changes) return Action::leave;

  if (kept.nan == 0) {  // a copy that holds NaN is never put back
    // A mask that is built or grows gains Inf, and that is no fault.
    const bool new_posinf = found.posinf > larger(kept.posinf, record.excused_posinf) &&
                            !(resized && (kept.posinf > 0 || kept.numel == 0));
    const bool new_neginf = found.neginf > larger(kept.neginf, record.excused_neginf) &&
                            !(resized && (kept.neginf > 0 || kept.numel == 0));
    if (found.nan > 0 || new_posinf || new_neginf) return Action::mend;
    if (skipped) return Action::restore;
  }
  record.kept = found;
  return Action::save;
}

}  // namespace gradsan
