// The vector loops. Loads are unaligned and blocks count from the first value, so that results do not
// depend on addresses.
#include "cpu/kernels.h"

#include <iterator>

#include "cpu/moments.h"

namespace gradsan::cpu {
namespace {

// The loops take this many vectors at once. Each adds to a sum of its own, which hides the latency of that.
constexpr int kChains = 4;
constexpr i64 kStepBytes = kChains * kVectorBytes;

// Without their signs, the bits of a few vectors tell at one stroke whether any is bad, or all are NaN.
template <class F, int kCount>
struct Step {
  using Bits = typename Lanes<F>::Bits;
  Bits bits[kCount];

  static GRADSAN_SHARED Step at(const u8* data) {
    Step step;
    for (int v = 0; v < kCount; ++v) step.bits[v] = load<Bits>(data + v * kVectorBytes);
    return step;
  }

  GRADSAN_SHARED Bits top() const {
    Bits top = bits[0] & F::kMagnitude;
    for (int v = 1; v < kCount; ++v) top = larger(top, bits[v] & F::kMagnitude);
    return top;
  }

  GRADSAN_SHARED bool has_bad() const { return any(top() >= F::kFirstBad); }

  GRADSAN_SHARED bool is_all_from(typename F::Bits least) const {
    Bits bottom = bits[0] & F::kMagnitude;
    for (int v = 1; v < kCount; ++v) bottom = smaller(bottom, bits[v] & F::kMagnitude);
    return !any(bottom < least);
  }
};

// Counts the bad values of a block, and notes where they lie.
template <class F>
class Triage {
 public:
  Groups groups = 0;

  // Turns the bad values of the step at offset `at` to zeros. Returns whether anything is left.
  template <int kCount>
  GRADSAN_SHARED bool sift(Step<F, kCount>& step, i64 at) {
    if (!step.has_bad()) return true;
    groups |= Groups(1) << u64(at) / kGroupBytes;
    if (step.is_all_from(F::kFirstNan)) {  // the usual failure
      all_nan_ += sizeof step / sizeof(typename F::Bits);
      return false;
    }
    for (auto& bits : step.bits) {
      const auto bad = !F::is_finite(bits);
      bad_.add(bad), nan_.add(F::is_nan(bits)), neginf_.add(F::is_neginf(bits));
      bits = bad ? 0 : bits;
    }
    return true;
  }

  GRADSAN_SHARED Sums counts() const {
    if (groups == 0) return {};
    const double nan = nan_.total(), neginf = neginf_.total();
    return {nan + all_nan_, bad_.total() - nan - neginf, neginf, 0, 0, 0};
  }

