// A synchronisation of a group whose members are on several nodes.
//
// The members of each node meet in that node's area of the gate. The first of them, the leader,
// then exchanges their lines with the leaders of the other nodes, in as many steps as it takes to
// double from one node to all. It writes the lines that it gets into the area, and lets the node's
// members pass. So every member sees every line, as on one node.
//
// The exchange cannot tell who is missing. A wait that is slow asks the hub (supervisor/judge.h).
#pragma once

#include "control/doorbell.h"
#include "control/gate.h"

// Makes gate->exchange. The leader also begins to make its links.
void gate_exchange_open(struct gate *gate);
// Tells the other nodes of the failure in the area.
void gate_exchange_report_failure(const struct gate *gate);
// Leaves the gate, after we have released its area. The supervisor still holds that.
void gate_exchange_close(struct gate *gate);
// Only frees the memory. Accepts NULL.
void gate_exchange_free(struct gate_exchange *exchange);
// A new wait begins, of whose timeout the hub has not been told.
void gate_exchange_forget_timeout(struct gate *gate);
// Called after gate_publish has written our line.
void gate_exchange_begin(struct gate *gate);
// Never waits. Returns true once the area has the lines of all members.
bool gate_exchange_poll(struct gate *gate);

// Tells the hub of a slow wait, if that is due. `wait` needs its timeout, `pauses` and
// `is_overdue`. Returns when this must be called again at the latest.
uint64_t gate_exchange_report_wait(struct gate *gate, struct gate_wait wait, uint64_t waited);
