// A team is some or all members of a gate, with the CPU library's communicator among them.
#pragma once

#include "backend/backend.h"
#include "backend/blocking_call.h"
#include "backend/cpu_library/encryption.h"
#include "backend/cpu_library/point_to_point.h"
#include "device/device.h"

enum team_method {
  TEAM_COLLECTIVE,        // `operation` says it all
  TEAM_EXCHANGE,          // sends and receives of `pieces`
  TEAM_UNEVEN_ALL_GATHER, // an all_gather of `pieces`, over pairs
};

struct team {
  const struct cpu_library_adapter *adapter;
  struct cpu_library_members members;
  int *gate_members; // each member's number in the gate
  void *handle;
  struct blocking_call blocking_call;
  bool is_abandoned; // the team was freed while its blocking call was running

  bool has_connected; // at least once
  // Our address for each member, followed by each member's address for us.
  char *addresses;
  // Only for a library of pairs. The two arrays have an entry for each member.
  struct point_to_point point_to_point;
  bool *has_pair;
  bool *lacks_pair; // the prepared transfer needs a pair that we do not have
  int pair_count;
  bool awaits_peers;          // peers may have our addresses, and may not have connected yet
  struct buffer known_routes; // a bit for each route that all members have connected

  // The prepared transfer.
  enum team_method method;
  struct operation operation;
  struct piece *pieces;
  int divisor;                   // an average is the sum over this
  struct encryption *encryption; // NULL unless the transfer is encrypted
};

// Takes ownership of `gate_members`. A rank that is on no rail gets a team of size 0.
struct team *team_new(const struct cpu_library_adapter *adapter, const struct gate *gate,
                      int *gate_members, int size);
// Accepts NULL. Pairs are closed in the background. Any other library's team is not freed if its
// blocking call is still running, since that call uses it.
void team_free(struct team *team);
// How many pairs the teams of this process have, not counting those of freed teams.
int team_count_all_pairs(void);

// Makes `transfer` the one that team_run runs. Returns whether the team must connect before that.
bool team_prepare(struct team *team, const struct gate *gate, const struct transfer *transfer);

// A route is a way to use the members' connections, like a broadcast down a tree from one root. A
// member cannot see whether the others lack a pair, but it knows that they have those of each route
// that has been taken before. Both functions are about the prepared transfer, which must be even.
bool team_knows_route(const struct team *team, const struct transfer *transfer);
void team_note_route(struct team *team, const struct transfer *transfer);

// These three start the team's blocking call, or mark it as successful if there is nothing to do.
// The members exchange addresses between team_open and team_connect.
void team_open(struct team *team);
void team_connect(struct team *team);
void team_run(struct team *team, struct gate *gate);
// Follows a team_connect that has succeeded.
void team_note_connected(struct team *team);

// Whether team_open has made an address for `peer`. A communicator's id counts as the address that
// member 0 has for itself, and is for the whole team.
bool team_offers_address(const struct team *team, int peer);
char *team_own_address(const struct team *team, int peer);
char *team_peer_address(const struct team *team, int peer);

// Ends team_run's use of the transfer's buffers. If the library cannot abort and may still write to
// them, this waits for the grace period, and then ends the process.
void team_cancel_run(struct team *team, const struct gate *gate);
// Returns false if a freed team has left a thread inside a library.
bool team_finish_all(void);
