// A gate message has the gate's key; its members, the first time on a link; runs of members with
// equal lines, each followed by the bytes that it carries; the reasons why members left; and a
// failure.
//
// A spoke sends when its last member has arrived, and the hub when the last of all has, so a
// synchronisation costs one frame each way for each node. Whatever is held back goes out a moment
// later anyway, since deaths, deadlocks and timeouts are judged from it.
#include "supervisor/mirror.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#include "control/gate.h"

#define HOLD_BACK_MS 10

struct line_run {
  uint32_t first, count; // members
  uint32_t sync_seq, flags;
  struct call call;
  char payload[GATE_LINE_PAYLOAD];
};

struct leave_reason {
  uint32_t member, how;
};

struct member_state {
  uint32_t sync_seq; // the latest that has been passed on
  bool has_left;     // ...and likewise its leaving
};

struct subscriber {
  struct peer *peer;
  bool knows_members;
};

struct mirror {
  struct gate_area *area;
  struct member_state *member_states;
  struct subscriber *subscribers;
  int subscriber_count, present;
  bool is_between_two; // nodes, so the hub gains nothing by waiting
  bool has_passed_failure, is_held_back;
  uint32_t awaited; // the first synchronisation that not all have reached...
  int arrived;      // ...and how many in a row have
  LIST_ENTRY(mirror) all;
};

static LIST_HEAD(, mirror) mirrors;
static uv_poll_t doorbell;
static int doorbell_descriptor;
static struct buffer rung_keys;
static uv_timer_t timer;

static int rank_of(struct gate_area *area, int member) {
  return gate_area_members(area)[member].slot;
}

static struct gate_line *line_of(struct gate_area *area, size_t member, uint32_t sync_seq) {
  return &gate_area_line_pairs(area)[member].lines[sync_seq & 1];
}

static char *buffer_of(struct gate_area *area, size_t member, uint32_t sync_seq) {
  return gate_area_buffers(area) + (2 * member + (sync_seq & 1)) * area->buffer_bytes;
}

static size_t carried_bytes(uint32_t flags) { return flags >> GATE_CARRIED_SHIFT; }

static size_t buffered_bytes(uint32_t flags) {
  return carried_bytes(flags) > GATE_LINE_PAYLOAD ? carried_bytes(flags) : 0;
}

// Under the table's lock. NULL for an area that is not, or no longer, ours to keep.
static struct mirror *mirror_of(struct gate_area *area) {
  if (!area || !area->is_multi_node || area->is_supervisor_released || area->mirror) {
    return area ? area->mirror : NULL;
  }
  struct mirror *mirror = area->mirror = memory_zeroed(1, sizeof *mirror);
  *mirror = (struct mirror){.area = area, .present = area->size, .awaited = 1};
  mirror->member_states = memory_zeroed((size_t)area->size, sizeof *mirror->member_states);
  mirror->subscribers =
      memory_zeroed(size_min((size_t)area->size, (size_t)peers.count), sizeof *mirror->subscribers);
  bool *is_listed = memory_zeroed((size_t)peers.count + 1, sizeof *is_listed);
  int nodes = 0;
  for (int member = 0; member < area->size; member++) {
    struct peer *peer = peer_of_slot(rank_of(area, member));
    bool *listed = &is_listed[peer ? peer - peers.all : peers.count];
    if (peer && !*listed) {
      mirror->subscribers[mirror->subscriber_count++].peer = peer;
    }
    nodes += !*listed;
    *listed = true;
  }
  free(is_listed);
  mirror->is_between_two = nodes <= 2;
  LIST_INSERT_HEAD(&mirrors, mirror, all);
  return mirror;
}

static void let_go(struct mirror *mirror) {
  mirror->area->is_supervisor_released = true;
  mirror->area->mirror = NULL;
  gate_area_release_hold(mirror->area);
  LIST_REMOVE(mirror, all);
  free(mirror->member_states);
  free(mirror->subscribers);
  free(mirror);
}

struct delta {
  struct buffer runs, leave_reasons;
  struct line_run open; // not yet among the runs
  bool has_failure, exists;
  const struct peer *source; // if it has all come from one peer
};

