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

static void read_stack(lua_State *L, struct whereabouts *words) {
  size_t at = 0;
  lua_Debug frame;
  for (int level = 0; level < DEEPEST_LEVEL && lua_getstack(L, level, &frame); level++) {
    lua_getinfo(L, "Sln", &frame);
    if (!bind_is_users_frame(&frame)) {
      if (at == 0) {
        text_format(words->function, sizeof words->function, "%s", frame.name ? frame.name : "");
      }
      continue;
    }
    lua_Debug caller;
    if (lua_getstack(L, level + 1, &caller) && lua_getinfo(L, "S", &caller) &&
        bind_is_our_chunk(caller.source)) {
      frame.name = NULL;
    }
    if (at == 0) {
      bind_format_location(&frame, words->location, sizeof words->location);
      at = text_format(words->traceback, sizeof words->traceback, "stack traceback:");
    }
    at += describe_frame(&frame, words->traceback + at, sizeof words->traceback - at);
    if (sizeof words->traceback - at < 2 * sizeof words->location) {
      text_format(words->traceback + at, sizeof words->traceback - at, "\n  ...");
      break;
    }
  }
  if (at == 0 || strncmp(words->function, "__", 2) == 0) { // a metamethod is part of its line
    *words->function = '\0';
  }
}

static void clear(struct whereabouts *words) {
  *words->function = *words->location = *words->traceback = '\0';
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
static bool read_from_handler(struct whereabouts *words, const ucontext_t *context) {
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
  clear(words);
  if (sigsetjmp(escape, 1) != 0) {
    clear(words);
  } else if (L && lua_getstack(L, 0, &frame) && lua_getinfo(L, "S", &frame) && *frame.what == 'C') {
    read_stack(L, words);
    read = true;
  }
  for (size_t i = 0; i < LENGTH(fault_signals); i++) {
    sigaction(fault_signals[i], &before[i], NULL);
  }
  return read || !L;
}

static void read_between_statements(lua_State *L, struct whereabouts *words) {
  reading = true;
  clear(words);
  read_stack(L, words);
  *words->function = '\0'; // it is only passing through
  reading = false;
}

static void conclude(struct whereabouts *words, uint32_t question) {
  atomic_store(&words->answered, question);
  while (atomic_load(&words->holds)) {
    nanosleep(&(struct timespec){.tv_nsec = CLOCK_MILLISECOND}, NULL);
  }
}

static struct whereabouts *open_question(uint32_t *question) {
  struct whereabouts *words = node.self ? node_whereabouts(node.local_rank) : NULL;
  *question = words ? atomic_load(&words->asked) : 0;
  return words && *question != atomic_load(&words->answered) && !reading ? words : NULL;
}

void witness_answer(lua_State *L) {
  uint32_t question;
  struct whereabouts *words = open_question(&question);
  if (words) {
    if (!atomic_load(&words->is_last)) {
      read_between_statements(L, words);
    }
    conclude(words, question);
  }
}

void witness_note_end(lua_State *L) {
  struct whereabouts *words = node_whereabouts(node.local_rank);
  atomic_store(&words->is_last, true);
  read_between_statements(L, words);
}

static void on_question(int number, siginfo_t *details, void *context) {
  int saved_errno = errno;
  uint32_t question;
  struct whereabouts *words = open_question(&question);
  if (words && !interrupt_pass_to_script_thread(number)) {
    if (atomic_load(&words->is_last) ||
        (atomic_load(&words->is_blocked) && read_from_handler(words, context))) {
      conclude(words, question);
    } else {
      interrupt_soon();
    }
  }
  errno = saved_errno;
}

// The handler is gone by now, so a fault that happens again, or the signal raised again, is fatal.
static void on_crash(int number, siginfo_t *details, void *context) {
  struct whereabouts *words = node_whereabouts(node.local_rank);
  if (interrupt_is_on_script_thread() && !reading && read_from_handler(words, context)) {
    atomic_store(&words->is_last, true);
  }
  atomic_store(&words->end, number + 1);
  if (details->si_code <= 0) {
    (void)raise(number);
  }
}

static void forget_crashes(void) { // the child of a fork has no control memory
  for (size_t i = 0; i < LENGTH(crash_signals); i++) {
    (void)signal(crash_signals[i], SIG_DFL);
  }
  (void)signal(WHEREABOUTS_SIGNAL, SIG_DFL);
}

static pid_t noting_pid;

static void on_process_exit(int status, void *unused) {
  if (getpid() == noting_pid) {
    atomic_store(&node_whereabouts(node.local_rank)->end, W_EXITCODE(status & 0xff, 0) + 1);
  }
}

static void on_ending_signal(int number, siginfo_t *details, void *context) {
  if (getpid() == noting_pid) {
    if (details->si_code == SI_QUEUE) { // the job is over, and its launcher should get its status
      _exit(details->si_value.sival_int);
    }
    atomic_store(&node_whereabouts(node.local_rank)->end, number + 1);
  }
  (void)raise(number);
}

void witness_note_status(void) {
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

void witness_start(void) {
  const char *checks = getenv("DISTRUN_LINE_CHECKS");
  if (!checks || strcmp(checks, "0") != 0) {
    interrupt_reach_compiled_code();
  }
  sigaction(WHEREABOUTS_SIGNAL,
            &(struct sigaction){.sa_sigaction = on_question, .sa_flags = SA_SIGINFO | SA_RESTART},
            NULL);
  struct sigaction crash = {.sa_sigaction = on_crash,
                            .sa_flags = (int)(SA_SIGINFO | SA_RESETHAND | SA_NODEFER)};
  for (size_t i = 0; i < LENGTH(crash_signals); i++) {
    sigaction(crash_signals[i], &crash, NULL);
  }
  pthread_atfork(NULL, NULL, forget_crashes);
}
