// A request is one line of KEY=VALUE words, and so is its reply. What a rank puts is visible on its
// node at once, and on the others after the next barrier.
#include "supervisor/pmi_server.h"

#include <errno.h>
#include <glob.h>
#include <search.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/local_socket.h"
#include "supervisor/job.h"
#include "supervisor/mpi_world.h"
#include "supervisor/rank_signals.h"
#include "supervisor/topology_file.h"

#define VALUE_LIMIT 1024
#define LINE_LIMIT (64 * KIB)

struct pmi_client {
  uv_poll_t poll;
  int descriptor; // -1 once it is closed
  struct rank *rank;
  struct buffer unread;
  bool is_in_barrier;
};

// Each entry is a key and its value, both with a NUL.
static void *entries;
static struct buffer new_entries; // since the last barrier
static int in_barrier;
static bool was_used;

static int compare_keys(const void *a, const void *b) { return strcmp(a, b); }

// Returns the length of the entry.
static size_t store(const char *entry) {
  size_t key_bytes = strlen(entry) + 1;
  size_t bytes = key_bytes + strlen(entry + key_bytes) + 1;
  char *copy = memcpy(memory_zeroed(bytes, 1), entry, bytes);
  char **found = tsearch(copy, &entries, compare_keys);
  if (found && *found != copy) {
    free(*found);
    *found = copy;
  }
  return bytes; // NOLINT(clang-analyzer-unix.Malloc): the tree has the copy
}

// A client waits for each reply, so the socket always has room for it.
__attribute__((format(printf, 2, 3))) static void reply(const struct pmi_client *client,
                                                        const char *format, ...) {
  char line[2 * VALUE_LIMIT];
  va_list arguments;
  va_start(arguments, format);
  (void)vsnprintf(line, sizeof line - 1, format, arguments);
  va_end(arguments);
  size_t length = strlen(line);
  line[length] = '\n';
  local_socket_send(client->descriptor, line, length + 1, -1);
}

// Copies the value of a word like " key=VALUE". It is empty if the line has no such word.
static void read_word(const char *line, const char *start, char value[VALUE_LIMIT + 1]) {
  const char *found = strstr(line, start);
  found = found ? found + strlen(start) : "";
  text_format(value, VALUE_LIMIT + 1, "%.*s", (int)strcspn(found, " "), found);
}

static void serve_put(const struct pmi_client *client, const char *line) {
  size_t start = new_entries.length;
  char word[VALUE_LIMIT + 1];
  read_word(line, " key=", word);
  buffer_append(&new_entries, word, strlen(word) + 1);
  read_word(line, " value=", word);
  buffer_append(&new_entries, word, strlen(word) + 1);
  store(new_entries.data + start);
  reply(client, "cmd=put_result rc=0 msg=success");
}

static void serve_get(const struct pmi_client *client, const char *line) {
  char key[VALUE_LIMIT + 1];
  read_word(line, " key=", key);
  char **found = tfind(key, &entries, compare_keys);
  const char *value = found ? *found + strlen(key) + 1 : NULL;
  if (strcmp(key, "PMI_process_mapping") == 0 && *mpi_world.process_mapping) {
    value = mpi_world.process_mapping;
  } else if (strcmp(key, "PMI_hwloc_xmlfile") == 0 && job.announced == job.size &&
             !client->rank->starter) {
    value = topology_file_path(); // A starter's rank may see other CPUs, and not our descriptors.
  }
  if (value) {
    reply(client, "cmd=get_result rc=0 msg=success value=%s", value);
  } else {
    reply(client, "cmd=get_result rc=-1 msg=key_not_found value=unknown");
  }
}

static void leave_barrier(struct field all, void *context) {
  struct buffer copy = {0}; // Another node may have sent a last entry that is cut short.
  buffer_append(&copy, all.data, all.length);
  buffer_append(&copy, "\0", 2);
  for (size_t done = 0; peers.count > 0 && done < all.length;) {
    done += store(copy.data + done);
  }
  buffer_free(&copy);
  for (int i = 0; i < job.announced; i++) {
    if (job.ranks[i].pmi) {
      job.ranks[i].pmi->is_in_barrier = false;
      reply(job.ranks[i].pmi, "cmd=barrier_out");
    }
  }
}

static void enter_barrier(struct pmi_client *client) {
  in_barrier += !client->is_in_barrier;
  client->is_in_barrier = true;
  if (in_barrier == job.size) {
    in_barrier = 0;
    mpi_world_fence(field_of_buffer(&new_entries), leave_barrier, NULL);
    buffer_free(&new_entries);
  }
}

// MPICH does not wait for an answer. It would return from MPI_Abort, unless it is killed.
static void serve_abort(const struct pmi_client *client, const char *line) {
  char status[VALUE_LIMIT + 1];
  read_word(line, " exitcode=", status);
  mpi_world_report(client->rank, "abort", (int)strtol(status, NULL, 10), NULL);
  client->rank->stopped_by_us = true;
  rank_signals_send_to_group(client->rank, SIGKILL);
}

