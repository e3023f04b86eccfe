// Each process makes two connections. One carries messages, and a thread of our module answers on
// it. On the other, Python's faulthandler writes plain text: at a crash, and when we signal a
// process whose thread cannot answer because the main thread holds the GIL.
#include "supervisor/python_process.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/local_socket.h"
#include "base/process.h"
#include "supervisor/input.h"
#include "supervisor/job.h"
#include "supervisor/log_reader.h"

// A thread that has not answered after this long is taken not to get the GIL.
#define SIGNAL_AFTER (200 * CLOCK_MILLISECOND)
// faulthandler writes in small pieces. Its dump is whole once nothing has come for this long.
#define DUMP_QUIET (20 * CLOCK_MILLISECOND)
#define DUMP_LIMIT (64 * KIB)
// A wrapper that ends later than this after its Python process has had a reason of its own to end.
#define WRAPPER_DELAY (2 * CLOCK_SECOND)

struct process {
  struct link link; // Must be the first member: the link frees the process when it has closed.
  pid_t pid;
  int dump_descriptor;
  struct python_rank *owner; // NULL until python_started
  char *folder;
  bool is_logger, is_signalled;
  bool has_lost_peer; // It is ending with an exception that says so, and that has its stack.
  bool was_woken; // The signal may have cut a system call short, so that the process has moved on.
  uint32_t asked, answered; // ids of requests for its stack
  uint64_t asked_at, dumped_at;
  struct buffer stack;
  TAILQ_ENTRY(process) siblings;
};

TAILQ_HEAD(process_list, process);

struct python_rank {
  struct rank *rank;           // NULL until its first process has started
  struct process_list running; // the oldest first
  char *limitation;
  struct process *debugged; // the latest one to enter a debugger, until it leaves
  // How the latest main process has ended.
  pid_t ended_pid, raised_pid;
  uint64_t ended_at;
  struct buffer crash;
};

// A dump connection whose process has not introduced itself yet.
struct early_dump {
  pid_t pid;
  int descriptor;
};

static struct python_rank *python_ranks; // by slot
static struct process_list strangers = TAILQ_HEAD_INITIALIZER(strangers);
static struct buffer early_dumps;
static int message_socket, dump_socket;
static uv_poll_t message_poll;

static struct python_rank *python_of(const struct rank *rank) {
  return python_ranks && python_ranks[rank->slot].rank ? &python_ranks[rank->slot] : NULL;
}

static struct process *main_process(const struct python_rank *python) {
  struct process *process;
  TAILQ_FOREACH (process, &python->running, siblings) {
    if (process->is_logger) {
      return process;
    }
  }
  return TAILQ_FIRST(&python->running);
}

// Returns -1 if no process of our own user is waiting.
static int accept_process(int socket, pid_t *pid) {
  for (int descriptor; (descriptor = accept4(socket, NULL, NULL, SOCK_CLOEXEC)) >= 0;) {
    struct ucred peer;
    if (local_socket_is_same_user(descriptor) &&
        getsockopt(descriptor, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer}) == 0) {
      *pid = peer.pid;
      return descriptor;
    }
    close(descriptor);
  }
  return -1;
}

// A process makes its dump connection before it sends python_started.
static int take_dump_connection(pid_t pid) {
  for (struct early_dump dump; (dump.descriptor = accept_process(dump_socket, &dump.pid)) >= 0;) {
    buffer_append(&early_dumps, &dump, sizeof dump);
  }
  struct early_dump *dumps = (struct early_dump *)early_dumps.data;
  size_t count = early_dumps.length / sizeof *dumps;
  for (size_t i = 0; i < count; i++) {
    if (dumps[i].pid == pid) {
      int descriptor = dumps[i].descriptor;
      memmove(&dumps[i], &dumps[i + 1], (count - i - 1) * sizeof *dumps);
      early_dumps.length -= sizeof *dumps;
      return descriptor;
    }
  }
  return -1;
}

// Returns whether anything has come.
static bool read_dump(const struct process *process, struct buffer *text) {
  char data[4 * KIB];
  bool has_read = false;
  for (ssize_t bytes;
       (bytes = recv(process->dump_descriptor, data, sizeof data, MSG_DONTWAIT)) > 0;) {
    buffer_append(text, data, text->length < DUMP_LIMIT ? (size_t)bytes : 0);
    has_read = true;
  }
  return has_read;
}

