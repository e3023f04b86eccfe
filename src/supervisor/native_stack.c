// The supervisor itself is the tracer, and not a helper process, because most systems let only an
// ancestor trace a process. We stop the process ourselves, since libdw would wait without a limit
// for one that hangs in the kernel.
#include "supervisor/native_stack.h"

#include <elf.h>
#include <elfutils/libdwfl.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/user.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/library.h"
#include "base/process.h"

#define FRAME_LIMIT 64
#define STOP_TIMEOUT (200 * CLOCK_MILLISECOND)
#define LATE_LIMIT 1024
// The kernel's code for a system call that starts again, unless a signal handler runs first.
#define ERESTARTNOHAND 514

// clang-format off
#define DW_FUNCTIONS(X)                                                                            \
  X(begin) X(end) X(linux_proc_find_elf) X(linux_proc_report) X(report_end) X(linux_proc_attach)   \
  X(getthread_frames) X(frame_pc) X(addrmodule) X(module_addrname) X(module_getsrc) X(lineinfo)    \
  X(module_info) X(errmsg)
// clang-format on

static struct {
#define X(name) __typeof__(dwfl_##name) *name; // NOLINT(bugprone-macro-parentheses)
  DW_FUNCTIONS(X)
#undef X
} dw;

static const struct library_symbol dw_symbols[] = {
#define X(name) {"dwfl_" #name, (void *)&dw.name},
    DW_FUNCTIONS(X)
#undef X
        {0}};
static struct library dw_library = {
    .soname = "libdw.so.1", .variable = "DISTRUN_DW_LIBRARY", .symbols = dw_symbols};

static char *(*demangle)(const char *name, char *buffer, size_t *length, int *status);
static const struct library_symbol cxx_symbols[] = {{"__cxa_demangle", (void *)&demangle}, {0}};
static struct library cxx_library = {
    .soname = "libstdc++.so.6", .variable = "", .symbols = cxx_symbols};

struct frames {
  Dwarf_Addr addresses[FRAME_LIMIT];
  int count;
};

// The processes that we still trace, because they have not stopped yet.
static pid_t late[LATE_LIMIT];

// libdw's own search may download files, which takes too long here.
static int find_no_debug_file(Dwfl_Module *module, void **data, const char *name, Dwarf_Addr base,
                              const char *file, const char *link, GElf_Word checksum,
                              char **found) {
  return -1;
}

// A stop makes a few system calls, such as epoll_wait, fail with EINTR. This has them start again.
static void undo_interruption(pid_t pid) {
#ifdef __x86_64__
  struct user_regs_struct registers;
  if (ptrace(PTRACE_GETREGS, pid, NULL, &registers) == 0 && (long)registers.orig_rax >= 0 &&
      (long)registers.rax == -EINTR) {
    registers.rax = (unsigned long)-ERESTARTNOHAND;
    ptrace(PTRACE_SETREGS, pid, NULL, &registers);
  }
#endif
}

// A call that starts again has its whole timeout again, so the usual timed waits are left alone.
// Where the interruption cannot be undone, so is every call but a sleep.
static bool may_be_harmed(pid_t pid) {
  long call = process_system_call(pid);
#ifdef __x86_64__
  return call == SYS_epoll_wait || call == SYS_epoll_pwait || call == SYS_rt_sigtimedwait ||
         call == SYS_semtimedop || call == SYS_io_getevents;
#else
  return call >= 0 && !process_call_is_sleep(call);
#endif
}

// The process may have stopped for a signal instead, which it must still get.
static void detach(pid_t pid, int wait_status) {
  bool is_our_stop = wait_status >> 16 == PTRACE_EVENT_STOP;
  if (is_our_stop) {
    undo_interruption(pid);
  }
  ptrace(PTRACE_DETACH, pid, NULL, (long)(is_our_stop ? 0 : WSTOPSIG(wait_status)));
}

static pid_t *find_late(pid_t pid) {
  for (int i = 0; i < LATE_LIMIT; i++) {
    if (late[i] == pid) {
      return &late[i];
    }
  }
  return NULL;
}

bool native_stack_release(pid_t pid, int wait_status) {
  pid_t *entry = dw_library.state == LIBRARY_LOADED ? find_late(pid) : NULL;
  if (!entry) {
    return false;
  }
  *entry = 0;
  if (WIFSTOPPED(wait_status)) {
    detach(pid, wait_status);
  }
  return WIFSTOPPED(wait_status);
}

