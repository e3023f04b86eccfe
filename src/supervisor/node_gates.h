// This node's side of the gates of groups on several nodes. It passes on to the hub's judge what
// the ranks ring the doorbell for, answers the judge's queries, and carries out its decisions.
#pragma once

#include "supervisor/peer.h"

// The entries of a gate_state message.
struct member_state {
  uint64_t
      paused_for;    // how long ago its guard stopped pausing timeouts; CLOCK_NEVER if it had none
  uint64_t finished; // its latest unchecked call that has ended
  uint64_t progress;
  uint32_t sync_seq; // the latest synchronisation that it has reached
  uint8_t state;     // enum rank_state
  uint8_t leave_reason;
  uint8_t is_stopped;
  uint8_t is_waiting;  // in a slow call of any group
  uint8_t has_skipped; // that synchronisation
};

// Makes the doorbell. It must be called before any rank starts.
bool node_gates_start(struct error *error);
// Serves all requests that the ranks have written so far.
void node_gates_read_doorbell(void);
// Takes a message of the judge. It is carried out from the loop, and in order.
void node_gates_receive(const union message *message);
