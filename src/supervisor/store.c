// The job's key-value store. Values are opaque bytes, except that `add` needs a value that is a
// decimal number.
#include "supervisor/store.h"

#include <search.h>
#include <stdlib.h>
#include <string.h>

// A request that is to be answered.
struct waiter {
  struct waiter *next;
  struct link *link;
  long long rank, request_id;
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
  if (a->length != b->length) {
    return a->length < b->length ? -1 : 1;
  }
  return memcmp(a->data, b->data, a->length);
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

// `entry` is NULL for a reply without a value.
static void reply(const struct waiter *waiter, const struct record *entry) {
  struct field value = field_of_text(NULL);
  if (entry) {
    value = field_of(entry->value.data, entry->value.length - 1);
  }
  link_send(waiter->link, MESSAGE(store_reply, .rank = waiter->rank,
                                  .request_id = waiter->request_id, .value = value));
}

static void set(struct record *entry, struct field value) {
  buffer_free(&entry->value);
  buffer_append(&entry->value, value.data, value.length + 1);
  entry->set = true;
  for (struct waiter *waiter; (waiter = entry->waiters);) {
    entry->waiters = waiter->next;
    reply(waiter, entry);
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

void store_serve(struct link *link, const struct message_store_request *request) {
  struct waiter sender = {.link = link, .rank = request->rank, .request_id = request->request_id};
  struct record *entry = entry_for(request->key);
  if (!entry) {
    reply(&sender, NULL);
  } else if (strcmp(request->operation.data, "set") == 0) {
    set(entry, request->value);
    reply(&sender, NULL);
  } else if (strcmp(request->operation.data, "add") == 0) {
    reply(&sender, add(entry, request->value) ? entry : NULL);
  } else if (entry->set) {
    reply(&sender, entry);
  } else {
    sender.next = entry->waiters;
    entry->waiters = memory_zeroed(1, sizeof sender);
    *entry->waiters = sender;
  }
}
