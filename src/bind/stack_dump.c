// Reading the script's stack for the supervisor. A script that runs is read between two statements.
// One that is inside C code, or has crashed there, is read from the signal handler itself. That
// allocates nothing and changes nothing, but compiled code that calls C through the FFI leaves the
// stack out of date, so the reading is ready to fault.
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
#include "bind/interrupt.h"
#include "control/control.h"

#define DEEPEST_LEVEL 200

static const int fault_signals[] = {SIGSEGV, SIGBUS};
static const int crash_signals[] = {SIGSEGV, SIGBUS, SIGABRT, SIGILL, SIGFPE};
static sigjmp_buf escape;
static volatile sig_atomic_t reading;

static size_t describe_frame(const lua_Debug *frame, char *text, size_t capacity) {
  char location[256];
  bind_format_location(frame, location, sizeof location);
  if (*frame->what == 'm') {
    return text_format(text, capacity, "\n  %s: in main chunk", location);
  }
  // The name that a variable of ours has for the user's function would mean nothing to the user.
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
  if (at == 0 || strncmp(snapshot->function, "__", 2) == 0) { // a metamethod is part of its line
    *snapshot->function = '\0';
  }
}

static void clear(struct stack_snapshot *snapshot) {
  *snapshot->function = *snapshot->location = *snapshot->traceback = '\0';
}

static void on_fault(int number) {
  if (interrupt_is_on_script_thread()) {
    siglongjmp(escape, 1);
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

// Gives up unless the innermost frame is a C function, as it is whenever the stack is up to date.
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
  if (sigsetjmp(escape, 1) != 0) {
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
  *snapshot->function = '\0'; // it is only passing through
  reading = false;
}

static void conclude(struct stack_snapshot *snapshot, uint32_t request_id) {
  atomic_store(&snapshot->answered, request_id);
  while (atomic_load(&snapshot->holds)) {
    nanosleep(&(struct timespec){.tv_nsec = CLOCK_MILLISECOND}, NULL);
  }
}

static struct stack_snapshot *open_request(uint32_t *request_id) {
  struct stack_snapshot *snapshot = control.self ? control_stack_snapshot(control.slot) : NULL;
  *request_id = snapshot ? atomic_load(&snapshot->asked) : 0;
  return snapshot && *request_id != atomic_load(&snapshot->answered) && !reading ? snapshot : NULL;
}

void stack_dump_answer(lua_State *L) {
  uint32_t request_id;
  struct stack_snapshot *snapshot = open_request(&request_id);
  if (snapshot) {
    if (!atomic_load(&snapshot->is_final)) {
      read_between_statements(L, snapshot);
    }
    conclude(snapshot, request_id);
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
  struct stack_snapshot *snapshot = open_request(&request_id);
  if (snapshot && !interrupt_pass_to_script_thread(number)) {
    if (atomic_load(&snapshot->is_final) ||
        (atomic_load(&snapshot->is_blocked) && read_from_handler(snapshot, context))) {
      conclude(snapshot, request_id);
    } else {
      interrupt_soon();
    }
  }
  errno = saved_errno;
}

// The handler is gone by now, so a fault that happens again, or the signal raised again, is fatal.
static void on_crash(int number, siginfo_t *details, void *context) {
  struct stack_snapshot *snapshot = control_stack_snapshot(control.slot);
  if (interrupt_is_on_script_thread() && !reading && read_from_handler(snapshot, context)) {
    atomic_store(&snapshot->is_final, true);
  }
  atomic_store(&snapshot->end, number + 1);
  if (details->si_code <= 0) {
    (void)raise(number);
  }
}

static void forget_crashes(void) { // the child of a fork has no control memory
  for (size_t i = 0; i < LENGTH(crash_signals); i++) {
    (void)signal(crash_signals[i], SIG_DFL);
  }
  (void)signal(STACK_SNAPSHOT_SIGNAL, SIG_DFL);
}

static pid_t noting_pid;

static void on_process_exit(int status, void *unused) {
  if (getpid() == noting_pid) {
    atomic_store(&control_stack_snapshot(control.slot)->end, W_EXITCODE(status & 0xff, 0) + 1);
  }
}

static void on_ending_signal(int number, siginfo_t *details, void *context) {
  if (getpid() == noting_pid) {
    if (details->si_code == SI_QUEUE) { // the job is over, and its launcher should get its status
      _exit(details->si_value.sival_int);
    }
    atomic_store(&control_stack_snapshot(control.slot)->end, number + 1);
  }
  (void)raise(number);
}

void exit_status_record(void) {
  static const int numbers[] = {SIGTERM, SIGINT, SIGHUP, SIGQUIT};
  if (noting_pid) {
    return;
  }
  noting_pid = getpid();
  on_exit(on_process_exit, NULL);
  for (size_t i = 0; i < LENGTH(numbers); i++) {
    struct sigaction action;
    if (sigaction(numbers[i], NULL, &action) == 0 && action.sa_handler == SIG_DFL) {
      action = (struct sigaction){.sa_sigaction = on_ending_signal,
                                  .sa_flags = (int)(SA_RESETHAND | SA_SIGINFO)};
      sigaction(numbers[i], &action, NULL);
    }
  }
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
  pthread_atfork(NULL, NULL, forget_crashes);
}
