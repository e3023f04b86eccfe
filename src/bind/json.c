// Encodes and decodes JSON with Jansson, which keeps every digit of a number.
#include <jansson.h>
#include <stdlib.h>

#include "bind/bind.h"

#define DEPTH_LIMIT 100

// A reference to the metatable that marks an empty table as an object. Without it, an empty table
// is a list.
static int object_marker;

struct encoder {
  lua_State *L;
  int digits; // enough digits for every real so far to be read back exactly
  struct error error;
};

static json_t *cannot_encode(struct encoder *encoder, const char *what) {
  error_set(&encoder->error, "JSON cannot hold %s", what);
  return NULL;
}

static json_t *encode_number(struct encoder *encoder, struct scalar number) {
  if (number.kind != SCALAR_REAL) {
    if (number.kind == SCALAR_UNSIGNED && number.bits > INT64_MAX) {
      return cannot_encode(encoder, "an integer of 2^63 or more");
    }
    return json_integer((json_int_t)number.bits);
  }
  if (!isfinite(number.real)) {
    return cannot_encode(encoder, "NaN or an infinity");
  }
  if (number.real == trunc(number.real) && fabs(number.real) <= (double)BIND_WHOLE_LIMIT) {
    return json_integer((json_int_t)number.real);
  }
  for (char text[32]; encoder->digits < 17; encoder->digits++) {
    text_format(text, sizeof text, "%.*g", encoder->digits, number.real);
    if (strtod(text, NULL) == number.real) {
      break;
    }
  }
  return json_real(number.real);
}

static json_t *encode_text(struct encoder *encoder, int index) {
  size_t length;
  const char *text = lua_tolstring(encoder->L, index, &length);
  json_t *value = json_stringn(text, length);
  if (!value) {
    return cannot_encode(encoder, "a string that is not UTF-8");
  }
  return value;
}

static bool is_list(lua_State *L) {
  if (lua_getmetatable(L, -1)) {
    lua_rawgeti(L, LUA_REGISTRYINDEX, object_marker);
    bool marked = lua_rawequal(L, -1, -2);
    lua_pop(L, 2);
    if (marked) {
      return false;
    }
  }
  size_t length = lua_objlen(L, -1);
  size_t entries = 0;
  bool numbered = true;
  for (lua_pushnil(L); lua_next(L, -2); lua_pop(L, 1)) {
    double key = lua_type(L, -2) == LUA_TNUMBER ? lua_tonumber(L, -2) : 0;
    numbered &= key >= 1 && key <= (double)length && key == trunc(key);
    entries++;
  }
  return numbered && entries == length;
}

static json_t *encode_value(struct encoder *encoder, int depth);

// Adds the key and the value on top of the stack to `object`. Returns false on failure.
static bool encode_member(struct encoder *encoder, json_t *object, int depth) {
  lua_State *L = encoder->L;
  if (!lua_isstring(L, -2)) {
    cannot_encode(encoder, "a key that is not a string or a number");
    return false;
  }
  json_t *value = encode_value(encoder, depth);
  // Convert a copy of the key to text, since lua_next needs the original unchanged.
  lua_pushvalue(L, -2);
  size_t length;
  const char *key = lua_tolstring(L, -1, &length);
  if (value && json_object_getn(object, key, length)) {
    json_decref(value);
    value = cannot_encode(encoder, "the same key as a number and as a string");
  }
  bool added = false;
  if (value) {
    added = json_object_setn_new(object, key, length, value) == 0;
    if (!added) {
      cannot_encode(encoder, "a key that is not UTF-8");
    }
  }
  lua_pop(L, 1);
  return added;
}

static json_t *encode_table(struct encoder *encoder, int depth) {
  lua_State *L = encoder->L;
  if (depth > DEPTH_LIMIT || !lua_checkstack(L, 8)) {
    return cannot_encode(encoder, "a table that contains itself, or is nested over 100 deep");
  }
  int top = lua_gettop(L);
  bool succeeded = true;
  json_t *table = is_list(L) ? json_array() : json_object();
  if (json_is_array(table)) {
    for (int i = 1; succeeded && i <= (int)lua_objlen(L, top); i++, lua_pop(L, 1)) {
      lua_rawgeti(L, top, i);
      succeeded = json_array_append_new(table, encode_value(encoder, depth)) == 0;
    }
  } else {
    for (lua_pushnil(L); succeeded && lua_next(L, top); lua_pop(L, 1)) {
      succeeded = encode_member(encoder, table, depth);
    }
  }
  lua_settop(L, top);
  if (!succeeded) {
    json_decref(table);
    return NULL;
  }
  return table;
}

