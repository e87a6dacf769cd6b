// A secret, in the form that TLS can prove. It is the key of a certificate authority, with which
// each holder signs a certificate for itself, and which is the only one that it trusts.
#pragma once

#include <string>

#include <lockstep/comm/control/secret.h>

namespace lockstep::detail {

/// In PEM.
struct TlsIdentity {
  static constexpr const char* name = "lockstep";  ///< Of every holder, whatever its host's.

  explicit TlsIdentity(const Secret&);

  std::string authority;
  std::string certificate;
  std::string key;
};

}  // namespace lockstep::detail
