// A team is some or all members of a gate, with the CPU library's communicator among them.
#pragma once

#include "backend/backend.h"
#include "backend/blocking_call.h"
#include "backend/cpu_library/adapter.h"
#include "device/device.h"

struct team {
  const struct cpu_library_adapter *adapter;
  struct cpu_library_members members;
  int *gate_members; // each member's number in the gate
  void *handle;
  bool is_connected;
  // Our address for each member, followed by each member's address for us.
  char *addresses;
  struct blocking_call blocking_call;
  // The transfer that is running, as translate_transfer describes it.
  struct operation operation;
  struct piece *pieces;
  bool exchanges;
  int divisor; // an average is the sum over this
};

// Takes ownership of `gate_members`. A rank that is on no rail gets a team of size 0.
struct team *team_new(const struct cpu_library_adapter *adapter, const struct gate *gate,
                      int *gate_members, int size);
// Accepts NULL. A team whose blocking call is still running is not freed, since that call uses it.
void team_free(struct team *team);

// These three start the team's blocking call, or mark it as successful if there is nothing to do.
void team_open(struct team *team);
void team_connect(struct team *team);
// An average is the sum over `divisor`.
void team_run(struct team *team, const struct transfer *transfer, int divisor);

// The transfer that exchanges addresses between opening and connecting. `pieces` must have a zeroed
// entry for each member of the gate.
struct transfer team_describe_address_exchange(struct team *team, struct piece *pieces);

// Makes the library's calls on a connected team fail, if the library can do that.
void team_abort(struct team *team);
// Waits for the team's blocking call to end. If that outlasts the grace period, the process ends,
// since the library might still write to tensors.
void team_wait_after_abort(struct team *team);
// Returns false if a freed team has left a thread inside a library.
bool team_finish_all(void);
