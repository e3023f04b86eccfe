// Converting messages to and from Lua tables.
#include "bind/message.h"

#include <limits.h>
#include <math.h>

#define CODEC "distrun.util.codec"

static const struct message_definition *check_definition(lua_State *L, int index) {
  const char *name = luaL_checkstring(L, index);
  for (size_t i = 0; i < MESSAGE_TYPE_COUNT; i++) {
    if (strcmp(message_definitions[i].name, name) == 0) {
      return &message_definitions[i];
    }
  }
  bind_raise(L, "there is no message '%s'", name);
}

// Raises an error unless the value at `index` is the name of one of the message's fields.
static void check_field_name(lua_State *L, int index, const struct message_definition *definition) {
  const char *name = lua_type(L, index) == LUA_TSTRING ? lua_tostring(L, index) : "(not a name)";
  for (const struct field_definition *field = definition->fields; field->name; field++) {
    if (strcmp(field->name, name) == 0) {
      return;
    }
  }
  bind_raise(L, "the message %s has no field '%s'", definition->name, name);
}

static bool is_whole(lua_State *L, int index, double least, double most) {
  double number = lua_tonumber(L, index);
  return lua_type(L, index) == LUA_TNUMBER && number == floor(number) && number >= least &&
         number <= most;
}

static struct field to_field(lua_State *L, int index) {
  size_t length;
  const char *data = lua_tolstring(L, index, &length);
  return field_of(data, length);
}

// Replaces the list on top of the stack by a string of its bytes.
static bool pack_list(lua_State *L, enum field_type type) {
  struct buffer bytes = {0};
  bool is_valid = lua_istable(L, -1);
  for (int i = 1; is_valid && i <= (int)lua_objlen(L, -1); i++) {
    lua_rawgeti(L, -1, i);
    if (type == FIELD_INTEGERS && is_whole(L, -1, INT_MIN, INT_MAX)) {
      buffer_append(&bytes, &(int){(int)lua_tonumber(L, -1)}, sizeof(int));
    } else if (type == FIELD_STRINGS && lua_type(L, -1) == LUA_TSTRING) {
      frame_append_field(&bytes, to_field(L, -1));
    } else {
      is_valid = false;
    }
    lua_pop(L, 1);
  }
  lua_pop(L, 1);
  lua_pushlstring(L, field_of_buffer(&bytes).data, bytes.length);
  buffer_free(&bytes);
  return is_valid;
}

// Replaces the value on top of the stack by its encoding.
static void pack_value(lua_State *L, const char *name) {
  bind_push_function(L, CODEC, "encode");
  lua_pushliteral(L, "distrun");
  lua_pushvalue(L, -3);
  lua_pushstring(L, name);
  lua_call(L, 3, 1);
  lua_replace(L, -2);
}

// Converts the value on top of the stack, which is not nil. Returns false if its type is wrong.
static bool convert_field(lua_State *L, const struct field_definition *field, void *value) {
  switch (field->type) {
  case FIELD_BOOLEAN:
    *(bool *)value = lua_toboolean(L, -1);
    return lua_isboolean(L, -1);
  case FIELD_INTEGER:
  case FIELD_OPTIONAL_INTEGER:
    if (!is_whole(L, -1, field->type == FIELD_INTEGER ? -0x1p62 : 0, 0x1p62)) {
      return false;
    }
    *(long long *)value = (long long)lua_tonumber(L, -1);
    return true;
  case FIELD_NUMBER:
    *(double *)value = lua_tonumber(L, -1);
    return lua_type(L, -1) == LUA_TNUMBER;
  case FIELD_INTEGERS:
  case FIELD_STRINGS:
    if (!pack_list(L, field->type)) {
      return false;
    }
    break;
  case FIELD_VALUE:
  case FIELD_OPTIONAL_VALUE:
    pack_value(L, field->name);
    break;
  default:
    break;
  }
  if (lua_type(L, -1) != LUA_TSTRING) {
    return false;
  }
  *(struct field *)value = to_field(L, -1);
  return true;
}

// Returns false if the field is required.
static bool set_absent(enum field_type type, void *value) {
  if (type == FIELD_OPTIONAL_INTEGER) {
    *(long long *)value = MESSAGE_NONE;
  } else if (type == FIELD_OPTIONAL_STRING || type == FIELD_OPTIONAL_VALUE) {
    *(struct field *)value = field_of_text(NULL);
  } else {
    return false;
  }
  return true;
}

