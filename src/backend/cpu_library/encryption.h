// Encrypts and authenticates a transfer of objects, since a library sends its data as it is.
//
// The data moves in rounds, each of which takes one segment of every piece. So a sender encrypts a
// segment while its receiver decrypts the one before.
#pragma once

#include "backend/backend.h"

struct encryption;

// Runs a transfer of ciphertext, and blocks until it has ended. The pattern is a broadcast, or an
// all_gather or an all_to_all with pieces.
typedef bool encryption_move(void *context, const struct transfer *transfer, struct error *error);

// `transfer` is the gate's call in progress. It must be a broadcast, or have pieces.
struct encryption *encryption_new(const struct gate *gate, const struct transfer *transfer);
// Accepts NULL.
void encryption_free(struct encryption *encryption);

bool encryption_run(struct encryption *encryption, encryption_move *move, void *context,
                    struct error *error);
