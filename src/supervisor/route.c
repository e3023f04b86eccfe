// Passing messages on. The hub keeps the store and speaks to the owner, so a spoke sends the hub
// all that is meant for either.
#include "supervisor/route.h"

#include <sys/wait.h>

#include "base/clock.h"
#include "supervisor/checker.h"
#include "supervisor/external_rank.h"
#include "supervisor/input.h"
#include "supervisor/job.h"
#include "supervisor/judge.h"
#include "supervisor/log_reader.h"
#include "supervisor/mpi_world.h"
#include "supervisor/node_gates.h"
#include "supervisor/rank_address.h"
#include "supervisor/rank_signals.h"
#include "supervisor/rank_state_sync.h"
#include "supervisor/status_cluster.h"
#include "supervisor/store.h"
#include "supervisor/tick.h"
#include "supervisor/timeline.h"
#include "supervisor/wait_graph.h"

static void send_to_spokes(const union message *message) {
  if (!peers.is_spoke) {
    peer_broadcast(message);
  }
}

// Only the nodes that the owner has started share its terminal and its signals.
static void send_to_started_spokes(const union message *message) {
  if (peers.started_by_owner) {
    send_to_spokes(message);
  }
}

// Returns false if the rank is not on another node.
static bool send_to_node_of(long long rank, const union message *message) {
  struct peer *peer = peer_of_slot(control_find_slot(rank));
  if (peer && !peers.is_spoke) {
    link_send(&peer->link, message);
  }
  return peer != NULL;
}

// A target of MESSAGE_NONE means every rank of this node.
static void send_to_ranks(long long target, const union message *message) {
  if (send_to_node_of(target, message)) {
    return;
  }
  struct shared_frame *shared = shared_frame_new(message);
  for (int i = 0; i < job.announced; i++) {
    struct rank *rank = &job.ranks[i];
    if (target != MESSAGE_NONE && target != rank->rank) {
      continue;
    }
    link_send_shared(&rank->link, shared);
    if (job.has_external_ranks) {
      external_rank_keep_request(rank, shared);
    }
  }
  shared_frame_release(shared);
}

// A scheduler or another launcher sends its warnings to each process that it has started. So a
// signal for all ranks goes only to the nodes and the ranks that distrun has started.
static void pass_signal(const union message *message) {
  long long target = message->signal.rank;
  int number = (int)message->signal.number;
  int slot = control_find_slot(target);
  if (target == MESSAGE_NONE) {
    send_to_started_spokes(message);
    for (int i = 0; !job.has_external_ranks && i < job.announced; i++) {
      rank_signals_pass_once(&job.ranks[i], number);
    }
  } else if (!send_to_node_of(target, message) && slot >= 0 && slot < job.announced) {
    rank_signals_pass(&job.ranks[slot], number);
  }
}

static void resize_terminals(const union message *message) {
  send_to_started_spokes(message);
  output_resize((int)message->terminal_size.rows, (int)message->terminal_size.columns);
  job_signal_ranks(SIGWINCH);
}

static void suspend(bool is_suspended) {
  if (!control.shared) {
    return;
  }
  atomic_store(&control.shared->paused_until, is_suspended ? CLOCK_NEVER : clock_now());
  // A singleton gets a signal that it can catch, so that it can suspend its own job too.
  int stop_signal = job.is_singleton ? SIGTSTP : SIGSTOP;
  job_signal_ranks(is_suspended ? stop_signal : SIGCONT);
}

static void serve_console(const struct message_console *console) {
  struct link *towards_owner = peers.is_spoke ? &peers.all->link : &job.owner;
  bool diverts = console->takes_output || (peers.is_spoke && peers.started_by_owner);
  output_divert(diverts ? towards_owner : NULL);
  tick_pause(console->pauses_clocks);
}

void route_from_owner(const union message *message) {
  if (!control.shared) { // The set-up has failed, and the job is ending already.
    return;
  }
  switch (message->type) {
  case MESSAGE_RUN:
    send_to_ranks(message->run.rank, message);
    break;
  case MESSAGE_CONSOLE_REQUEST:
    send_to_ranks(message->console_request.rank, message);
    break;
  case MESSAGE_REPLY:
    send_to_ranks(message->reply.rank, message);
    break;
  case MESSAGE_SIGNAL:
    pass_signal(message);
    break;
  case MESSAGE_STOP:
    job_interrupt((int)message->stop.signal, message->stop.reason.data, MESSAGE_NONE);
    break;
  case MESSAGE_SET_GRACE:
    job_set_grace((uint64_t)message->set_grace.grace_ms);
    break;
  case MESSAGE_TERMINAL_SIZE:
    resize_terminals(message);
    break;
  case MESSAGE_RELAY_INPUT:
    input_start_relay(message->relay_input.rank);
    break;
  case MESSAGE_SUSPEND:
    send_to_spokes(message);
    suspend(message->suspend.is_suspended);
    break;
  case MESSAGE_CONSOLE:
    send_to_spokes(message);
    serve_console(&message->console);
    break;
  default:
    break;
  }
}

