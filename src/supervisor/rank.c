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
#include "supervisor/input.h"
#include "supervisor/mpi_world.h"
#include "supervisor/pmi_server.h"
#include "supervisor/pmix_relay.h"
#include "supervisor/python_setup.h"
#include "supervisor/rank_starter.h"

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

// The two streams share a log that has the same path.
static bool open_logs(const struct message_start_rank *settings, struct destination *logs[2],
                      struct error *error) {
  const char *paths[2] = {settings->stdout_log.data, settings->stderr_log.data};
  for (int i = 0; i < 2; i++) {
    if (i == 1 && strcmp(paths[0], paths[1]) == 0) {
      logs[1] = logs[0];
    } else if (*paths[i] && !(logs[i] = output_log_open(paths[i], error))) {
      return false;
    }
  }
  return true;
}

// Sets what are to be the rank's descriptors 0 to 2. Returns false with errno set.
static bool open_streams(struct rank *rank, const struct message_start_rank *settings,
                         struct destination *logs[2], bool piped, int standard[3]) {
  if (settings->inherits_input) {
    standard[0] = STDIN_FILENO;
  } else if (settings->gets_relayed_input && (standard[0] = input_open_pipe()) < 0) {
    return false;
  }
  struct output_settings streams[2] = {{settings->shows_stdout, settings->may_use_terminal,
                                        settings->needs_terminal, settings->stdout_tag.data,
                                        logs[0], rank->rank},
                                       {settings->shows_stderr, settings->may_use_terminal, false,
                                        settings->stderr_tag.data, logs[1], rank->rank}};
  for (int i = 0; i < 2; i++) {
    piped |= streams[i].log || streams[i].needs_terminal || !streams[i].is_shown || *streams[i].tag;
  }
  for (int i = 0; piped && i < 2; i++) {
    standard[i + 1] = output_open(&rank->outputs[i], i + 1, streams[i]);
    if (standard[i + 1] < 0) {
      return false;
    }
  }
  return true;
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

// What a rank inherits, by our numbers. The last two are -1 unless it is Lua, or is offered MPI.
struct inherited {
  int standard[3];
  int link, pmi;
};

// Changes the numbers to those that the rank will have. A starter has a standard input of its own,
// which is the one to inherit.
static bool lend_all(const struct rank *rank, struct inherited *inherited,
                     int *control_descriptor) {
  int *all[] = {&inherited->standard[0], &inherited->standard[1], &inherited->standard[2],
                &inherited->link,        &inherited->pmi,         control_descriptor};
  for (size_t i = 0; i < LENGTH(all); i++) {
    if (*all[i] > STDIN_FILENO && (*all[i] = rank_starter_lend(rank, *all[i])) < 0) {
      return false;
    }
  }
  return true;
}

// Returns the process's id, or -1 with errno set.
static pid_t start_process(struct rank *rank, const struct program *program,
                           const struct message_start_rank *settings, char **arguments,
                           struct inherited inherited, int control_descriptor) {
  control_descriptor = program->is_lua ? control_descriptor : -1;
  if (!lend_all(rank, &inherited, &control_descriptor)) {
    return -1;
  }
  int kept[] = {inherited.link, control_descriptor, inherited.pmi < 0 ? 0 : inherited.pmi, 0};
  cpu_set_t cpus[RESOURCES_CPU_LIMIT / CPU_SETSIZE];
  bool bound = read_cpus(settings->cpus, cpus, sizeof cpus);
  char **variables = copy_list(settings->variables);
  char *own_variables[PYTHON_VARIABLE_LIMIT + 2] = {0};
  char **next_variable = own_variables;
  char text[80];
  if (inherited.pmi >= 0) {
    text_format(text, sizeof text, "PMI_FD=%d", inherited.pmi);
    *next_variable++ = memory_copy_text(text);
  }
  if (program->is_lua) {
    text_format(text, sizeof text, RANK_VARIABLE "=%d,%d,%d", inherited.link, control_descriptor,
                rank->slot);
    *next_variable = memory_copy_text(text);
  } else {
    const char *path = changed_value(program->variables, "PYTHONPATH", getenv("PYTHONPATH"));
    python_setup_rank(rank, changed_value(variables, "PYTHONPATH", path), next_variable);
  }
  pid_t pid = rank_starter_start(
      rank, &(struct process_options){
                .program = program->is_lua ? PROCESS_SELF : arguments[0],
                .arguments = arguments,
                .changes = {program->variables, variables, own_variables,
                            mpi_world.name ? pmix_relay_listen() : NULL},
                .standard = {inherited.standard[0], inherited.standard[1], inherited.standard[2]},
                .kept = program->is_lua ? kept : kept + 2,
                .group = PROCESS_NEW_GROUP,
                .death_signal = SIGKILL,
                .cpus = bound ? cpus : NULL,
                .cpus_bytes = sizeof cpus});
  int error_number = errno;
  for (char **variable = own_variables; *variable; variable++) {
    free(*variable);
  }
  free_list(variables);
  errno = error_number;
  return pid;
}

int rank_start(struct rank *rank, const struct program *program,
               const struct message_start_rank *settings, int control_descriptor, bool piped,
               struct error *error) {
  struct destination *logs[2] = {0};
  if (!open_logs(settings, logs, error)) {
    return 1;
  }
  if (settings->starter.length > 0 && !rank_starter_connect(rank, settings->starter.data)) {
    error_set(error, "cannot start rank %d: its launcher's process has gone (%s)", rank->rank,
              strerror(errno));
    return 1;
  }
  if (settings->error_file.length > 0) {
    rank->error_path = memory_copy_text(settings->error_file.data);
  }
  char **own_arguments = copy_list(settings->arguments);
  char **arguments = own_arguments[0] ? own_arguments : program->arguments;
  int standard[3] = {PROCESS_NO_INPUT, STDOUT_FILENO, STDERR_FILENO};
  int link[2] = {-1, -1}; // Our end comes first.
  int pmi = -1;
  pid_t pid = -1;
  if ((!mpi_world.name || (pmi = pmi_server_open(rank)) >= 0) &&
      (!program->is_lua || socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, link) == 0) &&
      open_streams(rank, settings, logs, piped, standard)) {
    pid = start_process(rank, program, settings, arguments,
                        (struct inherited){{standard[0], standard[1], standard[2]}, link[1], pmi},
                        control_descriptor);
  }
  int status = pid < 0 ? explain_start_failure(rank, arguments[0], error) : 0;
  rank->pid = pid < 0 ? 0 : pid;
  rank->has_started = pid >= 0;
  rank->started_at = clock_now();
  for (int i = 0; i < 3; i++) {
    if (standard[i] > STDERR_FILENO) {
      close(standard[i]);
    }
  }
  if (pmi >= 0) {
    close(pmi);
  }
  if (link[0] >= 0) {
    close(link[1]);
    link_open(&rank->link, link[0]);
  }
  free_list(own_arguments);
  return status;
}
