// The local socket on which a supervisor listens. Its clients are `distrun ps`, `distrun status`
// and external ranks.
#pragma once

#include "base/message.h"

// Listens under the abstract name in a job_info message, which leaves no file. Each client of our
// own user is sent that message. A job of our own ranks runs just as well if this fails.
void job_socket_listen(const union message *job_info);
