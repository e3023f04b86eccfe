// A rank writes its own wait status into the control memory as it ends. The supervisor of an
// external rank is not that rank's parent, and so cannot get the status from waitpid.
#pragma once

// From now on, publishes the status when this process exits, or when SIGTERM, SIGINT, SIGHUP or
// SIGQUIT ends it. A signal that has a handler already, or is ignored, is left as it is.
void exit_status_record(void);

// Publishes a status in the form that waitpid gives. A signal handler may call this.
void exit_status_publish(int wait_status);
