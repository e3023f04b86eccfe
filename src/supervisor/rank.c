// Starting one rank's process.
#include "supervisor/rank.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/process.h"
#include "base/resources.h"
#include "control/control.h"

static char **read_list(struct frame *frame, size_t most) {
  struct buffer list = {0};
  for (char *text = ""; text; most--) {
    text = most > 0 && frame_has_field(frame) ? memory_copy_text(frame_field(frame).data) : NULL;
    buffer_append(&list, &text, sizeof(char *));
  }
  return (char **)list.data;
}

static void free_list(char **list) {
  for (char **text = list; text && *text; text++) {
    free(*text);
  }
  free(list);
}

void rank_read_program(struct program *program, struct frame *frame) {
  free_list(program->arguments);
  free_list(program->variables);
  program->is_lua = frame_number(frame);
  program->arguments = read_list(frame, (size_t)frame_number(frame));
  program->variables = read_list(frame, SIZE_MAX);
}

// Reads a list like "0,1,5". Returns false for an empty one.
static bool read_cpus(const char *list, cpu_set_t *cpus, size_t bytes) {
  CPU_ZERO_S(bytes, cpus);
  struct buffer numbers = {0};
  for (size_t i = 0, count = buffer_append_numbers(&numbers, list); i < count; i++) {
    CPU_SET_S(((const int *)numbers.data)[i], bytes, cpus);
  }
  buffer_free(&numbers);
  return CPU_COUNT_S(bytes, cpus) > 0;
}

static bool open_log(struct rank *rank, const char *path, bool appends, struct error *error) {
  rank->log.name = memory_copy_text(path);
  rank->log.descriptor =
      open(path, O_WRONLY | O_CREAT | O_CLOEXEC | (appends ? O_APPEND : O_TRUNC), 0666);
  return rank->log.descriptor >= 0 ||
         error_set(error, "cannot write %s: %s", path, strerror(errno));
}

static int explain(const struct rank *rank, const char *program, struct error *error) {
  int error_number = errno;
  const char *hint = error_number == EMFILE
                         ? " (each rank takes up to 4 descriptors; see ulimit -Hn)"
                     : error_number == EAGAIN ? " (see ulimit -u)"
                                              : "";
  error_set(error, "cannot start rank %d: %s: %s%s", rank->rank, program, strerror(error_number),
            hint);
  return error_number == ENOENT ? 127 : error_number == EACCES || error_number == ENOEXEC ? 126 : 1;
}

int rank_start(struct rank *rank, const struct program *program, struct frame *frame,
               int control_descriptor, bool piped, struct error *error) {
  bool shown = frame_number(frame);
  const char *log = frame_field(frame).data;
  bool appends = frame_number(frame);
  if (*log && !open_log(rank, log, appends, error)) {
    return 1;
  }
  piped |= *log || !shown;
  cpu_set_t cpus[RESOURCES_CPU_LIMIT / CPU_SETSIZE];
  bool bound = read_cpus(frame_field(frame).data, cpus, sizeof cpus);
  char **variables = read_list(frame, SIZE_MAX);
  int pairs[3][2] = {{-1, -1}, {-1, -1}, {-1, -1}}; // link, output, error; ours comes first
  pid_t pid = -1;
  if ((!program->is_lua || socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, pairs[0]) == 0) &&
      (!piped || (pipe2(pairs[1], O_CLOEXEC) == 0 && pipe2(pairs[2], O_CLOEXEC) == 0))) {
    char marker[80];
    text_format(marker, sizeof marker, RANK_VARIABLE "=%d,%d,%d", pairs[0][1], control_descriptor,
                rank->slot);
    pid = process_start(&(struct process_options){
        .program = program->is_lua ? PROCESS_SELF : program->arguments[0],
        .arguments = program->arguments,
        .changes = {program->variables, variables,
                    (char *[]){program->is_lua ? marker : NULL, NULL}},
        .standard = {rank->rank == 0 ? STDIN_FILENO : PROCESS_NO_INPUT,
                     piped ? pairs[1][1] : STDOUT_FILENO, piped ? pairs[2][1] : STDERR_FILENO},
        .kept = program->is_lua ? (int[]){pairs[0][1], control_descriptor, 0} : NULL,
        .group = PROCESS_NEW_GROUP,
        .death_signal = SIGKILL,
        .cpus = bound ? cpus : NULL,
        .cpus_bytes = sizeof cpus});
  }
  int status = pid < 0 ? explain(rank, program->arguments[0], error) : 0;
  rank->pid = pid < 0 ? 0 : pid;
  rank->has_started = pid >= 0;
  for (int i = 0; i < 3; i++) {
    if (pairs[i][0] < 0) {
      continue;
    }
    close(pairs[i][1]);
    if (pid < 0) {
      close(pairs[i][0]);
    } else if (i == 0) {
      link_open(&rank->link, pairs[i][0]);
    } else {
      output_open(&rank->outputs[i - 1], pairs[i][0], i, rank->rank, shown,
                  *log ? &rank->log : NULL);
    }
  }
  rank->outputs[1].keeps_end = !program->is_lua;
  free_list(variables);
  return status;
}

void rank_signal_group(const struct rank *rank, int number) {
  // A rank that has moved to another group is not reached through its old one.
  if (rank->pid && (kill(-rank->pid, number) < 0 || getpgid(rank->pid) != rank->pid)) {
    kill(rank->pid, number);
  }
}
