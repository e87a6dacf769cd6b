#pragma once

#include <array>
#include <string>
#include <string_view>

namespace lockstep::detail::control {

/// 256 bits that the two ends of a connection must both hold. They are never sent over it.
class Secret {
 public:
  using Bytes = std::array<unsigned char, 32>;

  static Secret fresh();
  /// Derives it with scrypt, which is slow on purpose, so that guessing the text is slow too.
  static Secret from_passphrase(std::string_view);
  static Secret from_hex(std::string_view);

  const Bytes& bytes() const { return bytes_; }
  std::string hex() const;

 private:
  Bytes bytes_{};
};

/// A secret in the form that mutual TLS can prove. The secret is the key of a certificate
/// authority. Each holder signs a certificate for itself with that key, and trusts no other
/// authority.
struct TlsIdentity {
  static constexpr const char* name = "lockstep";  ///< Every holder's, in place of its host name.

  explicit TlsIdentity(const Secret&);

  // All three are in PEM.
  std::string authority;
  std::string certificate;
  std::string key;
};

/// Keeps OpenSSL from freeing its tables at exit, while a watchdog may still be sending heartbeats.
/// It must come before any other use of OpenSSL.
void keep_openssl_alive_at_exit();

}  // namespace lockstep::detail::control