// An exit is not taken here, since the supervisor must see it.
static bool stop(pid_t pid, int *wait_status, struct error *error) {
  pid_t *entry = find_late(0);
  if (entry && !find_late(pid)) {
    if (ptrace(PTRACE_SEIZE, pid, NULL, NULL) < 0) {
      return error_set(
          error,
          "the system forbids ptrace (%s; see kernel.yama.ptrace_scope), or a debugger is attached",
          strerror(errno));
    }
    ptrace(PTRACE_INTERRUPT, pid, NULL, NULL);
    for (uint64_t deadline = clock_now() + STOP_TIMEOUT; clock_now() < deadline; usleep(100)) {
      siginfo_t info = {0};
      if (waitid(P_PID, (id_t)pid, &info, WSTOPPED | WNOHANG | __WALL) == 0 && info.si_pid) {
        *wait_status = info.si_status << 8 | 0x7f;
        return true;
      }
    }
    *entry = pid;
  }
  return error_set(error, "it does not stop, as when it hangs in a driver or a file system");
}

static int add_frame(Dwfl_Frame *frame, void *context) {
  struct frames *frames = context;
  Dwarf_Addr address;
  bool is_innermost;
  if (!dw.frame_pc(frame, &address, &is_innermost)) {
    return DWARF_CB_ABORT;
  }
  frames->addresses[frames->count++] = address - !is_innermost; // inside the call, and not after it
  return frames->count < FRAME_LIMIT ? DWARF_CB_OK : DWARF_CB_ABORT;
}

static void append_frame(Dwfl *session, Dwarf_Addr address, struct buffer *text) {
  Dwfl_Module *module = dw.addrmodule(session, address);
  const char *name = module ? dw.module_addrname(module, address) : NULL;
  Dwfl_Line *source = module ? dw.module_getsrc(module, address) : NULL;
  int line = 0;
  const char *file = source ? dw.lineinfo(source, NULL, &line, NULL, NULL, NULL) : NULL;
  const char *binary =
      module ? dw.module_info(module, NULL, NULL, NULL, NULL, NULL, NULL, NULL) : NULL;
  struct error error;
  bool is_mangled = name && strncmp(name, "_Z", 2) == 0 && library_load(&cxx_library, &error);
  char *readable = is_mangled ? demangle(name, NULL, NULL, NULL) : NULL;
  name = readable ? readable : name;
  size_t room = 3 * (size_t)PATH_MAX;
  text->length += text_format(buffer_reserve(text, room), room, "%.300s\t%s\t%d\t%s\n",
                              name ? name : "", file ? file : "", line, binary ? binary : "");
  free(readable);
}

static bool walk(Dwfl *session, pid_t pid, struct frames *frames, struct error *error) {
  int wait_status = 0;
  if (!stop(pid, &wait_status, error)) {
    return false;
  }
  if (dw.linux_proc_report(session, pid) == 0 && dw.report_end(session, NULL, NULL) == 0 &&
      dw.linux_proc_attach(session, pid, true) == 0) {
    dw.getthread_frames(session, pid, add_frame, frames);
  }
  detach(pid, wait_status);
  return frames->count > 0 || error_set(error, "libdw cannot read it (%s)", dw.errmsg(-1));
}

static bool append_stack(pid_t pid, struct buffer *text, struct error *error) {
  struct error reason;
  if (!library_load(&dw_library, &reason)) {
    return error_set(error, "that needs the package libdw1 or elfutils-libs (%s)", reason.text);
  }
  Dwfl_Callbacks callbacks = {.find_elf = dw.linux_proc_find_elf,
                              .find_debuginfo = find_no_debug_file};
  Dwfl *session = dw.begin(&callbacks);
  struct frames frames = {0};
  bool has_walked =
      session ? walk(session, pid, &frames, error) : error_set(error, "memory ran out");
  for (int i = 0; i < frames.count; i++) {
    append_frame(session, frames.addresses[i], text);
  }
  dw.end(session);
  return has_walked;
}

void native_stack_append(pid_t pid, bool is_ending, struct buffer *text) {
  struct error error;
  bool is_left_alone = !is_ending && may_be_harmed(pid);
  if (is_left_alone) {
    error_set(&error, "it is in a system call that a stop would disturb");
  }
  if (is_left_alone || !append_stack(pid, text, &error)) {
    buffer_append(text, "Note: ", strlen("Note: "));
    buffer_append(text, error.text, strlen(error.text));
  }
}
