// What the two files of the judge share. judge.c asks the nodes, and judge_verdict.c draws the
// conclusions from their answers.
#pragma once

#include "control/doorbell.h"
#include "control/failure.h"
#include "supervisor/judge.h"
#include "supervisor/node_gates.h"

// A node that has members of the gate.
struct judged_node {
  int node;
  struct buffer members; // pairs of a member and its world rank, as ints
  bool has_left;         // all its members have
  bool owes_answer;
  bool is_known;   // it has answered the latest query, or is lost
  bool is_overdue; // it waits for the verdict on a timeout
  bool has_verdict;
  uint32_t exchanged_seq;
  uint64_t answered_query_at; // when the latest query began that it has answered
};

struct judged_wait {
  struct gate_wait wait;
  bool is_open;
  bool is_asked; // the query under way began after the wait's latest report
  uint64_t overdue_since;
  uint64_t leader_lost_at;
};

struct judged_gate {
  int64_t key; // Must be the first member: key_compare reads it.
  struct buffer member_runs;
  int size;
  int *ranks;
  int *node_of_member; // an index in `nodes`
  struct judged_node *nodes;
  int node_count, left_count;

  // Of struct judged_wait, the earliest first: a later wait may only follow from an earlier one.
  struct buffer waits;
  uint32_t passed_seq;     // the latest synchronisation that the judge has let pass
  uint64_t failed_at;      // the earliest call that is known to have failed, or 0
  struct failure *verdict; // a timeout that the late members' nodes have been told of first

  struct member_state *states; // of the members
  struct buffer origins, cut_link;
  long long query_id;
  int owed_answers;
  uint64_t asked_at, answered_query_at; // when the latest query began, and the latest that ended
  uint64_t next_query_at;               // or 0
  uv_timer_t timer;
  LIST_ENTRY(judged_gate) all;
};

struct verdict {
  enum { VERDICT_WAIT, VERDICT_COMPLETE, VERDICT_PASS, VERDICT_FAIL } action;
  struct failure *failure; // for VERDICT_FAIL; the caller frees it
  uint64_t decline_for;    // for VERDICT_WAIT: when a wait that is overdue may be reported again
  bool looks_again;        // for VERDICT_WAIT: time alone may change the verdict
};

// What follows for a wait from the answers to the latest query.
struct verdict verdict_on(const struct judged_gate *gate, struct judged_wait *wait, uint64_t now);
bool verdict_has_reached(const struct judged_gate *gate, int member, uint32_t sync_seq);
