#include <fmt/format.h>
#include <openssl/evp.h>
#include <openssl/rand.h>

#include <charconv>
#include <cstdint>

#include <lockstep/comm/control/openssl.h>
#include <lockstep/comm/control/secret.h>

namespace lockstep::detail {

Secret Secret::fresh() {
  Secret secret;
  check_openssl("draw a secret", RAND_bytes(secret.bytes_.data(), sizeof(Bytes)) == 1);
  return secret;
}

Secret Secret::from_passphrase(std::string_view passphrase) {
  // The two ends have not met yet, so the salt is fixed.
  constexpr std::array<unsigned char, 8> salt{'l', 'o', 'c', 'k', 's', 't', 'e', 'p'};
  constexpr std::uint64_t cost = 1 << 14;
  constexpr std::uint64_t block_size = 8;
  Secret secret;
  check_openssl("derive a key", EVP_PBE_scrypt(passphrase.data(), passphrase.size(), salt.data(),
                                               salt.size(), cost, block_size, /*p=*/1, /*maxmem=*/0,
                                               secret.bytes_.data(), sizeof(Bytes)) == 1);
  return secret;
}

Secret Secret::from_hex(std::string_view text) {
  Secret secret;
  bool is_valid = text.size() == 2 * sizeof(Bytes);
  for (std::size_t index = 0; is_valid && index < sizeof(Bytes); ++index) {
    const char* digits = &text[2 * index];
    is_valid = std::from_chars(digits, digits + 2, secret.bytes_[index], 16).ptr == digits + 2;
  }
  if (!is_valid) fail("a job's secret is {} hexadecimal digits", 2 * sizeof(Bytes));
  return secret;
}

std::string Secret::hex() const { return fmt::format("{:02x}", fmt::join(bytes_, "")); }

}  // namespace lockstep::detail
