// Our module is a zip archive in a memfd of the supervisor, and is put first on PYTHONPATH by its
// name under /proc. So no file is written, and it is also found behind a wrapper that closes its
// descriptors. A rank's error file is such a memfd too.
#include "supervisor/python_setup.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "control/call_log.h"
#include "supervisor/job.h"
#include "supervisor/log_reader.h"
#include "supervisor/python_process.h"
#include "supervisor/rank_starter.h"

#define ERROR_FILE_LIMIT (64 * KIB)

// The build generates these.
extern const unsigned char python_archive[];
extern const size_t python_archive_bytes;

static int archive = -1;
static const char *socket_name;
static bool has_call_logs;

void python_setup_start(bool observes_stacks, bool observes_calls) {
  socket_name = observes_stacks ? python_listen() : NULL;
  if (!socket_name) {
    return;
  }
  archive = memfd_create("distrun-python", MFD_CLOEXEC);
  if (archive >= 0 && !descriptor_write_all(archive, python_archive, python_archive_bytes)) {
    close(archive);
    archive = -1;
  }
  has_call_logs = observes_calls && log_reader_start();
}

static char *join(const char *first, const char *second) {
  struct buffer text = {0};
  buffer_append(&text, first, strlen(first));
  buffer_append(&text, second, strlen(second) + 1);
  return text.data;
}

void python_setup_rank(struct rank *rank, const char *python_path, char **variables) {
  char text[256];
  char path[64];
  rank->error_file = rank->error_path ? -1 : memfd_create("distrun-error-file", MFD_CLOEXEC);
  if (rank->error_path) {
    *variables++ = join("TORCHELASTIC_ERROR_FILE=", rank->error_path);
  } else if (rank->error_file >= 0) {
    rank_starter_share(rank, rank->error_file, path, sizeof path);
    *variables++ = join("TORCHELASTIC_ERROR_FILE=", path);
  }
  if (archive < 0) {
    *variables = memory_copy_text("DISTRUN_OBSERVER"); // That of an outer job is removed.
    return;
  }
  // An empty entry would put the working folder on Python's path.
  bool has_path = python_path && *python_path;
  rank_starter_share(rank, archive, path, sizeof path);
  text_format(text, sizeof text, "PYTHONPATH=%s%s", path, has_path ? ":" : "");
  *variables++ = join(text, has_path ? python_path : "");
  // python/distrun_observer/__init__.py reads these.
  rank_starter_share(rank, job.control_descriptor, path, sizeof path);
  text_format(text, sizeof text, "%s,%d,%d,%d,%s,%llu", socket_name, rank->slot, rank->rank,
              control.shared->world_size, path,
              has_call_logs ? (unsigned long long)call_log_offset(rank->slot) : 0);
  *variables = join("DISTRUN_OBSERVER=", text);
}

void python_take_error_file(struct rank *rank, struct buffer *text) {
  if (rank->error_path) {
    rank->error_file = open(rank->error_path, O_RDONLY | O_CLOEXEC);
  }
  if (rank->error_file > 0) {
    ssize_t bytes =
        pread(rank->error_file, buffer_reserve(text, ERROR_FILE_LIMIT), ERROR_FILE_LIMIT, 0);
    text->length += bytes > 0 ? (size_t)bytes : 0;
    close(rank->error_file);
    rank->error_file = -1;
  }
}
