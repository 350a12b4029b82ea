// What the guard learns from past gradient norms: when a step is a spike, and where "auto" clips.
//
// Host and device compile this same source. It uses no log or exp, whose last bits differ between the two,
// so both reach the same limits and the same weights.
#pragma once

#include "core/shared.h"

namespace gradsan {

// A limit on the norm is a positive number or one of these.
constexpr double kNoLimit = 0;
constexpr double kAutoLimit = -1;
GRADSAN_SHARED bool is_number(double limit) { return limit > 0; }

constexpr i64 kNormWindow = 32;                  // steps that an "auto" limit is learned from
constexpr i64 kPeakSteps = 25, kPeakWindow = 9;  // the default rule looks back at least 8 * 25 steps
// In the healthy runs of benchmarks/studies/auto_limits.py no norm reaches a quarter of the limit this gives.
constexpr double kSpikeMargin = 30;
constexpr double kWidestClipMargin = 8;
// Each spike adds 1 to a count, and each accepted step fades it. So 6 is reached by a burst of six, or by
// spikes at one step in five. Either is the run's new level, and no accident.
constexpr double kLastingRise = 6, kSpikeFading = 23.0 / 24;
// A second count fades slowly, and is reached by spikes at one step in thirty. Those may be a task of their
// own.
constexpr double kRecurringSpikes = 12, kRecurrenceFading = 0.9975;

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
  GRADSAN_SHARED double clip_margin() const {
    return smaller(larger(spread * spread, 1.5), kWidestClipMargin);
  }
  // Near the geometric mean of a usual step and a 100x spike. In benchmarks/studies/auto_limits.py a cap of
  // 25 misses 3% of the spikes of the noisiest models, and one of 10 skips 0.6% of their healthy steps late
  // in a run.
  GRADSAN_SHARED double skip_margin() const { return smaller(8 * spread, 12.0); }
};

// Of accepted steps. Zeros are left out, so a loss whose gradient is seldom non-zero keeps its limits.
struct PastNorms {
  i64 count;
  Latest<double, kNormWindow> latest;
  Latest<double, kPeakWindow> peaks;  // the highest of each kPeakSteps
  Latest<double, 3> highest;          // of the whole run, in falling order
  double recent_spikes, recurring_spikes, last_spike;

  GRADSAN_SHARED bool is_learned() const { return latest.size == kNormWindow; }

  GRADSAN_SHARED void add(double norm) {
    latest.push(norm);
    if (count++ % kPeakSteps == 0 || peaks.size == 0) peaks.push(norm);
    peaks.values[0] = larger(peaks.values[0], norm);
    for (i64 i = 0; i < highest.size; ++i) {
      const double displaced = smaller(highest.values[i], norm);
      highest.values[i] = larger(highest.values[i], norm);
      norm = displaced;
    }
    if (highest.size < 3) highest.values[highest.size++] = norm;
    recent_spikes = recent_spikes > 0.01 ? recent_spikes * kSpikeFading : 0;
    recurring_spikes = recurring_spikes > 0.01 ? recurring_spikes * kRecurrenceFading : 0;
  }

  // A micro-batch counts by its share of the step.
  GRADSAN_SHARED void add_spike(double norm, double share) {
    recent_spikes += share;
    recurring_spikes += share;
    last_spike = norm;
  }

  GRADSAN_SHARED double peak() const {
    double found = 0;
    for (i64 i = 0; i < peaks.size; ++i) found = larger(found, peaks.values[i]);
    return found;
  }

  // A few norms tell little of the spread, which is then taken to be the widest.
  GRADSAN_SHARED Level level() const {
    // Ranking by counting needs no scratch array, which a GPU thread would keep in slow memory.
    const double* norms = latest.values;
    double lower = 0, median = 0, upper = 0;
    for (i64 i = 0; i < latest.size; ++i) {
      i64 rank = 0;
      for (i64 j = 0; j < latest.size; ++j) rank += norms[j] < norms[i] || (norms[j] == norms[i] && j < i);
      if (rank == latest.size / 4) lower = norms[i];
      if (rank == latest.size / 2) median = norms[i];
      if (rank == latest.size * 3 / 4) upper = norms[i];
    }
    return {median, is_learned() ? upper / lower : kWidestClipMargin};
  }

  // The default rule. It is wider in the first steps, when zero-initialised layers come to life. The
  // third highest norm spares a model that knows its data by heart, and then meets a hard batch.
  GRADSAN_SHARED double spike_limit() const {
    const double margin = kSpikeMargin * larger(10.0 / double(larger(count, i64{1})), 1.0);
    return larger(margin * peak(), highest.size == 3 ? 3 * highest.values[2] : 0);
  }

  GRADSAN_SHARED void move_level(double from, double to) {
    for (i64 i = 0; i < latest.size; ++i) latest.values[i] = latest.values[i] / from * to;
  }
};

}  // namespace gradsan