static void note_source(struct delta *delta, const struct peer *source) {
  delta->source = !delta->exists || delta->source == source ? source : NULL;
  delta->exists = true;
}

static void close_run(struct delta *delta) {
  buffer_append(&delta->runs, &delta->open, delta->open.count ? sizeof delta->open : 0);
  delta->open.count = 0;
}

static void add_line(struct delta *delta, struct gate_area *area, uint32_t member,
                     uint32_t sync_seq) {
  const struct gate_line *line = line_of(area, member, sync_seq);
  struct line_run run = {member, 1, sync_seq, line->flags, line->call};
  size_t buffered = size_min(buffered_bytes(run.flags), area->buffer_bytes);
  memcpy(run.payload, line->payload,
         buffered ? 0 : size_min(carried_bytes(run.flags), sizeof run.payload));
  struct line_run *open = &delta->open;
  if (open->count && open->first + open->count == member && open->sync_seq == sync_seq &&
      open->flags == run.flags && call_equals(&open->call, &run.call) &&
      memcmp(open->payload, run.payload, sizeof run.payload) == 0) {
    open->count++;
    return;
  }
  close_run(delta);
  *open = run;
  if (buffered) {
    close_run(delta);
    buffer_append(&delta->runs, buffer_of(area, member, sync_seq), buffered);
  }
}

// A member writes its lines, then a failure, and then its leaving; so they are read backwards.
static void gather_delta(struct mirror *mirror, struct delta *delta) {
  struct gate_area *area = mirror->area;
  for (int member = 0; member < area->size; member++) {
    struct leave_reason leave_reason = {
        (uint32_t)member, (uint32_t)atomic_load(&gate_area_members(area)[member].leave_reason)};
    if (leave_reason.how != GATE_PRESENT && !mirror->member_states[member].has_left) {
      mirror->member_states[member].has_left = true;
      mirror->present--;
      if (!peers.is_spoke || control_is_local(rank_of(area, member))) {
        buffer_append(&delta->leave_reasons, &leave_reason, sizeof leave_reason);
        note_source(delta, peer_of_slot(rank_of(area, member)));
      }
    }
  }
  if (!mirror->has_passed_failure && atomic_load(&area->failure_written)) {
    delta->has_failure = mirror->has_passed_failure = true;
    note_source(delta, NULL);
  }
  for (int member = 0; member < area->size; member++) {
    uint32_t *sync_seq = &mirror->member_states[member].sync_seq;
    while ((!peers.is_spoke || control_is_local(rank_of(area, member))) &&
           gate_area_reached(area, member, *sync_seq + 1)) {
      add_line(delta, area, (uint32_t)member, ++*sync_seq);
      note_source(delta, peer_of_slot(rank_of(area, member)));
    }
  }
  close_run(delta);
}

static struct shared_frame *pack(struct gate_area *area, const struct delta *delta,
                                 bool with_members) {
  struct buffer members = {0};
  for (int member = 0; with_members && member < area->size; member++) {
    buffer_append(&members, &control.shared->ranks[rank_of(area, member)].rank, sizeof(int));
  }
  size_t failure = delta->has_failure ? failure_bytes(area->size, control.shared->world_size) : 0;
  struct shared_frame *shared = shared_frame_new(
      MESSAGE(gate, .key = field_of(&area->key, sizeof area->key),
              .members = field_of_buffer(&members), .runs = field_of_buffer(&delta->runs),
              .leave_reasons = field_of_buffer(&delta->leave_reasons),
              .failure = field_of(gate_area_failure(area), failure)));
  buffer_free(&members);
  return shared;
}

// The mirror may be gone afterwards.
static void flush(struct mirror *mirror) {
  struct delta delta = {0};
  gather_delta(mirror, &delta);
  struct shared_frame *frames[2] = {0};
  for (int i = 0; delta.exists && i < mirror->subscriber_count; i++) {
    struct subscriber *subscriber = &mirror->subscribers[i];
    struct shared_frame **shared = &frames[subscriber->knows_members];
    if (subscriber->peer != delta.source) {
      *shared = *shared ? *shared : pack(mirror->area, &delta, !subscriber->knows_members);
      link_send_shared(&subscriber->peer->link, *shared);
      subscriber->knows_members = true;
    }
  }
  shared_frame_release(frames[0]);
  shared_frame_release(frames[1]);
  buffer_free(&delta.runs);
  buffer_free(&delta.leave_reasons);
  mirror->is_held_back = false;
  if (mirror->present == 0) {
    let_go(mirror);
  }
}

