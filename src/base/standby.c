// The running rank writes the names of its modules to a memfd, which the standby reads. Only our
// own sitecustomize writes there, so a standby is started only for a command that runs that file.
// Any other command would run the program at once.
#include "base/standby.h"

#include <fcntl.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/local_socket.h"

// The standby starts once the rank has imported nothing for this long, so as not to slow it.
#define QUIET_MS 500

// These variables differ between attempts, and no import of PyTorch depends on them.
static const char *const late_prefixes[] = {"MASTER_ADDR=",     "MASTER_PORT=", "TORCHELASTIC_",
                                            "DISTRUN_",         "PMI_FD=",      "PMIX_",
                                            "PYTHONPATH=/proc/"};

static struct {
  pid_t pid;
  int socket;
  uint64_t digest; // of what it cannot change any more
} standby;

static int imports = -1;
static off_t imports_seen;
static bool is_wanted;

static bool is_late(const char *change) {
  for (size_t i = 0; i < LENGTH(late_prefixes); i++) {
    if (strncmp(change, late_prefixes[i], strlen(late_prefixes[i])) == 0) {
      return true;
    }
  }
  return false;
}

static uint64_t digest_bytes(uint64_t digest, const void *bytes, size_t count) {
  for (size_t i = 0; i < count; i++) {
    digest = digest_add(digest, ((const unsigned char *)bytes)[i]);
  }
  return digest;
}

// The order of the variables does not count.
static uint64_t digest_options(const struct process_options *options) {
  uint64_t digest = options->cpus ? digest_bytes(0, options->cpus, options->cpus_bytes) : 0;
  for (char *const *argument = options->arguments; *argument; argument++) {
    digest = digest_bytes(digest, *argument, strlen(*argument) + 1);
  }
  for (char *const *change = options->changes[0]; *change; change++) {
    digest += is_late(*change) ? 0 : digest_bytes(0, *change, strlen(*change));
  }
  return digest;
}

static void forget(void) {
  close(standby.socket);
  standby.pid = 0;
}

static void discard(void) {
  if (standby.pid) {
    kill(standby.pid, SIGKILL);
    waitpid(standby.pid, NULL, 0);
    forget();
  }
}

// A process that has a socket is a standby, and one that has -1 is a rank.
static void format_variable(char *text, size_t capacity, int socket) {
  text_format(text, capacity, STANDBY_VARIABLE "=%d,%d,%d", getpid(), imports, socket);
}

// Sends each descriptor with one byte, and then the late variables, each with a NUL.
static bool hand_over(const struct process_options *options) {
  int null = open("/dev/null", O_RDONLY | O_CLOEXEC);
  int descriptors[] = {options->standard[0] == PROCESS_NO_INPUT ? null : options->standard[0],
                       options->standard[1], options->standard[2], options->kept[0]};
  bool is_sent = null >= 0 && kill(standby.pid, SIGCONT) == 0;
  for (int i = 0; is_sent && i < (options->kept[0] ? 4 : 3); i++) {
    is_sent = local_socket_send(standby.socket, "", 1, descriptors[i]);
  }
  for (char *const *change = options->changes[0]; is_sent && *change; change++) {
    is_sent =
        !is_late(*change) || local_socket_send(standby.socket, *change, strlen(*change) + 1, -1);
  }
  if (null >= 0) {
    close(null);
  }
  return is_sent;
}

static bool wants_standby(const struct process_options *options) {
  for (char *const *change = options->changes[0]; *change; change++) {
    if (strcmp(*change, STANDBY_VARIABLE "=wanted") == 0) {
      return true;
    }
  }
  return false;
}

pid_t standby_start_rank(const struct process_options *options) {
  is_wanted = wants_standby(options);
  imports_seen = 0;
  pid_t pid = standby.pid;
  if (pid && standby.digest == digest_options(options) && hand_over(options)) {
    forget();
    return pid;
  }
  discard();
  if (imports >= 0) {
    close(imports);
  }
  imports = is_wanted ? memfd_create("distrun-imports", MFD_CLOEXEC) : -1;
  is_wanted = imports >= 0;
  char variable[80] = STANDBY_VARIABLE;
  if (is_wanted) {
    format_variable(variable, sizeof variable, -1);
  }
  struct process_options own = *options;
  own.changes[1] = (char *[]){variable, NULL};
  return process_start(&own);
}

// Without a standby the next attempt only starts more slowly, so a failure is not reported.
static void start(const struct process_options *options) {
  int pair[2];
  int null = open("/dev/null", O_RDWR | O_CLOEXEC);
  if (null >= 0 && socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, pair) == 0) {
    char variable[80];
    format_variable(variable, sizeof variable, pair[1]);
    struct process_options own = *options;
    own.changes[1] = (char *[]){variable, NULL};
    own.standard[0] = own.standard[1] = own.standard[2] = null;
    own.kept = (int[]){pair[1], 0};
    standby.pid = process_start(&own);
    standby.socket = pair[0];
    standby.digest = digest_options(options);
    close(pair[1]);
    if (standby.pid < 0) {
      forget();
    }
  }
  if (null >= 0) {
    close(null);
  }
}

int standby_poll(const struct process_options *options) {
  struct stat file;
  if (!is_wanted || fstat(imports, &file) < 0) {
    return -1;
  }
  if (file.st_size == 0 || file.st_size != imports_seen) {
    imports_seen = file.st_size;
    return QUIET_MS;
  }
  is_wanted = false;
  start(options);
  return -1;
}

// A standby sends a byte once it has loaded our file. Before that it needs the attempt's archive,
// without which it would run the program.
pid_t standby_keep(void) {
  char byte;
  if (standby.pid && recv(standby.socket, &byte, 1, MSG_DONTWAIT | MSG_PEEK) != 1) {
    discard();
  }
  return standby.pid;
}

void standby_note_exit(pid_t pid) {
  if (standby.pid && pid == standby.pid) {
    forget();
  }
}
