// From the replacements that a user gave to their bits in each format of a batch.
#include <pybind11/stl.h>

#include <algorithm>

#include "arrays/batch.h"
#include "cpu/float_mode.h"

namespace gradsan {
namespace {

template <class F>
std::optional<u64> encode_finite(double value) {
  const auto real = typename F::Real(value);
  if (!isfinite(real) || !F::is_finite(F::encode(real))) return std::nullopt;
  return F::encode(real);
}

#define GRADSAN_ENCODER(F, name) encode_finite<F>,
constexpr std::optional<u64> (*kEncoders[])(double) = {GRADSAN_FORMATS(GRADSAN_ENCODER)};

}  // namespace

std::optional<Fills> Batch::fills_for(const std::optional<py::tuple>& replacements) const {
  if (!replacements) return std::nullopt;
  const cpu::ExactFloatMode exact;
  Fills fills;
  fills.fill({Fill::kKeep, Fill::kKeep, Fill::kKeep});
  const std::pair<const char*, u64 Fill::*> kinds[] = {
      {"nan", &Fill::nan}, {"posinf", &Fill::posinf}, {"neginf", &Fill::neginf}};
  for (size_t k = 0; k < std::size(kinds); ++k) {
    const py::object given = (*replacements)[k];
    if (given.is_none()) continue;
    const auto argument = [&] { return kinds[k].first + ("=" + std::string(py::repr(given))); };
    const double value = PyFloat_AsDouble(given.ptr());
    if (value == -1 && PyErr_Occurred()) {
      const bool too_large = PyErr_ExceptionMatches(PyExc_OverflowError);
      PyErr_Clear();
      if (too_large) throw py::value_error(kinds[k].first + std::string(" is too large for a float"));
      throw py::type_error(argument() + " must be a real number or None");
    }
    for (u8 format = 0; format < kFormatCount; ++format) {
      if (!has_format(FormatId(format))) continue;
      const std::optional<u64> bits = kEncoders[format](value);
      if (bits) {
        fills[format].*kinds[k].second = *bits;
        continue;
      }
      const auto entry = std::find_if(entries.begin(), entries.end(), [&](const Entry& e) {
        return e.place != Entry::kNowhere && e.view.format == format;
      });
      refuse(entries.position_of(*entry),
             std::string("is ") + kFormats[format].name + ", in which " + argument() + " is not finite");
    }
    if (!isfinite(value)) throw py::value_error(argument() + " is not finite");
  }
  return fills;
}

py::dict Batch::fills_by_format(const py::tuple& replacements) const {
  const Fills fills = *fills_for(replacements);
  const auto bits = [](u64 fill) { return fill == Fill::kKeep ? std::nullopt : std::optional(fill); };
  py::dict by_format;
  for (u8 id = 0; id < kFormatCount; ++id)
    by_format[kFormats[id].name] =
        std::tuple(bits(fills[id].nan), bits(fills[id].posinf), bits(fills[id].neginf));
  return by_format;
}

}  // namespace gradsan
