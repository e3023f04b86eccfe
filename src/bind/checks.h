// A Lua rank's side of `--checks behind`: it tells the supervisor what the ids in its call log
// stand for, and waits for the checker where a mismatch must not go unnoticed.
#pragma once

#include "bind/work.h"

static inline bool checks_are_behind(void) { return control.shared && control.shared->call_logs; }

// Prepares a work's call for the call log, if its group may use a library. Checks must be behind.
void checks_describe_call(lua_State *L, struct work *work);
// Copies the source line that has this id in the call log.
void checks_copy_location(lua_State *L, uint32_t id, char *location, size_t capacity);
// Comes before a failed call raises its error, which may be what a mismatch has caused. If there is
// a mismatch, it does not return.
void checks_await_after_failure(lua_State *L);