static bool has_reached(struct gate_area *area, int member, uint32_t sync_seq) {
  return gate_area_reached(area, member, sync_seq) || gate_area_reached(area, member, sync_seq + 1);
}

static void answer_doorbell(void);

static void on_timer(uv_timer_t *handle) {
  answer_doorbell();
  for (struct mirror *mirror = LIST_FIRST(&mirrors), *next; mirror; mirror = next) {
    next = LIST_NEXT(mirror, all);
    if (mirror->is_held_back) {
      flush(mirror);
    }
  }
}

static void look_again_soon(void) {
  if (!uv_is_active((uv_handle_t *)&timer)) {
    uv_timer_start(&timer, on_timer, HOLD_BACK_MS, 0);
  }
}

static void pass_on(struct mirror *mirror) {
  struct gate_area *area = mirror->area;
  bool is_due = peers.is_spoke || mirror->is_between_two ||
                (atomic_load(&area->failed_at) && !mirror->has_passed_failure);
  while (has_reached(area, mirror->arrived, mirror->awaited)) {
    if (++mirror->arrived == area->size) {
      mirror->arrived = 0;
      mirror->awaited++;
      is_due = true;
    }
  }
  if (is_due) {
    flush(mirror);
  } else {
    mirror->is_held_back = true;
    look_again_soon();
  }
}

// Keys are written whole, and read in multiples of their size.
static void answer_doorbell(void) {
  ssize_t bytes;
  do {
    bytes = read(doorbell_descriptor, buffer_reserve(&rung_keys, 4 * KIB), 4 * KIB);
    rung_keys.length += bytes > 0 ? (size_t)bytes : 0;
  } while (bytes == 4 * KIB);
  size_t done = 0;
  for (; done < rung_keys.length && gate_area_lock_briefly(); done += sizeof(uint64_t)) {
    struct mirror *mirror = mirror_of(gate_area_find(*(const uint64_t *)(rung_keys.data + done)));
    gate_area_unlock();
    if (mirror) {
      pass_on(mirror);
    }
  }
  buffer_drop_front(&rung_keys, done);
  if (rung_keys.length > 0) {
    look_again_soon();
  }
}

static void on_doorbell(uv_poll_t *poll, int status, int events) { answer_doorbell(); }

bool mirror_start(struct error *error) {
  int ends[2];
  if (pipe2(ends, O_CLOEXEC) < 0) {
    return error_set(error, "cannot make a pipe: %s", strerror(errno));
  }
  doorbell_descriptor = ends[0];
  control.shared->doorbell = ends[1];
  uv_timer_init(uv_default_loop(), &timer);
  uv_poll_init(uv_default_loop(), &doorbell, ends[0]); // also makes it non-blocking
  uv_poll_start(&doorbell, UV_READABLE, on_doorbell);
  return true;
}

static void adopt(struct gate_area *area) { mirror_of(area); }

// A rank may have died between writing a line and ringing, so the table is searched too.
void mirror_flush_all(void) {
  if (gate_area_lock_briefly()) {
    gate_area_each(adopt);
    gate_area_unlock();
  }
  for (struct mirror *mirror = LIST_FIRST(&mirrors), *next; mirror; mirror = next) {
    next = LIST_NEXT(mirror, all);
    flush(mirror);
  }
}

// Under the table's lock. NULL if the list is nonsense, or the memory is full.
static struct gate_area *open_area(uint64_t key, struct field members) {
  int size = (int)(members.length / sizeof(int));
  int *ranks = memcpy(memory_zeroed(members.length, 1), members.data, members.length);
  bool is_valid = size >= 2 && size <= control.shared->world_size;
  for (int member = 0; member < size; member++) {
    ranks[member] = control_find_slot(ranks[member]);
    is_valid &= ranks[member] >= 0;
  }
  struct gate_area *area =
      is_valid ? gate_area_open(key, ranks, size, gate_multi_node_buffer_bytes(size)) : NULL;
  free(ranks);
  return area;
}

