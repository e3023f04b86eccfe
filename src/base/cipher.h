// Encrypting and authenticating the frames of a link that crosses a network.
#pragma once

#include "base/common.h"

#define CIPHER_KEY_BYTES 32
#define CIPHER_TAG_BYTES 16

// One side's keys and counters. Frames are numbered, so none can be replayed, dropped or reordered.
struct cipher {
  unsigned char send_key[CIPHER_KEY_BYTES], receive_key[CIPHER_KEY_BYTES];
  uint64_t sent, received;
};

// A key pair for one connection.
struct cipher_keys {
  unsigned char public_key[CIPHER_KEY_BYTES], secret_key[CIPHER_KEY_BYTES];
};

// What each side sends to show that it has the secret.
struct cipher_proofs {
  unsigned char own[CIPHER_KEY_BYTES], expected[CIPHER_KEY_BYTES];
};

bool cipher_make_keys(struct cipher_keys *keys);
// Mixes the secret into an X25519 exchange. False if the peer's key is unusable.
bool cipher_agree(struct cipher *cipher, struct cipher_proofs *proofs,
                  const struct cipher_keys *keys, const unsigned char peer[CIPHER_KEY_BYTES],
                  const char *secret, size_t secret_bytes, bool is_server);

// The cipher of the link from one rank to another, whose keys follow from the job's key.
struct cipher cipher_between(const unsigned char key[CIPHER_KEY_BYTES], int own_rank,
                             int other_rank);

// Both work in place on the `bytes` bytes after the header. The tag follows those bytes, and also
// authenticates the header. cipher_decrypt returns false if the tag is wrong.
void cipher_encrypt(struct cipher *cipher, char *header, size_t header_bytes, size_t bytes);
bool cipher_decrypt(struct cipher *cipher, char *header, size_t header_bytes, size_t bytes);