 private:
  Counter<F> bad_, nan_, neginf_;
  int all_nan_ = 0;
};

struct Findings {
  Sums sums;
  Groups bad_groups;
};

// The hot loop. Careful, it leaves out bad values, and sums in the units of `tier`. Else it assumes health
// and tier 0, and reports all groups if it met a bad value. Both give the same bits for a healthy block.
template <class F, bool kCareful>
GRADSAN_SHARED Findings sum_squares(const u8* data, i64 bytes, int tier = 0) {
  using Real = typename F::Real;
  using Bits = typename Lanes<F>::Bits;
  // A lane adds 16 squares before they move to a double. Past 32, the norm could be off by over 1e-6.
  constexpr i64 kRoundBytes = 16 / F::kPerWord * kStepBytes;
  const Real scale = scale_of<Real>(tier);
  const i64 ahead = kCareful ? kLookAheadBytes : stream_look_ahead_bytes;

  Triage<F> triage;
  Bits top{};
  Vector<Real> sums[kChains] = {};
  Vector<double> total{};
  const auto add = [&](auto step, i64 at) __attribute__((always_inline)) {
    if (!kCareful || triage.sift(step, at)) {
      top = larger(top, step.top());
      for (size_t v = 0; v < std::size(step.bits); ++v) {
        Lanes<F>::decode_to_square(
            step.bits[v], [&](Vector<Real> values) { sums[v] += (values * scale) * (values * scale); });
      }
    }
  };
  const auto end_round = [&]() __attribute__((always_inline)) {
    as_doubles((sums[0] + sums[1]) + (sums[2] + sums[3]), [&](Vector<double> sum) { total += sum; });
    for (auto& sum : sums) sum = Vector<Real>{};
  };

  const i64 whole = bytes & -kStepBytes;
  for (i64 round = 0; round < whole; round += kRoundBytes) {
    for (i64 at = round; at < smaller(round + kRoundBytes, whole); at += kStepBytes) {
      prefetch<kStepBytes, kCareful ? Cache::kFirst : Cache::kSecond>(data + at, ahead);
      add(Step<F, kChains>::at(data + at), at);
    }
    end_round();
  }
  if (whole < bytes) {
    Lanes<F>::for_each(data + whole, bytes - whole, 0,
                       [&](Bits bits, i64 at) { add(Step<F, 1>{bits}, whole + at); });
    end_round();
  }

  const auto largest = largest_of(top);
  Findings found{triage.counts(), F::is_finite(largest) ? triage.groups : ~Groups{}};
  found.sums.numel = double(bytes / i64(sizeof largest));
  found.sums.max_abs = F::decode(typename F::Word(largest));
  found.sums.squares = sum_of(total) * Lanes<F>::square_unit();
  found.sums.rescale(to_record_units<Real>(tier));
  return found;
}

template <class F>
__attribute__((noinline)) Findings look_carefully(const u8* data, i64 bytes, int tier) {
  return sum_squares<F, true>(data, bytes, tier);
}

template <class F>
Groups scan(const u8* data, i64 bytes, bool detail, Record& record) {
  // Zeros have the same sums in every tier.
  const auto tier_of_values = [](const Sums& sums, int if_zero) {
    return sums.max_abs == 0 ? if_zero : tier_of(typename F::Real(sums.max_abs));
  };
  // A block is most likely as those before it were: as healthy, and in their tier.
  const int guess = tier_of_values(record, 0);
  const bool hopeful = guess == 0 && record.nonfinite() == 0;
  Findings found{};
  if (hopeful) found = sum_squares<F, false>(data, bytes);
  if (!hopeful || found.bad_groups != 0) found = look_carefully<F>(data, bytes, guess);
  const int tier = tier_of_values(found.sums, guess);
  if (tier != guess) found = look_carefully<F>(data, bytes, tier);

  if (!detail) {
    merge<Sums>(record, found.sums);
  } else if (bytes == kBlockBytes && found.bad_groups == 0 && tier == 0) {
    merge(record, with_detail<F, false>(data, bytes, found.sums));
  } else {
    merge(record, with_detail<F, true>(data, bytes, found.sums));
  }
  return found.bad_groups;
}

// Calls mend(bits, address) for each vector, except that a step gets `fill` all over if none of its
// magnitudes is below `least`.
template <class F, class Mend>
GRADSAN_SHARED void repair_with(u8* data, i64 bytes, u64 fill, typename F::Bits least, Mend mend) {
  using Bits = typename Lanes<F>::Bits;
  const Bits filled = splat(typename F::Bits(fill));
  i64 at = 0;
  for (; at + kStepBytes <= bytes; at += kStepBytes) {
    prefetch<kStepBytes, Cache::kFirst>(data + at);  // for the next scan, or memory would stand idle
    const auto step = Step<F, kChains>::at(data + at);
    if (fill != Fill::kKeep && step.is_all_from(least)) {
      for (int v = 0; v < kChains; ++v) memcpy(data + at + v * kVectorBytes, &filled, sizeof filled);
    } else {
      for (int v = 0; v < kChains; ++v) mend(step.bits[v], data + at + v * kVectorBytes);
    }
  }
  Lanes<F>::for_each(data + at, bytes - at, 0,
                     [&](Bits bits, i64 offset) { mend(bits, data + at + offset); });
}

template <class F>
void repair(u8* data, i64 bytes, const Fill& fill) {
  using One = typename F::Bits;
  using Bits = typename Lanes<F>::Bits;
  const Bits nan = splat(One(fill.nan)), posinf = splat(One(fill.posinf)), neginf = splat(One(fill.neginf));
  const Bits keep = splat(One(Fill::kKeep));
  const u8* const end = data + bytes;
  if (fill.nan == fill.posinf && fill.nan == fill.neginf && fill.nan != Fill::kKeep) {  // as by default
    return repair_with<F>(data, bytes, fill.nan, F::kFirstBad,
                          [&](Bits bits, u8* to) { store_where(!F::is_finite(bits), nan, to, end); });
  }
  repair_with<F>(data, bytes, fill.nan, F::kFirstNan, [&](Bits bits, u8* to) {
    const Bits patch = F::is_nan(bits)      ? nan
                       : F::is_posinf(bits) ? posinf
                       : F::is_neginf(bits) ? neginf
                                            : keep;
    store_where(patch != keep, patch, to, end);
  });
}

template <class F>
void scale(u8* data, i64 bytes, double factor) {
  using Bits = typename Lanes<F>::Bits;
  if (factor == 0) return void(memset(data, 0, bytes));
  const Multiplier<F> multiplier(factor);
  const i64 ahead = stream_look_ahead_bytes;
  i64 at = 0;
  for (; at + kVectorBytes <= bytes; at += kVectorBytes) {
    prefetch<kVectorBytes, Cache::kSecond>(data + at, ahead);
    const Bits product = Lanes<F>::times(load<Bits>(data + at), multiplier);
    memcpy(data + at, &product, sizeof product);
  }
  if (at == bytes) return;
  const Bits product = Lanes<F>::times(load_first(data + at, bytes - at, Bits{}), multiplier);
  memcpy(data + at, &product, bytes - at);
}

}  // namespace

#define GRADSAN_KERNELS(F, name) {scan<F>, repair<F>, scale<F>},
const Kernels GRADSAN_LEVEL[] = {GRADSAN_FORMATS(GRADSAN_KERNELS)};

}  // namespace gradsan::cpu