void bind_check_message(lua_State *L, int index, union message *message) {
  const struct message_definition *definition = check_definition(L, index);
  int table = index + 1;
  if (lua_isnoneornil(L, table)) {
    lua_settop(L, index);
    lua_newtable(L);
  }
  luaL_checktype(L, table, LUA_TTABLE);
  for (lua_pushnil(L); lua_next(L, table); lua_pop(L, 1)) {
    check_field_name(L, -2, definition);
  }
  luaL_checkstack(L, MESSAGE_FIELD_LIMIT + LUA_MINSTACK, NULL);
  message->type = (enum message_type)(definition - message_definitions);
  for (size_t i = 0; definition->fields[i].name; i++) {
    const struct field_definition *field = &definition->fields[i];
    lua_getfield(L, table, field->name);
    if (lua_isnil(L, -1)) {
      if (!set_absent(field->type, message_field(message, i))) {
        bind_raise(L, "the message %s lacks its field '%s'", definition->name, field->name);
      }
    } else if (!convert_field(L, field, message_field(message, i))) {
      bind_raise(L, "the field '%s' of the message %s has the wrong type", field->name,
                 definition->name);
    }
  }
}

static void push_list(lua_State *L, enum field_type type, struct field list) {
  lua_newtable(L);
  if (type == FIELD_INTEGERS) {
    for (size_t i = 0; i < message_integer_count(list); i++) {
      lua_pushinteger(L, message_integer_at(list, i));
      lua_rawseti(L, -2, (int)i + 1);
    }
    return;
  }
  struct field string;
  for (int i = 1; message_next_string(&list, &string); i++) {
    lua_pushlstring(L, string.data, string.length);
    lua_rawseti(L, -2, i);
  }
}

// A Lua value is pushed as its encoding.
static void push_field(lua_State *L, enum field_type type, const void *value) {
  const struct field *bytes = value;
  const long long *integer = value;
  if (type == FIELD_BOOLEAN) {
    lua_pushboolean(L, *(const bool *)value);
  } else if (type == FIELD_NUMBER) {
    lua_pushnumber(L, *(const double *)value);
  } else if (type == FIELD_INTEGER || (type == FIELD_OPTIONAL_INTEGER && *integer >= 0)) {
    lua_pushnumber(L, (double)*integer);
  } else if (type == FIELD_INTEGERS || type == FIELD_STRINGS) {
    push_list(L, type, *bytes);
  } else if (type == FIELD_STRING || (type != FIELD_OPTIONAL_INTEGER && bytes->length > 0)) {
    lua_pushlstring(L, bytes->data, bytes->length);
  } else {
    lua_pushnil(L);
  }
}

// The __index of a received message: an optional field may be absent, but no other key exists.
static int index_message(lua_State *L) {
  lua_pushliteral(L, "kind");
  lua_rawget(L, 1);
  check_field_name(L, 2, check_definition(L, -1));
  return 0;
}

// Decodes the Lua values in the table on top of the stack.
static bool decode_values(lua_State *L, const struct message_definition *definition) {
  for (const struct field_definition *field = definition->fields; field->name; field++) {
    if (field->type != FIELD_VALUE && field->type != FIELD_OPTIONAL_VALUE) {
      continue;
    }
    bind_push_function(L, CODEC, "decode");
    lua_getfield(L, -2, field->name);
    if (lua_isnil(L, -1)) {
      lua_pop(L, 2);
    } else if (lua_pcall(L, 1, 1, 0) == 0) {
      lua_setfield(L, -2, field->name);
    } else {
      return false;
    }
  }
  return true;
}

// All fields are copied before any Lua code runs, since a signal handler could read from the same
// link and so overwrite the frame.
bool bind_push_message(lua_State *L, const union message *message) {
  const struct message_definition *definition = &message_definitions[message->type];
  lua_newtable(L);
  bind_set_text(L, "kind", definition->name);
  for (size_t i = 0; definition->fields[i].name; i++) {
    push_field(L, definition->fields[i].type, message_field(message, i));
    lua_setfield(L, -2, definition->fields[i].name);
  }
  if (luaL_newmetatable(L, "distrun.message")) {
    lua_pushcfunction(L, index_message);
    lua_setfield(L, -2, "__index");
  }
  lua_setmetatable(L, -2);
  return decode_values(L, definition);
}
