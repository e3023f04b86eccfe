// Opening the ties, and their heartbeat. Silence is counted in beats of our own and not by the
// clock, so a supervisor that was frozen itself blames nobody when it wakes.
#include "supervisor/peer.h"

#include <fcntl.h>
#include <string.h>

#define BEATS 20 // in the time after which a silent node is lost

struct ties ties;

static void (*report_end)(struct tie *tie, const char *fate);
static uv_timer_t beat_timer;

static void on_close(struct link *link) {
  struct tie *tie = (struct tie *)link;
  report_end(tie, tie->is_done ? NULL : tie->silent_beats >= BEATS - 1 ? "silent" : "closed");
}

static void beat(uv_timer_t *timer) {
  tie_broadcast(parcel_begin(FRAME_BEAT));
  TIES_EACH (tie) {
    tie->silent_beats = tie->link.has_heard ? 0 : tie->silent_beats + 1;
    tie->link.has_heard = false;
    if (tie->silent_beats >= BEATS - 1) {
      link_close(&tie->link);
    }
  }
}

void tie_open_all(struct frame *nodes, void (*on_frame)(struct link *, struct frame *),
                  void (*on_end)(struct tie *tie, const char *fate)) {
  static struct buffer homes;
  report_end = on_end;
  ties.layout.own = (int)frame_number(nodes);
  ties.is_spoke = !frame_number(nodes);
  uint64_t period = size_max((size_t)frame_number(nodes) / BEATS, 1);
  ties.is_exposed = frame_number(nodes);
  ties.is_led = frame_number(nodes);
  ties.hub_has_terminal = frame_number(nodes);
  ties.address = memory_copy_text(frame_field(nodes).data);
  ties.clock_offset = frame_number(nodes);
  ties.layout.world_size = (int)buffer_append_numbers(&homes, frame_field(nodes).data);
  ties.layout.nodes = (const int *)homes.data;
  ties.count = 1;
  for (int rank = 0; rank < ties.layout.world_size && !ties.is_spoke; rank++) {
    ties.count = ties.layout.nodes[rank] < ties.count ? ties.count : ties.layout.nodes[rank] + 1;
  }
  ties.all = memory_zeroed((size_t)ties.count, sizeof *ties.all);
  for (int rank = 0; rank < ties.layout.world_size && !ties.is_spoke; rank++) {
    ties.all[ties.layout.nodes[rank]].running += ties.layout.nodes[rank] != ties.layout.own;
  }
  while (frame_has_field(nodes)) {
    int home = (int)frame_number(nodes);
    int descriptor = (int)frame_number(nodes);
    struct tie *tie = &ties.all[ties.is_spoke ? 0 : home];
    tie->node = home;
    tie->link = (struct link){.on_frame = on_frame, .on_close = on_close, .reader.is_sealed = true};
    memcpy(&tie->link.reader.seal, frame_field(nodes).data, sizeof(struct seal));
    (void)fcntl(descriptor, F_SETFD, FD_CLOEXEC);
    link_open(&tie->link, descriptor);
  }
  uv_timer_init(uv_default_loop(), &beat_timer);
  uv_timer_start(&beat_timer, beat, period, period);
}

struct tie *tie_to(int local_rank) {
  return local_rank < 0 || node_is_local(local_rank) ? NULL
         : ties.is_spoke                             ? ties.all
                         : &ties.all[node.shared->ranks[local_rank].node];
}

void tie_broadcast(struct parcel *parcel) {
  TIES_EACH (tie) {
    link_share(&tie->link, parcel);
  }
  parcel_release(parcel);
}

void tie_send_to_hub(struct parcel *parcel) {
  ties.is_spoke ? tie_broadcast(parcel) : parcel_release(parcel);
}

bool tie_any_is_open(void) {
  TIES_EACH (tie) {
    if (tie->link.open) {
      return true;
    }
  }
  return false;
}
