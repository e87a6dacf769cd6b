// What Linux's /proc says about this process.
#pragma once

#include <cstdint>

namespace lockstep::detail {

/// The most memory that was resident. Unlike getrusage(), it leaves out what the parent had.
std::int64_t peak_rss_kib();

/// Whether standard output ends up on a terminal that can redraw a line.
bool output_reaches_terminal();

}  // namespace lockstep::detail
