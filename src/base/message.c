// Writing a message as a frame, and reading it back. Numbers and booleans travel as decimal text.
#include "base/message.h"

#include <stdalign.h>
#include <stdlib.h>

// clang-format off
#define F(TYPE, name) {#name, FIELD_##TYPE},
#define M(CONSTANT, name, fields) {#name, (const struct field_definition[]){fields {0}}},
const struct message_definition message_definitions[MESSAGE_TYPE_COUNT] = {MESSAGE_TYPES(M, F)};
#undef M
#undef F

#define X(TYPE, c_type) {sizeof(c_type), alignof(c_type)},
static const struct { size_t size, alignment; } c_types[] = {FIELD_TYPES(X)};
#undef X
// clang-format on

// The members of a struct lie in order, each at the next multiple of its alignment.
void *message_field(const union message *message, size_t index) {
  const struct field_definition *fields = message_definitions[message->type].fields;
  size_t offset = sizeof message->type;
  for (size_t i = 0; i < index; i++) {
    offset = size_round_up(offset, c_types[fields[i].type].alignment);
    offset += c_types[fields[i].type].size;
  }
  return (char *)message + size_round_up(offset, c_types[fields[index].type].alignment);
}

static void write_field(enum field_type type, const void *value, struct buffer *buffer) {
  char text[32];
  struct field field = {text, 0};
  switch (type) {
  case FIELD_BOOLEAN:
    field = field_of_text(*(const bool *)value ? "1" : "0");
    break;
  case FIELD_INTEGER:
  case FIELD_OPTIONAL_INTEGER:
    field.length = text_format(text, sizeof text, "%lld", *(const long long *)value);
    break;
  case FIELD_NUMBER:
    field.length = text_format(text, sizeof text, "%.17g", *(const double *)value);
    break;
  default:
    field = *(const struct field *)value;
  }
  frame_add(buffer, field);
}

void message_write(const union message *message, struct buffer *buffer) {
  frame_begin(buffer, message->type);
  const struct field_definition *fields = message_definitions[message->type].fields;
  for (size_t i = 0; fields[i].name; i++) {
    write_field(fields[i].type, message_field(message, i), buffer);
  }
}

static bool read_integer(struct field field, long long *number) {
  char *end;
  *number = strtoll(field.data, &end, 10);
  return field.length > 0 && end == field.data + field.length;
}

static bool read_field(enum field_type type, struct field field, void *value) {
  char *end;
  switch (type) {
  case FIELD_BOOLEAN:
    *(bool *)value = *field.data == '1';
    return field.length == 1 && (*field.data == '0' || *field.data == '1');
  case FIELD_INTEGER:
    return read_integer(field, value);
  case FIELD_OPTIONAL_INTEGER:
    return read_integer(field, value) && *(long long *)value >= MESSAGE_NONE;
  case FIELD_NUMBER:
    *(double *)value = strtod(field.data, &end);
    return field.length > 0 && end == field.data + field.length;
  case FIELD_INTEGERS:
    *(struct field *)value = field;
    return field.length % sizeof(int) == 0;
  case FIELD_STRINGS:
    *(struct field *)value = field;
    return frame_fields_are_whole(field.data, field.data + field.length);
  case FIELD_VALUE:
    *(struct field *)value = field;
    return field.length > 0;
  default:
    *(struct field *)value = field;
    return true;
  }
}

bool message_read(struct frame frame, union message *message) {
  if (frame.type >= MESSAGE_TYPE_COUNT) {
    return false;
  }
  message->type = (enum message_type)frame.type;
  const struct field_definition *fields = message_definitions[frame.type].fields;
  struct field field;
  for (size_t i = 0; fields[i].name; i++) {
    if (!frame_next_field(&frame, &field) ||
        !read_field(fields[i].type, field, message_field(message, i))) {
      return false;
    }
  }
  return !frame_next_field(&frame, &field);
}

int message_integer_at(struct field list, size_t index) {
  int number;
  memcpy(&number, list.data + index * sizeof number, sizeof number);
  return number;
}

bool message_next_string(struct field *list, struct field *string) {
  struct frame rest = {.next = list->data, .end = list->data + list->length};
  bool found = frame_next_field(&rest, string);
  *list = field_of(rest.next, (size_t)(rest.end - rest.next));
  return found;
}
