// A rank that waits in a collective has said so in the control memory. Any other rank is asked with
// a signal, which bind/stack_dump.c answers. Queries that overlap in time are served together.
#include "supervisor/status_local.h"

#include <limits.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/descendants.h"
#include "base/process.h"
#include "base/resources.h"
#include "control/deadlock.h"
#include "supervisor/job.h"
#include "supervisor/native_stack.h"
#include "supervisor/python_process.h"
#include "supervisor/python_setup.h"
#include "supervisor/rank_activity.h"
#include "supervisor/status_cluster.h"

// A rank that has not reached a statement after this long is taken to be inside C code.
#define ASK_AGAIN (30 * CLOCK_MILLISECOND)
// Where ranks outnumber the cores, each rank needs a time slice of its own to answer.
#define TIMEOUT (150 * CLOCK_MILLISECOND)
// A Python process is first asked without a signal, which takes longer.
#define PYTHON_TIMEOUT (450 * CLOCK_MILLISECOND)
#define NATIVE_TIMEOUT_PER_RANK (STATUS_NATIVE_MS_PER_RANK * CLOCK_MILLISECOND)
#define TIMEOUT_PER_RANK (4 * CLOCK_MILLISECOND)

struct client {
  struct link *link;
  status_done *done;
  LIST_ENTRY(client) all;
};

static struct {
  LIST_HEAD(, client) clients;
  uv_timer_t timer;
  char host[HOST_NAME_MAX + 1];
  bool is_final;
  uint32_t request_id;
  uint64_t began, last_asked;
} query;

static size_t earlier_kills; // for lack of memory, in our control group

void status_local_prepare(void) {
  earlier_kills = resources_out_of_memory_kills();
  (void)gethostname(query.host, HOST_NAME_MAX);
  uv_timer_init(uv_default_loop(), &query.timer);
}

// The values of the RANK_LOCATION_FIELDS of a message.
struct location {
  struct call_text call;
  struct field call_location, blocked_in, script_location, traceback;
};

// A crashing rank may have written over the control memory, so no text in it is trusted to end.
#define TEXT_OF(array) field_of(array, strnlen(array, sizeof(array)))

static struct location locate(int slot, bool has_snapshot) {
  static const struct stack_snapshot no_snapshot;
  const struct last_call *last_call = &control.shared->ranks[slot].last_call;
  const struct stack_snapshot *snapshot =
      has_snapshot ? control_stack_snapshot(slot) : &no_snapshot;
  struct location location = {.call_location = TEXT_OF(last_call->location),
                              .blocked_in = TEXT_OF(snapshot->function),
                              .script_location = TEXT_OF(snapshot->location),
                              .traceback = TEXT_OF(snapshot->traceback)};
  struct call call = last_call->call; // a copy, since the rank may be writing it
  if (last_call->calls || call_is_setup(&call)) {
    location.call = call_describe(&call, last_call->receiving);
  }
  return location;
}

void status_local_report_exit(struct rank *rank, int wait_status, struct field crash) {
  struct buffer error_file = {0};
  python_take_error_file(rank, &error_file);
  bool shows_stderr = wait_status != 0 && !job.program.is_lua;
  struct location at =
      locate(rank->slot, atomic_load(&control_stack_snapshot(rank->slot)->is_final));
  const struct buffer *stderr_tail = &rank->outputs[1].tail;
  job_report(MESSAGE(
      exited, .rank = rank->rank, .pid = rank->pid, .exit_code = process_exit_code(wait_status),
      .signal = WIFSIGNALED(wait_status) ? WTERMSIG(wait_status) : MESSAGE_NONE,
      .was_stopped = rank->stopped_by_us,
      .was_out_of_memory = wait_status == SIGKILL && !rank->stopped_by_us &&
                           resources_out_of_memory_kills() > earlier_kills,
      .outlasted_grace = rank->outlasted_grace,
      .stderr_tail = field_of(stderr_tail->data, shows_stderr ? stderr_tail->length : 0),
      .error_file = field_of_buffer(&error_file), .has_python = python_has_started(rank),
      .python_stack = crash, .limitation = field_of_text(python_limitation(rank)),
      .is_in_call = rank_shared(rank)->last_call.inside, .call = field_of_text(at.call.text),
      .call_location = at.call_location, .blocked_in = at.blocked_in,
      .script_location = at.script_location, .traceback = at.traceback));
  buffer_free(&error_file);
}

