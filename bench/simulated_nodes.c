// Drives a real hub with the control traffic of many nodes of 8 ranks, none of which exist.
//   simulated_nodes DISTRUN NODES SECONDS gates|logs [faulty]
//
// With `gates` the ranks are Lua ranks, and every call waits long enough to be reported to the
// judge. In the faulty job the last rank then stays away, and the others time out. With `logs` they
// are PyTorch ranks, and in the faulty job the last rank then makes a call that differs.
//
// It prints the hub's share of a core during the healthy SECONDS. For a faulty job it adds the
// seconds until the last rank alone has been blamed: on every node, or to the owner.
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/process.h"
#include "control/doorbell.h"
#include "control/failure.h"
#include "supervisor/log_reader.h"
#include "supervisor/node_gates.h"
#include "supervisor/supervisor.h"

#define RANKS_PER_NODE 8
#define KEY 1
#define HEARTBEAT_MS 30000
// A Lua job's step, which is a slow wait, and the calls of a PyTorch job in that time.
#define STEP (500 * CLOCK_MILLISECOND)
#define CALLS_PER_STEP 100

struct hub_link {
  int descriptor;
  struct frame_reader reader;
  bool has_verdict;
};

static struct hub_link *links; // the nodes', and then the owner's
static int node_count, world_size;
static bool has_logs, has_fault;
static uint32_t step;
static uint64_t calls_made;
static int verdicts, odd_calls;
static bool is_blamed;

static _Noreturn void die(const char *text) {
  (void)fprintf(stderr, "simulated_nodes: %s\n", text);
  exit(1);
}

static void send_message(int node, const union message *message) {
  static struct buffer frame;
  frame.length = 0;
  message_write(message, &frame);
  if (node < node_count) {
    frame_encrypt(&frame, &links[node].reader.cipher);
  }
  if (!descriptor_write_all(links[node].descriptor, frame.data, frame.length)) {
    die("the hub has closed a link");
  }
}

static struct field world_runs(void) {
  static int run[3] = {0, 1};
  run[2] = world_size;
  return field_of(run, sizeof run);
}

static bool is_odd(int rank) { return has_fault && rank == world_size - 1; }

static struct call call_of(int rank, uint64_t number) {
  return (struct call){CALL_ALL_REDUCE, .count = is_odd(rank) && number == calls_made ? 9 : 8};
}

static void report_wait(int node, bool is_overdue) {
  struct gate_wait wait = {step, call_of(0, 0), CLOCK_SECOND, step, .is_overdue = is_overdue};
  send_message(node, MESSAGE(gate_waits, .key = KEY, .member_runs = world_runs(),
                             .wait = field_of(&wait, sizeof wait)));
}

static void answer_gate_query(int node, const struct message_query_gate *query) {
  struct member_state states[RANKS_PER_NODE];
  for (int i = 0; i < RANKS_PER_NODE; i++) {
    states[i] = (struct member_state){.paused_for = CLOCK_NEVER,
                                      .sync_seq = step - is_odd(node * RANKS_PER_NODE + i)};
  }
  int last = world_size - 1;
  bool has_late = has_fault && node == node_count - 1;
  send_message(node, MESSAGE(gate_state, .key = KEY, .query_id = query->query_id,
                             .exchanged_seq = step - 1, .members = field_of(states, sizeof states),
                             .origins = field_of(&last, has_late ? sizeof last : 0),
                             .cut_link = field_of_text(NULL)));
}

// Half of the rounds find the ranks blocked.
static void answer_waits_query(int node) {
  bool are_blocked = has_fault || clock_now() % STEP < STEP / 2;
  for (int rank = node * RANKS_PER_NODE; are_blocked && rank < (node + 1) * RANKS_PER_NODE;
       rank++) {
    if (!is_odd(rank)) {
      send_message(node, MESSAGE(rank_wait, .rank = rank, .is_any = false, .version = 2 * step + 1,
                                 .passes = 0, .awaited = field_of_text(NULL), .is_multi_node = true,
                                 .key = KEY, .sync_seq = step));
    }
  }
  send_message(node, MESSAGE(waits_done, .has_waits = are_blocked));
}

static void take_verdict(int node, struct field bytes) {
  struct failure *failure = failure_read(bytes, world_size, world_size);
  for (int rank = 0; rank < world_size; rank++) {
    if (!failure || failure_has(failure, FAILURE_CULPRITS, rank) != is_odd(rank)) {
      die("the verdict is wrong");
    }
  }
  free(failure);
  verdicts += !links[node].has_verdict;
  links[node].has_verdict = true;
  is_blamed = verdicts == node_count;
}

