// The PMI-1 server, on any bytes from the one rank of a job. Each reply must be one line with a
// command. The rest of the supervisor is replaced by the definitions below.
#include "supervisor/pmi_server.c" // NOLINT(bugprone-suspicious-include): it needs the statics

static struct rank only_rank;
static struct control_block shared = {.world_size = 1};
struct control_view control = {.shared = &shared};
struct job job = {.ranks = &only_rank, .size = 1, .announced = 1};
struct peers peers = {.count = 1};
struct mpi_world mpi_world = {"name", "(vector,(0,1,1))"};
// The input also stands for what other nodes bring to a fence.
static struct field input;

int mpi_world_app_of(int world_rank) { return 0; }
void mpi_world_report(struct rank *rank, const char *request, int status, const char *text) {}
void mpi_world_fence(struct field own, mpi_fence_done *done, void *context) {
  done(own, context);
  done(input, context);
}
void rank_signals_send_to_group(const struct rank *rank, int number) {}
const char *topology_file_path(void) { return NULL; }

bool local_socket_send(int descriptor, const void *data, size_t bytes, int passed) {
  if (bytes < 5 || memcmp(data, "cmd=", 4) != 0 || ((const char *)data)[bytes - 1] != '\n') {
    abort();
  }
  return true;
}

// The first byte says how much arrives at a time.
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  input = (struct field){(const char *)data, size};
  int end = pmi_server_open(&only_rank);
  for (size_t at = 1, step; at < size; at += step) {
    step = size_min((size_t)data[0] * 8 + 1, size - at);
    if (write(end, data + at, step) != (ssize_t)step || !read_some(only_rank.pmi)) {
      abort();
    }
  }
  close(end);
  pmi_server_finish(&only_rank);
  uv_run(uv_default_loop(), UV_RUN_NOWAIT);
  free(only_rank.pmi);
  buffer_free(&new_entries);
  tdestroy(entries, free);
  entries = NULL;
  return 0;
}
