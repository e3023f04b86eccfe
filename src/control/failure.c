// Makes, copies and checks the record of a failed collective.
#include "control/failure.h"

#include <string.h>

const char *failure_kind_name(enum failure_kind kind) {
  static const char *const names[] = {
#define X(NAME, name) #name,
    FAILURE_KINDS(X)
#undef X
  };
  return names[kind];
}

size_t failure_bytes(int members, int world_size) {
  return sizeof(struct failure) + (size_t)members * sizeof(struct call) +
         ((size_t)world_size * FAILURE_SETS + 7) / 8;
}

struct failure *failure_new(enum failure_kind kind, int members, int world_size) {
  struct failure *failure = memory_zeroed(1, failure_bytes(members, world_size));
  failure->kind = kind;
  failure->members = members;
  failure->world_size = world_size;
  failure->relayed_by = -1;
  return failure;
}

struct failure *failure_copy(const struct failure *failure) {
  size_t bytes = failure_bytes(failure->members, failure->world_size);
  return memcpy(memory_zeroed(1, bytes), failure, bytes);
}

bool failure_is_valid(const struct failure *failure, size_t bytes, int members, int world_size) {
  return bytes == failure_bytes(members, world_size) && failure->members == members &&
         failure->world_size == world_size && (unsigned)failure->kind <= FAILURE_INTERRUPTED &&
         *(const unsigned char *)&failure->has_calls <= 1 &&
         memchr(failure->detail.text, '\0', sizeof failure->detail.text);
}

void failure_add(struct failure *failure, enum failure_set set, int world_rank) {
  uint8_t *bits = (uint8_t *)&failure->calls[failure->members];
  int bit = (int)set * failure->world_size + world_rank;
  bits[bit / 8] |= (uint8_t)(1 << bit % 8);
}

bool failure_has(const struct failure *failure, enum failure_set set, int world_rank) {
  const uint8_t *bits = (const uint8_t *)&failure->calls[failure->members];
  int bit = (int)set * failure->world_size + world_rank;
  return bits[bit / 8] >> bit % 8 & 1;
}

void failure_relay(struct failure *failure, const struct failure *cause, int relayed_by) {
  failure->relayed_by = relayed_by;
  failure->seconds = cause->seconds;
  failure->detail = cause->detail;
  failure->has_calls = cause->has_calls && cause->members == failure->members;
  if (failure->has_calls) {
    memcpy(failure->calls, cause->calls, (size_t)cause->members * sizeof *cause->calls);
  }
  for (enum failure_set set = 0; set < FAILURE_SETS; set++) {
    for (int rank = 0; rank < cause->world_size; rank++) {
      if (failure_has(cause, set, rank)) {
        failure_add(failure, set, rank);
      }
    }
  }
}
