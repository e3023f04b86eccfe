// Receives from any rank. Such a request waits in a queue of its own, and tells no sender of
// itself. Once it sees that a send has begun, it moves to that channel and becomes a plain receive.
// If that send turns out to have been given up, the request moves back.
#pragma once

#include "core/request.h"

// One step of a request in a queue for any rank.
enum progress match_step(struct request *request);
// Moves a request back from its channel. The engine then moves it between the lists.
void match_undo(struct request *request);
// Fails the request if no member is left to send, or one has failed, or it is overdue.
// Returns whether it has.
bool match_fail_if_hopeless(struct request *request, bool is_overdue);
