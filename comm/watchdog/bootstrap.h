#pragma once

#include <cstddef>
#include <span>
#include <vector>

namespace lockstep::detail::watchdog {

/// The blocking collectives with which ranks set up a watchdog, before they have a group.
class Bootstrap {
 public:
  virtual ~Bootstrap() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;
  virtual void broadcast(std::span<std::byte>, int root) const = 0;
  /// `all` has room for the bytes of every rank, in the order of the ranks.
  virtual void all_gather(std::span<const std::byte> own, std::span<std::byte> all) const = 0;

  template <class T>
  std::vector<T> all_gather_values(const T& own) const {
    std::vector<T> all(size());
    all_gather(std::as_bytes(std::span(&own, 1)), std::as_writable_bytes(std::span(all)));
    return all;
  }
};

}  // namespace lockstep::detail::watchdog
