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
  survey_done *done;
  LIST_ENTRY(asker) all;
};

static struct {
  struct rank *ranks;
  const struct program *program;
  LIST_HEAD(, asker) askers;
  uv_timer_t timer;
  char host[HOST_NAME_MAX + 1];
  bool final;
  uint32_t question;
  uint64_t began, last_asked;
} survey;

void survey_prepare(struct rank *ranks, const struct program *program) {
  survey.ranks = ranks;
  survey.program = program;
  (void)gethostname(survey.host, HOST_NAME_MAX);
  uv_timer_init(uv_default_loop(), &survey.timer);
}

// The memory may have been written over by a crashing rank, so no text is trusted to end.
#define ADD_TEXT(frame, array, is_valid)                                                           \
  frame_add(frame, array, (is_valid) ? strnlen(array, sizeof(array)) : 0)

static void add_place(struct buffer *frame, int local_rank, bool inside, bool has_words) {
  const struct place *place = &node.shared->ranks[local_rank].place;
  const struct whereabouts *words = node_whereabouts(local_rank);
  struct call call = place->call;
  frame_add_number(frame, inside);
  frame_add_text(frame, place->calls ? call_describe(&call, place->receiving).text : "");
  ADD_TEXT(frame, place->location, true);
  ADD_TEXT(frame, words->function, has_words);
  ADD_TEXT(frame, words->location, has_words);
  ADD_TEXT(frame, words->traceback, has_words);
}

void survey_add_last_place(struct buffer *frame, int local_rank) {
  add_place(frame, local_rank, node.shared->ranks[local_rank].place.inside,
            atomic_load(&node_whereabouts(local_rank)->is_last));
}

static uint64_t waiting_since(const struct rank *rank) {
  return atomic_load(&rank_shared(rank)->place.waiting_since);
}

static void add_awaited(struct buffer *frame, int local_rank) {
  struct buffer list = {0};
  struct buffer awaited = {0};
  deadlock_list_awaited(local_rank, &awaited);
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
  struct parcel *parcel = parcel_begin(FRAME_WHERE);
  frame_add_number(&parcel->frame, rank->rank);
  frame_add_number(&parcel->frame, rank->pid);
  frame_add_text(&parcel->frame, state_of(rank, waits));
  frame_add_number(&parcel->frame,
                   waits ? (long long)((clock_now() - since) / CLOCK_MILLISECOND) : 0);
  add_awaited(&parcel->frame, rank->local_rank);
  add_place(&parcel->frame, rank->local_rank, waits,
            atomic_load(&node_whereabouts(rank->local_rank)->answered) == survey.question);
  frame_add_text(&parcel->frame, survey.host);
  link_send(link, parcel);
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
  struct whereabouts *words = node_whereabouts(rank->local_rank);
  long call = system_call_of(rank->pid);
  // Any signal cuts these sleeps short, and a look at a healthy job must not change it.
  rank->found_asleep = !survey.final && (call == SYS_nanosleep || call == SYS_clock_nanosleep);
  if (rank->found_asleep) {
    return false;
  }
  atomic_store(&words->is_blocked, again || call >= 0);
  atomic_store(&words->holds, survey.final);
  atomic_store(&words->asked, survey.question);
  kill(rank->pid, WHEREABOUTS_SIGNAL);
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
    for (int i = 0; i < node.shared->size && survey.ranks[i].has_started; i++) {
      send_rank(copy.link, &survey.ranks[i]);
    }
    copy.done(copy.link);
  }
}

static void collect(uv_timer_t *timer) {
  uint64_t now = clock_now();
  bool asks = now - survey.last_asked >= ASK_AGAIN;
  bool awaits = false;
  for (int i = 0; i < node.shared->size; i++) {
    struct rank *rank = &survey.ranks[i];
    const struct whereabouts *words = node_whereabouts(i);
    if (is_wanted(rank) && atomic_load(&words->answered) != survey.question) {
      bool was_asked = atomic_load(&words->asked) == survey.question;
      awaits |= asks ? ask(rank, was_asked) : was_asked;
    }
  }
  survey.last_asked = asks ? now : survey.last_asked;
  uint64_t patience = PATIENCE + (uint64_t)node.shared->size * PATIENCE_FOR_EACH_RANK;
  if (!awaits || now - survey.began >= patience) {
    finish();
  }
}

void survey_start(struct link *link, bool final, survey_done *done) {
  bool joins = !LIST_EMPTY(&survey.askers) && (survey.final || !final);
  struct asker *asker = memory_zeroed(1, sizeof *asker);
  *asker = (struct asker){.link = link, .done = done};
  LIST_INSERT_HEAD(&survey.askers, asker, all);
  if (joins) {
    return;
  }
  survey.final = final;
  survey.question++;
  survey.began = clock_now();
  survey.last_asked = 0;
  for (int i = 0; i < node.shared->size; i++) {
    survey.ranks[i].found_stopped = atomic_load(&node.shared->ranks[i].stopped_since) != 0;
    survey.ranks[i].found_asleep = false;
  }
  uv_timer_start(&survey.timer, collect, 0, 1);
}

void survey_release(void) {
  survey.final = false;
  for (int i = 0; survey.question && i < node.shared->size; i++) {
    atomic_store(&node_whereabouts(i)->holds, false);
  }
}

void survey_cancel(const struct link *link) {
  for (struct asker *asker = LIST_FIRST(&survey.askers), *next; asker; asker = next) {
    next = LIST_NEXT(asker, all);
    if (asker->link == link) {
      LIST_REMOVE(asker, all);
      free(asker);
    }
  }
}
