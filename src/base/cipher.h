// Encrypting and authenticating the frames of a link that crosses a network.
#pragma once

#include "base/common.h"

#define SEAL_KEY_BYTES 32
#define SEAL_TAG_BYTES 16

// One side's state. Frames are numbered, so none can be replayed, dropped or reordered.
struct seal {
  unsigned char send_key[SEAL_KEY_BYTES], receive_key[SEAL_KEY_BYTES];
  uint64_t sent, received;
};

// A key pair for one connection.
struct seal_keys {
  unsigned char shown[SEAL_KEY_BYTES], kept[SEAL_KEY_BYTES];
};

// What each side sends to show that it has the secret.
struct seal_proofs {
  unsigned char own[SEAL_KEY_BYTES], expected[SEAL_KEY_BYTES];
};

bool seal_make_keys(struct seal_keys *keys);
// Mixes the secret into an X25519 exchange. False if the peer's key is unusable.
bool seal_agree(struct seal *seal, struct seal_proofs *proofs, const struct seal_keys *keys,
                const unsigned char peer[SEAL_KEY_BYTES], const char *secret, size_t secret_bytes,
                bool is_server);

// Both work in place on `bytes` that follow a header and are followed by the tag.
void seal_close(struct seal *seal, char *header, size_t header_bytes, size_t bytes);
bool seal_open(struct seal *seal, char *header, size_t header_bytes, size_t bytes);
