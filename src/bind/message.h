// Messages as Lua tables, with the fields that base/message_types.h defines.
#pragma once

#include "base/message.h"
#include "bind/bind.h"

// Reads the message's name at `index` and its table of fields after that. Raises an error if a
// field is missing, unknown or of the wrong type. The message points to values that stay on the
// stack.
void bind_check_message(lua_State *L, int index, union message *message);

// Pushes a table with the message's fields, and its name as `kind`. Reading any other key of that
// table raises an error. Returns false, with an error on the stack instead, if a Lua value in the
// message cannot be decoded.
bool bind_push_message(lua_State *L, const union message *message);
