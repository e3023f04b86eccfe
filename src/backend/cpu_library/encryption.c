// Encrypts a transfer with XChaCha20-Poly1305, under a key that is derived from the job's key. On
// the wire, a segment is a random nonce, the ciphertext and a tag.
#include "backend/cpu_library/encryption.h"

#include <sodium.h>
#include <stdlib.h>

#include "backend/cpu_library/point_to_point.h"
#include "backend/translate.h"

#define NONCE_BYTES crypto_aead_xchacha20poly1305_ietf_NPUBBYTES
#define OVERHEAD_BYTES (NONCE_BYTES + crypto_aead_xchacha20poly1305_ietf_ABYTES)
#define SEGMENT_BYTES (POINT_TO_POINT_SEGMENT_BYTES - OVERHEAD_BYTES)
#define ALL_RECEIVERS UINT64_MAX

struct encryption {
  unsigned char key[crypto_aead_xchacha20poly1305_ietf_KEYBYTES];
  uint64_t gate_key, sequence;
  int size, member, root;
  int *world_ranks;
  enum pattern pattern; // of the ciphertext
  const char *input;
  char *output;
  struct piece *pieces;      // of the plaintext
  struct piece *wire_pieces; // of the current round's ciphertext
};

// A segment's tag also covers this, so that the segment is accepted in no other place.
struct place {
  uint64_t gate_key, sequence, sender, receiver, offset;
};

// The buffers for one round's ciphertext.
struct wire {
  struct allocation sent, received;
};

struct encryption *encryption_new(const struct gate *gate, const struct transfer *transfer) {
  size_t size = (size_t)gate->size;
  struct encryption *self = memory_zeroed(1, sizeof *self);
  *self = (struct encryption){.gate_key = gate->key,
                              .sequence = gate->sequence,
                              .size = gate->size,
                              .member = gate->member,
                              .root = transfer->root,
                              .world_ranks = memory_zeroed(size, sizeof(int)),
                              .pattern = transfer->pattern,
                              .input = transfer->input.data,
                              .output = transfer->output.data,
                              .pieces = memory_zeroed(size, sizeof(struct piece)),
                              .wire_pieces = memory_zeroed(size, sizeof(struct piece))};
  crypto_kdf_derive_from_key(self->key, sizeof self->key, 0, "objects.", control.shared->key);
  for (int member = 0; member < gate->size; member++) {
    self->world_ranks[member] = gate_rank(gate, member)->rank;
  }
  struct operation operation;
  translate_transfer(transfer, self->size, self->member, &operation, self->pieces);
  if (self->pattern == PATTERN_BROADCAST && self->member == self->root) {
    self->pieces[self->root].send_bytes = operation.count;
  } else if (self->pattern == PATTERN_BROADCAST) {
    self->pieces[self->root].receive_bytes = operation.count;
  } else if (self->pattern != PATTERN_ALL_GATHER) {
    self->pattern = PATTERN_ALL_TO_ALL;
  }
  return self;
}

void encryption_free(struct encryption *encryption) {
  if (encryption) {
    free(encryption->world_ranks);
    free(encryption->pieces);
    free(encryption->wire_pieces);
    free(encryption);
  }
}

// In a broadcast or an all_gather, a member has one ciphertext for all: that of its own piece.
static bool is_for_all(const struct encryption *self) {
  return self->pattern != PATTERN_ALL_TO_ALL;
}

static size_t segment_bytes(size_t piece_bytes, size_t offset) {
  return offset < piece_bytes ? size_min(piece_bytes - offset, SEGMENT_BYTES) : 0;
}

static size_t wire_bytes(size_t piece_bytes, size_t offset) {
  return offset < piece_bytes ? segment_bytes(piece_bytes, offset) + OVERHEAD_BYTES : 0;
}

// Fills in the wire pieces of the round at `offset`. Returns a transfer that lacks only its memory.
static struct transfer lay_out_round(struct encryption *self, size_t offset) {
  struct transfer round = {self->pattern, .root = self->root};
  for (int peer = 0; peer < self->size; peer++) {
    struct piece piece = self->pieces[peer];
    if (peer == self->member && !is_for_all(self)) {
      piece = (struct piece){0};
    }
    struct piece *wire = &self->wire_pieces[peer];
    *wire = (struct piece){is_for_all(self) ? 0 : round.input.bytes,
                           wire_bytes(piece.send_bytes, offset), round.output.bytes,
                           wire_bytes(piece.receive_bytes, offset)};
    round.input.bytes = size_max(round.input.bytes, wire->send_offset + wire->send_bytes);
    round.output.bytes += wire->receive_bytes;
  }
  round.pieces = self->pattern == PATTERN_BROADCAST ? NULL : self->wire_pieces;
  return round;
}