static void append_stack(const struct process *process, struct field stack, struct buffer *text) {
  buffer_append(text, "Process in ", strlen("Process in "));
  buffer_append(text, process->folder, strlen(process->folder));
  buffer_append(text, "\n", 1);
  buffer_append(text, stack.data, stack.length);
  buffer_append(text, "\n", 1);
}

static void withdraw_exception(struct python_rank *python) {
  if (python->raised_pid) {
    python->raised_pid = 0;
    job_report(MESSAGE(exception, .rank = python->rank->rank, .exception_type = field_of_text(NULL),
                       .text = field_of_text(NULL), .python_stack = field_of_text(NULL),
                       .has_lost_peer = false, .is_timeout = false));
  }
}

static void introduce(struct process *process, const struct message_python_started *started) {
  process->dump_descriptor = take_dump_connection(process->pid);
  if (started->slot < 0 || started->slot >= job.announced) {
    link_close(&process->link);
    return;
  }
  struct python_rank *python = &python_ranks[started->slot];
  if (!python->rank) {
    python->rank = &job.ranks[started->slot];
    TAILQ_INIT(&python->running);
  }
  if (TAILQ_EMPTY(&python->running) &&
      python->rank->pid) { // A wrapper has gone on to its next step.
    withdraw_exception(python);
    buffer_free(&python->crash);
  }
  process->owner = python;
  process->folder = memory_copy_text(started->folder.data);
  TAILQ_REMOVE(&strangers, process, siblings);
  TAILQ_INSERT_TAIL(&python->running, process, siblings);
}

static bool is_ending_after_child(const struct python_rank *python) {
  return python->ended_pid && clock_now() - python->ended_at < WRAPPER_DELAY;
}

// A wrapper in Python raises an error of its own when its child has failed. The child's is the
// cause.
static void take_exception(struct process *process, union message message) {
  struct python_rank *python = process->owner;
  bool follows_child = is_ending_after_child(python) && python->raised_pid == python->ended_pid;
  if (process != main_process(python) || follows_child) {
    return;
  }
  struct buffer stack = {0};
  append_stack(process, message.exception.python_stack, &stack);
  python->raised_pid = process->pid;
  process->has_lost_peer = message.exception.has_lost_peer;
  message.exception.rank = python->rank->rank;
  message.exception.python_stack = field_of_buffer(&stack);
  job_report(&message);
  buffer_free(&stack);
}

// A helper that forms a world of its own says nothing about the log that another process writes.
static void close_log(const struct process *process, const union message *message) {
  struct python_rank *python = process->owner;
  if (process->is_logger) {
    log_reader_take(python->rank, message);
  }
  if (process->is_logger || !main_process(python)->is_logger) {
    python_set_limitation(python->rank, message->log_closed.reason.data);
  }
}

static void take_stack(struct process *process, struct field text) {
  bool prefers_dump = process->is_signalled && process->was_woken;
  if (prefers_dump) {
    read_dump(process, &process->stack);
  }
  if (!prefers_dump || process->stack.length == 0) {
    process->stack.length = 0;
    buffer_append(&process->stack, text.data, text.length);
  }
  process->answered = process->asked;
}

// A rank has one turn at standard input, so only one of its processes may ask for that. Any other
// goes ahead without a turn.
static void take_from_debugger(struct process *process, enum message_type type) {
  struct python_rank *python = process->owner;
  int rank = python->rank->rank;
  if (type == MESSAGE_DEBUGGER_ENTERED && !python->debugged) {
    python->debugged = process;
    input_serve_debugger(MESSAGE(debugger_entered, .rank = rank));
  } else if (type == MESSAGE_DEBUGGER_READS && python->debugged == process) {
    input_serve_debugger(MESSAGE(debugger_reads, .rank = rank));
  } else if (type != MESSAGE_DEBUGGER_LEFT) {
    link_send(&process->link, MESSAGE(debugger_reply, .rank = rank, .line = field_of_text(NULL)));
  } else if (python->debugged == process) {
    python->debugged = NULL;
    input_serve_debugger(MESSAGE(debugger_left, .rank = rank));
  }
}

