// The judge runs in the hub, and decides what becomes of a group's call on several nodes that does
// not succeed by itself. It hears of a gate only when a wait there is slow, or a member fails or
// leaves it. It then asks the gate's nodes where their members are, and tells all of them the same.
#pragma once

#include "supervisor/peer.h"

// Takes a gate_waits, gate_failed, gate_left or gate_state message of a node.
void judge_receive(int node, const union message *message);
// Looks at the open waits again, since a rank has ended or a node is lost.
void judge_note_end(void);

struct absent_member {
  int rank;
  // It was in an exchange that had not finished. That exchange may bring it here without its
  // script.
  bool is_on_its_way;
};
// Appends the members that had not reached that synchronisation when the nodes were last asked.
// Returns when that was, or 0 if they have not answered yet.
uint64_t judge_list_absent(uint64_t key, uint32_t sync_seq, struct buffer *absent);
// Has the nodes asked again soon.
void judge_refresh(uint64_t key);
