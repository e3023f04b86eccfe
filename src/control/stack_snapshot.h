// A snapshot of the stack of a rank's script, which shows what the script is doing outside a
// collective. The supervisor asks for one with a signal, and the rank writes it into the control
// memory (see bind/stack_dump.c).
#pragma once

#include <signal.h>
#include <stdatomic.h>

#include "base/common.h"

// This signal is ignored by default. So it does not harm a rank that has no handler yet, or that
// has executed another program.
#define STACK_SNAPSHOT_SIGNAL SIGURG

struct stack_snapshot {
  // The supervisor writes these fields.
  _Atomic uint32_t request_id; // the id of the latest request
  _Atomic bool is_blocked;     // the script is inside C code, so its next statement may never come
  _Atomic bool pauses;         // the job is ending, so the rank must pause after it has answered

  // The rank writes these fields. A text is empty if it is not known.
  _Atomic uint32_t answered_id;     // the id of the latest request that the rank has answered
  _Atomic bool is_final;            // the rank wrote the snapshot unasked, as it exited or crashed
  _Atomic int wait_status_plus_one; // the rank's wait status plus one, or 0; see bind/exit_status.h
  char function[64];                // the distrun or C function that the script is inside
  char location[256];
  char traceback[3072];
};
