// Writes a snapshot of the script's stack for the supervisor.
//
// The stack of a running script is read between two statements. If the script is inside C code, or
// has crashed there, the signal handler itself reads the stack. That allocates nothing and changes
// nothing. But compiled Lua that calls C through the FFI leaves the stack out of date, so the
// handler is prepared for the read to fault.
#include "bind/stack_dump.h"

#include <dlfcn.h>
#include <errno.h>
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <ucontext.h>
#include <unistd.h>

#include "base/clock.h"
#include "bind/bind.h"
#include "bind/exit_status.h"
#include "bind/interrupt.h"
#include "control/control.h"

#define DEEPEST_LEVEL 200

static const int fault_signals[] = {SIGSEGV, SIGBUS};
static const int crash_signals[] = {SIGSEGV, SIGBUS, SIGABRT, SIGILL, SIGFPE};
static sigjmp_buf fault_return;
static volatile sig_atomic_t reading;

static size_t describe_frame(const lua_Debug *frame, char *text, size_t capacity) {
  char location[256];
  bind_format_location(frame, location, sizeof location);
  if (*frame->what == 'm') {
    return text_format(text, capacity, "\n  %s: in main chunk", location);
  }
  // read_stack clears the name if distrun's own code called the function. It would be the name of
  // one of our variables, which means nothing to the user.
  if (frame->name) {
    return text_format(text, capacity, "\n  %s: in function '%s'", location, frame->name);
  }
  return text_format(text, capacity, "\n  %s: in the function at line %d", location,
                     frame->linedefined);
}

static void read_stack(lua_State *L, struct stack_snapshot *snapshot) {
  size_t at = 0;
  lua_Debug frame;
  for (int level = 0; level < DEEPEST_LEVEL && lua_getstack(L, level, &frame); level++) {
    lua_getinfo(L, "Sln", &frame);
    if (!bind_is_users_frame(&frame)) {
      if (at == 0) {
        text_format(snapshot->function, sizeof snapshot->function, "%s",
                    frame.name ? frame.name : "");
      }
      continue;
    }
    lua_Debug caller;
    if (lua_getstack(L, level + 1, &caller) && lua_getinfo(L, "S", &caller) &&
        bind_is_our_chunk(caller.source)) {
      frame.name = NULL;
    }
    if (at == 0) {
      bind_format_location(&frame, snapshot->location, sizeof snapshot->location);
      at = text_format(snapshot->traceback, sizeof snapshot->traceback, "stack traceback:");
    }
    at += describe_frame(&frame, snapshot->traceback + at, sizeof snapshot->traceback - at);
    if (sizeof snapshot->traceback - at < 2 * sizeof snapshot->location) {
      text_format(snapshot->traceback + at, sizeof snapshot->traceback - at, "\n  ...");
      break;
    }
  }
  // Name no function if the stack has no frame of the user's. Do not name a metamethod either,
  // since the user sees it only as an operator on the line.
  if (at == 0 || strncmp(snapshot->function, "__", 2) == 0) {
    *snapshot->function = '\0';
  }
}

static void clear(struct stack_snapshot *snapshot) {
  *snapshot->function = '\0';
  *snapshot->location = '\0';
  *snapshot->traceback = '\0';
}

static void on_fault(int number) {
  if (interrupt_is_on_script_thread()) {
    siglongjmp(fault_return, 1);
  }
}

// Compiled Lua is the only code that belongs to no file.
static bool is_in_compiled_code(const ucontext_t *context) {
  void *address = NULL;
#if defined(__x86_64__)
  memcpy(&address, &context->uc_mcontext.gregs[REG_RIP], sizeof address);
#elif defined(__aarch64__)
  memcpy(&address, &context->uc_mcontext.pc, sizeof address);
#endif
  return address && !dladdr(address, &(Dl_info){0});
}

// Returns whether the snapshot is complete. It reads the stack only if the innermost frame is a C
// function, which is so whenever the stack is up to date.
static bool read_from_handler(struct stack_snapshot *snapshot, const ucontext_t *context) {
  if (is_in_compiled_code(context)) {
    return false;
  }
  struct sigaction before[LENGTH(fault_signals)];
  for (size_t i = 0; i < LENGTH(fault_signals); i++) {
    sigaction(fault_signals[i], &(struct sigaction){.sa_handler = on_fault}, &before[i]);
  }
  lua_State *L = interrupt_state();
  volatile bool read = false;
  lua_Debug frame;
  clear(snapshot);
  if (sigsetjmp(fault_return, 1) != 0) {
    clear(snapshot);
  } else if (L && lua_getstack(L, 0, &frame) && lua_getinfo(L, "S", &frame) && *frame.what == 'C') {
    read_stack(L, snapshot);
    read = true;
  }
  for (size_t i = 0; i < LENGTH(fault_signals); i++) {
    sigaction(fault_signals[i], &before[i], NULL);
  }
  return read || !L;
}

