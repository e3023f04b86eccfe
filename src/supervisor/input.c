// Standard input is shared with the user's shell, so it must stay blocking, and it may be a file,
// which cannot be waited for. So a timer looks whether it can be read, while anybody wants that.
#include "supervisor/input.h"

#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "supervisor/job.h"
#include "supervisor/python_process.h"
#include "supervisor/tick.h"

#define POLL_MS 10
#define CHUNK_BYTES (64 * KIB)
// A rank leaves its debugger for each step. It keeps its turn if it is back within this time.
#define TURN_KEPT (300 * CLOCK_MILLISECOND)

struct rank_pipe {
  uv_pipe_t pipe;
  uv_write_t write;
  SLIST_ENTRY(rank_pipe) all;
};

static uv_timer_t timer;

// Only one chunk is on its way at a time.
static struct {
  bool is_on;
  long long rank;
  SLIST_HEAD(, rank_pipe) pipes;
  struct buffer chunk;
  int open_writes;
} relay;

static struct {
  struct buffer waiting; // the ranks that wait for their turn, as long longs
  bool is_taken;
  long long rank; // the one that has the turn
  bool wants_line;
  uint64_t left_at; // when it left its debugger, or 0
  struct buffer line;
} turn;

static void advance(uv_timer_t *handle);

static void start_polling(void) {
  if (!timer.loop) {
    uv_timer_init(uv_default_loop(), &timer);
  }
  uv_timer_start(&timer, advance, 0, POLL_MS);
}

static bool can_read(void) {
  return poll(&(struct pollfd){.fd = STDIN_FILENO, .events = POLLIN}, 1, 0) == 1;
}

// A spoke that the user has started has a standard input of its own.
static bool is_served_by_hub(void) { return peers.is_spoke && peers.started_by_owner; }

int input_open_pipe(void) {
  int ends[2];
  if (pipe2(ends, O_CLOEXEC) < 0) {
    return -1;
  }
  struct rank_pipe *to_rank = memory_zeroed(1, sizeof *to_rank);
  uv_pipe_init(uv_default_loop(), &to_rank->pipe, false);
  uv_pipe_open(&to_rank->pipe, ends[1]);
  SLIST_INSERT_HEAD(&relay.pipes, to_rank, all);
  return ends[0];
}

static void finish_chunk_if_written(void) {
  if (relay.open_writes == 0 && is_served_by_hub()) {
    peer_broadcast(MESSAGE(input_credit));
  } else if (relay.open_writes == 0) {
    start_polling();
  }
}

// A write fails if its rank has ended or has closed its input. The other ranks read on.
static void on_written(uv_write_t *request, int status) {
  relay.open_writes--;
  finish_chunk_if_written();
}

// No bytes end the ranks' input.
static void write_to_ranks(struct field bytes) {
  relay.chunk.length = 0;
  buffer_append(&relay.chunk, bytes.data, bytes.length);
  uv_buf_t chunk = uv_buf_init(relay.chunk.data, (unsigned)bytes.length);
  struct rank_pipe *to_rank;
  SLIST_FOREACH(to_rank, &relay.pipes, all) {
    if (uv_is_closing((uv_handle_t *)&to_rank->pipe)) {
      continue;
    }
    if (bytes.length == 0) {
      uv_close((uv_handle_t *)&to_rank->pipe, NULL);
    } else if (uv_write(&to_rank->write, (uv_stream_t *)&to_rank->pipe, &chunk, 1, on_written) ==
               0) {
      relay.open_writes++;
    }
  }
  finish_chunk_if_written();
}

static bool is_chunk_on_its_way(void) {
  PEERS_EACH(peer) {
    if (peer->owes_input_credit && peer->link.open) {
      return true;
    }
  }
  return relay.open_writes > 0;
}

static void relay_chunk(void) {
  static char data[CHUNK_BYTES];
  if (is_chunk_on_its_way() || !can_read()) {
    return;
  }
  ssize_t length = read(STDIN_FILENO, data, sizeof data);
  struct field bytes = field_of(data, length > 0 ? (size_t)length : 0);
  relay.is_on = length > 0;
  const struct peer *only = peer_of_slot(control_find_slot(relay.rank));
  PEERS_EACH(peer) {
    if (peers.started_by_owner && (relay.rank == MESSAGE_NONE || peer == only)) {
      peer->owes_input_credit = true;
      link_send(&peer->link, MESSAGE(input, .bytes = bytes));
    }
  }
  write_to_ranks(bytes);
}

void input_start_relay(long long rank) {
  relay.is_on = true;
  relay.rank = rank;
  start_polling();
}

