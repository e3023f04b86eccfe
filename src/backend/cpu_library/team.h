// A library's communicator among some members of a gate.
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
  char *addresses; // ours for each member, and then each member's for us
  struct blocking_call blocking_call;
  // What is being run.
  struct operation operation;
  struct piece *pieces;
  bool exchanges;
  int divisor; // of an average
};

// Takes over `seats`. A rank that is in none of the teams that are being made has one of size 0.
struct team *team_new(const struct cpu_library_adapter *adapter, const struct gate *gate,
                      int *gate_members, int size);
// Takes NULL. One whose errand never ends is left to it.
void team_free(struct team *team);

// These start the team's errand, or leave it with its outcome at once.
void team_open(struct team *team);
void team_connect(struct team *team);
// An average is the sum over `divisor`.
void team_run(struct team *team, const struct transfer *transfer, int divisor);

// The exchange of addresses between opening and connecting. `pieces` has one for each gate member.
struct transfer team_describe_address_exchange(struct team *team, struct piece *pieces);

// Makes the library's calls on a connected team fail, if the library can do that.
void team_abort(struct team *team);
// Waits for the team's blocking call to end. If that outlasts the grace period, the process ends,
// since the library might still write to tensors.
void team_wait_after_abort(struct team *team);
// False if a thread is still inside a library.
bool team_finish_all(void);
