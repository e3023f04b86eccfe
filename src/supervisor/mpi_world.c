// The hub gathers the data of each fence. A node has at most one fence under way there.
#include "supervisor/mpi_world.h"

#include <stdlib.h>

#include "supervisor/job.h"
#include "supervisor/rank_activity.h"

struct fence {
  struct buffer own;
  mpi_fence_done *done;
  void *context;
  STAILQ_ENTRY(fence) all;
};

struct mpi_world mpi_world;
static struct buffer app_sizes, reserved_ports;
static STAILQ_HEAD(, fence) fences = STAILQ_HEAD_INITIALIZER(fences);
// In the hub, the nodes that have come to the fence, and their data.
static int arrived;
static struct buffer gathered;

void mpi_world_start(const struct message_mpi *settings) {
  mpi_world.name = memory_copy_text(settings->name.data);
  mpi_world.process_mapping = memory_copy_text(settings->process_mapping.data);
  buffer_append(&app_sizes, settings->app_sizes.data, settings->app_sizes.length);
  buffer_append(&reserved_ports, settings->reserved_ports.data, settings->reserved_ports.length);
}

size_t mpi_world_app_count(void) { return message_integer_count(field_of_buffer(&app_sizes)); }

int mpi_world_app_size(size_t app) { return message_integer_at(field_of_buffer(&app_sizes), app); }

int mpi_world_app_of(int world_rank) {
  size_t app = 0;
  for (; app + 1 < mpi_world_app_count() && world_rank >= mpi_world_app_size(app); app++) {
    world_rank -= mpi_world_app_size(app);
  }
  return (int)app;
}

bool mpi_world_is_port_reserved(int port) {
  struct field ports = field_of_buffer(&reserved_ports);
  for (size_t i = 0; i < message_integer_count(ports); i++) {
    if (message_integer_at(ports, i) == port) {
      return true;
    }
  }
  return false;
}

void mpi_world_report(struct rank *rank, const char *request, int status, const char *text) {
  activity_note();
  rank->is_in_mpi = strcmp(request, "finalize") != 0;
  job_report(MESSAGE(mpi_request, .rank = rank->rank, .request = field_of_text(request),
                     .status = status, .text = field_of_text(text)));
}

bool mpi_world_is_in_use(void) {
  for (int i = 0; mpi_world.name && i < job.announced; i++) {
    if (job.ranks[i].pid && job.ranks[i].is_in_mpi) {
      return true;
    }
  }
  return false;
}

static void send_first_fence(void);

// NOLINTBEGIN(misc-no-recursion): each level finishes a fence that was already queued
static void finish_first_fence(struct field all) {
  struct fence *fence = STAILQ_FIRST(&fences);
  if (!fence) {
    return;
  }
  fence->done(all, fence->context);
  STAILQ_REMOVE_HEAD(&fences, all);
  buffer_free(&fence->own);
  free(fence);
  if (!STAILQ_EMPTY(&fences)) {
    send_first_fence();
  }
}

void mpi_world_receive_fence(struct field bytes) {
  if (peers.is_spoke) {
    finish_first_fence(bytes);
    return;
  }
  buffer_append(&gathered, bytes.data, bytes.length);
  if (++arrived < control.shared->node_count) {
    return;
  }
  struct buffer all = gathered;
  gathered = (struct buffer){0};
  arrived = 0;
  peer_broadcast(MESSAGE(mpi_fence, .bytes = field_of_buffer(&all)));
  finish_first_fence(field_of_buffer(&all));
  buffer_free(&all);
}

static void send_first_fence(void) {
  struct field own = field_of_buffer(&STAILQ_FIRST(&fences)->own);
  if (peers.is_spoke) {
    peer_broadcast(MESSAGE(mpi_fence, .bytes = own));
  } else {
    mpi_world_receive_fence(own);
  }
}
// NOLINTEND(misc-no-recursion)

void mpi_world_fence(struct field own, mpi_fence_done *done, void *context) {
  struct fence *fence = memory_zeroed(1, sizeof *fence);
  activity_note();
  *fence = (struct fence){.done = done, .context = context};
  buffer_append(&fence->own, own.data, own.length);
  STAILQ_INSERT_TAIL(&fences, fence, all);
  if (STAILQ_FIRST(&fences) == fence) {
    send_first_fence();
  }
}
