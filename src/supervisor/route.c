// Passing frames on. The hub keeps the store and speaks to the owner; a spoke hands both to it.
#include "supervisor/route.h"

#include <sys/wait.h>

#include "base/clock.h"
#include "supervisor/external_rank.h"
#include "supervisor/job.h"
#include "supervisor/rank_state_sync.h"
#include "supervisor/status_cluster.h"
#include "supervisor/store.h"
#include "supervisor/tick.h"
#include "supervisor/timeline.h"

static void pass_to_spokes(struct frame frame) {
  if (!peers.is_spoke) {
    peer_broadcast(shared_frame_copy(frame));
  }
}

// Whether the frame was for a rank of another node.
static bool pass_to_node_of(long long target, struct frame frame) {
  struct peer *peer = peer_of_slot(control_find_slot(target));
  if (peer && !peers.is_spoke) {
    link_send(&peer->link, shared_frame_copy(frame));
  }
  return peer != NULL;
}

static void pass_message(struct frame *frame) {
  struct frame whole = *frame;
  long long target = frame_number(frame);
  if (pass_to_node_of(target, whole)) {
    return;
  }
  struct shared_frame *shared = shared_frame_copy(*frame);
  for (int i = 0; i < job.announced; i++) {
    struct rank *rank = &job.ranks[i];
    if (target < 0 || target == rank->rank) {
      link_share(&rank->link, shared);
      if (job.has_external_ranks && !rank->link.pipe.loop && !rank->first_request) {
        rank->first_request = shared;
        shared->references++;
      }
    }
  }
  shared_frame_release(shared);
}

// A scheduler warns each distrun that it has started, so only led nodes get the owner's warnings.
static void pass_signal(struct frame *frame) {
  struct frame whole = *frame;
  int number = (int)frame_number(frame);
  if (frame_number(frame)) {
    job_interrupt(number, frame_field(frame).data);
    return;
  }
  long long target = frame_number(frame);
  if (target < 0 && peers.started_by_owner) {
    pass_to_spokes(whole);
  } else if (pass_to_node_of(target, whole)) {
    return;
  }
  for (int i = 0; i < job.announced; i++) {
    const struct rank *rank = &job.ranks[i];
    if (rank->pid && (target < 0 ? !job.has_external_ranks : target == rank->rank)) {
      // Only Ctrl-C goes to the group: a rank's helpers would die of a warning for the rank.
      number == SIGINT && !job.has_external_ranks ? rank_signal_group(rank, number)
                                                  : (void)kill(rank->pid, number);
    }
  }
}

static void suspend(bool suspended) {
  if (control.shared) {
    atomic_store(&control.shared->paused_until, suspended ? CLOCK_NEVER : clock_now());
    // A lone script must get the chance to suspend its own job.
    job_signal_ranks(!suspended ? SIGCONT : job.is_singleton ? SIGTSTP : SIGSTOP);
  }
}

static void serve_console(struct frame *frame) {
  pass_to_spokes(*frame);
  bool takes_output = frame_number(frame);
  struct link *taker = peers.is_spoke ? &peers.all->link : &job.owner;
  output_divert(takes_output || (peers.is_spoke && peers.started_by_owner) ? taker : NULL);
  tick_stand_still(frame_number(frame));
}

void route_order(struct frame *frame) {
  if (!control.shared) { // then the job is ending already
    return;
  }
  if (frame->type == FRAME_RUN || frame->type == FRAME_TELL) {
    pass_message(frame);
  } else if (frame->type == FRAME_SIGNAL) {
    pass_signal(frame);
  } else if (frame->type == FRAME_SUSPEND) {
    pass_to_spokes(*frame);
    suspend(frame_number(frame));
  } else if (frame->type == FRAME_CONSOLE) {
    serve_console(frame);
  }
}

static bool is_for_store(const struct frame *frame) {
  return frame->type >= FRAME_STORE_SET && frame->type <= FRAME_STORE_ADD;
}

static bool is_for_owner(const struct frame *frame) {
  return frame->type == FRAME_RESULT || frame->type == FRAME_ERROR || frame->type == FRAME_NOTE;
}

static struct shared_frame *with_number_in_front(long long number, struct frame *frame) {
  struct shared_frame *shared = shared_frame_begin(frame->type);
  frame_add_number(&shared->frame, number);
  frame_add_rest(&shared->frame, frame);
  return shared;
}

