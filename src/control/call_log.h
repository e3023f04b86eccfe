// The call log: a ring in the control memory, in which a rank records each call that it makes to a
// collective library, and each wait for such a call. The log outlives the rank. The supervisor
// reads it (supervisor/log_reader.c), and the checker compares the logs of all ranks.
//
// A stream is a sequence of calls that its members must make in the same order: the collectives of
// one group on one backend, or the sends with one tag from one rank to another.
//
// A writer takes the next index, waits until `read` is less than CALL_LOG_RECORDS behind it, and
// fills in the record at that index modulo the size. Indices start at 1. The record's own `index`
// is written last, and tells the reader that the record is whole. So writers need no lock.
#pragma once

#include "control/control.h"

// clang-format off
#define CALL_LOG_EVENTS(X)                                                                         \
  X(CALL)    /* The rank is about to enter the library. */                                         \
  X(REFUSED) /* The library has raised an error in place of starting that call. */                 \
  X(WAIT)    /* A thread blocks until the call has finished. */                                    \
  X(END)     /* That wait has returned. */                                                         \
  X(COMMIT)  /* The rank now depends on the call, but waits where we cannot see it. */

#define CALL_LOG_FLAGS(X)                                                                          \
  X(RECEIVES, 1)          /* The call is the receiving side of a send. */                          \
  X(COMMITS, 2)           /* A CALL that is its own COMMIT, or the END of a blocking Lua call. */  \
  X(FAILED, 4)            /* An END whose wait has raised an error. */                             \
  X(MAY_GIVE_UP, 8)       /* The program has given the call or the wait a timeout of its own. */   \
  X(GUESSED_OP, 16)       /* The library does not tell the operation, and a sum is assumed. */     \
  X(AFTER_EXCEPTION, 32)  /* An exception was already ending the rank. */

#define STREAM_FLAGS(X)                                                                            \
  X(IS_CHANNEL, 1)  /* It has sends. Member 0 is the sender, and member 1 the receiver. */         \
  X(IS_COMPARED, 2) /* Calls that differ between its members are a failure. */                     \
  X(IS_GLOO, 4)     /* We know which members each of its calls needs before it can finish. */  \
  X(IS_SETUP, 8)    /* Its call makes a group. A member may not even have opened its log yet. */ \
  X(IS_LUA, 16)     /* Lua ranks log no waits, since their gate knows those. See core/request.c. */

#define X(NAME) LOG_##NAME,
enum call_log_event { CALL_LOG_EVENTS(X) };
#undef X
#define X(NAME, value) LOG_##NAME = (value),
enum call_log_flag { CALL_LOG_FLAGS(X) };
#undef X
#define X(NAME, value) STREAM_##NAME = (value),
enum stream_flag { STREAM_FLAGS(X) };
#undef X
// clang-format on

// Each event repeats the fields of its call.
struct call_record {
  uint64_t time;
  uint8_t event;
  uint8_t flags;
  uint32_t thread;
  uint32_t stream;   // the id that a log_stream message has defined
  uint32_t location; // the id that a log_location message has defined
  uint64_t number;   // of the call in its stream, from 1
  struct call call;
  _Atomic uint64_t index;
};

// The same layout for Python's struct module.
#define CALL_RECORD_FORMAT "=QBBxxIIIQBBBBiQQQ"
_Static_assert(sizeof(struct call_record) == 64, "CALL_RECORD_FORMAT must follow the struct");

// The words before the ring. The writer's words last from one process of a rank to the next.
#define CALL_LOG_WORDS(X)                                                                          \
  X(read)    /* the index of the last record that the supervisor has taken */                      \
  X(written) /* the index of the last record that a Lua rank has written */                        \
  X(last_id) /* the highest id that has been defined */                                            \
  X(worlds)  /* how often the rank has formed a world, as by init_process_group */

// The ring and the words together are a multiple of CONTROL_LARGEST_PAGE.
#define CALL_LOG_RECORDS (16 * 1024 - 1)

struct call_log {
#define X(name) _Atomic uint64_t name;
  CALL_LOG_WORDS(X)
#undef X
  alignas(sizeof(struct call_record)) struct call_record records[CALL_LOG_RECORDS];
};

// The ids of a rank's streams and locations are below this.
#define CALL_LOG_ID_LIMIT (1 << 22)

// Appends a record to this Lua rank's log. One thread at a time may call it.
void call_log_write(const struct call_record *record);

static inline uint64_t call_log_offset(int slot) {
  return control.shared->call_logs + (uint64_t)slot * sizeof(struct call_log);
}

static inline struct call_log *call_log_of(int slot) {
  return (struct call_log *)((char *)control.shared + call_log_offset(slot));
}
