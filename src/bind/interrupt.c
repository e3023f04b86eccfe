// Delivers signals to Lua. A signal handler sets a hook, but compiled Lua code ignores hooks. While
// LuaJIT's profiler runs in line mode, however, compiled code checks a flag on each new line, and
// leaves its trace if SIGPROF has set that flag. So this file starts the profiler with an interval
// that never ends, and the handler raises SIGPROF itself after it has set the hook.
#include "bind/interrupt.h"

#include <errno.h>
#include <luajit.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <unistd.h>

#include "base/clock.h"
#include "bind/bind.h"
#include "bind/stack_dump.h"

static lua_State *volatile state;
static pthread_t script_thread;
static bool profiling;
// The hook that ours has replaced, such as that of a debugger or a coverage tool.
static struct {
  lua_Hook function;
  int mask, count;
} scripts_hook;
static _Atomic uint64_t pending; // bit n - 1 for signal n
static volatile sig_atomic_t actions[NSIG];
static int handler_count;
static enum { UNSEEN, WAS_DEFAULT, WAS_IGNORED } inherited[NSIG];

void interrupt_attach(lua_State *L) {
  state = L;
  script_thread = pthread_self();
}

lua_State *interrupt_state(void) { return state; }

bool interrupt_is_on_script_thread(void) { return pthread_equal(pthread_self(), script_thread); }

bool interrupt_pass_to_script_thread(int number) {
  return !interrupt_is_on_script_thread() && pthread_kill(script_thread, number) == 0;
}

bool interrupt_has_handlers(void) { return handler_count > 0; }

bool interrupt_is_pending(void) { return atomic_load(&pending) != 0; }

int interrupt_take(void) {
  int number = __builtin_ffsll((long long)atomic_load(&pending));
  if (number) {
    atomic_fetch_and(&pending, ~(UINT64_C(1) << (number - 1)));
  }
  return number;
}

bool interrupt_handle(lua_State *L) {
  if (!interrupt_is_pending()) {
    return true;
  }
  bind_push_function(L, "distrun.process.signal", "dispatch");
  return lua_pcall(L, 0, 0, 0) == 0;
}

static void between_statements(lua_State *L, lua_Debug *where) {
  stack_dump_answer(L);
  // distrun's own modules are not written to be re-entered. So the hook stays set, and handles the
  // signal once the user's code runs again.
  if (lua_getinfo(L, "S", where) && bind_is_our_chunk(where->source) && interrupt_is_pending()) {
    return;
  }
  lua_sethook(L, scripts_hook.function, scripts_hook.mask, scripts_hook.count);
  if (!interrupt_handle(L)) {
    lua_error(L);
  }
}

void interrupt_soon(void) {
  lua_State *L = state;
  if (!L) {
    return;
  }
  if (lua_gethook(L) != between_statements) {
    scripts_hook.function = lua_gethook(L);
    scripts_hook.mask = lua_gethookmask(L);
    scripts_hook.count = lua_gethookcount(L);
  }
  lua_sethook(L, between_statements, LUA_MASKCOUNT, 1);
  if (profiling) {
    (void)raise(SIGPROF);
  }
}

static void on_signal(int number) {
  int saved_errno = errno;
  if (actions[number] == INTERRUPT_EXIT) {
    _exit(128 + number);
  } else if (actions[number] == INTERRUPT_IGNORE) {
    return;
  } else if (!interrupt_pass_to_script_thread(number)) {
    atomic_fetch_or(&pending, UINT64_C(1) << (number - 1));
    if (actions[number] == INTERRUPT_ALWAYS) {
      interrupt_soon();
    }
  }
  errno = saved_errno;
}

static void install(int number, void (*handler)(int)) {
  sigaction(number, &(struct sigaction){.sa_handler = handler, .sa_flags = SA_RESTART}, NULL);
}

static void ignore_sample(void *unused, lua_State *L, int samples, int vm_state) {}

static void do_nothing(int number) {}

void interrupt_reach_compiled_code(void) {
  if (!profiling) {
    // LuaJIT restores this handler when a profiler stops. That matters if the script starts and
    // stops a profiler of its own, since our SIGPROF would then end the process.
    install(SIGPROF, do_nothing);
    luaJIT_profile_start(state, "li2000000000", ignore_sample, NULL);
    profiling = true;
  }
}

void interrupt_set(int number, enum interrupt_action action) {
  struct sigaction before;
  if (inherited[number] == UNSEEN && sigaction(number, NULL, &before) == 0) {
    inherited[number] = before.sa_handler == SIG_IGN ? WAS_IGNORED : WAS_DEFAULT;
  }
  if (action == INTERRUPT_ALWAYS) {
    interrupt_reach_compiled_code();
  }
  handler_count += (action >= INTERRUPT_WAITS) - (actions[number] >= INTERRUPT_WAITS);
  actions[number] = (sig_atomic_t)action;
  // A shell starts background jobs with INT and QUIT ignored, but `kill -INT` must still work.
  bool stays_ignored = inherited[number] == WAS_IGNORED && action != INTERRUPT_ALWAYS &&
                       number != SIGINT && number != SIGQUIT;
  if (stays_ignored) {
    install(number, SIG_IGN);
  } else if (action == INTERRUPT_DEFAULT) {
    install(number, SIG_DFL);
  } else {
    install(number, on_signal);
  }
}

static void exit_if_output_is_closed(int number) {
  static const char message[] = "distrun: cannot write standard output: Broken pipe\n";
  int saved_errno = errno;
  struct pollfd output = {.fd = STDOUT_FILENO};
  if (poll(&output, 1, 0) == 1 && output.revents & (POLLERR | POLLHUP)) {
    (void)!write(STDERR_FILENO, message, sizeof message - 1);
    _exit(128 + number);
  }
  errno = saved_errno;
}

// This installs a handler and not SIG_IGN, because children would inherit SIG_IGN.
void interrupt_survive_broken_pipes(bool unless_output) {
  install(SIGPIPE, unless_output ? exit_if_output_is_closed : do_nothing);
}

int interrupt_poll(struct pollfd *descriptors, nfds_t count, uint64_t deadline) {
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, &before);
  uint64_t now = clock_now();
  struct timespec left = clock_timespec(deadline > now ? deadline - now : 0);
  int ready = -1;
  if (!interrupt_is_pending()) {
    ready = ppoll(descriptors, count, deadline == CLOCK_NEVER ? NULL : &left, &before);
  }
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  return ready;
}
