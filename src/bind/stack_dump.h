// A rank tells its supervisor where its script is: when asked, when it exits and when it crashes.
#pragma once

#include <lua.h>

// Starts answering. Only for a rank with a supervisor, on the script's thread.
void witness_start(void);
// Leaves word of how this process ends, for a supervisor that is not its parent.
void witness_note_status(void);
// Answers an open question, if there is one, between two statements of `L`.
void witness_answer(lua_State *L);
// Leaves word of where the script is about to end.
void witness_note_end(lua_State *L);
