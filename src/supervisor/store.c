// The job's key-value store. Values are opaque, except that one which can be added to is a number
// in decimal.
#include "supervisor/store.h"

#include <search.h>
#include <stdlib.h>
#include <string.h>

struct waiter {
  struct waiter *next;
  struct link *link;
  long long ticket;
};

struct record {
  struct field key;
  bool set;
  struct buffer value; // ends with a NUL, which its length counts
  struct waiter *waiters;
};

static void *entries;

static int compare_keys(const void *first, const void *second) {
  const struct field *a = &((const struct record *)first)->key;
  const struct field *b = &((const struct record *)second)->key;
  return a->length != b->length ? (a->length < b->length ? -1 : 1)
                                : memcmp(a->data, b->data, a->length);
}

static struct record *entry_for(struct field key) {
  struct record **found = tfind(&(struct record){.key = key}, &entries, compare_keys);
  if (found) {
    return *found;
  }
  struct record *entry = memory_zeroed(1, sizeof *entry + key.length);
  entry->key = (struct field){memcpy(entry + 1, key.data, key.length), key.length};
  if (!tsearch(entry, &entries, compare_keys)) {
    free(entry);
    return NULL;
  }
  return entry;
}

static void reply(struct link *link, long long ticket, const struct record *entry) {
  struct shared_frame *shared = shared_frame_begin(FRAME_STORE_REPLY);
  frame_add_number(&shared->frame, ticket);
  if (entry) {
    frame_add(&shared->frame, entry->value.data, entry->value.length - 1);
  }
  link_send(link, shared);
}

static void set(struct record *entry, struct field value) {
  buffer_free(&entry->value);
  buffer_append(&entry->value, value.data, value.length + 1);
  entry->set = true;
  for (struct waiter *waiter; (waiter = entry->waiters);) {
    entry->waiters = waiter->next;
    reply(waiter->link, waiter->ticket, entry);
    free(waiter);
  }
}

static bool add(struct record *entry, struct field amount) {
  double total = strtod(amount.data, NULL);
  if (entry->set) {
    char *end;
    total += strtod(entry->value.data, &end);
    if (end != entry->value.data + entry->value.length - 1) {
      return false;
    }
  }
  char text[32];
  set(entry, (struct field){text, text_format(text, sizeof text, "%.17g", total)});
  return true;
}

void store_serve(struct link *link, struct frame *frame) {
  long long ticket = frame_number(frame);
  struct record *entry = entry_for(frame_field(frame));
  if (!entry) {
    reply(link, ticket, NULL);
  } else if (frame->type == FRAME_STORE_SET) {
    set(entry, frame_field(frame));
    reply(link, ticket, NULL);
  } else if (frame->type == FRAME_STORE_ADD) {
    reply(link, ticket, add(entry, frame_field(frame)) ? entry : NULL);
  } else if (entry->set) {
    reply(link, ticket, entry);
  } else {
    struct waiter *waiter = memory_zeroed(1, sizeof *waiter);
    *waiter = (struct waiter){entry->waiters, link, ticket};
    entry->waiters = waiter;
  }
}
