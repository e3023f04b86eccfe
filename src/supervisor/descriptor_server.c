// Each connection carries one request. A rank deposits its tensors before it tells others about
// them, so requests must be served in the order in which their connections came.
#include "supervisor/descriptor_server.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/local_socket.h"
#include "control/descriptor_client.h"
#include "supervisor/job.h"

struct client {
  uv_poll_t poll; // Must be the first member: closing the handle frees the client.
  int connection;
  TAILQ_ENTRY(client) all;
};

static TAILQ_HEAD(, client) clients = TAILQ_HEAD_INITIALIZER(clients);
static uv_poll_t listener;
static int listening;

void descriptor_server_forget(struct rank *rank) {
  if (rank->deposit > 0) {
    close(rank->deposit);
  }
  rank->deposit = 0;
}

static struct rank *rank_of(pid_t pid) {
  for (int i = 0; i < job.announced; i++) {
    if (job.ranks[i].pid == pid) {
      return &job.ranks[i];
    }
  }
  return NULL;
}

// Returns -1 if there is nothing to give.
static int find(const struct descriptor_request *request) {
  const struct rank *rank = rank_of(request->pid);
  if (request->pid != getpid()) {
    return rank && rank->deposit > 0 ? rank->deposit : -1;
  }
  bool is_for_ranks = request->descriptor == job.control_descriptor ||
                      (request->descriptor > 0 && request->descriptor == control.shared->doorbell);
  return is_for_ranks ? request->descriptor : -1;
}

// Returns false if the request has not come yet.
static bool serve(int connection) {
  struct descriptor_request request;
  int passed;
  if (!local_socket_receive(connection, &request, sizeof request, &passed)) {
    return errno != EAGAIN;
  }
  struct rank *depositor = request.is_deposit ? rank_of(request.pid) : NULL;
  if (depositor) {
    descriptor_server_forget(depositor);
    depositor->deposit = passed;
    return true;
  }
  if (passed >= 0) {
    close(passed);
  }
  local_socket_send(connection, &request, sizeof request, find(&request));
  return true;
}

static void free_client(uv_handle_t *handle) { free(handle); }

static void serve_all(uv_poll_t *poll, int status, int events) {
  for (int connection; (connection = accept4(listening, NULL, NULL, SOCK_CLOEXEC)) >= 0;) {
    if (!local_socket_is_same_user(connection)) {
      close(connection);
      continue;
    }
    struct client *client = memory_zeroed(1, sizeof *client);
    client->connection = connection;
    uv_poll_init(uv_default_loop(), &client->poll, connection); // also makes it non-blocking
    uv_poll_start(&client->poll, UV_READABLE, serve_all);
    TAILQ_INSERT_TAIL(&clients, client, all);
  }
  for (struct client *client = TAILQ_FIRST(&clients), *next; client; client = next) {
    next = TAILQ_NEXT(client, all);
    if (serve(client->connection)) {
      TAILQ_REMOVE(&clients, client, all);
      uv_close((uv_handle_t *)&client->poll, free_client);
      close(client->connection);
    }
  }
}

void descriptor_server_start(void) {
  char *name = control.shared->descriptor_socket;
  if (*name) {
    return;
  }
  text_format(name, sizeof control.shared->descriptor_socket, "distrun-descriptors-%d-%llx",
              getpid(), (unsigned long long)clock_now());
  listening = local_socket_listen(name);
  if (listening >= 0 && uv_poll_init(uv_default_loop(), &listener, listening) == 0) {
    uv_poll_start(&listener, UV_READABLE, serve_all);
  }
}
