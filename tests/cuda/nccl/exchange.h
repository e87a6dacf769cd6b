// What one call of NCCL does once its stream gets to it.
#pragma once

#include <nccl.h>

#include <optional>
#include <string>
#include <vector>

#include "mailbox.h"

namespace nccl_host {

std::size_t size_of(ncclDataType_t);

/// Every call is some pieces that leave, and some that arrive. All are of one length.
struct Exchange {
  struct Leaving {
    int peer;
    const void* from;
    Mailbox::Ticket ticket;
  };
  struct Arriving {
    int peer;
    void* to;
    Mailbox::Ticket ticket;
    std::optional<std::string> bytes;
  };

  std::size_t piece_bytes() const { return count * size_of(type); }
  void begin() const;
  /// Writes nothing until all has arrived.
  bool try_to_finish();

  std::string name;
  std::size_t count;
  ncclDataType_t type;
  std::optional<ncclRedOp_t> op;  ///< With one, all that arrives is reduced to one piece.
  std::optional<double> factor;
  std::vector<Leaving> leaving;
  std::vector<Arriving> arriving;
};

}  // namespace nccl_host