static void serve_init(const struct pmi_client *client, const char *line) {
  char version[VALUE_LIMIT + 1];
  read_word(line, " pmi_version=", version);
  bool is_ours = strcmp(version, "1") == 0;
  was_used = true;
  if (is_ours && !client->rank->is_in_mpi) {
    mpi_world_report(client->rank, "init", 0, NULL);
  }
  reply(client, "cmd=response_to_init pmi_version=1 pmi_subversion=1 rc=%d", is_ours ? 0 : -1);
}

static void serve(struct pmi_client *client, const char *line) {
  char command[VALUE_LIMIT + 1];
  read_word(line, "cmd=", command);
  if (strcmp(command, "put") == 0) {
    serve_put(client, line);
  } else if (strcmp(command, "get") == 0) {
    serve_get(client, line);
  } else if (strcmp(command, "barrier_in") == 0) {
    enter_barrier(client);
  } else if (strcmp(command, "init") == 0) {
    serve_init(client, line);
  } else if (strcmp(command, "get_maxes") == 0) {
    reply(client, "cmd=maxes kvsname_max=256 keylen_max=64 vallen_max=%d", VALUE_LIMIT);
  } else if (strcmp(command, "get_appnum") == 0) {
    reply(client, "cmd=appnum appnum=%d", mpi_world_app_of(client->rank->rank));
  } else if (strcmp(command, "get_my_kvsname") == 0) {
    reply(client, "cmd=my_kvsname kvsname=%s", mpi_world.name);
  } else if (strcmp(command, "get_universe_size") == 0) {
    reply(client, "cmd=universe_size size=%d", control.shared->world_size);
  } else if (strcmp(command, "finalize") == 0) {
    mpi_world_report(client->rank, "finalize", 0, NULL);
    reply(client, "cmd=finalize_ack");
  } else if (strcmp(command, "abort") == 0) {
    serve_abort(client, line);
  } else if (strcmp(command, "spawn") == 0) { // Its further lines have no command.
    mpi_world_report(client->rank, "spawn", 0, NULL);
  } else if (*command) { // such as publish_name, whose reply is a publish_result
    reply(client, "cmd=%.*s_result rc=-1 msg=not_supported", (int)strcspn(command, "_"), command);
  }
}

static void close_client(struct pmi_client *client) {
  uv_close((uv_handle_t *)&client->poll, NULL);
  close(client->descriptor);
  client->descriptor = -1;
  buffer_free(&client->unread);
}

// Returns whether there may be more to read right now.
static bool read_some(struct pmi_client *client) {
  struct buffer *unread = &client->unread;
  ssize_t bytes = read(client->descriptor, buffer_reserve(unread, 4 * KIB), 4 * KIB);
  if (bytes == 0 || (bytes < 0 && errno != EAGAIN && errno != EINTR) ||
      unread->length > LINE_LIMIT) {
    close_client(client);
    return false;
  }
  unread->length += bytes > 0 ? (size_t)bytes : 0;
  for (char *end; unread->length > 0 && (end = memchr(unread->data, '\n', unread->length));) {
    *end = '\0';
    serve(client, unread->data);
    buffer_drop_front(unread, (size_t)(end + 1 - unread->data));
  }
  return bytes > 0;
}

static void on_readable(uv_poll_t *poll, int status, int events) { read_some(poll->data); }

int pmi_server_open(struct rank *rank) {
  int ends[2];
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) < 0) {
    return -1;
  }
  struct pmi_client *client = rank->pmi = memory_zeroed(1, sizeof *client);
  *client = (struct pmi_client){.descriptor = ends[0], .rank = rank};
  uv_poll_init(uv_default_loop(), &client->poll, ends[0]); // also makes it non-blocking
  client->poll.data = client;
  uv_poll_start(&client->poll, UV_READABLE, on_readable);
  return ends[1];
}

// A child of the rank may write on without end, so only so much is read.
void pmi_server_finish(struct rank *rank) {
  for (int i = 0; i < 16 && rank->pmi && rank->pmi->descriptor >= 0 && read_some(rank->pmi); i++) {
  }
  if (rank->pmi && rank->pmi->descriptor >= 0) {
    close_client(rank->pmi);
  }
}

// MPICH 5 names its shared memory after the FNV-1a hash of the job's name.
void pmi_server_stop(void) {
  if (!was_used) {
    return;
  }
  uint32_t hash = 2166136261U;
  for (const char *byte = mpi_world.name; *byte; byte++) {
    hash = (hash ^ (unsigned char)*byte) * 16777619U;
  }
  char pattern[64];
  text_format(pattern, sizeof pattern, "/dev/shm/mpich_*_%x_*", hash);
  glob_t found = {0};
  (void)glob(pattern, 0, NULL, &found);
  for (size_t i = 0; i < found.gl_pathc; i++) {
    unlink(found.gl_pathv[i]);
  }
  globfree(&found);
}
