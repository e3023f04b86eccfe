// Turns the output of a work that has succeeded into Lua values.
#pragma once

#include "bind/work.h"

// Pushes the results, and returns how many there are. `result` is the stack index of the work's
// tensor, or 0.
int results_push(lua_State *L, const struct work *work, int result, int group_size);

// Pushes the list of the strings that the members have sent. If `decode` is the stack index of a
// function, the list has decode(address, length) in place of each string that is not empty, which
// saves a copy.
void results_push_objects(lua_State *L, const struct request *request, int group_size, int decode);