static void answer_poll(int node) {
  struct member_progress progress[RANKS_PER_NODE];
  for (int i = 0; i < RANKS_PER_NODE; i++) {
    int rank = node * RANKS_PER_NODE + i;
    progress[i] = (struct member_progress){(uint32_t)rank, 0, calls_made};
    struct current_call current = {KEY, calls_made, .is_logged = true,
                                   .made = {rank, 0, call_of(rank, calls_made), "train.py:1"}};
    send_message(node,
                 MESSAGE(current_call, .rank = rank, .state = field_of(&current, sizeof current)));
  }
  send_message(
      node, MESSAGE(stream_progress, .key = KEY, .members = field_of(progress, sizeof progress)));
  send_message(node, MESSAGE(logs_polled, .idle_ms = 0));
}

static void answer_calls_query(int node, uint64_t number) {
  struct member_call calls[RANKS_PER_NODE];
  for (int i = 0; i < RANKS_PER_NODE; i++) {
    int rank = node * RANKS_PER_NODE + i;
    calls[i] = (struct member_call){rank, 0, call_of(rank, number), "train.py:1"};
  }
  send_message(node, MESSAGE(calls, .key = KEY, .members = field_of(calls, sizeof calls)));
}

static void take_from_hub(int node, const union message *message) {
  if (message->type == MESSAGE_QUERY_GATE) {
    answer_gate_query(node, &message->query_gate);
  } else if (message->type == MESSAGE_QUERY_WAITS) {
    answer_waits_query(node);
  } else if (message->type == MESSAGE_GATE_FAILED) {
    take_verdict(node, message->gate_failed.failure);
  } else if (message->type == MESSAGE_POLL_LOGS) {
    answer_poll(node);
  } else if (message->type == MESSAGE_QUERY_DIGEST) {
    long long number = message->query_digest.number;
    bool differs = has_fault && node == node_count - 1 && (uint64_t)number == calls_made;
    send_message(node, MESSAGE(digest, .key = KEY, .digest = number, .members_differ = differs));
  } else if (message->type == MESSAGE_QUERY_CALLS) {
    answer_calls_query(node, (uint64_t)message->query_calls.number);
  } else if (message->type == MESSAGE_HEARTBEAT) {
    send_message(node, message);
  } else if (message->type == MESSAGE_DIAGNOSED_CALL) {
    bool differs = strstr(message->diagnosed_call.call.data, "(9 x") != NULL;
    odd_calls += differs && is_odd((int)message->diagnosed_call.rank);
  } else if (message->type == MESSAGE_DIAGNOSIS) {
    is_blamed = strcmp(message->diagnosis.failure_kind.data, "mismatch") == 0 && odd_calls == 1;
  } else if (message->type == MESSAGE_JOB_ERROR || message->type == MESSAGE_NODE_LOST) {
    die("the hub has given the job up");
  }
}

static void read_link(int node) {
  struct frame_reader *reader = &links[node].reader;
  ssize_t bytes = read(links[node].descriptor, buffer_reserve(&reader->bytes, 64 * KIB), 64 * KIB);
  if (bytes <= 0) {
    die("the hub has closed a link");
  }
  reader->bytes.length += (size_t)bytes;
  struct frame frame;
  union message message;
  while (frame_read(reader, &frame) == FRAME_READY && message_read(frame, &message)) {
    take_from_hub(node, &message);
  }
}

static void serve_until(uint64_t deadline) {
  struct pollfd *watched = memory_zeroed((size_t)node_count + 1, sizeof *watched);
  for (int node = 0; node <= node_count; node++) {
    watched[node] = (struct pollfd){links[node].descriptor, POLLIN};
  }
  while (clock_now() < deadline && !is_blamed) {
    (void)poll(watched, (nfds_t)node_count + 1, 5);
    for (int node = 0; node <= node_count; node++) {
      if (watched[node].revents) {
        read_link(node);
      }
    }
  }
  free(watched);
}

static pid_t start_hub(const char *binary, int *hub_ends) {
  for (int node = 0; node <= node_count; node++) {
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM, 0, ends) < 0) {
      die("there are too few descriptors");
    }
    links[node] = (struct hub_link){ends[0], {.is_encrypted = node < node_count}};
    hub_ends[node] = ends[1];
  }
  pid_t pid = fork();
  for (int node = 0; node <= node_count; node++) {
    close(pid == 0 ? links[node].descriptor : hub_ends[node]);
  }
  if (pid == 0) {
    char number[16];
    text_format(number, sizeof number, "%d", hub_ends[node_count]);
    setenv(SUPERVISOR_VARIABLE, number, 1);
    execl(binary, binary, NULL);
    die("cannot run distrun");
  }
  return pid;
}