static uint64_t waiting_since(const struct rank *rank) {
  return atomic_load(&rank_shared(rank)->last_call.waiting_since);
}

static bool has_answered(const struct rank *rank) {
  return atomic_load(&control_stack_snapshot(rank->slot)->answered_id) == query.request_id;
}

static const char *state_of(const struct rank *rank, bool waits) {
  if (!rank->pid) {
    return atomic_load(&rank_shared(rank)->state) == RANK_EXITED ? "finished" : "failed";
  }
  if (rank->found_stopped) {
    return "stopped";
  }
  if (waits) {
    return "waiting";
  }
  return rank->found_asleep ? "asleep" : "running";
}

static void send_status(struct link *link, const struct rank *rank) {
  uint64_t since = waiting_since(rank);
  bool waits = rank->pid && since;
  uint64_t waited = waits ? clock_now() - since : 0;
  struct buffer awaited = {0};
  deadlock_list_awaited(rank->slot, &awaited);
  struct location at = locate(rank->slot, has_answered(rank));
  struct buffer stacks = {0};
  python_append_stacks(rank, query.request_id, &stacks);
  const struct last_call *last_call = &rank_shared(rank)->last_call;
  status_cluster_send(
      link,
      MESSAGE(rank_status, .rank = rank->rank, .pid = rank->pid ? rank->pid : MESSAGE_NONE,
              .host = field_of_text(query.host), .state = field_of_text(state_of(rank, waits)),
              .waited_ms = (long long)(waited / CLOCK_MILLISECOND),
              .awaited = field_of_buffer(&awaited), .group = field_of_text(NULL),
              .call_number = MESSAGE_NONE, .straggler_percent = MESSAGE_NONE,
              .calls = (long long)last_call->calls, .cpu_percent = activity_cpu_percent(rank),
              .rss = activity_resident_bytes(rank), .last_output = activity_last_line(rank),
              .silent_ms = activity_silent_ms(rank),
              .native_stack = rank->native_request_id == query.request_id
                                  ? field_of_buffer(&rank->native_stack)
                                  : field_of_text(NULL),
              .is_in_call = job.program.is_lua ? waits : last_call->inside,
              .call = field_of_text(at.call.text), .call_location = at.call_location,
              .blocked_in = at.blocked_in, .script_location = at.script_location,
              .traceback = at.traceback, .has_python = python_has_started(rank),
              .python_stack = field_of_buffer(&stacks),
              .limitation = field_of_text(python_limitation(rank))));
  buffer_free(&awaited);
  buffer_free(&stacks);
}

static bool needs_stack_dump(const struct rank *rank) {
  return job.program.is_lua && rank->pid && !waiting_since(rank) &&
         (query.is_final || !rank->found_stopped);
}

// Returns false if the rank was left alone.
static bool request_stack_dump(struct rank *rank, bool is_repeated) {
  struct stack_snapshot *snapshot = control_stack_snapshot(rank->slot);
  long call = process_system_call(rank->pid);
  rank->found_asleep = !query.is_final && process_call_is_sleep(call);
  if (rank->found_asleep) {
    return false;
  }
  atomic_store(&snapshot->is_blocked, is_repeated || call >= 0);
  atomic_store(&snapshot->pauses, query.is_final);
  atomic_store(&snapshot->request_id, query.request_id);
  kill(rank->pid, STACK_SNAPSHOT_SIGNAL);
  if (rank->found_stopped) {
    kill(rank->pid, SIGCONT);
  }
  return true;
}

// The native stack of a Python process only adds to its own if it may be in a call of MPI.
static bool needs_native_stack(const struct rank *rank) {
  return job.takes_native_stacks && rank->pid && !rank->is_reaped &&
         rank->native_request_id != query.request_id && (rank->is_in_mpi || !python_main_pid(rank));
}

