// Sums in a form that an all-reduce can add up: the squares of each tier are kept apart.
#pragma once

#include "core/record.h"

namespace gradsan {

struct Tally {
  double nan, posinf, neginf, numel;
  double tiny_squares, plain_squares, huge_squares;

  // The values count by `weight`, and are measured in `unit`.
  GRADSAN_SHARED void add(Sums sums, double weight, double unit) {
    sums.repeat(weight);
    nan += sums.nan, posinf += sums.posinf, neginf += sums.neginf, numel += sums.numel;
    const double squares = sums.squares / unit / unit;
    tiny_squares += sums.tier() < 0 ? squares : 0;
    plain_squares += sums.tier() == 0 ? squares : 0;
    huge_squares += sums.tier() > 0 ? squares : 0;
  }

  // Of the whole, if this is only a `share` of it. A tally does not tell the largest magnitude, so that is
  // right only if it is given.
  GRADSAN_SHARED Sums sums(double max_abs = 0, double share = 1) const {
    Sums all{whole(nan / share), whole(posinf / share), whole(neginf / share), whole(numel / share), 0, 0};
    add_tier(all, -1, tiny_squares / share, max_abs);
    add_tier(all, 0, plain_squares / share, max_abs);
    add_tier(all, 1, huge_squares / share, max_abs);
    return all;
  }

 private:
  // Weights leave a rounding error, and a fraction where only some copies of a value are bad.
  static GRADSAN_SHARED double whole(double count) {
    return fabs(count - round(count)) <= 1e-12 * count ? round(count) : ceil(count);
  }

  static GRADSAN_SHARED void add_tier(Sums& into, int tier, double squares, double max_abs) {
    const double least = tier < 0 ? 0 : power_of_two<double>((2 * tier - 1) * Arithmetic<double>::kPlain);
    if (squares != 0) merge(into, {0, 0, 0, 0, tier_of(max_abs) == tier ? max_abs : least, squares});
  }
};

}  // namespace gradsan
