// The C side of distrun.process.supervisor_link.
#pragma once

#include "base/message.h"

// Sends a message to this rank's supervisor, if it has one.
void supervisor_link_send(const union message *message);