// This blocks the loop, so it takes only one at a time. Returns false if none was left to take.
static bool take_next_native_stack(void) {
  for (int i = 0; i < job.announced; i++) {
    struct rank *rank = &job.ranks[i];
    if (needs_native_stack(rank)) {
      pid_t python = python_main_pid(rank);
      rank->native_request_id = query.request_id;
      rank->native_stack.length = 0;
      native_stack_append(python ? python : descendants_find_worker(rank->pid), query.is_final,
                          &rank->native_stack);
      return true;
    }
  }
  return false;
}

static void answer_clients(void) {
  uv_timer_stop(&query.timer);
  for (struct client *first; (first = LIST_FIRST(&query.clients));) {
    struct client client = *first;
    LIST_REMOVE(first, all);
    free(first);
    for (int i = 0; i < control.shared->size && job.ranks[i].has_started; i++) {
      send_status(client.link, &job.ranks[i]);
    }
    client.done(client.link);
  }
}

static void collect_answers(uv_timer_t *timer) {
  uint64_t now = clock_now();
  bool is_time_to_ask = now - query.last_asked >= ASK_AGAIN;
  bool awaits_answer = false;
  for (int i = 0; i < control.shared->size; i++) {
    struct rank *rank = &job.ranks[i];
    if (needs_stack_dump(rank) && !has_answered(rank)) {
      bool was_asked = atomic_load(&control_stack_snapshot(i)->request_id) == query.request_id;
      awaits_answer |= is_time_to_ask ? request_stack_dump(rank, was_asked) : was_asked;
    } else if (rank->pid && !rank->found_stopped) {
      awaits_answer |= !python_collect_stacks(rank, query.request_id, query.is_final);
    }
  }
  if (is_time_to_ask) {
    query.last_asked = now;
  }
  uint64_t timeout = (job.program.is_lua ? TIMEOUT : PYTHON_TIMEOUT) +
                     (uint64_t)control.shared->size * TIMEOUT_PER_RANK;
  bool has_time = now - query.began < timeout + (uint64_t)job.size * NATIVE_TIMEOUT_PER_RANK;
  if (has_time && take_next_native_stack()) {
    return;
  }
  if (!awaits_answer || now - query.began >= timeout) {
    answer_clients();
  }
}

static void begin_query(void) {
  query.request_id++;
  query.began = clock_now();
  query.last_asked = 0;
  for (int i = 0; i < control.shared->size; i++) {
    job.ranks[i].found_stopped = atomic_load(&control.shared->ranks[i].stopped_since) != 0;
    job.ranks[i].found_asleep = false;
  }
}

static void answer_briefly(struct link *link, status_done *done) {
  if (LIST_EMPTY(&query.clients) && !query.is_final) {
    begin_query(); // So that no stack of an earlier query passes for a new one.
  }
  for (int i = 0; i < control.shared->size && job.ranks[i].has_started; i++) {
    send_status(link, &job.ranks[i]);
  }
  done(link);
}

void status_local_query(struct link *link, enum status_depth depth, status_done *done) {
  if (depth == STATUS_BRIEF) {
    answer_briefly(link, done);
    return;
  }
  bool is_final = depth == STATUS_FINAL;
  bool joins_running_query = !LIST_EMPTY(&query.clients) && (query.is_final || !is_final);
  struct client *client = memory_zeroed(1, sizeof *client);
  *client = (struct client){.link = link, .done = done};
  LIST_INSERT_HEAD(&query.clients, client, all);
  if (joins_running_query) {
    return;
  }
  query.is_final = is_final;
  begin_query();
  uv_timer_start(&query.timer, collect_answers, 0, 1);
}

void status_local_release(void) {
  query.is_final = false;
  if (query.request_id == 0) {
    return;
  }
  for (int i = 0; i < control.shared->size; i++) {
    atomic_store(&control_stack_snapshot(i)->pauses, false);
  }
}

void status_local_cancel(const struct link *link) {
  for (struct client *client = LIST_FIRST(&query.clients), *next; client; client = next) {
    next = LIST_NEXT(client, all);
    if (client->link == link) {
      LIST_REMOVE(client, all);
      free(client);
    }
  }
}
