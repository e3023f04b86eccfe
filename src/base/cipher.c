// Sealed frames, on libsodium.
#include "base/cipher.h"

#include <endian.h>
#include <sodium.h>
#include <string.h>

bool seal_make_keys(struct seal_keys *keys) {
  return sodium_init() >= 0 && crypto_kx_keypair(keys->shown, keys->kept) == 0;
}

static void derive(unsigned char key[SEAL_KEY_BYTES], unsigned char proof[SEAL_KEY_BYTES],
                   const char *secret, size_t secret_bytes) {
  unsigned char both[2 * SEAL_KEY_BYTES];
  crypto_generichash(both, sizeof both, (const unsigned char *)secret, secret_bytes, key,
                     SEAL_KEY_BYTES);
  memcpy(key, both, SEAL_KEY_BYTES);
  memcpy(proof, both + SEAL_KEY_BYTES, SEAL_KEY_BYTES);
}

bool seal_agree(struct seal *seal, struct seal_proofs *proofs, const struct seal_keys *keys,
                const unsigned char peer[SEAL_KEY_BYTES], const char *secret, size_t secret_bytes,
                bool is_server) {
  *seal = (struct seal){0};
  if ((is_server ? crypto_kx_server_session_keys : crypto_kx_client_session_keys)(
          seal->receive_key, seal->send_key, keys->shown, keys->kept, peer) != 0) {
    return false;
  }
  derive(seal->send_key, proofs->own, secret, secret_bytes);
  derive(seal->receive_key, proofs->expected, secret, secret_bytes);
  return true;
}

void seal_close(struct seal *seal, char *header, size_t header_bytes, size_t bytes) {
  uint64_t nonce = htole64(seal->sent++);
  unsigned char *body = (unsigned char *)header + header_bytes;
  crypto_aead_chacha20poly1305_encrypt(body, NULL, body, bytes, (unsigned char *)header,
                                       header_bytes, NULL, (unsigned char *)&nonce, seal->send_key);
}

bool seal_open(struct seal *seal, char *header, size_t header_bytes, size_t bytes) {
  uint64_t nonce = htole64(seal->received++);
  unsigned char *body = (unsigned char *)header + header_bytes;
  // It picks the fast implementations, and costs nothing after the first time.
  return sodium_init() >= 0 &&
         crypto_aead_chacha20poly1305_decrypt(body, NULL, NULL, body, bytes + SEAL_TAG_BYTES,
                                              (unsigned char *)header, header_bytes,
                                              (unsigned char *)&nonce, seal->receive_key) == 0;
}
