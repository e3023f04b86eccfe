// The key exchange and the encryption of frames, on libsodium.
#include "base/cipher.h"

#include <endian.h>
#include <sodium.h>
#include <string.h>

bool cipher_make_keys(struct cipher_keys *keys) {
  return sodium_init() >= 0 && crypto_kx_keypair(keys->public_key, keys->secret_key) == 0;
}

static void derive(unsigned char key[CIPHER_KEY_BYTES], unsigned char proof[CIPHER_KEY_BYTES],
                   const char *secret, size_t secret_bytes) {
  unsigned char both[2 * CIPHER_KEY_BYTES];
  crypto_generichash(both, sizeof both, (const unsigned char *)secret, secret_bytes, key,
                     CIPHER_KEY_BYTES);
  memcpy(key, both, CIPHER_KEY_BYTES);
  memcpy(proof, both + CIPHER_KEY_BYTES, CIPHER_KEY_BYTES);
}

bool cipher_agree(struct cipher *cipher, struct cipher_proofs *proofs,
                  const struct cipher_keys *keys, const unsigned char peer[CIPHER_KEY_BYTES],
                  const char *secret, size_t secret_bytes, bool is_server) {
  *cipher = (struct cipher){0};
  if ((is_server ? crypto_kx_server_session_keys : crypto_kx_client_session_keys)(
          cipher->receive_key, cipher->send_key, keys->public_key, keys->secret_key, peer) != 0) {
    return false;
  }
  derive(cipher->send_key, proofs->own, secret, secret_bytes);
  derive(cipher->receive_key, proofs->expected, secret, secret_bytes);
  return true;
}

struct cipher cipher_between(const unsigned char key[CIPHER_KEY_BYTES], int own_rank,
                             int other_rank) {
  struct cipher cipher = {0};
  const int directions[2][2] = {{own_rank, other_rank}, {other_rank, own_rank}};
  unsigned char *keys[] = {cipher.send_key, cipher.receive_key};
  for (int i = 0; i < 2; i++) {
    crypto_generichash(keys[i], CIPHER_KEY_BYTES, (const unsigned char *)directions[i],
                       sizeof directions[i], key, CIPHER_KEY_BYTES);
  }
  return cipher;
}

void cipher_encrypt(struct cipher *cipher, char *header, size_t header_bytes, size_t bytes) {
  uint64_t nonce = htole64(cipher->sent++);
  unsigned char *body = (unsigned char *)header + header_bytes;
  crypto_aead_chacha20poly1305_encrypt(body, NULL, body, bytes, (unsigned char *)header,
                                       header_bytes, NULL, (unsigned char *)&nonce,
                                       cipher->send_key);
}

bool cipher_decrypt(struct cipher *cipher, char *header, size_t header_bytes, size_t bytes) {
  uint64_t nonce = htole64(cipher->received++);
  unsigned char *body = (unsigned char *)header + header_bytes;
  // It picks the fast implementations, and costs nothing after the first time.
  return sodium_init() >= 0 &&
         crypto_aead_chacha20poly1305_decrypt(body, NULL, NULL, body, bytes + CIPHER_TAG_BYTES,
                                              (unsigned char *)header, header_bytes,
                                              (unsigned char *)&nonce, cipher->receive_key) == 0;
}