// The hub is a login node without ranks. Keys of all zeros cost as much as any others.
static void set_hub_up(const int *hub_ends) {
  struct buffer node_of_rank = {0};
  struct buffer nodes = {0};
  struct buffer ciphers = {0};
  for (int node = 0; node < node_count; node++) {
    for (int i = 0; i < RANKS_PER_NODE; i++) {
      buffer_append(&node_of_rank, &node, sizeof node);
    }
    buffer_append(&nodes, &node, sizeof node);
    frame_append_field(&ciphers, field_of(&(struct cipher){0}, sizeof(struct cipher)));
  }
  struct field none = field_of_text(NULL);
  send_message(node_count, MESSAGE(nodes, .own_node = node_count, .hub_node = node_count,
                                   .key = none, .is_hub = true, .started_by_owner = true,
                                   .is_unauthenticated = false, .hub_has_terminal = false,
                                   .heartbeat_ms = HEARTBEAT_MS, .clock_offset_us = 0,
                                   .address = none, .node_of_rank = field_of_buffer(&node_of_rank),
                                   .peer_nodes = field_of_buffer(&nodes),
                                   .peer_descriptors = field_of(hub_ends, nodes.length),
                                   .peer_ciphers = field_of_buffer(&ciphers)));
  send_message(node_count,
               MESSAGE(job, .rank_count = 0, .usable_cores = 1, .grace_ms = 0, .notice_ms = 30000,
                       .timeout_ms = 0, .stall_timeout_ms = 0, .observes_stacks = has_logs,
                       .observes_calls = has_logs, .has_checks_behind = false, .keep_going = false,
                       .is_singleton = false, .has_external_ranks = false, .pipes_output = false,
                       .holds_lines = true, .reports_output = false, .has_timestamps = false,
                       .trace_path = none));
  buffer_free(&node_of_rank);
  buffer_free(&nodes);
  buffer_free(&ciphers);
}

// A leader needs an address for each step of the exchange.
static void start_ranks(int node) {
  struct field text = field_of_text("node");
  if (has_logs) {
    send_message(node, MESSAGE(stream, .key = KEY, .group = text, .member_runs = world_runs(),
                               .flags = STREAM_IS_COMPARED));
    return;
  }
  for (int rank = node * RANKS_PER_NODE; rank < (node + 1) * RANKS_PER_NODE; rank++) {
    send_message(node,
                 MESSAGE(rank_address, .rank = rank, .host = text, .address = text, .port = 1));
  }
  for (int distance = 1; distance < node_count; distance *= 2) {
    send_message(node, MESSAGE(query_address, .rank = (long long)((node + distance) % node_count) *
                                                      RANKS_PER_NODE));
  }
}

static void take_step(void) {
  step++;
  calls_made += CALLS_PER_STEP;
  for (int node = 0; !has_logs && node < node_count; node++) {
    report_wait(node, has_fault);
    send_message(node, MESSAGE(has_waits));
  }
}

static double cpu_seconds(pid_t pid) {
  clockid_t clock;
  struct timespec time;
  if (clock_getcpuclockid(pid, &clock) != 0 || clock_gettime(clock, &time) != 0) {
    die("cannot read the hub's CPU time");
  }
  return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

int main(int argc, char **argv) {
  node_count = argc > 4 ? (int)strtol(argv[2], NULL, 10) : 0;
  if (node_count < 2 || node_count > 65536) {
    die("usage: simulated_nodes DISTRUN NODES SECONDS gates|logs [faulty]");
  }
  world_size = node_count * RANKS_PER_NODE;
  has_logs = strcmp(argv[4], "logs") == 0;
  process_raise_descriptor_limit();
  links = memory_zeroed((size_t)node_count + 1, sizeof *links);
  int *hub_ends = memory_zeroed((size_t)node_count + 1, sizeof *hub_ends);
  pid_t hub = start_hub(argv[1], hub_ends);
  set_hub_up(hub_ends);
  free(hub_ends);
  for (int node = 0; node < node_count; node++) {
    start_ranks(node);
  }
  serve_until(clock_now() + STEP);
  uint64_t began = clock_now();
  double cpu_before = cpu_seconds(hub);
  while ((double)(clock_now() - began) / 1e9 < strtod(argv[3], NULL)) {
    take_step();
    serve_until(clock_now() + STEP);
  }
  printf("%.4f\n", (cpu_seconds(hub) - cpu_before) / ((double)(clock_now() - began) / 1e9));
  if (argc > 5) {
    has_fault = true;
    began = clock_now();
    take_step();
    serve_until(began + 60 * CLOCK_SECOND);
    if (!is_blamed) {
      die("the last rank was not blamed");
    }
    printf("%.4f\n", (double)(clock_now() - began) / 1e9);
  }
  kill(hub, SIGKILL);
  (void)waitpid(hub, NULL, 0);
  return 0;
}
