// The rank's end of the pipe to its supervisor.
#include "control/doorbell.h"

#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

#include "control/control.h"
#include "control/descriptor_client.h"

static int descriptor = -1;

bool doorbell_open(struct error *error) {
  if (descriptor >= 0) {
    close(descriptor);
  }
  descriptor =
      descriptor_client_open(control.shared->descriptor_socket, control.shared->supervisor_pid,
                             control.shared->doorbell, O_WRONLY);
  return descriptor >= 0 || error_set(error, "cannot reach the supervisor: %s", strerror(errno));
}

// The write fails only if the supervisor has ended. The job has then ended too, so the result is
// ignored.
void doorbell_ring(const struct doorbell_request *request) {
  descriptor_write_all(descriptor, request, sizeof *request);
}
