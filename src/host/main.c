// The entry point. One binary is the command, the supervisor and each Lua rank.
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "backend/backend.h"
#include "bind/interrupt.h"
#include "compute/kernels/kernels.h"
#include "control/control.h"
#include "host/state.h"
#include "supervisor/rank.h"
#include "supervisor/supervisor.h"

// Otherwise the next descriptor that we open would pass for a standard one.
static void fill_standard_descriptors(void) {
  for (int descriptor = 0; descriptor < 3; descriptor++) {
    if (fcntl(descriptor, F_GETFD) < 0 && open("/dev/null", O_RDWR) < 0) {
      _exit(1);
    }
  }
}

// Reads the numbers in a variable, the first of which is a descriptor, and hides both from
// children.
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
  prctl(PR_SET_NAME, "distrun"); // run through /proc/self/exe, it would be called "exe"
  int numbers[3] = {-1};
  if (take_variable(SUPERVISOR_VARIABLE, numbers, 1)) {
    interrupt_survive_broken_pipes(false);
    supervisor_run(numbers[0]);
  }
  interrupt_survive_broken_pipes(true);
  struct error error;
  if (take_variable(RANK_VARIABLE, numbers, 3) && !control_join(numbers[1], numbers[2], &error)) {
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
  // A process that is killed must not take finished lines with it.
  (void)setvbuf(stdout, NULL, _IOLBF, BUFSIZ);
  int status = state_run(argc, argv, numbers[0]);
  if (!backend_finish_all()) {
    (void)fflush(NULL);
    _exit(status);
  }
  return status;
}
