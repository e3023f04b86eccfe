// The exchange, through the gate, of the addresses that a team's members need in order to connect.
// Each member offers only the addresses that it has just made, so a ring costs two for each member.
#pragma once

#include "backend/cpu_library/team.h"

struct address_exchange {
  struct team *team;
  int next_peer;   // the team's member with which our next offer starts
  size_t capacity; // how many offers each member has room for in this round
  char *records;   // each gate member's record of this round, and then the one that we send
  struct transfer transfer;
};

// All members of the gate take part, each for its own team, after team_open has succeeded.
void address_exchange_start(struct address_exchange *exchange, struct gate *gate,
                            struct team *team);
// Never waits. Returns true once the team has the addresses for team_connect.
bool address_exchange_poll(struct address_exchange *exchange, struct gate *gate);
void address_exchange_cancel(struct address_exchange *exchange, struct gate *gate);