// Encodes the value on top of the stack.
static json_t *encode_value(struct encoder *encoder, int depth) {
  lua_State *L = encoder->L;
  int type = lua_type(L, -1);
  struct scalar number;
  if (type == LUA_TNIL || (type == LUA_TLIGHTUSERDATA && !lua_touserdata(L, -1))) {
    return json_null();
  }
  if (type == LUA_TBOOLEAN) {
    return json_boolean(lua_toboolean(L, -1));
  }
  if (type == LUA_TSTRING) {
    return encode_text(encoder, -1);
  }
  if (type == LUA_TTABLE) {
    return encode_table(encoder, depth + 1);
  }
  if (bind_to_scalar(L, -1, &number)) {
    return encode_number(encoder, number);
  }
  return cannot_encode(encoder, bind_describe(L, -1));
}

// json_encode(value, indent) returns the JSON text. An indent of 0 makes it compact.
static int encode(lua_State *L) {
  size_t indent = (size_t)luaL_checkinteger(L, 2);
  lua_settop(L, 1);
  struct encoder encoder = {.L = L, .digits = 15, .error = {"out of memory"}};
  json_t *value = encode_value(&encoder, 0);
  size_t layout = indent ? JSON_INDENT(indent) : JSON_COMPACT;
  size_t flags = JSON_ENCODE_ANY | JSON_SORT_KEYS | layout | JSON_REAL_PRECISION(encoder.digits);
  char *text = value ? json_dumps(value, flags) : NULL;
  json_decref(value);
  if (!text) {
    bind_raise(L, "json.encode: %s", encoder.error.text);
  }
  lua_pushstring(L, text);
  free(text);
  return 1;
}

// Jansson limits the depth of what it parses, which keeps this recursion within Lua's stack.
static void push_value(lua_State *L, json_t *value) {
  luaL_checkstack(L, 8, NULL);
  if (json_is_object(value)) {
    lua_newtable(L);
    const char *key;
    json_t *member;
    json_object_foreach (value, key, member) {
      push_value(L, member);
      lua_setfield(L, -2, key);
    }
    if (json_object_size(value) == 0) {
      lua_rawgeti(L, LUA_REGISTRYINDEX, object_marker);
      lua_setmetatable(L, -2);
    }
  } else if (json_is_array(value)) {
    lua_createtable(L, (int)json_array_size(value), 0);
    for (size_t i = 0; i < json_array_size(value); i++) {
      push_value(L, json_array_get(value, i));
      lua_rawseti(L, -2, (int)i + 1);
    }
  } else if (json_is_string(value)) {
    lua_pushlstring(L, json_string_value(value), json_string_length(value));
  } else if (json_is_real(value)) {
    bind_push_scalar(L, scalar_real(json_real_value(value)));
  } else if (json_is_integer(value)) {
    bind_push_scalar(L, scalar_integer(true, (uint64_t)json_integer_value(value)));
  } else if (json_is_null(value)) {
    lua_pushlightuserdata(L, NULL);
  } else {
    lua_pushboolean(L, json_is_true(value));
  }
}

static int decode(lua_State *L) {
  size_t length;
  const char *text = luaL_checklstring(L, 1, &length);
  json_error_t error;
  json_t *value = json_loadb(text, length, JSON_DECODE_ANY | JSON_ALLOW_NUL, &error);
  if (!value) {
    bind_raise(L, "json.decode: line %d, column %d: %s", error.line, error.column, error.text);
  }
  push_value(L, value);
  json_decref(value);
  return 1;
}

static int repair_utf8(lua_State *L) {
  size_t length;
  const char *text = luaL_checklstring(L, 1, &length);
  char *copy = memcpy(lua_newuserdata(L, length), text, length);
  text_repair_utf8(copy, length);
  lua_pushlstring(L, copy, length);
  return 1;
}

void bind_open_json(lua_State *L) {
  luaL_register(
      L, NULL,
      (luaL_Reg[]){
          {"json_encode", encode}, {"json_decode", decode}, {"repair_utf8", repair_utf8}, {0}});
  lua_pushlightuserdata(L, NULL);
  lua_setfield(L, -2, "json_null");
  bind_push_section(L, "json_object");
  object_marker = luaL_ref(L, LUA_REGISTRYINDEX);
}
