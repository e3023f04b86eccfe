// A stream of frames on the supervisor's loop.
#include "supervisor/link.h"

#include <stdlib.h>
#include <sys/socket.h>

struct write {
  uv_write_t request;
  struct link *link;
  struct shared_frame *shared;
};

static char scratch[64 * KIB];

struct shared_frame *shared_frame_begin(enum frame_type type) {
  struct shared_frame *shared = memory_zeroed(1, sizeof *shared);
  shared->references = 1;
  frame_begin(&shared->frame, type);
  return shared;
}

struct shared_frame *shared_frame_copy(struct frame frame) {
  struct shared_frame *shared = shared_frame_begin(frame.type);
  frame_add_rest(&shared->frame, &frame);
  return shared;
}

void shared_frame_release(struct shared_frame *shared) {
  if (shared && --shared->references == 0) {
    buffer_free(&shared->frame);
    free(shared);
  }
}

static void on_closed(uv_handle_t *handle) {
  struct link *link = handle->data;
  if (link->frees_itself) {
    free(link);
  }
}

void link_close(struct link *link) {
  if (link->open) {
    link->open = false;
    uv_close((uv_handle_t *)&link->pipe, on_closed);
    buffer_free(&link->reader.bytes);
    if (link->on_close) {
      link->on_close(link);
    }
  }
}

static void receive(struct link *link, size_t bytes) {
  buffer_append(&link->reader.bytes, scratch, bytes);
  struct frame frame;
  enum frame_status status = FRAME_INCOMPLETE;
  link->has_heard = true;
  while (link->open && (status = frame_read(&link->reader, &frame)) == FRAME_READY) {
    link->on_frame(link, &frame);
  }
  if (status == FRAME_INVALID) {
    link_close(link);
  }
}

static void lend_scratch(uv_handle_t *handle, size_t suggested, uv_buf_t *buffer) {
  *buffer = uv_buf_init(scratch, sizeof scratch);
}

static void on_read(uv_stream_t *stream, ssize_t bytes, const uv_buf_t *buffer) {
  if (bytes < 0) {
    link_close(stream->data);
  } else {
    receive(stream->data, (size_t)bytes);
  }
}

void link_open(struct link *link, int descriptor) {
  uv_pipe_init(uv_default_loop(), &link->pipe, 0);
  link->pipe.data = link;
  link->open = true;
  if (uv_pipe_open(&link->pipe, descriptor) < 0 ||
      uv_read_start((uv_stream_t *)&link->pipe, lend_scratch, on_read) < 0) {
    link_close(link);
  }
}

int link_descriptor(const struct link *link) {
  int descriptor;
  return link->open && uv_fileno((const uv_handle_t *)&link->pipe, &descriptor) == 0 ? descriptor
                                                                                     : -1;
}

void link_finish(struct link *link) {
  ssize_t bytes;
  while ((bytes = recv(link_descriptor(link), scratch, sizeof scratch, MSG_DONTWAIT)) > 0) {
    receive(link, (size_t)bytes);
  }
  link_close(link);
}

// A failed write needs no handling here: reading finds the link closed.
static void on_written(uv_write_t *request, int status) {
  struct write *write = request->data;
  write->link->writes_pending--;
  if (write->link->on_written) {
    write->link->on_written();
  }
  shared_frame_release(write->shared);
  free(write);
}

void link_share(struct link *link, struct shared_frame *shared) {
  if (!link->open) {
    return;
  }
  if (link->reader.is_encrypted) {
    struct shared_frame *plain = shared;
    shared = memory_zeroed(1, sizeof *shared);
    buffer_reserve(&shared->frame, plain->frame.length + CIPHER_TAG_BYTES);
    buffer_append(&shared->frame, plain->frame.data, plain->frame.length);
    frame_encrypt(&shared->frame, &link->reader.cipher);
  }
  shared->references++;
  struct write *write = memory_zeroed(1, sizeof *write);
  *write = (struct write){.request.data = write, .link = link, .shared = shared};
  uv_buf_t bytes = {shared->frame.data, shared->frame.length};
  if (uv_write(&write->request, (uv_stream_t *)&link->pipe, &bytes, 1, on_written) < 0) {
    shared_frame_release(shared);
    free(write);
  } else {
    link->writes_pending++;
  }
}

void link_send(struct link *link, struct shared_frame *shared) {
  link_share(link, shared);
  shared_frame_release(shared); // NOLINT(clang-analyzer-unix.Malloc): it does not count references
}
