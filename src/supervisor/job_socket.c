// Answering `distrun ps` and `distrun status`, and accepting external ranks.
#include "supervisor/job_socket.h"

#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/local_socket.h"
#include "supervisor/external_rank.h"
#include "supervisor/status_cluster.h"

static uv_poll_t listener;
static int listening;
static struct shared_frame *description;

static void on_message(struct link *link, const union message *message) {
  if (message->type == MESSAGE_QUERY_STATUS) {
    status_cluster_query(link, status_cluster_depth_of(message), status_cluster_send_done);
  } else if (message->type == MESSAGE_ATTACH) {
    external_rank_attach(link, message->attach.rank);
  }
}

static void on_close(struct link *link) { status_cluster_cancel(link); }

static void on_connection(uv_poll_t *poll, int status, int events) {
  int descriptor = accept4(listening, NULL, NULL, SOCK_CLOEXEC);
  if (descriptor < 0) {
    return;
  }
  if (!local_socket_is_same_user(descriptor)) {
    close(descriptor);
    return;
  }
  struct link *link = memory_zeroed(1, sizeof *link);
  *link = (struct link){.on_message = on_message, .on_close = on_close, .frees_itself = true};
  link_open(link, descriptor);
  link_send_shared(link, description);
}

void job_socket_listen(const union message *job_info) {
  description = shared_frame_new(job_info);
  listening = local_socket_listen(job_info->job_info.socket_name.data);
  if (listening >= 0 && uv_poll_init(uv_default_loop(), &listener, listening) == 0) {
    uv_poll_start(&listener, UV_READABLE, on_connection);
  }
}
