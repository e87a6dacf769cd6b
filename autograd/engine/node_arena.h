// Memory for the graph's bookkeeping. Nodes lie side by side in the order of their recording, so a
// walk over a graph that has outgrown the caches streams through memory instead of hopping about.
// What a graph frees is kept for the next, which then costs no page fault.
#pragma once

#include <functional>
#include <unordered_map>
#include <vector>

#include <lockstep/autograd/function.h>

namespace lockstep::detail {

template <class T>
using TapeVector = std::vector<T, TapeAllocator<T>>;

template <class Key, class Value>
using TapeMap = std::unordered_map<Key, Value, std::hash<Key>, std::equal_to<>,
                                   TapeAllocator<std::pair<const Key, Value>>>;

/// For a walk towards older nodes: starts to fetch the one that it is likely to reach a little
/// later.
void prefetch_earlier(const Function&);

}  // namespace lockstep::detail
