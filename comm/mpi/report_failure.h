#pragma once

#include <string_view>

namespace lockstep::detail {

/// Tells the user why the program is about to end, without an echo from every rank.
///
/// If all ranks call it within about two seconds, each distinct message is printed once on standard
/// error before any rank returns, with the ranks named unless all agree. Otherwise the caller
/// prints its own, after "rank N: ". It works before MPI has started, and with no launcher. A
/// message that only repeats the watchdog's verdict, or follows from a printed one, is left out.
void report_failure(std::string_view message) noexcept;

/// From now on an exception that nobody catches is told to the watchdog and the launcher, before
/// the earlier terminate handler ends the process.
void report_uncaught_exceptions();

}  // namespace lockstep::detail
