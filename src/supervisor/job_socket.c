// Answering `distrun ps` and `distrun status`, and letting adopted ranks in.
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

static void say_done(struct link *link) { link_send(link, shared_frame_begin(FRAME_DONE)); }

static void on_frame(struct link *link, struct frame *frame) {
  if (frame->type == FRAME_SURVEY) {
    status_cluster_query(link, false, say_done);
  } else if (frame->type == FRAME_ATTACH) {
    external_rank_attach(link, frame);
  }
}

static void on_close(struct link *link) { status_cluster_cancel(link); }

static void on_visit(uv_poll_t *poll, int status, int events) {
  int descriptor = accept4(listening, NULL, NULL, SOCK_CLOEXEC);
  if (descriptor < 0) {
    return;
  }
  if (!local_socket_is_same_user(descriptor)) {
    close(descriptor);
    return;
  }
  struct link *link = memory_zeroed(1, sizeof *link);
  *link = (struct link){.on_frame = on_frame, .on_close = on_close, .frees_itself = true};
  link_open(link, descriptor);
  link_share(link, description);
}

void job_socket_listen(const char *name, struct frame *about) {
  description = shared_frame_copy(*about);
  listening = local_socket_listen(name);
  if (listening >= 0 && uv_poll_init(uv_default_loop(), &listener, listening) == 0) {
    uv_poll_start(&listener, UV_READABLE, on_visit);
  }
}