static struct place place_of(const struct encryption *self, int sender, int receiver,
                             size_t offset) {
  return (struct place){self->gate_key, self->sequence, (uint64_t)sender,
                        is_for_all(self) ? ALL_RECEIVERS : (uint64_t)receiver, offset};
}

static void encrypt_round(const struct encryption *self, size_t offset, char *sent) {
  for (int peer = 0; peer < self->size; peer++) {
    const struct piece *wire = &self->wire_pieces[peer];
    if (wire->send_bytes == 0 || (is_for_all(self) && peer != self->member)) {
      continue;
    }
    struct place place = place_of(self, self->member, peer, offset);
    unsigned char *nonce = (unsigned char *)sent + wire->send_offset;
    const char *plaintext = self->input + self->pieces[peer].send_offset + offset;
    randombytes_buf(nonce, NONCE_BYTES);
    crypto_aead_xchacha20poly1305_ietf_encrypt(
        nonce + NONCE_BYTES, NULL, (const unsigned char *)plaintext,
        wire->send_bytes - OVERHEAD_BYTES, (const unsigned char *)&place, sizeof place, NULL, nonce,
        self->key);
  }
}

static bool decrypt_round(const struct encryption *self, size_t offset, const char *received,
                          struct error *error) {
  for (int peer = 0; peer < self->size; peer++) {
    const struct piece *wire = &self->wire_pieces[peer];
    if (wire->receive_bytes == 0 || peer == self->member) {
      continue;
    }
    struct place place = place_of(self, peer, self->member, offset);
    const unsigned char *nonce = (const unsigned char *)received + wire->receive_offset;
    char *plaintext = self->output + self->pieces[peer].receive_offset + offset;
    if (crypto_aead_xchacha20poly1305_ietf_decrypt(
            (unsigned char *)plaintext, NULL, NULL, nonce + NONCE_BYTES,
            wire->receive_bytes - NONCE_BYTES, (const unsigned char *)&place, sizeof place, nonce,
            self->key) != 0) {
      return error_set(error, "the object from rank %d was changed on its way over the network",
                       self->world_ranks[peer]);
    }
  }
  return true;
}

static void copy_own_piece(const struct encryption *self) {
  const struct piece *own = &self->pieces[self->member];
  if (own->receive_bytes > 0 && own->send_bytes > 0) {
    memcpy(self->output + own->receive_offset, self->input + own->send_offset, own->send_bytes);
  }
}

static bool run_rounds(struct encryption *self, const struct wire *wire, encryption_move *move,
                       void *context, struct error *error) {
  for (size_t offset = 0;; offset += SEGMENT_BYTES) {
    struct transfer round = lay_out_round(self, offset);
    if (round.input.bytes == 0 && round.output.bytes == 0) {
      return true;
    }
    round.input.data = wire->sent.data;
    round.output.data = wire->received.data;
    encrypt_round(self, offset, wire->sent.data);
    if (!move(context, &round, error) || !decrypt_round(self, offset, wire->received.data, error)) {
      return false;
    }
  }
}

bool encryption_run(struct encryption *encryption, encryption_move *move, void *context,
                    struct error *error) {
  if (sodium_init() < 0) {
    return error_set(error, "cannot start libsodium");
  }
  struct transfer largest = lay_out_round(encryption, 0);
  struct wire wire;
  // The two buffers are never empty, so that they have different addresses.
  if (!device_cpu.allocate(&wire.sent, largest.input.bytes + 1, error)) {
    return false;
  }
  bool ok = device_cpu.allocate(&wire.received, largest.output.bytes + 1, error);
  if (ok) {
    ok = run_rounds(encryption, &wire, move, context, error);
    copy_own_piece(encryption);
    device_cpu.release(&wire.received);
  }
  device_cpu.release(&wire.sent);
  return ok;
}