void route_from_rank(struct link *link, struct frame *frame) {
  struct rank *rank = link->context;
  if (frame->type == FRAME_NOTE) { // what the rank has printed comes first
    output_catch_up(&rank->outputs[0]);
    output_catch_up(&rank->outputs[1]);
  }
  if (is_for_owner(frame)) {
    job_report(with_number_in_front(rank->rank, frame));
  } else if (is_for_store(frame) && peers.is_spoke) { // the ticket also tells whose it is
    long long ticket = frame_number(frame) % INT32_MAX * NODE_RANK_LIMIT + rank->slot;
    peer_send_to_hub(with_number_in_front(ticket, frame));
  } else if (is_for_store(frame)) {
    store_serve(link, frame);
  } else if (frame->type == FRAME_LEAVE && job.has_external_ranks) {
    external_rank_end(rank, W_EXITCODE((int)frame_number(frame) & 0xff, 0));
    job_finish_if_empty();
  }
}

static void take_from_hub(struct frame *frame) {
  struct frame rest = *frame;
  long long first = frame_number(&rest);
  if (frame->type == FRAME_STORE_REPLY && first >= 0 && first % NODE_RANK_LIMIT < job.announced) {
    link_send(&job.ranks[first % NODE_RANK_LIMIT].link,
              with_number_in_front(first / NODE_RANK_LIMIT, &rest));
  } else if (frame->type == FRAME_TAKEN) {
    output_take_credit();
  } else if (frame->type == FRAME_KILL) {
    job_kill();
  } else if (frame->type == FRAME_SIGNAL && frame_number(&rest)) {
    job_stop_ranks((int)first);
  } else if (frame->type != FRAME_RUN || !peers.is_unauthenticated) {
    route_order(frame);
  }
}

static void take_from_spoke(struct peer *peer, struct frame *frame) {
  struct frame rest = *frame;
  long long first = frame_number(&rest);
  bool is_its_rank = peer_of_slot(control_find_slot(first)) == peer;
  if (is_for_store(frame)) {
    store_serve(&peer->link, frame);
  } else if (is_for_owner(frame) && is_its_rank) {
    job_report(shared_frame_copy(*frame));
  } else if (frame->type == FRAME_EXITED && is_its_rank && peer->running > 0) {
    job_report(shared_frame_copy(*frame));
    peer->running--;
    job.running--;
    frame_field(&rest);
    if (frame_number(&rest) != 0) {
      job_note_failure();
    }
    job_finish_if_empty();
  } else if (frame->type == FRAME_OUTPUT && first >= 1 && first <= 3) {
    struct field bytes = frame_field(&rest);
    first == 3 ? timeline_relay(bytes.data, bytes.length)
               : output_relay(&peer->outputs[first - 1], (int)first, bytes.data, bytes.length);
    peer->owed_credit++;
    job_on_output_progress();
  } else if (frame->type == FRAME_STOPPING) {
    job_interrupt((int)first, "");
  } else if (frame->type == FRAME_PROBLEM) {
    job_abort((int)first, frame_field(&rest).data, peer->node);
  } else if (frame->type == FRAME_LATE) {
    job_ask_notice();
  } else if (frame->type == FRAME_DONE) {
    peer->is_done = true;
    link_close(&peer->link);
  }
}

void route_from_peer(struct link *link, struct frame *frame) {
  struct peer *peer = (struct peer *)link;
  if (!control.shared || frame->type == FRAME_BEAT) {
    return;
  }
  if (frame->type >= FRAME_GATE && frame->type <= FRAME_DEADLOCK) {
    rank_state_sync_receive(peer, frame);
  } else if (frame->type == FRAME_SURVEY || frame->type == FRAME_WHERE ||
             frame->type == FRAME_SURVEYED) {
    status_cluster_receive(peer, frame);
  } else {
    peers.is_spoke ? take_from_hub(frame) : take_from_spoke(peer, frame);
  }
}

void route_on_peer_close(struct peer *peer, const char *close_reason) {
  if (close_reason) {
    struct shared_frame *shared = shared_frame_begin(FRAME_LOST);
    frame_add_number(&shared->frame, peer->node);
    frame_add_text(&shared->frame, close_reason);
    link_send(&job.owner, shared);
  }
  for (int i = 0; close_reason && control.shared && i < control.shared->world_size; i++) {
    if (peer_of_slot(i) == peer) {
      atomic_compare_exchange_strong(&control.shared->ranks[i].state, &(int){RANK_RUNNING},
                                     RANK_FAILED);
    }
  }
  if (close_reason && control.shared) {
    control_wake_all();
    rank_state_sync_note_change();
  }
  if (close_reason && peers.is_spoke) {
    output_count_on(NULL, false, false);
    suspend(false);
    job_stop_ranks(SIGTERM);
  } else if (close_reason && peer->running > 0) {
    job_note_failure();
  }
  job.running -= peer->running;
  peer->running = 0;
  status_cluster_check_complete();
  job_go_on();
}
