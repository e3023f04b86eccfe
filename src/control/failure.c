// Makes, copies and checks the record of a failed collective.
#include "control/failure.h"

#include <stdlib.h>
#include <string.h>

const char *failure_kind_name(enum failure_kind kind) {
  static const char *const names[] = {
#define X(NAME, name) #name,
    FAILURE_KINDS(X)
#undef X
  };
  return names[kind];
}

static size_t bytes_before_calls(int world_size) {
  return sizeof(struct failure) + ((size_t)world_size * FAILURE_SETS + 63) / 64 * sizeof(uint64_t);
}

size_t failure_bytes(int members, int world_size) {
  return bytes_before_calls(world_size) + (size_t)members * sizeof(struct call);
}

static size_t used_bytes(const struct failure *failure) {
  return failure_bytes(failure->has_calls ? failure->members : 0, failure->world_size);
}

struct call *failure_calls(const struct failure *failure) {
  return (struct call *)((char *)failure + bytes_before_calls(failure->world_size));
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

struct field failure_field(const struct failure *failure) {
  return field_of(failure, used_bytes(failure));
}

struct failure *failure_read(struct field field, int members, int world_size) {
  size_t bytes = failure_bytes(members, world_size);
  if (field.length > bytes) {
    return NULL;
  }
  struct failure *failure = memcpy(memory_zeroed(1, bytes), field.data, field.length);
  if (failure->members != members || failure->world_size != world_size || failure->sequence == 0 ||
      (unsigned)failure->kind > FAILURE_INTERRUPTED ||
      *(const unsigned char *)&failure->has_calls > 1 ||
      *(const unsigned char *)&failure->is_withdrawn > 1 || used_bytes(failure) != field.length ||
      !memchr(failure->detail.text, '\0', sizeof failure->detail.text)) {
    free(failure);
    return NULL;
  }
  return failure;
}

bool failure_repeats(const struct failure *first, const struct failure *second) {
  size_t rest = used_bytes(first) - sizeof *first;
  return first->kind == second->kind && first->relayed_by == second->relayed_by &&
         first->has_calls == second->has_calls && first->is_withdrawn == second->is_withdrawn &&
         first->sequence == second->sequence && call_equals(&first->call, &second->call) &&
         strcmp(first->detail.text, second->detail.text) == 0 &&
         memcmp(first->sets, second->sets, rest) == 0;
}

void failure_add(struct failure *failure, enum failure_set set, int world_rank) {
  int bit = (int)set * failure->world_size + world_rank;
  failure->sets[bit / 64] |= UINT64_C(1) << bit % 64;
}

bool failure_has(const struct failure *failure, enum failure_set set, int world_rank) {
  int bit = (int)set * failure->world_size + world_rank;
  return failure->sets[bit / 64] >> bit % 64 & 1;
}

void failure_relay(struct failure *failure, const struct failure *cause, int relayed_by) {
  failure->relayed_by = relayed_by;
  failure->seconds = cause->seconds;
  failure->detail = cause->detail;
  failure->has_calls = cause->has_calls && cause->members == failure->members;
  if (failure->has_calls) {
    memcpy(failure_calls(failure), failure_calls(cause),
           (size_t)cause->members * sizeof(struct call));
  }
  for (enum failure_set set = 0; set < FAILURE_SETS; set++) {
    for (int rank = 0; rank < cause->world_size; rank++) {
      if (failure_has(cause, set, rank)) {
        failure_add(failure, set, rank);
      }
    }
  }
}
