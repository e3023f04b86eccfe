// The hub asks the spokes, passes their answers on, and then adds its own ranks. A spoke asks the
// hub to do all that. One query runs at a time, and the others wait in a queue.
#include "supervisor/status_cluster.h"

#include <stdlib.h>

#include "supervisor/checker.h"
#include "supervisor/job.h"
#include "supervisor/wait_graph.h"

#define TIMEOUT_MS 800
#define TIMEOUT_PER_RANK_MS 4

struct query {
  struct link *link; // NULL once the query has been cancelled
  enum status_depth depth;
  status_done *done;
  STAILQ_ENTRY(query) next;
};

static STAILQ_HEAD(, query) queries = STAILQ_HEAD_INITIALIZER(queries);
static uv_timer_t timer;

static void begin_first_query(void);

static void end_first_query(uv_timer_t *handle) {
  struct query *query = STAILQ_FIRST(&queries);
  STAILQ_REMOVE_HEAD(&queries, next);
  if (!STAILQ_EMPTY(&queries)) {
    begin_first_query();
  }
  if (query->link && peers.is_spoke) { // The hub's answer had this node's ranks too.
    query->done(query->link);
  } else if (query->link) {
    status_local_query(query->link, query->depth, query->done);
  }
  free(query);
}

void status_cluster_check_complete(void) {
  bool is_complete = !STAILQ_EMPTY(&queries);
  PEERS_EACH(peer) { is_complete &= !peer->link.open || peer->open_queries == 0; }
  if (is_complete) {
    uv_timer_start(&timer, end_first_query, 0, 0);
  }
}

static void begin_first_query(void) {
  enum status_depth depth = STAILQ_FIRST(&queries)->depth;
  peer_broadcast(
      MESSAGE(query_status, .is_final = depth == STATUS_FINAL, .is_brief = depth == STATUS_BRIEF));
  PEERS_EACH(peer) { peer->open_queries++; }
  int ranks_per_node = control.shared->world_size / control.shared->node_count;
  uint64_t timeout = TIMEOUT_MS + (TIMEOUT_PER_RANK_MS +
                                   (job.takes_native_stacks ? STATUS_NATIVE_MS_PER_RANK : 0)) *
                                      (uint64_t)ranks_per_node;
  // A spoke waits longer, since the hub may itself wait out a silent node first.
  uv_timer_start(&timer, end_first_query, peers.is_spoke ? 3 * timeout : timeout, 0);
  status_cluster_check_complete();
}

enum status_depth status_cluster_depth_of(const union message *query_status) {
  return query_status->query_status.is_brief ? STATUS_BRIEF : STATUS_FULL;
}

void status_cluster_query(struct link *link, enum status_depth depth, status_done *done) {
  if (!peer_any_is_open()) {
    status_local_query(link, depth, done);
    return;
  }
  if (!timer.loop) {
    uv_timer_init(uv_default_loop(), &timer);
  }
  struct query *query = memory_zeroed(1, sizeof *query);
  *query = (struct query){.link = link, .depth = depth, .done = done};
  STAILQ_INSERT_TAIL(&queries, query, next);
  if (STAILQ_FIRST(&queries) == query) {
    begin_first_query();
  }
}

void status_cluster_send(struct link *link, const union message *status) {
  union message known = *status;
  const struct buffer *absent =
      wait_graph_awaited(status->rank_status.rank, status->rank_status.waited_ms);
  if (absent && absent->length > 0) {
    known.rank_status.awaited = field_of_buffer(absent);
  }
  struct buffer awaited = {0};
  checker_complete_status(&known.rank_status, &awaited);
  link_send(link, &known);
  buffer_free(&awaited);
}

void status_cluster_send_done(struct link *link) {
  link_send(link, MESSAGE(status_done, .is_for_notice = false));
}

void status_cluster_receive(struct peer *peer, const union message *message) {
  const struct query *query = STAILQ_FIRST(&queries);
  if (message->type == MESSAGE_QUERY_STATUS && peers.is_spoke) {
    status_local_query(&peer->link,
                       message->query_status.is_final ? STATUS_FINAL
                                                      : status_cluster_depth_of(message),
                       status_cluster_send_done);
  } else if (message->type == MESSAGE_QUERY_STATUS) {
    status_cluster_query(&peer->link, status_cluster_depth_of(message), status_cluster_send_done);
  } else if (message->type == MESSAGE_STATUS_DONE && peer->open_queries > 0) {
    peer->open_queries--;
    status_cluster_check_complete();
  } else if (message->type == MESSAGE_RANK_STATUS && peer->open_queries == 1) {
    // With more queries open, this would be a late answer to one that has timed out.
    if (query && query->link) {
      status_cluster_send(query->link, message);
    }
  }
}

void status_cluster_cancel(const struct link *link) {
  struct query *query;
  STAILQ_FOREACH (query, &queries, next) {
    if (query->link == link) {
      query->link = NULL;
    }
  }
  status_local_cancel(link);
}
