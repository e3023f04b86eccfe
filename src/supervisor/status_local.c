// A rank that waits in a collective has said so in the control memory. The others are asked with a
// signal, which bind/stack_dump.c answers. Surveys that overlap become one.
#include "supervisor/status_local.h"

#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/clock.h"
#include "control/deadlock.h"

// A rank that has not reached a statement by then is taken to be inside C code.
#define ASK_AGAIN (30 * CLOCK_MILLISECOND)
// With ranks that outnumber the cores, each needs a time slice to answer.
#define PATIENCE (150 * CLOCK_MILLISECOND)
#define PATIENCE_FOR_EACH_RANK (4 * CLOCK_MILLISECOND)

struct asker {
  struct link *link;
  status_done *done;
  LIST_ENTRY(asker) all;
};

static struct {
  struct rank *ranks;
  const struct program *program;
  LIST_HEAD(, asker) askers;
  uv_timer_t timer;
  char host[HOST_NAME_MAX + 1];
  bool final;
  uint32_t request_id;
  uint64_t began, last_asked;
} survey;

void status_local_prepare(struct rank *ranks, const struct program *program) {
  survey.ranks = ranks;
  survey.program = program;
  (void)gethostname(survey.host, HOST_NAME_MAX);
  uv_timer_init(uv_default_loop(), &survey.timer);
}

// The memory may have been written over by a crashing rank, so no text is trusted to end.
#define ADD_TEXT(frame, array, is_valid)                                                           \
  frame_add(frame, array, (is_valid) ? strnlen(array, sizeof(array)) : 0)

static void add_place(struct buffer *frame, int slot, bool inside, bool has_snapshot) {
  const struct last_call *last_call = &control.shared->ranks[slot].last_call;
  const struct stack_snapshot *snapshot = control_stack_snapshot(slot);
  struct call call = last_call->call;
  frame_add_number(frame, inside);
  frame_add_text(frame, last_call->calls ? call_describe(&call, last_call->receiving).text : "");
  ADD_TEXT(frame, last_call->location, true);
  ADD_TEXT(frame, snapshot->function, has_snapshot);
  ADD_TEXT(frame, snapshot->location, has_snapshot);
  ADD_TEXT(frame, snapshot->traceback, has_snapshot);
}

void survey_add_last_place(struct buffer *frame, int slot) {
  add_place(frame, slot, control.shared->ranks[slot].last_call.inside,
            atomic_load(&control_stack_snapshot(slot)->is_final));
}

static uint64_t waiting_since(const struct rank *rank) {
  return atomic_load(&rank_shared(rank)->last_call.waiting_since);
}

static void add_awaited(struct buffer *frame, int slot) {
  struct buffer list = {0};
  struct buffer awaited = {0};
  deadlock_list_awaited(slot, &awaited);
  for (size_t i = 0; i < awaited.length / sizeof(int); i++) {
    list.length += text_format(buffer_reserve(&list, 16), 16, "%s%d", i ? "," : "",
                               ((const int *)awaited.data)[i]);
  }
  buffer_free(&awaited);
  frame_add(frame, list.data ? list.data : "", list.length);
  buffer_free(&list);
}

static const char *state_of(const struct rank *rank, bool waits) {
  if (!rank->pid) {
    return atomic_load(&rank_shared(rank)->state) == RANK_EXITED ? "finished" : "failed";
  }
  return rank->found_stopped  ? "stopped"
         : waits              ? "waiting"
         : rank->found_asleep ? "asleep"
                              : "running";
}

static void send_rank(struct link *link, const struct rank *rank) {
  uint64_t since = waiting_since(rank);
  bool waits = rank->pid && since;
  struct shared_frame *shared = shared_frame_begin(FRAME_WHERE);
  frame_add_number(&shared->frame, rank->rank);
  frame_add_number(&shared->frame, rank->pid);
  frame_add_text(&shared->frame, state_of(rank, waits));
  frame_add_number(&shared->frame,
                   waits ? (long long)((clock_now() - since) / CLOCK_MILLISECOND) : 0);
  add_awaited(&shared->frame, rank->slot);
  add_place(&shared->frame, rank->slot, waits,
            atomic_load(&control_stack_snapshot(rank->slot)->answered) == survey.request_id);
  frame_add_text(&shared->frame, survey.host);
  link_send(link, shared);
}

