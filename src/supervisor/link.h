// A stream of messages on the supervisor's loop: to the job's owner, a rank or another node.
#pragma once

#include <uv.h>

#include "base/message.h"

struct link;
// The message's strings are valid only during the call.
typedef void link_handler(struct link *link, const union message *message);

struct link {
  uv_pipe_t pipe;
  struct frame_reader reader;
  bool open;
  bool frees_itself; // once it has closed
  bool has_received; // set whenever bytes arrive
  int writes_pending;
  link_handler *on_message;
  void (*on_close)(struct link *link); // optional; the other side has gone, or has sent nonsense
  void (*on_written)(void);            // optional
  void *context;
};

// Takes over the descriptor. The callbacks must be set.
void link_open(struct link *link, int descriptor);
// Handles all that has arrived. It closes the link only if the other side has.
void link_receive_now(struct link *link);
// Handles all that has arrived, and closes the link.
void link_finish(struct link *link);
void link_close(struct link *link);
int link_descriptor(const struct link *link);

// Does nothing on a closed link.
void link_send(struct link *link, const union message *message);

// An encoded message with a reference count, which can be kept, or sent on several links.
struct shared_frame {
  struct buffer frame;
  int references;
};

// The caller holds the one reference.
struct shared_frame *shared_frame_new(const union message *message);
// The message's strings are valid for as long as the frame is.
union message shared_frame_message(const struct shared_frame *shared);
// Accepts NULL.
void shared_frame_release(struct shared_frame *shared);
// Like link_send. The caller keeps its reference.
void link_send_shared(struct link *link, struct shared_frame *shared);
