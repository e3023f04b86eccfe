// A stream of frames on the supervisor's loop.
#include "supervisor/link.h"

#include <stdlib.h>
#include <sys/socket.h>

struct write {
  uv_write_t request;
  struct link *link;
  struct parcel *parcel;
};

static char scratch[64 * KIB];

struct parcel *parcel_begin(enum frame_type type) {
  struct parcel *parcel = memory_zeroed(1, sizeof *parcel);
  parcel->references = 1;
  frame_begin(&parcel->frame, type);
  return parcel;
}

void parcel_release(struct parcel *parcel) {
  if (parcel && --parcel->references == 0) {
    buffer_free(&parcel->frame);
    free(parcel);
  }
}

static void on_closed(uv_handle_t *handle) {
  struct link *link = handle->data;
  if (link->frees_itself) {
    free(link);
  }
}

static void close_link(struct link *link) {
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
  enum frame_status status;
  while ((status = frame_read(&link->reader, &frame)) == FRAME_READY) {
    link->on_frame(link, &frame);
  }
  if (status == FRAME_INVALID) {
    close_link(link);
  }
}

static void lend_scratch(uv_handle_t *handle, size_t suggested, uv_buf_t *buffer) {
  *buffer = uv_buf_init(scratch, sizeof scratch);
}

static void on_read(uv_stream_t *stream, ssize_t bytes, const uv_buf_t *buffer) {
  if (bytes < 0) {
    close_link(stream->data);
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
    close_link(link);
  }
}

void link_finish(struct link *link) {
  int descriptor;
  ssize_t bytes;
  while (link->open && uv_fileno((uv_handle_t *)&link->pipe, &descriptor) == 0 &&
         (bytes = recv(descriptor, scratch, sizeof scratch, MSG_DONTWAIT)) > 0) {
    receive(link, (size_t)bytes);
  }
  close_link(link);
}

// A failed write needs no handling here: reading finds the link closed.
static void on_written(uv_write_t *request, int status) {
  struct write *write = request->data;
  write->link->writes_pending--;
  if (write->link->on_written) {
    write->link->on_written();
  }
  parcel_release(write->parcel);
  free(write);
}

void link_share(struct link *link, struct parcel *parcel) {
  if (!link->open) {
    return;
  }
  struct write *write = memory_zeroed(1, sizeof *write);
  *write = (struct write){.request.data = write, .link = link, .parcel = parcel};
  uv_buf_t bytes = {parcel->frame.data, parcel->frame.length};
  if (uv_write(&write->request, (uv_stream_t *)&link->pipe, &bytes, 1, on_written) < 0) {
    free(write);
    return;
  }
  parcel->references++;
  link->writes_pending++;
}

void link_send(struct link *link, struct parcel *parcel) {
  link_share(link, parcel);
  parcel_release(parcel);
}