// The system call in which a process is blocked; -1 if it runs, or if we may not know.
static long system_call_of(pid_t pid) {
  char text[32];
  text_format(text, sizeof text, "/proc/%d/syscall", pid);
  int descriptor = open(text, O_RDONLY | O_CLOEXEC);
  ssize_t length = descriptor < 0 ? 0 : read(descriptor, text, sizeof text - 1);
  if (descriptor >= 0) {
    close(descriptor);
  }
  text[length > 0 ? length : 0] = '\0';
  return *text >= '0' && *text <= '9' ? strtol(text, NULL, 10) : -1;
}

static bool is_wanted(const struct rank *rank) {
  return survey.program->is_lua && rank->pid && !waiting_since(rank) &&
         (survey.final || !rank->found_stopped);
}

// Whether the rank was asked.
static bool ask(struct rank *rank, bool again) {
  struct stack_snapshot *snapshot = control_stack_snapshot(rank->slot);
  long call = system_call_of(rank->pid);
  // Any signal cuts these sleeps short, and a look at a healthy job must not change it.
  rank->found_asleep = !survey.final && (call == SYS_nanosleep || call == SYS_clock_nanosleep);
  if (rank->found_asleep) {
    return false;
  }
  atomic_store(&snapshot->is_blocked, again || call >= 0);
  atomic_store(&snapshot->holds, survey.final);
  atomic_store(&snapshot->asked, survey.request_id);
  kill(rank->pid, STACK_SNAPSHOT_SIGNAL);
  if (rank->found_stopped) {
    kill(rank->pid, SIGCONT);
  }
  return true;
}

static void finish(void) {
  uv_timer_stop(&survey.timer);
  for (struct asker *asker; (asker = LIST_FIRST(&survey.askers));) {
    struct asker copy = *asker;
    LIST_REMOVE(asker, all);
    free(asker);
    for (int i = 0; i < control.shared->size && survey.ranks[i].has_started; i++) {
      send_rank(copy.link, &survey.ranks[i]);
    }
    copy.done(copy.link);
  }
}

static void collect(uv_timer_t *timer) {
  uint64_t now = clock_now();
  bool asks = now - survey.last_asked >= ASK_AGAIN;
  bool awaits = false;
  for (int i = 0; i < control.shared->size; i++) {
    struct rank *rank = &survey.ranks[i];
    const struct stack_snapshot *snapshot = control_stack_snapshot(i);
    if (is_wanted(rank) && atomic_load(&snapshot->answered) != survey.request_id) {
      bool was_asked = atomic_load(&snapshot->asked) == survey.request_id;
      awaits |= asks ? ask(rank, was_asked) : was_asked;
    }
  }
  survey.last_asked = asks ? now : survey.last_asked;
  uint64_t patience = PATIENCE + (uint64_t)control.shared->size * PATIENCE_FOR_EACH_RANK;
  if (!awaits || now - survey.began >= patience) {
    finish();
  }
}

void status_local_query(struct link *link, bool final, status_done *done) {
  bool joins = !LIST_EMPTY(&survey.askers) && (survey.final || !final);
  struct asker *asker = memory_zeroed(1, sizeof *asker);
  *asker = (struct asker){.link = link, .done = done};
  LIST_INSERT_HEAD(&survey.askers, asker, all);
  if (joins) {
    return;
  }
  survey.final = final;
  survey.request_id++;
  survey.began = clock_now();
  survey.last_asked = 0;
  for (int i = 0; i < control.shared->size; i++) {
    survey.ranks[i].found_stopped = atomic_load(&control.shared->ranks[i].stopped_since) != 0;
    survey.ranks[i].found_asleep = false;
  }
  uv_timer_start(&survey.timer, collect, 0, 1);
}

void status_local_release(void) {
  survey.final = false;
  for (int i = 0; survey.request_id && i < control.shared->size; i++) {
    atomic_store(&control_stack_snapshot(i)->holds, false);
  }
}

void status_local_cancel(const struct link *link) {
  for (struct asker *asker = LIST_FIRST(&survey.askers), *next; asker; asker = next) {
    next = LIST_NEXT(asker, all);
    if (asker->link == link) {
      LIST_REMOVE(asker, all);
      free(asker);
    }
  }
}
