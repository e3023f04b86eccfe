// Signals for Lua. A signal is recorded when it arrives, and its Lua handler runs later: between
// two statements, or during a wait.
#pragma once

#include <lua.h>
#include <poll.h>
#include <stdbool.h>
#include <stdint.h>

// Sets the Lua state that signals interrupt. Call it on the script's thread, and call it with NULL
// before the state closes.
void interrupt_attach(lua_State *L);

// Signal handlers may call the next four functions. interrupt_state returns NULL once the state is
// closing.
lua_State *interrupt_state(void);
bool interrupt_is_on_script_thread(void);
// Unless this is the script's thread, sends the signal there and returns true.
bool interrupt_pass_to_script_thread(int number);
// Stops the script before its next statement, to handle signals and answer the supervisor.
void interrupt_soon(void);

// Lets interrupt_soon stop compiled code too.
void interrupt_reach_compiled_code(void);

// Makes a write to a closed pipe fail, where it would otherwise kill the process. With
// `unless_output`, the process still ends if that pipe is its standard output, since Lua's print
// would never notice the failure.
void interrupt_survive_broken_pipes(bool unless_output);

enum interrupt_action {
  INTERRUPT_DEFAULT, // the action that this process inherited
  INTERRUPT_IGNORE,  // ignore the signal, in a way that children do not inherit
  INTERRUPT_EXIT,    // exit with the status 128 + the signal's number
  INTERRUPT_WAITS,   // run the Lua handler during the next wait
  INTERRUPT_ALWAYS,  // also run the Lua handler between statements, even in a compiled loop
};

// Sets the action for a signal. A signal that we inherited as ignored, as under nohup, stays
// ignored, unless it is SIGINT or SIGQUIT or the action is INTERRUPT_ALWAYS.
void interrupt_set(int number, enum interrupt_action action);

// Whether any signal has a Lua handler.
bool interrupt_has_handlers(void);
bool interrupt_is_pending(void);
// Returns the next pending signal and clears it, or returns 0.
int interrupt_take(void);
// Calls `dispatch` of distrun.process.signal if a signal is pending. If a handler raises an error,
// returns false with that error on the stack.
bool interrupt_handle(lua_State *L);

// Like poll(), but waits until `deadline`. Returns -1 at once if a signal is pending or becomes
// pending.
int interrupt_poll(struct pollfd *descriptors, nfds_t count, uint64_t deadline);
