// What a rank's script is doing outside a collective, as the supervisor asks it and the rank
// answers.
#pragma once

#include <signal.h>
#include <stdatomic.h>

#include "base/common.h"

// Ignored by default, so a rank that has no handler yet, or has become another program, is
// unharmed.
#define STACK_SNAPSHOT_SIGNAL SIGURG

struct stack_snapshot {
  // The supervisor's.
  _Atomic uint32_t asked;
  _Atomic bool is_blocked; // in C code, so that the script's next statement may never come
  _Atomic bool holds;      // the job is ending, so the rank stays where it is after it has answered

  // The rank's. Each text is empty where it is not known.
  _Atomic uint32_t answered;
  _Atomic bool is_final; // written unasked, as the rank exits or crashes
  _Atomic int end;       // its wait status plus one, for a supervisor that is not its parent
  char function[64];     // of ours or of C, which the script has called and is inside
  char location[256];
  char traceback[3072];
};
