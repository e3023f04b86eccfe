// Messages with named fields. base/message_types.h defines them, and each travels as one frame.
//
//   C     link_send(link, MESSAGE(stop, .signal = SIGTERM, .reason = field_of_text("quit")));
//         if (message->type == MESSAGE_STOP) { use(message->stop.signal); }
//   Lua   link:send("stop", { signal = 15, reason = "quit" })
//         if message.kind == "stop" then use(message.signal) end
//
// A field that is missing or unknown is an error: in C when it is compiled, and in Lua when the
// message is sent or the field is read. A link on which such a message arrives is closed.
//
//   Type of field      In Lua                 In C
//   BOOLEAN            a boolean              bool
//   INTEGER            a whole number         long long
//   OPTIONAL_INTEGER   one from 0, or nil     long long, with MESSAGE_NONE for nil
//   NUMBER             a number               double
//   STRING             a string               struct field
//   OPTIONAL_STRING    a string, or nil       struct field, which is empty for nil
//   INTEGERS           a list of numbers      struct field; see message_integer_at
//   STRINGS            a list of strings      struct field; see message_next_string
//   VALUE              any plain data         struct field, which C only passes on
//   OPTIONAL_VALUE     the same, or nil       the same
#pragma once

#include "base/frame.h"
#include "base/message_types.h"

#define MESSAGE_NONE (-1)
#define MESSAGE_FIELD_LIMIT 26

// clang-format off
#define FIELD_TYPES(X)                                                                             \
  X(BOOLEAN, bool) X(INTEGER, long long) X(OPTIONAL_INTEGER, long long) X(NUMBER, double)          \
  X(STRING, struct field) X(OPTIONAL_STRING, struct field) X(INTEGERS, struct field)               \
  X(STRINGS, struct field) X(VALUE, struct field) X(OPTIONAL_VALUE, struct field)

#define X(TYPE, c_type) FIELD_##TYPE,
enum field_type { FIELD_TYPES(X) };
#undef X

#define X(TYPE, c_type) typedef c_type field_##TYPE;
FIELD_TYPES(X)
#undef X

#define M(CONSTANT, name, fields) MESSAGE_##CONSTANT,
enum message_type { MESSAGE_TYPES(M, ) MESSAGE_TYPE_COUNT };
#undef M

#define F(TYPE, name) field_##TYPE name;
#define M(CONSTANT, name, fields) struct message_##name { enum message_type type; fields };
MESSAGE_TYPES(M, F)
#undef M
#undef F

#define M(CONSTANT, name, fields) struct message_##name name;
union message { enum message_type type; MESSAGE_TYPES(M, ) };
#undef M

// For MESSAGE: each message's type and number of fields, under its lower-case name.
// NOLINTBEGIN(bugprone-macro-parentheses)
#define F(TYPE, name) +1
#define M(CONSTANT, name, fields) message_type_##name = MESSAGE_##CONSTANT, message_size_##name = 0 fields,
enum { MESSAGE_TYPES(M, F) };
#undef M
#undef F

#define MESSAGE_COUNT_(a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t, u, v, w, x, y,  \
                       z, A, count, ...) count
#define MESSAGE_COUNT(...)                                                                         \
  MESSAGE_COUNT_(__VA_ARGS__, 26, 25, 24, 23, 22, 21, 20, 19, 18, 17, 16, 15, 14, 13, 12, 11, 10,  \
                 9, 8, 7, 6, 5, 4, 3, 2, 1, 0, _)

// A pointer to a message, which lives until the end of the block. It counts its arguments, so that
// a message with a missing field does not compile.
#define MESSAGE(name, ...)                                                                         \
  ((void)sizeof(struct {                                                                           \
     _Static_assert(MESSAGE_COUNT(_, ##__VA_ARGS__) == message_size_##name,                        \
                    "every field of the message must be given");                                   \
     char unused;                                                                                  \
   }),                                                                                             \
   &(union message){.name = {.type = (enum message_type)message_type_##name, __VA_ARGS__}})
// NOLINTEND(bugprone-macro-parentheses)
// clang-format on

struct field_definition {
  const char *name;
  enum field_type type;
};

struct message_definition {
  const char *name;
  const struct field_definition *fields; // ends with an entry that has no name
};

extern const struct message_definition message_definitions[MESSAGE_TYPE_COUNT];

// The address of the message's field number `index`, counted from 0.
void *message_field(const union message *message, size_t index);

// Writes the message as a frame into an empty buffer.
void message_write(const union message *message, struct buffer *buffer);
// Fills in `message`, whose strings point into the frame. Returns false if the frame's type is
// unknown, or if a field is missing, left over or malformed.
bool message_read(struct frame frame, union message *message);

// An INTEGERS field is an array of ints, which may not be aligned.
static inline size_t message_integer_count(struct field list) { return list.length / sizeof(int); }
int message_integer_at(struct field list, size_t index);

// Takes the first string off a STRINGS field. Returns false if there is none left.
bool message_next_string(struct field *list, struct field *string);