// The rank that a message claims to come from, or MESSAGE_NONE if ranks send no such message.
static long long sender_of(const union message *message) {
  switch (message->type) {
  case MESSAGE_RESULT:
    return message->result.rank;
  case MESSAGE_ERROR:
    return message->error.rank;
  case MESSAGE_EXCEPTION:
    return message->exception.rank;
  case MESSAGE_RANK_EVENT:
    return message->rank_event.rank;
  case MESSAGE_STORE_REQUEST:
    return message->store_request.rank;
  case MESSAGE_UNRAISED_FAILURE:
    return message->unraised_failure.rank;
  case MESSAGE_RANK_OUTPUT:
    return message->rank_output.rank;
  case MESSAGE_MPI_REQUEST:
    return message->mpi_request.rank;
  case MESSAGE_AWAIT_CHECKS:
    return message->await_checks.rank;
  default:
    return MESSAGE_NONE;
  }
}

// Takes a message that has a sender. `link` leads back to that rank.
static void deliver_from_rank(struct link *link, const union message *message) {
  if (message->type == MESSAGE_STORE_REQUEST && !peers.is_spoke) {
    store_serve(link, &message->store_request);
  } else if (message->type == MESSAGE_AWAIT_CHECKS && !peers.is_spoke) {
    checker_receive(NULL, message);
  } else {
    job_report(message);
  }
}

void route_from_rank(struct link *link, const union message *message) {
  struct rank *rank = link->context;
  if (message->type == MESSAGE_RANK_EVENT) { // What the rank printed earlier must arrive earlier.
    output_catch_up(&rank->outputs[0]);
    output_catch_up(&rank->outputs[1]);
  }
  if (sender_of(message) == rank->rank) {
    deliver_from_rank(link, message);
  } else if (message->type == MESSAGE_LEAVE && job.has_external_ranks) {
    external_rank_end(rank, W_EXITCODE((int)(message->leave.status & 0xff), 0));
    job_finish_if_empty();
  } else {
    log_reader_take(rank, message);
  }
}

static void take_from_hub(const union message *message) {
  switch (message->type) {
  case MESSAGE_STORE_REPLY:
    send_to_ranks(message->store_reply.rank, message);
    break;
  case MESSAGE_POLL_LOGS:
  case MESSAGE_QUERY_DIGEST:
  case MESSAGE_QUERY_CALLS:
  case MESSAGE_CHECKS_DONE:
    log_reader_answer(message);
    break;
  case MESSAGE_QUERY_GATE:
  case MESSAGE_GATE_FAILED:
  case MESSAGE_GATE_PASSED:
  case MESSAGE_TIMEOUT_DECLINED:
  case MESSAGE_GATE_CLOSED:
    node_gates_receive(message);
    break;
  case MESSAGE_OUTPUT_CREDIT:
    output_take_credit();
    break;
  case MESSAGE_KILL:
    if (message->kill.is_grace_over) {
      job_kill_after_grace();
    } else {
      job_kill();
    }
    break;
  case MESSAGE_DEBUGGER_REPLY:
    if (peers.started_by_owner) {
      input_deliver_reply(message);
    }
    break;
  case MESSAGE_STOP:
    job_stop_ranks((int)message->stop.signal);
    break;
  case MESSAGE_RUN:
  case MESSAGE_CONSOLE_REQUEST:
    if (!peers.is_unauthenticated) {
      route_from_owner(message);
    }
    break;
  default:
    route_from_owner(message);
  }
}

static bool is_on_node_of(const struct peer *peer, long long rank) {
  return peer_of_slot(control_find_slot(rank)) == peer;
}

static void take_exit(struct peer *peer, const union message *message) {
  if (!is_on_node_of(peer, message->exited.rank) || peer->running == 0) {
    return;
  }
  job_report(message);
  peer->running--;
  job.running--;
  job_note_exit((int)message->exited.rank, message->exited.exit_code != 0);
  job_finish_if_empty();
}

static void take_output(struct peer *peer, const union message *message) {
  if (message->type == MESSAGE_TRACE_EVENTS) {
    timeline_relay(message->trace_events.json);
  } else {
    output_relay(&peer->outputs[message->output.is_stderr], &message->output);
  }
  peer->owed_credit++;
  job_on_output_progress();
}

