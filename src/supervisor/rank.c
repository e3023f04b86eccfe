// Starting one rank's process.
#include "supervisor/rank.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/process.h"
#include "base/resources.h"
#include "control/control.h"
#include "supervisor/python_setup.h"

// Copies a STRINGS field into an array that ends with NULL.
static char **copy_list(struct field strings) {
  struct buffer list = {0};
  for (struct field string; message_next_string(&strings, &string);) {
    buffer_append(&list, &(char *){memory_copy_text(string.data)}, sizeof(char *));
  }
  buffer_append(&list, &(char *){NULL}, sizeof(char *));
  return (char **)list.data;
}

static void free_list(char **list) {
  for (char **text = list; text && *text; text++) {
    free(*text);
  }
  free(list);
}

void rank_read_program(struct program *program, const struct message_program *message) {
  free_list(program->arguments);
  free_list(program->variables);
  program->is_lua = message->is_lua;
  program->arguments = copy_list(message->arguments);
  program->variables = copy_list(message->variables);
}

// The value that a variable has after a list of changes, or NULL if it is removed.
static const char *changed_value(char *const *changes, const char *name, const char *value) {
  size_t length = strlen(name);
  for (; *changes; changes++) {
    if (strncmp(*changes, name, length) == 0 && strcspn(*changes, "=") == length) {
      value = (*changes)[length] ? *changes + length + 1 : NULL;
    }
  }
  return value;
}

// Returns false for an empty list.
static bool read_cpus(struct field list, cpu_set_t *cpus, size_t bytes) {
  CPU_ZERO_S(bytes, cpus);
  for (size_t i = 0; i < message_integer_count(list); i++) {
    CPU_SET_S(message_integer_at(list, i), bytes, cpus);
  }
  return CPU_COUNT_S(bytes, cpus) > 0;
}

static bool open_log(struct rank *rank, const char *path, bool appends, struct error *error) {
  rank->log.name = memory_copy_text(path);
  rank->log.descriptor =
      open(path, O_WRONLY | O_CREAT | O_CLOEXEC | (appends ? O_APPEND : O_TRUNC), 0666);
  return rank->log.descriptor >= 0 ||
         error_set(error, "cannot write %s: %s", path, strerror(errno));
}

// Explains errno, and returns the status that a shell would give.
static int explain_start_failure(const struct rank *rank, const char *program,
                                 struct error *error) {
  int error_number = errno;
  const char *hint = "";
  if (error_number == EMFILE) {
    hint = " (each rank takes up to 4 descriptors; see ulimit -Hn)";
  } else if (error_number == EAGAIN) {
    hint = " (see ulimit -u)";
  }
  error_set(error, "cannot start rank %d: %s: %s%s", rank->rank, program, strerror(error_number),
            hint);
  if (error_number == ENOENT) {
    return 127;
  }
  return error_number == EACCES || error_number == ENOEXEC ? 126 : 1;
}

int rank_start(struct rank *rank, const struct program *program,
               const struct message_start_rank *settings, int control_descriptor, bool piped,
               struct error *error) {
  const char *log = settings->log_path.data;
  if (*log && !open_log(rank, log, settings->appends_to_log, error)) {
    return 1;
  }
  piped |= *log || !settings->is_shown;
  cpu_set_t cpus[RESOURCES_CPU_LIMIT / CPU_SETSIZE];
  bool bound = read_cpus(settings->cpus, cpus, sizeof cpus);
  char **variables = copy_list(settings->variables);
  char *own_variables[PYTHON_VARIABLE_LIMIT + 1] = {0};
  if (!program->is_lua) {
    const char *path = changed_value(program->variables, "PYTHONPATH", getenv("PYTHONPATH"));
    python_setup_rank(rank, changed_value(variables, "PYTHONPATH", path), own_variables);
  }
  // The link, standard output and standard error. Our end of each comes first.
  int pairs[3][2] = {{-1, -1}, {-1, -1}, {-1, -1}};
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
                    program->is_lua ? (char *[]){marker, NULL} : own_variables},
        .standard = {rank->rank == 0 ? STDIN_FILENO : PROCESS_NO_INPUT,
                     piped ? pairs[1][1] : STDOUT_FILENO, piped ? pairs[2][1] : STDERR_FILENO},
        .kept = program->is_lua ? (int[]){pairs[0][1], control_descriptor, 0} : NULL,
        .group = PROCESS_NEW_GROUP,
        .death_signal = SIGKILL,
        .cpus = bound ? cpus : NULL,
        .cpus_bytes = sizeof cpus});
  }
  int status = pid < 0 ? explain_start_failure(rank, program->arguments[0], error) : 0;
  rank->pid = pid < 0 ? 0 : pid;
  rank->has_started = pid >= 0;
  rank->started_at = clock_now();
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
      output_open(&rank->outputs[i - 1], pairs[i][0], i, rank->rank, settings->is_shown,
                  *log ? &rank->log : NULL);
    }
  }
  for (char **text = own_variables; *text; text++) {
    free(*text);
  }
  free_list(variables);
  return status;
}

void rank_signal_group(const struct rank *rank, int number) {
  // A rank that has moved to another group is not reached through its old one.
  if (rank->pid && (kill(-rank->pid, number) < 0 || getpgid(rank->pid) != rank->pid)) {
    kill(rank->pid, number);
  }
}