// The hub sends the same to all, so a spoke may hear of its own members.
static bool speaks_for(const struct peer *peer, struct gate_area *area, size_t member) {
  return peer_of_slot(rank_of(area, (int)member)) == peer;
}

static bool apply_runs(const struct peer *peer, struct gate_area *area, struct field runs) {
  for (struct line_run run; runs.length >= sizeof run;) {
    memcpy(&run, runs.data, sizeof run);
    size_t buffered = buffered_bytes(run.flags);
    if (buffered > size_min(area->buffer_bytes, runs.length - sizeof run) ||
        (size_t)run.first + run.count > (size_t)area->size) {
      return false;
    }
    for (size_t member = run.first; member < (size_t)run.first + run.count; member++) {
      struct gate_line *line = line_of(area, member, run.sync_seq);
      if (speaks_for(peer, area, member)) {
        line->flags = run.flags;
        line->call = run.call;
        memcpy(line->payload, run.payload, sizeof run.payload);
        memcpy(buffer_of(area, member, run.sync_seq), runs.data + sizeof run, buffered);
        atomic_store_explicit(&line->sync_seq, run.sync_seq, memory_order_release);
      }
    }
    runs = (struct field){runs.data + sizeof run + buffered, runs.length - sizeof run - buffered};
  }
  return runs.length == 0;
}

static bool apply_failure(struct mirror *mirror, struct field bytes) {
  struct gate_area *area = mirror->area;
  struct failure *failure = memcpy(memory_zeroed(bytes.length, 1), bytes.data, bytes.length);
  bool is_valid = failure_is_valid(failure, bytes.length, area->size, control.shared->world_size);
  if (is_valid && gate_area_fail(area, failure)) {
    mirror->has_passed_failure = peers.is_spoke;
  }
  free(failure);
  return is_valid;
}

static bool apply_leave_reasons(const struct peer *peer, struct gate_area *area,
                                struct field list) {
  for (size_t at = 0; at + sizeof(struct leave_reason) <= list.length;
       at += sizeof(struct leave_reason)) {
    struct leave_reason each;
    memcpy(&each, list.data + at, sizeof each);
    if (each.member >= (uint32_t)area->size || each.how == GATE_PRESENT ||
        each.how >= GATE_LEAVE_REASON_COUNT) {
      return false;
    }
    if (speaks_for(peer, area, each.member) &&
        atomic_load(&gate_area_members(area)[each.member].leave_reason) == GATE_PRESENT) {
      gate_area_release(area, (int)each.member, (enum gate_leave_reason)each.how);
    }
  }
  return true;
}

static void wake_members(struct gate_area *area) {
  uint32_t masks[CONTROL_FUTEX_WORDS] = {0};
  for (int member = 0; member < area->size; member++) {
    int rank = rank_of(area, member);
    if (control_is_local(rank)) {
      masks[rank / 32] |= UINT32_C(1) << rank % 32;
    }
  }
  atomic_thread_fence(memory_order_seq_cst);
  for (int futex = 0; futex * 32 < control.shared->size; futex++) {
    control_wake(futex, masks[futex]);
  }
}

bool mirror_receive(struct peer *peer, const struct message_gate *gate) {
  uint64_t key = 0;
  struct field members = gate->members;
  struct field runs = gate->runs;
  struct field leave_reasons = gate->leave_reasons;
  struct field failure = gate->failure;
  memcpy(&key, gate->key.data, size_min(gate->key.length, sizeof key));
  if (!gate_area_lock_briefly()) {
    return false;
  }
  struct gate_area *area = members.length ? open_area(key, members) : gate_area_find(key);
  struct mirror *mirror = mirror_of(area);
  gate_area_unlock();
  if (mirror
          ? !apply_runs(peer, area, runs) || (failure.length && !apply_failure(mirror, failure)) ||
                !apply_leave_reasons(peer, area, leave_reasons)
          : members.length && !area) {
    link_close(&peer->link);
  } else if (mirror) {
    wake_members(area);
    if (!peers.is_spoke || leave_reasons.length) {
      pass_on(mirror);
    }
  }
  return true;
}
