// A rank tells its supervisor where its script is: when the supervisor asks, when the rank exits,
// and when it crashes.
#pragma once

#include <lua.h>

// Installs the signal handlers. Only a rank that has a supervisor may call this, on the script's
// thread.
void stack_dump_start(void);
// Answers the supervisor's request, if one is open. It must be called between two statements of
// `L`.
void stack_dump_answer(lua_State *L);
// Writes a final snapshot, which shows where the script is about to end.
void stack_dump_at_exit(lua_State *L);
