// Makes and ends the requests that watch calls in flight.
#include "core/in_flight.h"

#include <stdlib.h>

struct request *in_flight_begin(struct request *request) {
  struct group *group = request->group;
  const struct gate *gate = &group->collectives.gate;
  if (!group->in_flight.gate.area) {
    gate_open_view(&group->in_flight.gate, gate);
  }
  if (!request->launch.is_async) {
    request = memcpy(memory_resize(NULL, sizeof *request), request, sizeof *request);
    request->is_orphan = request->queued = true;
    request->input = request->output = NULL;
    request->transfer.launch = &request->launch;
    group->last_in_flight = request;
  }
  request->launch.is_in_flight = false;
  request->queue = &group->in_flight;
  request->stage = STAGE_IN_FLIGHT;
  request->sequence = gate->sequence;
  request->sync_seq = gate->sync_seq;
  request->waiting_since = 0;
  return request;
}

void in_flight_free(struct request *request) {
  free(request->failure);
  free(request);
}

void in_flight_end_orphan(struct request *orphan) {
  struct group *group = orphan->group;
  if (group->last_in_flight == orphan) {
    group->last_in_flight = NULL;
  }
  if (orphan->failure && !group->failed_in_flight) {
    atomic_store(&orphan->done, true);
    group->failed_in_flight = orphan;
  } else {
    in_flight_free(orphan);
  }
}

struct request *in_flight_adopt(struct group *group) {
  struct request **place =
      group->failed_in_flight ? &group->failed_in_flight : &group->last_in_flight;
  struct request *request = *place;
  *place = NULL;
  if (request) {
    request->is_orphan = false;
  }
  return request;
}
