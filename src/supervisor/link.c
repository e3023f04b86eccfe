// A stream of messages on the supervisor's loop.
#include "supervisor/link.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/socket.h>

struct write {
  uv_write_t request;
  struct link *link;
  struct shared_frame *shared;
};

static char scratch[64 * KIB];

struct shared_frame *shared_frame_new(const union message *message) {
  struct shared_frame *shared = memory_zeroed(1, sizeof *shared);
  shared->references = 1;
  message_write(message, &shared->frame);
  return shared;
}

union message shared_frame_message(const struct shared_frame *shared) {
  union message message;
  (void)message_read(frame_in(&shared->frame), &message); // It was written from a valid one.
  return message;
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
  link->has_received = true;
  while (link->open) {
    enum frame_status status = frame_read(&link->reader, &frame);
    union message message;
    if (status == FRAME_INCOMPLETE) {
      return;
    }
    if (status == FRAME_READY && message_read(frame, &message)) {
      link->on_message(link, &message);
    } else {
      link_close(link);
    }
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
  if (!link->open || uv_fileno((const uv_handle_t *)&link->pipe, &descriptor) != 0) {
    return -1;
  }
  return descriptor;
}

void link_receive_now(struct link *link) {
  ssize_t bytes;
  while ((bytes = recv(link_descriptor(link), scratch, sizeof scratch, MSG_DONTWAIT)) > 0) {
    receive(link, (size_t)bytes);
  }
  if (bytes == 0 || errno == ECONNRESET) {
    link_close(link);
  }
}

void link_finish(struct link *link) {
  link_receive_now(link);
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

void link_send_shared(struct link *link, struct shared_frame *shared) {
  if (!link->open) {
    return;
  }
  if (link->reader.is_encrypted) { // Each link has its own key, and so needs its own copy.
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

void link_send(struct link *link, const union message *message) {
  if (link->open) {
    struct shared_frame *shared = shared_frame_new(message);
    link_send_shared(link, shared);
    // NOLINTNEXTLINE(clang-analyzer-unix.Malloc): the analyzer does not count references.
    shared_frame_release(shared);
  }
}
