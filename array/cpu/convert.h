#pragma once

#include <lockstep/array/cpu/strided.h>

namespace lockstep::detail::cpu {

/// Copies `length` elements from one run to another.
using Converter = void (*)(Run from, Run to, std::int64_t length);

Converter converter(Dtype from, Dtype to);

}  // namespace lockstep::detail::cpu