static void on_message(struct link *link, const union message *message) {
  struct process *process = (struct process *)link;
  struct python_rank *python = process->owner;
  if (!python) {
    if (message->type == MESSAGE_PYTHON_STARTED) {
      introduce(process, &message->python_started);
    }
  } else if (message->type == MESSAGE_EXCEPTION) {
    take_exception(process, *message);
  } else if (message->type == MESSAGE_STACK && message->stack.request_id == process->asked) {
    take_stack(process, message->stack.text);
  } else if (message->type == MESSAGE_DEBUGGER_ENTERED || message->type == MESSAGE_DEBUGGER_READS ||
             message->type == MESSAGE_DEBUGGER_LEFT) {
    take_from_debugger(process, message->type);
  } else if (message->type == MESSAGE_LOG_OPENED) {
    process->is_logger = true;
    python_set_limitation(python->rank, NULL);
    log_reader_take(python->rank, message);
  } else if (message->type == MESSAGE_LOG_CLOSED) {
    close_log(process, message);
  } else if (process->is_logger) {
    log_reader_take(python->rank, message);
  }
}

static void note_end(struct process *process) {
  struct python_rank *python = process->owner;
  bool follows_child = is_ending_after_child(python) && python->crash.length > 0;
  if (process != main_process(python) || follows_child) {
    return;
  }
  struct buffer dump = {0};
  buffer_free(&python->crash);
  if (read_dump(process, &dump)) {
    append_stack(process, field_of_buffer(&dump), &python->crash);
  }
  buffer_free(&dump);
  if (!is_ending_after_child(python) || python->raised_pid != python->ended_pid) {
    python->ended_pid = process->pid;
    python->ended_at = clock_now();
  }
}

static void on_close(struct link *link) {
  struct process *process = (struct process *)link;
  if (process->owner) {
    note_end(process);
    take_from_debugger(process, MESSAGE_DEBUGGER_LEFT);
    TAILQ_REMOVE(&process->owner->running, process, siblings);
  } else {
    TAILQ_REMOVE(&strangers, process, siblings);
  }
  if (process->dump_descriptor >= 0) {
    close(process->dump_descriptor);
  }
  free(process->folder);
  buffer_free(&process->stack);
}

static void accept_all(uv_poll_t *poll, int status, int events) {
  pid_t pid;
  for (int descriptor; (descriptor = accept_process(message_socket, &pid)) >= 0;) {
    struct process *process = memory_zeroed(1, sizeof *process);
    process->link =
        (struct link){.on_message = on_message, .on_close = on_close, .frees_itself = true};
    process->pid = pid;
    process->dump_descriptor = -1;
    TAILQ_INSERT_TAIL(&strangers, process, siblings);
    link_open(&process->link, descriptor);
  }
}

const char *python_listen(void) {
  static char name[64];
  char dump_name[80];
  text_format(name, sizeof name, "distrun-python-%d-%llx", getpid(),
              (unsigned long long)clock_now());
  text_format(dump_name, sizeof dump_name, "%s-dump", name);
  message_socket = local_socket_listen(name);
  dump_socket = local_socket_listen(dump_name);
  if (message_socket < 0 || dump_socket < 0 ||
      uv_poll_init(uv_default_loop(), &message_poll, message_socket) != 0) {
    return NULL;
  }
  uv_poll_start(&message_poll, UV_READABLE, accept_all);
  python_ranks = memory_zeroed((size_t)job.size + 1, sizeof *python_ranks);
  return name;
}

static void receive_from_all(struct process_list *list) {
  for (struct process *process = TAILQ_FIRST(list), *next; process; process = next) {
    next = TAILQ_NEXT(process, siblings);
    link_receive_now(&process->link);
  }
}

void python_receive_now(const struct rank *rank) {
  if (!python_ranks) {
    return;
  }
  accept_all(NULL, 0, 0);
  receive_from_all(&strangers);
  if (python_of(rank)) {
    receive_from_all(&python_of(rank)->running);
  }
}

