#include <fmt/format.h>
#include <openssl/crypto.h>
#include <openssl/err.h>
#include <openssl/evp.h>
#include <openssl/pem.h>
#include <openssl/rand.h>
#include <openssl/x509v3.h>

#include <charconv>
#include <cstdint>
#include <memory>

#include <lockstep/base/fail.h>
#include <lockstep/comm/control/secret.h>

namespace lockstep::detail::control {
namespace {

constexpr const char* authority_name = "lockstep authority";

/// OpenSSL's calls fail by returning 0, a negative number or null.
void check_openssl(const char* purpose, bool succeeded) {
  if (succeeded) return;
  std::array<char, 256> reason{};
  ERR_error_string_n(ERR_get_error(), reason.data(), reason.size());
  fail("OpenSSL could not {}: {}", purpose, reason.data());
}

void check_step(bool succeeded) { check_openssl("make a certificate", succeeded); }

template <class T, class Free>
std::unique_ptr<T, Free> owned(T* object, Free free) {
  check_step(object != nullptr);
  return {object, free};
}

void set_common_name(X509_NAME* name, const char* text) {
  const auto* bytes = reinterpret_cast<const unsigned char*>(text);
  check_step(X509_NAME_add_entry_by_txt(name, "CN", MBSTRING_ASC, bytes, -1, -1, 0) == 1);
}

template <class Write>
std::string to_pem(const Write& write) {
  const auto memory = owned(BIO_new(BIO_s_mem()), BIO_free);
  check_step(write(memory.get()) == 1);
  char* text = nullptr;
  const long length = BIO_get_mem_data(memory.get(), &text);
  return {text, static_cast<std::size_t>(length)};
}

std::string certify(const char* subject, EVP_PKEY* key, EVP_PKEY* authority, int extension_id,
                    const std::string& extension_value) {
  const auto certificate = owned(X509_new(), X509_free);
  X509* fields = certificate.get();
  check_step(X509_set_version(fields, X509_VERSION_3) == 1);
  check_step(ASN1_INTEGER_set(X509_get_serialNumber(fields), key == authority ? 1 : 2) == 1);
  set_common_name(X509_get_subject_name(fields), subject);
  set_common_name(X509_get_issuer_name(fields), authority_name);
  // Valid at all times, so that machines need not agree on the date.
  check_step(ASN1_TIME_set_string(X509_getm_notBefore(fields), "700101000000Z") == 1);
  check_step(ASN1_TIME_set_string(X509_getm_notAfter(fields), "99991231235959Z") == 1);
  check_step(X509_set_pubkey(fields, key) == 1);
  const auto extension =
      owned(X509V3_EXT_conf_nid(nullptr, nullptr, extension_id, extension_value.c_str()),
            X509_EXTENSION_free);
  check_step(X509_add_ext(fields, extension.get(), -1) == 1);
  check_step(X509_sign(fields, authority, nullptr) > 0);
  return to_pem([&](BIO* out) { return PEM_write_bio_X509(out, fields); });
}

}  // namespace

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

TlsIdentity::TlsIdentity(const Secret& secret) {
  const Secret::Bytes& seed = secret.bytes();
  const auto shared =
      owned(EVP_PKEY_new_raw_private_key(EVP_PKEY_ED25519, nullptr, seed.data(), seed.size()),
            EVP_PKEY_free);
  const auto own = owned(EVP_PKEY_Q_keygen(nullptr, nullptr, "EC", "P-256"), EVP_PKEY_free);
  authority = certify(authority_name, shared.get(), shared.get(), NID_basic_constraints,
                      "critical,CA:TRUE");
  certificate =
      certify(name, own.get(), shared.get(), NID_subject_alt_name, std::string("DNS:") + name);
  key = to_pem([&](BIO* out) {
    return PEM_write_bio_PrivateKey(out, own.get(), nullptr, nullptr, 0, nullptr, nullptr);
  });
}

void keep_openssl_alive_at_exit() { OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, nullptr); }

}  // namespace lockstep::detail::control
