#include <openssl/evp.h>
#include <openssl/pem.h>
#include <openssl/x509v3.h>

#include <memory>

#include <lockstep/comm/control/identity.h>
#include <lockstep/comm/control/openssl.h>

namespace lockstep::detail {
namespace {

constexpr const char* authority_name = "lockstep authority";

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

}  // namespace lockstep::detail
