// The messages between a job's owner, its supervisor and its ranks, over any byte stream.
//
// A frame is a 4-byte body length, a 2-byte version and a 2-byte type, all little-endian, and then
// its fields. A field is a 4-byte length, that many bytes and a NUL. Numbers are decimal text.
// On a sealed link the fields are encrypted, and followed by a tag that the body length counts.
#pragma once

#include "base/cipher.h"

#define FRAME_VERSION 1
#define FRAME_HEADER_BYTES 8
// Room for the largest object (256 MiB) and what travels with it.
#define FRAME_BODY_LIMIT (272 * MIB)

// Each type, with its fields.
// clang-format off
#define FRAME_TYPES(X)                                                                             \
  /* From the owner to the supervisor. */                                                          \
  X(NODES, nodes)     /* before a job of several nodes: own node, is the hub, heartbeat ms, */     \
                      /* is exposed, is led by the hub, the hub has a terminal, address, the */    \
                      /* hub's clock less ours in microseconds, each rank's node as a list; */     \
                      /* then each tie's node, descriptor and seal */                              \
  X(JOB, job)         /* ranks, cores, grace ms, keep going, tag stdout, tag stderr, notice ms, */ \
                      /* is a lone script, trace file, pipe output, tag prefix, adopts its ranks */\
  X(ABOUT, about)     /* a socket's name, and what its visitors get: id, owner's pid, ranks, */    \
                      /* attempt, start time, title, is a lone script */                           \
  X(PROGRAM, program) /* is Lua, argument count, arguments..., variables...; for later ranks */    \
  X(RANK, rank)       /* shown, log file, append to it, CPU list, variables...; or its pid */       \
  X(RUN, run)         /* rank or -1 for all of the node, code; the rank gets the code alone */     \
  X(TELL, tell)       /* the same, for what is not code */                                         \
  X(SIGNAL, signal)   /* number, whether it ends the job, then the reason or else a rank or -1 */  \
  X(SUSPEND, suspend) /* 1 to suspend, 0 to resume */                                              \
  X(CONSOLE, console) /* whether the owner takes the ranks' output, whether clocks stand still */  \
  X(KILL, kill)                                                                                    \
  /* From a rank to the supervisor, which passes it to the owner with the rank in front. */        \
  X(RESULT, result)   /* packed value */                                                           \
  X(ERROR, error)     /* packed error */                                                           \
  X(NOTE, note)       /* a topic, and what the owner should know of it */                          \
  /* From the supervisor to the owner. A place is: in a call, call, its location, and then */      \
  /* the script's function, location and traceback. */                                             \
  X(WHERE, where)     /* rank, pid, state, waited ms, awaited ranks, place, host */                \
  X(SURVEYED, surveyed) /* after the last "where": "late" for a notice, or "end" */                \
  X(EXITED, exited)   /* rank, pid, code, signal, stopped by us, place, its last errors */         \
  X(STOPPING, stopping) /* the signal that ends the job, the owner's reason */                     \
  X(PROBLEM, problem) /* exit status, text, and the node if that is another */                     \
  X(LOST, lost)       /* a node, and what became of it */                                          \
  X(OUTPUT, output)   /* 1 or 2, bytes for that descriptor; between nodes also 3, for the trace */ \
  X(DONE, done)                                                                                    \
  /* From a visitor, who gets each "where" and then "done"; or from another supervisor. */         \
  X(SURVEY, survey)   /* whether it is the last */                                                 \
  /* Between an adopted rank and the supervisor. */                                                \
  X(ATTACH, attach)   /* rank; in reply the supervisor's pid, its control memory, the local rank */\
  X(LEAVE, leave)     /* exit status */                                                            \
  /* Between a rank and the supervisor's store. */                                                 \
  X(STORE_SET, store_set) /* ticket, key, value */                                                 \
  X(STORE_GET, store_get) /* ticket, key */                                                        \
  X(STORE_ADD, store_add) /* ticket, key, amount */                                                \
  X(STORE_REPLY, store_reply) /* ticket, value; no value if it cannot be added to */               \
  /* Between the hub and the other supervisors. */                                                 \
  X(BEAT, beat)                                                                                    \
  X(TAKEN, taken)     /* the hub has room for more output */                                       \
  X(LATE, late)       /* a notice is due */                                                        \
  X(GATE, gate)       /* see supervisor/mirror.c */                                                \
  X(STATE, state)     /* see supervisor/rank_state_sync.c, and for the next two as well */                  \
  X(WAITS, waits)                                                                                  \
  X(DEADLOCK, deadlock)                                                                            \
  /* Between the processes that set a job up; see lua/distrun/cluster/channel.lua. */              \
  X(HELLO, hello)
// clang-format on

enum frame_type {
#define X(NAME, name) FRAME_##NAME,
  FRAME_TYPES(X)
#undef X
      FRAME_TYPE_COUNT
};

// Ends with NULL.
extern const char *const frame_type_names[FRAME_TYPE_COUNT + 1];

struct field {
  const char *data; // ends with a NUL
  size_t length;
};

// A received frame, and how far its fields have been read.
struct frame {
  enum frame_type type;
  const char *next;
  const char *end;
};

// Bytes that have arrived. All zeros is an empty reader.
struct frame_reader {
  struct buffer bytes;
  size_t consumed;
  size_t limit; // on a body, if it is to be below FRAME_BODY_LIMIT
  bool is_encrypted;
  struct cipher cipher;
};

enum frame_status { FRAME_READY, FRAME_INCOMPLETE, FRAME_INVALID };

// Gives the next whole frame, whose fields stay valid until the next call.
enum frame_status frame_read(struct frame_reader *reader, struct frame *frame);
// After FRAME_INCOMPLETE: how many bytes can be read without reading into a later frame.
size_t frame_missing(const struct frame_reader *reader);
// The frame in a buffer that frame_begin has started.
struct frame frame_in(const struct buffer *buffer);
bool frame_has_field(const struct frame *frame);
// Past the last field these give "" and 0.
struct field frame_field(struct frame *frame);
long long frame_number(struct frame *frame);

// Starts a frame in an empty buffer. The buffer holds a whole frame after each call.
void frame_begin(struct buffer *buffer, enum frame_type type);
void frame_add(struct buffer *buffer, const void *data, size_t length);
void frame_add_text(struct buffer *buffer, const char *text);
void frame_add_number(struct buffer *buffer, long long number);
// Adds the fields of `source` that have not been read.
void frame_add_rest(struct buffer *buffer, struct frame *source);
// Seals the finished frame in a buffer.
void frame_encrypt(struct buffer *buffer, struct cipher *cipher);