void python_send_to_logger(const struct rank *rank, const union message *message) {
  struct process *process = python_of(rank) ? main_process(python_of(rank)) : NULL;
  if (process && process->is_logger) {
    link_send(&process->link, message);
  }
}

void python_send_to_debugger(const struct rank *rank, const union message *message) {
  if (python_of(rank) && python_of(rank)->debugged) {
    link_send(&python_of(rank)->debugged->link, message);
  } else { // The process has ended while it waited for its turn.
    input_serve_debugger(MESSAGE(debugger_left, .rank = rank->rank));
  }
}

bool python_has_started(const struct rank *rank) { return python_of(rank) != NULL; }

pid_t python_main_pid(const struct rank *rank) {
  const struct process *process = python_of(rank) ? main_process(python_of(rank)) : NULL;
  return process ? process->pid : 0;
}

const char *python_limitation(const struct rank *rank) {
  return python_of(rank) ? python_of(rank)->limitation : NULL;
}

void python_set_limitation(const struct rank *rank, const char *reason) {
  struct python_rank *python = python_of(rank);
  if (python) {
    free(python->limitation);
    python->limitation = reason ? memory_copy_text(reason) : NULL;
  }
}

// Only the main thread is signalled, and it dumps only itself. Reading the stacks of threads that
// run meanwhile can crash the process.
static bool signal_for_stack(struct process *process, bool is_final) {
  long call = process_system_call(process->pid);
  process->was_woken = call >= 0 && call != SYS_futex;
  if (!is_final && process_call_is_sleep(call)) {
    return false;
  }
  read_dump(process, &process->stack); // This is a late answer to an earlier signal.
  process->stack.length = 0;
  process->is_signalled = true;
  return syscall(SYS_tgkill, process->pid, process->pid, STACK_SNAPSHOT_SIGNAL) == 0;
}

static bool collect_stack(struct process *process, uint32_t request_id, bool is_final) {
  uint64_t now = clock_now();
  if (is_final && process->has_lost_peer) {
    return true;
  }
  if (process->asked != request_id) {
    process->asked = request_id;
    process->asked_at = now;
    process->is_signalled = false;
    process->stack.length = 0;
    link_send(&process->link, MESSAGE(query_stack, .request_id = request_id));
  } else if (process->answered == request_id) {
    return true;
  } else if (!process->is_signalled) {
    return now - process->asked_at >= SIGNAL_AFTER && !signal_for_stack(process, is_final);
  } else if (read_dump(process, &process->stack)) {
    process->dumped_at = now;
  } else if (process->stack.length > 0 && now - process->dumped_at >= DUMP_QUIET) {
    process->answered = request_id;
  }
  return false;
}

bool python_collect_stacks(const struct rank *rank, uint32_t request_id, bool is_final) {
  bool is_complete = true;
  if (python_of(rank)) {
    struct process *process;
    TAILQ_FOREACH (process, &python_of(rank)->running, siblings) {
      is_complete &= collect_stack(process, request_id, is_final);
    }
  }
  return is_complete;
}

static struct field answer_to(const struct process *process, uint32_t request_id) {
  return process->answered == request_id ? field_of_buffer(&process->stack) : field_of_text(NULL);
}

void python_append_stacks(const struct rank *rank, uint32_t request_id, struct buffer *text) {
  const struct process *first = python_of(rank) ? main_process(python_of(rank)) : NULL;
  if (!first) {
    return;
  }
  append_stack(first, answer_to(first, request_id), text);
  const struct process *process;
  TAILQ_FOREACH (process, &first->owner->running, siblings) {
    if (process != first) {
      append_stack(process, answer_to(process, request_id), text);
    }
  }
}

void python_finish(const struct rank *rank, struct buffer *crash) {
  python_receive_now(rank);
  struct python_rank *python = python_of(rank);
  if (!python) {
    return;
  }
  struct process *process = main_process(python);
  if (process && process->pid == rank->pid) { // A child that it has forked may hold its link open.
    link_close(&process->link);
  }
  bool is_recent = is_ending_after_child(python) || python->ended_pid == rank->pid;
  if (python->raised_pid == python->ended_pid && !is_recent) {
    withdraw_exception(python);
  }
  if (is_recent) {
    buffer_append(crash, python->crash.data, python->crash.length);
  }
}
