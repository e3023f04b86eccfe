// The entry point. One binary is the command, the supervisor, a starter and each Lua rank.
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "backend/backend.h"
#include "base/starter.h"
#include "bind/interrupt.h"
#include "compute/kernels/kernels.h"
#include "control/mailbox.h"
#include "host/lua_state.h"
#include "supervisor/rank.h"
#include "supervisor/supervisor.h"

// Opens /dev/null on each of the descriptors 0 to 2 that is closed. Otherwise the next file that we
// open would be taken for a standard stream.
static void fill_standard_descriptors(void) {
  for (int descriptor = 0; descriptor < 3; descriptor++) {
    if (fcntl(descriptor, F_GETFD) < 0 && open("/dev/null", O_RDWR) < 0) {
      _exit(1);
    }
  }
}

// Reads the comma-separated numbers of an environment variable. The first number is a descriptor.
// Hides the variable and that descriptor from child processes. Returns false if the variable is not
// set or the descriptor is not open.
static bool take_variable(const char *name, int *numbers, size_t count) {
  char *text = getenv(name);
  if (!text) {
    return false;
  }
  for (size_t i = 0; i < count; i++) {
    numbers[i] = (int)strtol(text + (*text == ','), &text, 10);
  }
  unsetenv(name);
  return fcntl(numbers[0], F_SETFD, FD_CLOEXEC) == 0;
}

int main(int argc, char **argv) {
  fill_standard_descriptors();
  // A process that is started through /proc/self/exe would otherwise be named "exe".
  prctl(PR_SET_NAME, "distrun");
  // A supervisor is given only the descriptor of its link. A rank is given the descriptor of its
  // link, the descriptor of the control memory, and its slot.
  int numbers[3] = {-1};
  if (take_variable(SUPERVISOR_VARIABLE, numbers, 1)) {
    interrupt_survive_broken_pipes(false);
    supervisor_run(numbers[0]);
  }
  if (take_variable(STARTER_VARIABLE, numbers, 2)) {
    starter_run(numbers[0], numbers[1]);
  }
  interrupt_survive_broken_pipes(true);
  struct error error;
  if (take_variable(RANK_VARIABLE, numbers, 3) &&
      (!control_join(numbers[1], numbers[2], &error) || !mailbox_start(&error))) {
    (void)fprintf(stderr, "distrun: %s\n", error.text);
    return 1;
  }
  const char *kernels = getenv("DISTRUN_KERNELS");
  if (kernels && *kernels && !kernels_choose(kernels)) {
    (void)fprintf(stderr, "distrun: DISTRUN_KERNELS is '%s', but this CPU runs:", kernels);
    for (const struct kernels *const *set = kernels_supported(); *set; set++) {
      (void)fprintf(stderr, " %s", (*set)->name);
    }
    (void)fputc('\n', stderr);
    return 2;
  }
  // Flush each line, so that a process which is killed does not lose the lines that it has
  // finished.
  (void)setvbuf(stdout, NULL, _IOLBF, BUFSIZ);
  int status = state_run(argc, argv, numbers[0]);
  if (!backend_before_exit_all()) {
    (void)fflush(NULL);
    _exit(status);
  }
  return status;
}
