// A pass over all the entries of a call that lie in one place, split over threads.
#pragma once

#include <cstdint>

#include "arrays/entries.h"
#include "core/record.h"

namespace gradsan::cpu {

// Runs task(begin, end, context) on parts of [0, size), none much smaller than `grain`.
using ParallelFor = void (*)(i64 size, i64 grain, void (*task)(int64_t, int64_t, void*), void* context);

// Fills `ledger` with the total and then a record for each entry. Repairs if there are `fills`.
void scan(Entries& entries, int place, bool detail, const std::optional<Fills>& fills, Record* ledger,
          ParallelFor parallel_for);

void scale(Entries& entries, int place, double factor, ParallelFor parallel_for);

// Each source is one run of bytes, and has no memory in common with any target.
void copy(Entries& sources, const std::vector<u8*>& targets, ParallelFor parallel_for);

// In pairs, so that rounding errors grow with the logarithm of the count.
Record merge_all(const Record* records, size_t count, bool detail);

}  // namespace gradsan::cpu
