// Finding out whether ranks agree, and if not, saying how they differ.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <lockstep/reducer/core/layout.h>
#include <lockstep/reducer/core/ledger.h>

namespace lockstep::detail {

/// A collective: "rank N VERB: TEXT" for the first rank whose text is not empty.
std::optional<std::string> first_complaint(const Group&, const std::string& own,
                                           std::string_view verb);

/// A collective. Unless all ranks give the same lines, it throws on every rank a plain Error that
/// says that their `what` differ, and shows the first difference.
void require_same_lines(std::string_view op, std::string_view what, const Group&,
                        const std::vector<std::string>& lines);
/// The same for lines that describe a module. It also throws if any rank has a problem.
void require_same_model(std::string_view op, const Group&, const std::vector<std::string>& lines,
                        const std::string& problem);

/// Of the bits of all the arrays.
std::int64_t checksum(std::span<const NamedArray>);

/// A collective: names the first parameter whose bits differ between the ranks, if any does.
std::optional<std::string> find_divergence(const Group&, std::span<const NamedArray> parameters);

/// What this rank wrote in the ledger, in full.
struct Testimony {
  std::optional<std::string> failure;
  std::int64_t steps = 0;
};

/// If the ledger shows that the step went wrong, asks the ranks for the details and returns them,
/// in the same words on every rank.
std::optional<std::string> find_fault(const Group&, const Ledger&, const Testimony&,
                                      std::span<const NamedArray> parameters);

}  // namespace lockstep::detail
