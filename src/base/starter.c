// The two sides of a connection to a starter. One connection starts one child.
#include "base/starter.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/descendants.h"
#include "base/local_socket.h"
#include "base/resources.h"
#include "base/standby.h"

#define LENT_LIMIT 8

// Each request is answered with an int, which is minus an errno on failure.
struct request {
  bool lends; // a descriptor comes with it, and no other field counts
  int standard[3];
  int kept[4];
  bool has_cpus;
  cpu_set_t cpus[RESOURCES_CPU_LIMIT / CPU_SETSIZE];
  // That many bytes follow: the program, its arguments and the changes to the variables, each with
  // a NUL.
  size_t text_bytes;
  size_t argument_count, change_count;
};

static const int watched_signals[] = {SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
static int signal_pipe[2] = {-1, -1};

static int call(int connection, const struct request *request, const char *text, int lent) {
  int answer;
  if (!local_socket_send(connection, request, sizeof *request, lent) ||
      !local_socket_send(connection, text, request->text_bytes, -1) ||
      !local_socket_receive(connection, &answer, sizeof answer, NULL)) {
    return -1;
  }
  errno = -answer;
  return answer < 0 ? -1 : answer;
}

int starter_lend(int connection, int descriptor) {
  return call(connection, &(struct request){.lends = true}, NULL, descriptor);
}

static size_t append_list(struct buffer *text, char *const *list) {
  size_t count = 0;
  for (; list && list[count]; count++) {
    buffer_append(text, list[count], strlen(list[count]) + 1);
  }
  return count;
}

pid_t starter_start(int connection, const struct process_options *options) {
  struct request request = {.has_cpus = options->cpus != NULL};
  struct buffer text = {0};
  memcpy(request.standard, options->standard, sizeof request.standard);
  for (int i = 0; options->kept && options->kept[i]; i++) {
    request.kept[i] = options->kept[i];
  }
  if (options->cpus) {
    memcpy(request.cpus, options->cpus, size_min(options->cpus_bytes, sizeof request.cpus));
  }
  buffer_append(&text, options->program, strlen(options->program) + 1);
  request.argument_count = append_list(&text, options->arguments);
  for (size_t i = 0; i < LENGTH(options->changes); i++) {
    request.change_count += append_list(&text, options->changes[i]);
  }
  request.text_bytes = text.length;
  pid_t pid = call(connection, &request, text.data, -1);
  int error_number = errno;
  buffer_free(&text);
  errno = error_number;
  return pid;
}

// Makes an array that ends with NULL of the next `count` texts.
static char **take_list(char **text, size_t count) {
  char **list = memory_zeroed(count + 1, sizeof *list);
  for (size_t i = 0; i < count; i++) {
    list[i] = *text;
    *text += strlen(*text) + 1;
  }
  return list;
}

// Returns whether any CPU is left.
static bool keep_own_cpus(struct request *request) {
  cpu_set_t own[LENGTH(request->cpus)];
  if (sched_getaffinity(0, sizeof own, own) == 0) {
    CPU_AND_S(sizeof own, request->cpus, request->cpus, own);
  }
  return CPU_COUNT_S(sizeof own, request->cpus) > 0;
}

struct child {
  pid_t pid; // or minus an errno
  struct request request;
  char *text;
  char **arguments, **changes;
  struct process_options options;
};

static void start_child(int connection, struct child *child) {
  struct request *request = &child->request;
  child->text = memory_zeroed(request->text_bytes + 1, 1);
  child->pid = -1;
  if (local_socket_receive(connection, child->text, request->text_bytes, NULL)) {
    char *rest = child->text + strlen(child->text) + 1;
    child->arguments = take_list(&rest, request->argument_count);
    child->changes = take_list(&rest, request->change_count);
    child->options = (struct process_options){
        .program = child->text,
        .arguments = child->arguments,
        .changes = {child->changes},
        .standard = {request->standard[0], request->standard[1], request->standard[2]},
        .kept = request->kept,
        .group = PROCESS_NEW_SESSION,
        .death_signal = SIGKILL,
        .cpus = request->has_cpus && keep_own_cpus(request) ? request->cpus : NULL,
        .cpus_bytes = sizeof request->cpus};
    child->pid = standby_start_rank(&child->options);
  }
  child->pid = child->pid < 0 ? -errno : child->pid;
}

// The other side must see the end of a pipe or a link when the child closes it.
static bool is_childs_alone(const struct request *request, int descriptor) {
  return descriptor == request->standard[0] || descriptor == request->standard[1] ||
         descriptor == request->standard[2] || descriptor == request->kept[0] ||
         descriptor == request->kept[1] || descriptor == request->kept[2];
}

// Answers requests up to the one that starts the child.
static void answer_requests(int connection, int lent[LENT_LIMIT], struct child *child) {
  struct request *request = &child->request;
  int count = 0;
  for (int passed; local_socket_receive(connection, request, sizeof *request, &passed);) {
    int answer = -EMFILE;
    if (!request->lends) {
      start_child(connection, child);
      answer = child->pid;
    } else if (passed >= 0 && count < LENT_LIMIT) {
      answer = lent[count++] = passed;
    }
    local_socket_send(connection, &answer, sizeof answer, -1);
    if (request->lends) {
      continue;
    }
    for (int i = 0; i < count; i++) {
      if (is_childs_alone(request, lent[i])) {
        close(lent[i]);
        lent[i] = 0;
      }
    }
    return;
  }
}

static void on_signal(int number) {
  int error_number = errno;
  descriptor_write_all(signal_pipe[1], &number, sizeof number);
  errno = error_number;
}

static void send_event(int connection, struct starter_event event) {
  local_socket_send(connection, &event, sizeof event, -1);
}

// The other side sends nothing more, so the connection can be read only once it has closed.
static void relay_events(int connection, const struct child *child) {
  struct pollfd watched[] = {{connection, POLLIN, 0}, {signal_pipe[0], POLLIN, 0}};
  int pause = standby_poll(&child->options);
  for (int ready; (ready = poll(watched, LENGTH(watched), pause)) <= 0 || !watched[0].revents;) {
    if (ready == 0) {
      pause = standby_poll(&child->options);
    }
    for (int number; read(signal_pipe[0], &number, sizeof number) == sizeof number;) {
      if (number != SIGCHLD) {
        send_event(connection, (struct starter_event){.signal = number});
      }
    }
    int status;
    for (pid_t pid; (pid = waitpid(-1, &status, WNOHANG | WUNTRACED | WCONTINUED)) > 0;) {
      if (pid == child->pid) {
        send_event(connection, (struct starter_event){.wait_status = status});
      } else if (WIFEXITED(status) || WIFSIGNALED(status)) {
        standby_note_exit(pid);
      }
    }
  }
}

// SIGHUP stays ignored under nohup.
static void catch_signals(struct sigaction before[]) {
  struct sigaction action = {.sa_handler = on_signal, .sa_flags = SA_RESTART};
  for (size_t i = 0; i < LENGTH(watched_signals); i++) {
    sigaction(watched_signals[i], NULL, &before[i]);
    if (watched_signals[i] != SIGHUP || before[i].sa_handler != SIG_IGN) {
      sigaction(watched_signals[i], &action, NULL);
    }
  }
}

void starter_serve(int connection, pid_t spared) {
  if (fcntl(connection, F_SETFL, 0) < 0 ||
      (signal_pipe[0] < 0 && pipe2(signal_pipe, O_CLOEXEC | O_NONBLOCK) < 0)) {
    return;
  }
  struct sigaction before[LENGTH(watched_signals)];
  int lent[LENT_LIMIT] = {0};
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  catch_signals(before);
  struct child child = {0};
  answer_requests(connection, lent, &child);
  if (child.pid > 0) {
    relay_events(connection, &child);
  }
  while (descendants_kill((pid_t[]){spared, standby_keep()}, 2)) {
    standby_note_exit(waitpid(-1, NULL, 0));
  }
  free(child.text);
  free(child.arguments);
  free(child.changes);
  for (size_t i = 0; i < LENGTH(watched_signals); i++) {
    sigaction(watched_signals[i], &before[i], NULL);
  }
  for (int i = 0; i < LENT_LIMIT; i++) {
    if (lent[i] > 0) {
      close(lent[i]);
    }
  }
}

_Noreturn void starter_run(int link, int listener) {
  struct pollfd watched[] = {{link, POLLIN, 0}, {listener, POLLIN, 0}};
  (void)fcntl(listener, F_SETFD, FD_CLOEXEC);
  // A caller takes the last process that has listened for its peer, and needs that to be us.
  (void)listen(listener, SOMAXCONN);
  local_socket_send(link, "", 1, -1);
  while (poll(watched, LENGTH(watched), -1) < 0 || !watched[0].revents) {
    int connection = accept4(listener, NULL, NULL, SOCK_CLOEXEC);
    if (connection >= 0 && local_socket_is_same_user(connection)) {
      starter_serve(connection, 0);
    }
    if (connection >= 0) {
      close(connection);
    }
  }
  while (descendants_kill(NULL, 0)) {
    waitpid(-1, NULL, 0);
  }
  _exit(0);
}
