// The socket through which `distrun ps` and `distrun status` reach a job.
#pragma once

#include "base/frame.h"

// Listens under an abstract name, which leaves no file. Every visitor of our own user is sent the
// fields of `about`. A job runs just as well if this fails.
void job_socket_listen(const char *name, struct frame *about);