static void take_from_spoke(struct peer *peer, const union message *message) {
  switch (message->type) {
  case MESSAGE_EXITED:
    take_exit(peer, message);
    break;
  case MESSAGE_OUTPUT:
  case MESSAGE_TRACE_EVENTS:
    take_output(peer, message);
    break;
  case MESSAGE_STREAM:
  case MESSAGE_STREAM_PROGRESS:
  case MESSAGE_CURRENT_CALL:
  case MESSAGE_LOGS_POLLED:
  case MESSAGE_DIGEST:
  case MESSAGE_CALLS:
    checker_receive(peer, message);
    break;
  case MESSAGE_GATE_WAITS:
  case MESSAGE_GATE_FAILED:
  case MESSAGE_GATE_LEFT:
  case MESSAGE_GATE_STATE:
    judge_receive(peer->node, message);
    break;
  case MESSAGE_STOPPING:
    job_interrupt((int)message->stopping.signal, "", peer->node);
    break;
  case MESSAGE_DEBUGGER_ENTERED:
  case MESSAGE_DEBUGGER_READS:
  case MESSAGE_DEBUGGER_LEFT:
    if (peers.started_by_owner && is_on_node_of(peer, message->debugger_entered.rank)) {
      input_serve_debugger(message);
    }
    break;
  case MESSAGE_JOB_ERROR:
    job_abort((int)message->job_error.status, message->job_error.text.data, peer->node);
    break;
  case MESSAGE_NOTICE_DUE:
    job_request_notice();
    break;
  case MESSAGE_DONE:
    peer->is_done = true;
    link_close(&peer->link);
    break;
  default:
    if (is_on_node_of(peer, sender_of(message))) {
      deliver_from_rank(&peer->link, message);
    }
  }
}

void route_from_peer(struct link *link, const union message *message) {
  struct peer *peer = (struct peer *)link;
  if (!control.shared) {
    return;
  }
  switch (message->type) {
  case MESSAGE_HEARTBEAT:
    break;
  case MESSAGE_INPUT:
  case MESSAGE_INPUT_CREDIT:
    input_receive(peer, message);
    break;
  case MESSAGE_MPI_FENCE:
    mpi_world_receive_fence(message->mpi_fence.bytes);
    break;
  case MESSAGE_RANK_STATES:
    rank_state_sync_receive(peer, &message->rank_states);
    break;
  case MESSAGE_RANK_ADDRESS:
  case MESSAGE_QUERY_ADDRESS:
    rank_address_receive(peer, message);
    break;
  case MESSAGE_HAS_WAITS:
  case MESSAGE_QUERY_WAITS:
  case MESSAGE_RANK_WAIT:
  case MESSAGE_WAITS_DONE:
  case MESSAGE_RANK_ORIGINS:
  case MESSAGE_DEADLOCK:
    wait_graph_receive(peer, message);
    break;
  case MESSAGE_QUERY_STATUS:
  case MESSAGE_RANK_STATUS:
  case MESSAGE_STATUS_DONE:
    status_cluster_receive(peer, message);
    break;
  default:
    if (peers.is_spoke) {
      take_from_hub(message);
    } else {
      take_from_spoke(peer, message);
    }
  }
}

static void fail_ranks_of(const struct peer *peer) {
  atomic_store(&control.shared->has_lost_hub, peers.is_spoke);
  for (int slot = 0; slot < control.shared->world_size; slot++) {
    if (peer_of_slot(slot) == peer) {
      atomic_compare_exchange_strong(&control.shared->ranks[slot].state, &(int){RANK_RUNNING},
                                     RANK_FAILED);
    }
  }
  control_wake_all();
  rank_state_sync_note_change();
}

static void lose_node(struct peer *peer, enum peer_close_reason reason) {
  link_send(&job.owner, MESSAGE(node_lost, .node = peer->node, .was_silent = reason == PEER_SILENT,
                                .we_were_silent = reason == PEER_GAVE_US_UP));
  if (control.shared) {
    fail_ranks_of(peer);
  }
  if (peers.is_spoke) {
    output_set_hub(NULL, false, false);
    suspend(false);
    job_stop_ranks(SIGTERM);
  } else if (peer->running > 0) {
    job_note_failure();
  }
}

void route_on_peer_close(struct peer *peer, enum peer_close_reason reason) {
  if (reason != PEER_DONE) {
    lose_node(peer, reason);
  }
  job.running -= peer->running;
  peer->running = 0;
  status_cluster_check_complete();
  job_advance();
}
