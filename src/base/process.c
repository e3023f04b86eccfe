// Starts child processes. libuv's spawn is not used, because it cannot set a death signal, a CPU
// mask or a limit before the program starts, and because its reaping of children conflicts with
// that of a subreaper.
#include "base/process.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

static struct rlimit inherited_descriptor_limit;
static bool descriptor_limit_raised;

void process_raise_descriptor_limit(void) {
  if (!descriptor_limit_raised && getrlimit(RLIMIT_NOFILE, &inherited_descriptor_limit) == 0) {
    rlim_t most = inherited_descriptor_limit.rlim_max;
    descriptor_limit_raised = setrlimit(RLIMIT_NOFILE, &(struct rlimit){most, most}) == 0;
  }
}

int process_exit_code(int status) {
  return WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status);
}

static size_t list_length(char *const *list) {
  size_t length = 0;
  while (list && list[length]) {
    length++;
  }
  return length;
}

static void apply_change(char **variables, size_t *count, char *change) {
  size_t name_length = strcspn(change, "=");
  size_t kept = 0;
  for (size_t i = 0; i < *count; i++) {
    if (strncmp(variables[i], change, name_length) != 0 || variables[i][name_length] != '=') {
      variables[kept++] = variables[i];
    }
  }
  if (change[name_length] == '=') {
    variables[kept++] = change;
  }
  variables[kept] = NULL;
  *count = kept;
}

static char **build_environment(const struct process_options *options) {
  size_t count = list_length(environ);
  size_t capacity = count + 1;
  for (size_t i = 0; i < LENGTH(options->changes); i++) {
    capacity += list_length(options->changes[i]);
  }
  char **variables = memory_zeroed(capacity, sizeof *variables);
  for (size_t i = 0; i < count; i++) {
    variables[i] = environ[i];
  }
  for (size_t i = 0; i < LENGTH(options->changes); i++) {
    for (char *const *change = options->changes[i]; change && *change; change++) {
      apply_change(variables, &count, *change);
    }
  }
  return variables;
}

// Resets each signal that has a handler, since our handlers must not run in the child. A signal
// that we inherited as ignored, as under nohup, stays ignored.
static void reset_signals(void) {
  for (int number = 1; number < NSIG; number++) {
    struct sigaction action;
    if (sigaction(number, NULL, &action) == 0 && action.sa_handler != SIG_IGN &&
        action.sa_handler != SIG_DFL) {
      (void)signal(number, SIG_DFL);
    }
  }
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, NULL);
}

static bool pass_descriptors(const struct process_options *options) {
  for (int target = 0; target < 3; target++) {
    int source = options->standard[target];
    if (source == PROCESS_NO_INPUT) {
      source = open("/dev/null", O_RDONLY | O_CLOEXEC);
    }
    if (source < 0 || (source != target && dup2(source, target) < 0)) {
      return false;
    }
  }
  for (const int *kept = options->kept; kept && *kept > 0; kept++) {
    if (fcntl(*kept, F_SETFD, 0) < 0) {
      return false;
    }
  }
  return true;
}

static bool needs_search(const struct process_options *options) {
  return !strchr(options->program, '/');
}

// Runs in the child, and returns only on failure. Unless the program needs a search of PATH, the
// child shares its parent's memory. So this function may make system calls, but must not allocate,
// take a lock or set a global.
static void child_exec(const struct process_options *options, char **variables, pid_t parent) {
  if ((options->group == PROCESS_NEW_GROUP && setpgid(0, 0) < 0) ||
      (options->group == PROCESS_NEW_SESSION && setsid() < 0) ||
      prctl(PR_SET_PDEATHSIG, options->death_signal) < 0 || !pass_descriptors(options) ||
      (options->cpus && sched_setaffinity(0, options->cpus_bytes, options->cpus) < 0) ||
      (descriptor_limit_raised && setrlimit(RLIMIT_NOFILE, &inherited_descriptor_limit) < 0)) {
    return;
  }
  if (getppid() != parent) { // the parent died before the death signal was set
    _exit(1);
  }
  reset_signals();
  if (needs_search(options)) {
    environ = variables; // so that execvpe searches the child's own PATH
  }
  execvpe(options->program, options->arguments, variables);
}

// vfork shares our memory with the child until the exec, which saves copying the page tables and
// the page faults that follow a fork. This function is not inlined, so that the child cannot
// overwrite the variables of its caller.
__attribute__((noinline)) static pid_t fork_child(const struct process_options *options,
                                                  char **variables, int errno_pipe) {
  pid_t parent = getpid();
  // NOLINTBEGIN(clang-analyzer-*.vfork,clang-analyzer-*.Vfork): posix_spawn cannot do child_exec
  pid_t child = needs_search(options) ? fork() : vfork();
  if (child == 0) {
    child_exec(options, variables, parent);
    int error_number = errno;
    descriptor_write_all(errno_pipe, &error_number, sizeof error_number);
    _exit(127);
  }
  // NOLINTEND(clang-analyzer-*.vfork,clang-analyzer-*.Vfork)
  return child;
}

pid_t process_start(const struct process_options *options) {
  // A successful exec closes this pipe. After a failure, the child writes its errno to it.
  int errno_pipe[2];
  if (pipe2(errno_pipe, O_CLOEXEC) < 0) {
    return -1;
  }
  char **variables = build_environment(options);
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  pid_t child = fork_child(options, variables, errno_pipe[1]);
  int error_number = errno;
  close(errno_pipe[1]);
  if (child > 0 && read(errno_pipe[0], &error_number, sizeof error_number) == sizeof error_number) {
    waitpid(child, NULL, 0);
    child = -1;
  }
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  close(errno_pipe[0]);
  free(variables);
  errno = error_number;
  return child;
}

void process_read_file(pid_t pid, const char *name, char *text, size_t capacity) {
  char path[64];
  text_format(path, sizeof path, "/proc/%d/%s", pid, name);
  int descriptor = open(path, O_RDONLY | O_CLOEXEC);
  ssize_t length = 0;
  if (descriptor >= 0) {
    length = read(descriptor, text, capacity - 1);
    close(descriptor);
  }
  text[length > 0 ? length : 0] = '\0';
}

long process_system_call(pid_t pid) {
  char text[32];
  process_read_file(pid, "syscall", text, sizeof text);
  return *text >= '0' && *text <= '9' ? strtol(text, NULL, 10) : -1;
}

bool process_call_is_sleep(long system_call) {
  return system_call == SYS_nanosleep || system_call == SYS_clock_nanosleep;
}
