// Encodes and decodes runs of ranks.
#include "control/rank_runs.h"

#include "control/control.h"

struct run {
  int first, step, count;
};

void rank_runs_append(struct buffer *runs, int rank) {
  struct run *last = runs->length > 0 ? (struct run *)(runs->data + runs->length) - 1 : NULL;
  if (last && last->count == 1) {
    last->step = rank - last->first;
  }
  if (last && rank == last->first + last->step * last->count) {
    last->count++;
  } else {
    buffer_append(runs, &(struct run){rank, 0, 1}, sizeof(struct run));
  }
}

bool rank_list_read(struct field list, struct buffer *ranks) {
  for (size_t i = 0; i < message_integer_count(list); i++) {
    if (control_find_slot(message_integer_at(list, i)) < 0) {
      return false;
    }
  }
  buffer_append(ranks, list.data, list.length);
  return true;
}

bool rank_runs_expand(struct field runs, struct buffer *ranks) {
  size_t limit = ranks->length + (size_t)control.shared->world_size * sizeof(int);
  for (size_t at = 0; at + 3 <= message_integer_count(runs); at += 3) {
    long long rank = message_integer_at(runs, at);
    for (int left = message_integer_at(runs, at + 2); left > 0; left--) {
      if (control_find_slot(rank) < 0 || ranks->length == limit) {
        return false;
      }
      buffer_append(ranks, &(int){(int)rank}, sizeof(int));
      rank += message_integer_at(runs, at + 1);
    }
  }
  return true;
}