static void read_between_statements(lua_State *L, struct stack_snapshot *snapshot) {
  reading = true;
  clear(snapshot);
  read_stack(L, snapshot);
  *snapshot->function = '\0'; // the script is running, and not waiting in that function
  reading = false;
}

// Marks the request as answered. If the job is ending, then pauses until the supervisor lets this
// rank go on.
static void finish_request(struct stack_snapshot *snapshot, uint32_t request_id) {
  atomic_store(&snapshot->answered_id, request_id);
  while (atomic_load(&snapshot->pauses)) {
    nanosleep(&(struct timespec){.tv_nsec = CLOCK_MILLISECOND}, NULL);
  }
}

// Returns this rank's snapshot if it has an unanswered request and is not being written, or else
// NULL.
static struct stack_snapshot *find_open_request(uint32_t *request_id) {
  if (!control.self) {
    return NULL;
  }
  struct stack_snapshot *snapshot = control_stack_snapshot(control.slot);
  *request_id = atomic_load(&snapshot->request_id);
  if (*request_id == atomic_load(&snapshot->answered_id) || reading) {
    return NULL;
  }
  return snapshot;
}

void stack_dump_answer(lua_State *L) {
  uint32_t request_id;
  struct stack_snapshot *snapshot = find_open_request(&request_id);
  if (snapshot) {
    if (!atomic_load(&snapshot->is_final)) {
      read_between_statements(L, snapshot);
    }
    finish_request(snapshot, request_id);
  }
}

void stack_dump_at_exit(lua_State *L) {
  struct stack_snapshot *snapshot = control_stack_snapshot(control.slot);
  atomic_store(&snapshot->is_final, true);
  read_between_statements(L, snapshot);
}

static void on_request(int number, siginfo_t *details, void *context) {
  int saved_errno = errno;
  uint32_t request_id;
  struct stack_snapshot *snapshot = find_open_request(&request_id);
  if (snapshot && !interrupt_pass_to_script_thread(number)) {
    if (atomic_load(&snapshot->is_final) ||
        (atomic_load(&snapshot->is_blocked) && read_from_handler(snapshot, context))) {
      finish_request(snapshot, request_id);
    } else {
      interrupt_soon();
    }
  }
  errno = saved_errno;
}

// SA_RESETHAND has removed this handler by the time it runs. After it returns, a real fault happens
// again and ends the process. A signal that a process has sent does not repeat, so it is raised
// again.
static void on_crash(int number, siginfo_t *details, void *context) {
  struct stack_snapshot *snapshot = control_stack_snapshot(control.slot);
  if (interrupt_is_on_script_thread() && !reading && read_from_handler(snapshot, context)) {
    atomic_store(&snapshot->is_final, true);
  }
  exit_status_publish(W_EXITCODE(0, number));
  if (details->si_code <= 0) {
    (void)raise(number);
  }
}

// Runs in the child of a fork, which has no control memory.
static void remove_handlers(void) {
  for (size_t i = 0; i < LENGTH(crash_signals); i++) {
    (void)signal(crash_signals[i], SIG_DFL);
  }
  (void)signal(STACK_SNAPSHOT_SIGNAL, SIG_DFL);
}

void stack_dump_start(void) {
  const char *checks = getenv("DISTRUN_LINE_CHECKS");
  if (!checks || strcmp(checks, "0") != 0) {
    interrupt_reach_compiled_code();
  }
  sigaction(STACK_SNAPSHOT_SIGNAL,
            &(struct sigaction){.sa_sigaction = on_request, .sa_flags = SA_SIGINFO | SA_RESTART},
            NULL);
  struct sigaction crash = {.sa_sigaction = on_crash,
                            .sa_flags = (int)(SA_SIGINFO | SA_RESETHAND | SA_NODEFER)};
  for (size_t i = 0; i < LENGTH(crash_signals); i++) {
    sigaction(crash_signals[i], &crash, NULL);
  }
  pthread_atfork(NULL, NULL, remove_handlers);
}
