#pragma once

#include <array>
#include <string>
#include <string_view>

namespace lockstep::detail {

/// 256 bits that the two ends of a connection must both hold. They are never sent over it.
class Secret {
 public:
  using Bytes = std::array<unsigned char, 32>;

  static Secret fresh();
  /// From text that a person chose. It is slow on purpose (scrypt), and so is guessing the text.
  static Secret from_passphrase(std::string_view);
  static Secret from_hex(std::string_view);

  const Bytes& bytes() const { return bytes_; }
  std::string hex() const;

 private:
  Bytes bytes_{};
};

}  // namespace lockstep::detail
