// Passes descriptors to ranks that cannot open them through /proc; see control/descriptor_client.h.
#pragma once

#include "supervisor/rank.h"

// Puts the socket's name into the control memory. Further calls do nothing.
void descriptor_server_start(void);
// Lets go of what a rank has deposited.
void descriptor_server_forget(struct rank *rank);
