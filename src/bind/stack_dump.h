// A rank tells its supervisor where its script is: when asked, when it exits and when it crashes.
#pragma once

#include <lua.h>

// Starts answering. Only for a rank with a supervisor, on the script's thread.
void stack_dump_start(void);
// Leaves word of how this process ends, for a supervisor that is not its parent.
void exit_status_record(void);
// Answers an open question, if there is one, between two statements of `L`.
void stack_dump_answer(lua_State *L);
// Leaves word of where the script is about to end.
void stack_dump_at_exit(lua_State *L);
