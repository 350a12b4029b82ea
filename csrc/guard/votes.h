// How ranks reach one verdict: each turns its totals into votes, one all-reduce adds those up, and each turns
// the sum back into totals. Hosts and devices both run this source, so they can meet in one all-reduce.
#pragma once

#include "core/tally.h"
#include "guard/verdict.h"

namespace gradsan {

// After the all-reduce, each flag says how many ranks raised it.
struct Votes {
  Tally gradients;
  double idle;    // under Join, this rank has run out of data
  double failed;  // the guard has refused the step, or the caller has given it up
  double overflow, square_overflows, bad_buffers, damage;
  double nonfinite_terms, finite_loss;
  double loss;  // the sum of those
};

// What guard(wait=False) adds. A device cannot ask a second question, so it must tell from these whether a
// loss term was non-finite on every rank that was given it, and the ranks need not know each other's names.
// A term adds to four slots, picked by a hash of its name: Inf if it had a finite value, and else 1. A bad
// term is taken for a partly finite one only if other terms cover all four: among 10, once in 50,000 names.
struct LateVotes {
  static constexpr i64 kSlots = 512;
  double waits;  // the host judges this step
  double slots[kSlots];

  GRADSAN_SHARED void add_term(u64 name_hash, double mean) {
    for (int i = 0; i < 4; ++i, name_hash /= kSlots)
      slots[name_hash % kSlots] += fabs(mean) < infinity() ? infinity() : 1;
  }

  GRADSAN_SHARED bool has_bad_term() const {
    bool found = false;
    for (const double slot : slots) found |= slot > 0 && slot < infinity();
    return found;
  }
};

// What every rank knows of a step, beside its verdict. It decides which collectives may follow.
struct Consensus {
  i64 all_wait;  // every host is at this step now
  i64 failed, bad_buffers;
  i64 hangs_on_terms;  // the gradient is finite and a loss term is not
};

// How much this rank's gradients count: one weight for their total, or one for each.
struct Shares {
  const double* weights;
  i64 count;
};

// Ranks need not have one loss scale, so they vote in unscaled values.
GRADSAN_SHARED double vote_unit(const Totals& totals) {
  return totals.grad_scale > kCollapsedScale ? totals.grad_scale : 1;
}

// `gradients` is a ledger, or null where there are no values.
GRADSAN_SHARED Votes votes_of(const Totals& totals, const Record* gradients, Shares shares) {
  Votes votes{};
  for (i64 i = 0; gradients && i < shares.count; ++i)
    votes.gradients.add(gradients[shares.count == 1 ? 0 : 1 + i], shares.weights[i], vote_unit(totals));
  votes.failed = totals.given_up;
  votes.overflow = totals.overflow || !(totals.grad_scale > kCollapsedScale);
  votes.square_overflows = totals.square_overflows;
  votes.bad_buffers = totals.bad_buffers;
  votes.damage = totals.damage;
  votes.nonfinite_terms = totals.terms >= Terms::partly_finite;
  votes.finite_loss = fabs(totals.loss) < infinity();
  votes.loss = votes.finite_loss ? totals.loss : 0;
  return votes;
}

// Turns this rank's totals into those of all. `late` is null for a guard that waits.
// Where all wait and the step hangs on its terms, the caller pools those by name and adds them.
GRADSAN_SHARED Consensus count_votes(Totals& totals, const Votes& votes, const LateVotes* late, i64 ranks) {
  const Sums gradients = votes.gradients.sums(0, 1 - votes.idle / ranks);
  totals.norm = gradients.norm() * vote_unit(totals);
  totals.nonfinite = gradients.nonfinite();
  totals.given_up = votes.failed > 0;
  totals.overflow = votes.overflow > 0;
  totals.square_overflows = votes.square_overflows > 0;
  totals.bad_buffers = votes.bad_buffers > 0;
  totals.damage = votes.damage > 0;
  totals.loss = votes.finite_loss > 0 ? votes.loss / votes.finite_loss : not_a_number();

  const bool all_wait = !late || late->waits == ranks;
  const bool hangs_on_terms = votes.nonfinite_terms > 0 && totals.nonfinite == 0 && !totals.overflow;
  if (votes.nonfinite_terms == 0) {
    totals.terms = votes.finite_loss > 0 ? Terms::finite : Terms::unwatched;
  } else if (hangs_on_terms) {
    totals.terms = !all_wait && late->has_bad_term() ? Terms::bad : Terms::partly_finite;
  } else {  // the step is lost, whichever they are
    totals.terms = votes.finite_loss > 0 ? Terms::partly_finite : Terms::bad;
  }
  return {all_wait, totals.given_up, totals.bad_buffers, hangs_on_terms};
}

}  // namespace gradsan