void input_receive(struct peer *peer, const union message *message) {
  if (message->type == MESSAGE_INPUT_CREDIT) {
    peer->owes_input_credit = false;
    start_polling();
  } else if (is_served_by_hub() && relay.open_writes == 0) {
    write_to_ranks(message->input.bytes);
  }
}

static void set_interactive(long long world_rank, bool is_interactive) {
  int slot = control_find_slot(world_rank);
  if (slot >= 0 && slot < job.announced) {
    output_set_interactive(&job.ranks[slot].outputs[0], is_interactive);
    output_set_interactive(&job.ranks[slot].outputs[1], is_interactive);
  }
}

void input_deliver_reply(const union message *debugger_reply) {
  long long world_rank = debugger_reply->debugger_reply.rank;
  int slot = control_find_slot(world_rank);
  if (slot >= 0 && slot < job.announced) {
    set_interactive(world_rank, true);
    python_send_to_debugger(&job.ranks[slot], debugger_reply);
  } else if (!peers.is_spoke && peer_of_slot(slot)) {
    link_send(&peer_of_slot(slot)->link, debugger_reply);
  }
}

static void reply(long long rank, struct field line) {
  input_deliver_reply(MESSAGE(debugger_reply, .rank = rank, .line = line));
}

// Reads single bytes, since what follows the line may be meant for somebody else.
static void read_line(void) {
  for (char byte = 0; turn.wants_line && can_read();) {
    bool has_ended = read(STDIN_FILENO, &byte, 1) != 1;
    buffer_append(&turn.line, &byte, has_ended ? 0 : 1);
    if (has_ended || byte == '\n' || turn.line.length >= CHUNK_BYTES) {
      turn.wants_line = false;
      reply(turn.rank, field_of_buffer(&turn.line));
      turn.line.length = 0;
    }
  }
}

static bool is_running(long long rank) {
  return atomic_load(&control.shared->ranks[control_find_slot(rank)].state) == RANK_RUNNING;
}

// The job's timeouts pause for as long as anybody has the turn.
static void pass_turn_if_due(void) {
  bool was_taken = turn.is_taken;
  bool has_left = turn.left_at && clock_now() - turn.left_at >= TURN_KEPT;
  if (turn.is_taken && (has_left || !is_running(turn.rank))) {
    turn.is_taken = turn.wants_line = false;
  }
  if (!turn.is_taken && turn.waiting.length > 0) {
    memcpy(&turn.rank, turn.waiting.data, sizeof turn.rank);
    buffer_drop_front(&turn.waiting, sizeof turn.rank);
    turn.is_taken = true;
    turn.left_at = 0;
    reply(turn.rank, field_of_text(NULL));
  }
  if (turn.is_taken != was_taken) {
    tick_pause(turn.is_taken);
  }
}

static void advance(uv_timer_t *handle) {
  pass_turn_if_due();
  read_line();
  bool is_relay_paused = turn.is_taken && relay.rank != MESSAGE_NONE && relay.rank != turn.rank;
  if (relay.is_on && !is_relay_paused) {
    relay_chunk();
  }
  if (!relay.is_on && !turn.is_taken) {
    uv_timer_stop(&timer);
  }
}

static void ask_for_turn(long long rank) {
  bool all_read_the_same = relay.is_on && relay.rank == MESSAGE_NONE;
  if (turn.is_taken && turn.rank == rank) {
    turn.left_at = 0;
    reply(rank, field_of_text(NULL));
  } else if (all_read_the_same && turn.is_taken) {
    reply(rank, field_of_text(NULL));
  } else {
    buffer_append(&turn.waiting, &rank, sizeof rank);
  }
}

void input_serve_debugger(const union message *message) {
  long long rank = message->debugger_entered.rank; // All three messages have this one field.
  if (message->type == MESSAGE_DEBUGGER_LEFT) {
    set_interactive(rank, false);
  }
  if (is_served_by_hub()) {
    peer_broadcast(message);
    return;
  }
  bool has_turn = turn.is_taken && turn.rank == rank;
  if (message->type == MESSAGE_DEBUGGER_ENTERED) {
    ask_for_turn(rank);
  } else if (message->type == MESSAGE_DEBUGGER_READS && has_turn) {
    turn.wants_line = true;
  } else if (message->type == MESSAGE_DEBUGGER_READS) {
    reply(rank, field_of_text(NULL));
  } else if (has_turn) {
    turn.left_at = clock_now();
    turn.wants_line = false;
  }
  start_polling();
}
