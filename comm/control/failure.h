// How a rank tells `lockstep run` of a failure: through two files that the launcher names.
#pragma once

#include <optional>
#include <string>

#include <lockstep/comm/failure.h>

namespace lockstep::detail::control {

using Failure = JobFailure;

/// Appends a line of JSON to LOCKSTEP_FAILURE_FILE.
void record_failure(const Failure&);
/// Records the failure, and writes its text to LOCKSTEP_VERDICT_FILE, unless another process has
/// already created that file.
void record_first_cause(const Failure&);

/// Reads one line of the failure file. Nothing if the line is malformed.
std::optional<Failure> parse_failure_record(const std::string& line);
/// Reads a verdict file that a script has written by hand, with no record. In that format the first
/// "rank N" is the rank at fault.
Failure parse_script_verdict(const std::string& text);

}  // namespace lockstep::detail::control
