// Signals for Lua: they are noted at once, and handled between statements or during a wait.
#pragma once

#include <lua.h>
#include <poll.h>
#include <stdbool.h>
#include <stdint.h>

// Names the state to interrupt, from its thread; NULL before it closes.
void interrupt_attach(lua_State *L);

// These four are for signal handlers. The state is NULL once it closes.
lua_State *interrupt_state(void);
bool interrupt_is_on_script_thread(void);
// Unless this is the script's thread, sends the signal there and returns true.
bool interrupt_pass_to_script_thread(int number);
// Stops the script before its next statement, to handle signals and answer the supervisor.
void interrupt_soon(void);

// Lets interrupt_soon stop compiled code too.
void interrupt_reach_compiled_code(void);

// Makes a write to a closed pipe fail in place of killing us. With `unless_output`, the process
// still ends if that pipe is its standard output, since Lua's print would never notice.
void interrupt_survive_broken_pipes(bool unless_output);

enum interrupt_action {
  INTERRUPT_DEFAULT, // as we inherited it
  INTERRUPT_IGNORE,  // which children do not inherit
  INTERRUPT_EXIT,    // with status 128 + the signal
  INTERRUPT_WAITS,   // handled during waits
  INTERRUPT_ALWAYS,  // also between statements, even in a compiled loop
};

// A signal that we inherited as ignored, as under nohup, stays so for all but INTERRUPT_ALWAYS.
void interrupt_set(int number, enum interrupt_action action);

bool interrupt_is_pending(void);
// The next signal to handle, or 0.
int interrupt_take(void);
// Calls distrun.signal's `dispatch` if a signal is pending. False, with the error on the stack, if
// a handler raised.
bool interrupt_handle(lua_State *L);

// poll() until `deadline`. Returns -1 at once if a signal is or becomes pending.
int interrupt_poll(struct pollfd *descriptors, nfds_t count, uint64_t deadline);
