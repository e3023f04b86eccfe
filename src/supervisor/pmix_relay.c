// Any user of the host can reach the port, so the kernel is asked whose each connection is.
#include "supervisor/pmix_relay.h"

#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "supervisor/job.h"
#include "supervisor/mpi_world.h"
#include "supervisor/pmix_server.h"

// One end of a relayed connection. The two ends are one array, which is freed when both have
// closed.
struct end {
  uv_tcp_t tcp; // Must be the first member: callbacks cast a handle to its end.
  struct end *other;
  bool is_closed;
};

struct chunk {
  uv_write_t write; // Must be the first member: its callback frees the chunk.
  char data[];
};

static int listening;
static uv_poll_t listener;
static int own_port, server_port;

static struct sockaddr_in loopback(int port) {
  return (struct sockaddr_in){AF_INET, htons((uint16_t)port), {htonl(INADDR_LOOPBACK)}};
}

static int port_of(int descriptor, bool is_of_peer) {
  struct sockaddr_in address = {0};
  socklen_t length = sizeof address;
  (void)(is_of_peer ? getpeername : getsockname)(descriptor, (struct sockaddr *)&address, &length);
  return ntohs(address.sin_port);
}

// Returns a socket that listens on loopback, or -1. The kernel may offer a port that a rank is
// about to use. Such a socket stays open during the next try, so that the kernel offers another.
static int listen_on_unreserved_port(void) {
  struct sockaddr_in address = loopback(0);
  int descriptor = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
  if (descriptor < 0) {
    return -1;
  }
  int other = -1;
  if (bind(descriptor, (struct sockaddr *)&address, sizeof address) == 0) {
    if (mpi_world_is_port_reserved(port_of(descriptor, false))) {
      other = listen_on_unreserved_port();
    } else if (listen(descriptor, SOMAXCONN) == 0) {
      return descriptor;
    }
  }
  close(descriptor);
  return other;
}

char **pmix_relay_listen(void) {
  static const char *const versions[] = {"2", "21", "3", "4", "41"};
  static char texts[LENGTH(versions) + 2][320];
  static char *variables[LENGTH(texts) + 4] = {"PMIX_GDS_MODULE=hash", "PMIX_SECURITY_MODE=native",
                                               "PMIX_BFROP_BUFFER_TYPE=PMIX_BFROP_BUFFER_NON_DESC"};
  if (own_port) {
    return variables;
  }
  listening = listen_on_unreserved_port();
  if (listening < 0) {
    return NULL;
  }
  own_port = port_of(listening, false);
  text_format(texts[0], sizeof *texts, "PMIX_NAMESPACE=%s", mpi_world.name);
  text_format(texts[1], sizeof *texts, "PMIX_HOSTNAME=%s", pmix_server_host());
  for (size_t i = 0; i < LENGTH(versions); i++) {
    text_format(texts[i + 2], sizeof *texts,
                "PMIX_SERVER_URI%s=" PMIX_SERVER_NAME ".0;tcp4://127.0.0.1:%d", versions[i],
                own_port);
  }
  for (size_t i = 0; i < LENGTH(texts); i++) {
    variables[i + 3] = texts[i];
  }
  return variables;
}

// A caller counts as ours unless the kernel's table shows another user. That table has one line for
// each socket: "N: LOCAL REMOTE STATE QUEUES TIMER RETRANSMITS USER ...".
static bool is_of_other_user(int connection) {
  char ends[64];
  char line[256];
  text_format(ends, sizeof ends, ": %08X:%04X %08X:%04X ", htonl(INADDR_LOOPBACK),
              port_of(connection, true), htonl(INADDR_LOOPBACK), own_port);
  FILE *table = fopen("/proc/net/tcp", "re");
  const char *field = NULL;
  while (table && !field && fgets(line, sizeof line, table)) {
    field = strstr(line, ends);
  }
  for (int i = 0; field && i < 7; i++) {
    field += strcspn(field, " ");
    field += strspn(field, " ");
  }
  bool is_other = table && (!field || strtoul(field, NULL, 10) != geteuid());
  if (table) {
    (void)fclose(table);
  }
  return is_other;
}

static void on_closed(uv_handle_t *handle) {
  struct end *end = (struct end *)handle;
  end->is_closed = true;
  if (end->other->is_closed) {
    free(end < end->other ? end : end->other);
  }
}

static void on_written(uv_write_t *write, int status) { free(write); }

static void allocate(uv_handle_t *handle, size_t suggested, uv_buf_t *buffer) {
  static char data[64 * KIB];
  *buffer = uv_buf_init(data, sizeof data);
}

static void on_read(uv_stream_t *stream, ssize_t bytes, const uv_buf_t *buffer) {
  struct end *end = (struct end *)stream;
  if (bytes < 0) {
    uv_close((uv_handle_t *)end, on_closed);
    uv_close((uv_handle_t *)end->other, on_closed);
  } else if (bytes > 0) {
    struct chunk *chunk = memory_zeroed(1, sizeof *chunk + (size_t)bytes);
    uv_buf_t copy = uv_buf_init(memcpy(chunk->data, buffer->base, (size_t)bytes), (unsigned)bytes);
    if (uv_write(&chunk->write, (uv_stream_t *)end->other, &copy, 1, on_written) < 0) {
      free(chunk);
    }
  }
}

static void relay(int from_rank) {
  struct sockaddr_in address = loopback(server_port);
  int descriptors[2] = {from_rank, socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)};
  if (connect(descriptors[1], (struct sockaddr *)&address, sizeof address) < 0) {
    job_abort(1, "cannot reach the server of libpmix; see ulimit -Hn", MESSAGE_NONE);
    return; // The rank's connection stays open, or it would go on as a world of its own.
  }
  struct end *ends = memory_zeroed(2, sizeof *ends);
  for (int i = 0; i < 2; i++) {
    ends[i].other = &ends[1 - i];
    uv_tcp_init(uv_default_loop(), &ends[i].tcp);
    uv_tcp_open(&ends[i].tcp, descriptors[i]);
    uv_tcp_nodelay(&ends[i].tcp, true);
    uv_read_start((uv_stream_t *)&ends[i].tcp, allocate, on_read);
  }
}

static void on_connection(uv_poll_t *poll, int status, int events) {
  int connection = accept4(listening, NULL, NULL, SOCK_CLOEXEC);
  if (connection < 0) {
    return;
  }
  if (is_of_other_user(connection)) {
    close(connection);
    return;
  }
  struct error error;
  if (job.phase > STOPPING) {
    uv_poll_stop(poll);
  } else if (server_port || (server_port = pmix_server_start(&error))) {
    relay(connection);
  } else { // No rank gets an answer, since it would then go on as a world of its own.
    uv_poll_stop(poll);
    job_abort(1, error.text, MESSAGE_NONE);
  }
}

void pmix_relay_accept(void) {
  if (own_port && uv_poll_init(uv_default_loop(), &listener, listening) == 0) {
    uv_poll_start(&listener, UV_READABLE, on_connection);
  }
}
