// A stream of frames on the supervisor's loop: to the job's owner, a rank or another node.
#pragma once

#include <uv.h>

#include "base/frame.h"

struct link {
  uv_pipe_t pipe;
  struct frame_reader reader;
  bool open;
  bool frees_itself; // once it has closed
  bool has_heard;    // set whenever bytes arrive
  int writes_pending;
  void (*on_frame)(struct link *link, struct frame *frame);
  void (*on_close)(struct link *link); // the other side has gone, or has sent nonsense; optional
  void (*on_written)(void);            // optional
  void *context;
};

// Takes over the descriptor. The callbacks must be set.
void link_open(struct link *link, int descriptor);
// Handles all that has arrived, and closes the link.
void link_finish(struct link *link);
void link_close(struct link *link);
int link_descriptor(const struct link *link);

// A frame that several links can send without a copy each.
struct shared_frame {
  struct buffer frame;
  int references;
};

// The caller holds the one reference.
struct shared_frame *shared_frame_begin(enum frame_type type);
// With the fields of `frame` that have not been read.
struct shared_frame *shared_frame_copy(struct frame frame);
void shared_frame_release(struct shared_frame *shared);

// Does nothing on a closed link.
void link_share(struct link *link, struct shared_frame *shared);
// Also releases the caller's reference.
void link_send(struct link *link, struct shared_frame *shared);
