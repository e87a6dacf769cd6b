#include "exchange.h"

#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <type_traits>

namespace nccl_host {
namespace {

template <class Action>
auto with_type(ncclDataType_t type, const Action& action) {
  if (type == ncclUint8) return action(std::uint8_t{});
  if (type == ncclInt32) return action(std::int32_t{});
  if (type == ncclInt64) return action(std::int64_t{});
  if (type == ncclFloat32) return action(float{});
  return action(double{});
}

template <class T>
T reduced(ncclRedOp_t op, T a, T b) {
  if constexpr (std::is_floating_point_v<T>) {
    // As in NCCL, min and max ignore NaN.
    if (op == ncclSum) return a + b;
    return op == ncclMin ? std::fmin(a, b) : std::fmax(a, b);
  } else {
    if (op == ncclSum)
      return static_cast<T>(static_cast<std::uint64_t>(a) + static_cast<std::uint64_t>(b));
    return op == ncclMin ? std::min(a, b) : std::max(a, b);
  }
}

/// Replaces each element x of a piece by change(x, index).
template <class Change>
void transform(const Exchange& exchange, void* piece, const Change& change) {
  with_type(exchange.type, [&]<class T>(T) {
    T* values = static_cast<T*>(piece);
    for (std::size_t i = 0; i < exchange.count; ++i) values[i] = change(values[i], i);
  });
}

/// What both sides must agree on. It follows the data of each message.
std::string signature_of(const Exchange& exchange) {
  return exchange.name + " of " + std::to_string(exchange.count) + ", type " +
         std::to_string(exchange.type) +
         (exchange.op ? ", op " + std::to_string(*exchange.op) : "") +
         (exchange.factor ? ", scaled" : "");
}

}  // namespace

std::size_t size_of(ncclDataType_t type) {
  return with_type(type, [](auto value) { return sizeof value; });
}

void Exchange::begin() const {
  for (const Leaving& piece : leaving) {
    std::string bytes(static_cast<const char*>(piece.from), piece_bytes());
    bytes += signature_of(*this);
    if (factor) {
      transform(*this, bytes.data(), [&]<class T>(T x, std::size_t) {
        return static_cast<T>(x * static_cast<T>(*factor));
      });
    }
    Mailbox::post(piece.ticket, bytes);
  }
}

bool Exchange::try_to_finish() {
  const std::string signature = signature_of(*this);
  for (Arriving& piece : arriving) {
    if (!piece.bytes) piece.bytes = Mailbox::collect(piece.ticket);
    if (!piece.bytes) return false;
    if (piece.bytes->size() != piece_bytes() + signature.size() ||
        !piece.bytes->ends_with(signature)) {
      std::fprintf(stderr, "nccl_host: rank %d did not match %s\n", piece.peer, signature.c_str());
      std::abort();
    }
  }
  for (const Arriving& piece : arriving) {
    const void* theirs = piece.bytes.value().data();
    if (!op || &piece == &arriving.front()) {
      std::memcpy(piece.to, theirs, piece_bytes());
    } else {
      transform(*this, piece.to, [&]<class T>(T x, std::size_t i) {
        return reduced(*op, x, static_cast<const T*>(theirs)[i]);
      });
    }
  }
  return true;
}

}  // namespace nccl_host
