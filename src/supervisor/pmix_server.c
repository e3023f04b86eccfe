// libpmix calls us on a thread of its own. Those calls are queued, and served on the supervisor's
// loop.
#include "supervisor/pmix_server.h"

#include <errno.h>
#include <ftw.h>
#include <signal.h>
#include <stdio.h>

#include "base/pmix_library.h"
#include "supervisor/job.h"
#include "supervisor/mpi_world.h"
#include "supervisor/topology_file.h"

struct upcall {
  const char *request; // of an mpi_request, or NULL for a fence
  pmix_rank_t rank;
  int status;
  struct buffer bytes; // of a fence
  pmix_op_cbfunc_t acknowledge;
  pmix_modex_cbfunc_t finish_fence;
  void *context;
  STAILQ_ENTRY(upcall) all;
};

static STAILQ_HEAD(, upcall) upcalls = STAILQ_HEAD_INITIALIZER(upcalls);
static pthread_mutex_t upcalls_lock = PTHREAD_MUTEX_INITIALIZER;
static uv_async_t wake_up;
static char folder[PATH_MAX];
static bool is_running;

static pmix_status_t enqueue(struct upcall fields) {
  struct upcall *upcall = memory_zeroed(1, sizeof *upcall);
  *upcall = fields;
  pthread_mutex_lock(&upcalls_lock);
  STAILQ_INSERT_TAIL(&upcalls, upcall, all);
  pthread_mutex_unlock(&upcalls_lock);
  uv_async_send(&wake_up);
  return PMIX_SUCCESS;
}

static pmix_status_t on_connected(const pmix_proc_t *process, void *object, pmix_op_cbfunc_t done,
                                  void *context) {
  return enqueue((struct upcall){"init", process->rank, .acknowledge = done, .context = context});
}

static pmix_status_t on_finalized(const pmix_proc_t *process, void *object, pmix_op_cbfunc_t done,
                                  void *context) {
  return enqueue(
      (struct upcall){"finalize", process->rank, .acknowledge = done, .context = context});
}

// Neither of these two is answered, so that the rank is still in its call when it is asked for its
// stack.
static pmix_status_t on_abort(const pmix_proc_t *process, void *object, int status,
                              const char text[], pmix_proc_t targets[], size_t count,
                              pmix_op_cbfunc_t done, void *context) {
  return enqueue((struct upcall){"abort", process->rank, status});
}

static pmix_status_t on_spawn(const pmix_proc_t *process, const pmix_info_t info[],
                              size_t info_count, const pmix_app_t apps[], size_t app_count,
                              pmix_spawn_cbfunc_t done, void *context) {
  return enqueue((struct upcall){"spawn", process->rank});
}

static pmix_status_t on_fence(const pmix_proc_t members[], size_t count, const pmix_info_t info[],
                              size_t info_count, char *data, size_t bytes, pmix_modex_cbfunc_t done,
                              void *context) {
  if (members[0].rank != PMIX_RANK_WILDCARD && count != (size_t)control.shared->world_size) {
    return PMIX_ERR_NOT_SUPPORTED;
  }
  struct upcall fence = {.finish_fence = done, .context = context};
  buffer_append(&fence.bytes, data, bytes);
  return enqueue(fence);
}

// libpmix takes note of the files that it is to remove after a rank only if there is such a
// function.
static pmix_status_t on_job_control(const pmix_proc_t *process, const pmix_proc_t targets[],
                                    size_t count, const pmix_info_t info[], size_t info_count,
                                    pmix_info_cbfunc_t done, void *context) {
  return PMIX_ERR_NOT_SUPPORTED;
}

static void on_fence_done(struct field all, void *context) {
  struct upcall *fence = context;
  struct buffer copy = {0};
  buffer_append(&copy, all.data, all.length);
  if (is_running) {
    fence->finish_fence(PMIX_SUCCESS, copy.data, copy.length, fence->context, free, copy.data);
  } else {
    buffer_free(&copy);
  }
  buffer_free(&fence->bytes);
  free(fence);
}

static void serve(struct upcall *upcall) {
  if (!upcall->request) {
    mpi_world_fence(field_of_buffer(&upcall->bytes), on_fence_done, upcall);
    return;
  }
  int slot = control_find_slot(upcall->rank);
  if (slot >= 0 && slot < job.announced) {
    mpi_world_report(&job.ranks[slot], upcall->request, upcall->status, NULL);
  }
  if (upcall->acknowledge) {
    upcall->acknowledge(PMIX_SUCCESS, upcall->context);
  }
  free(upcall);
}

static void serve_all(uv_async_t *handle) {
  while (is_running) {
    pthread_mutex_lock(&upcalls_lock);
    struct upcall *upcall = STAILQ_FIRST(&upcalls);
    if (upcall) {
      STAILQ_REMOVE_HEAD(&upcalls, all);
    }
    pthread_mutex_unlock(&upcalls_lock);
    if (!upcall) {
      return;
    }
    serve(upcall);
  }
}

const char *pmix_server_host(void) {
  static char name[HOST_NAME_MAX + 1];
  if (!*name) {
    (void)gethostname(name, HOST_NAME_MAX);
    name[strcspn(name, ".")] = '\0';
  }
  return name;
}

// Another launcher's variables would make libpmix that launcher's client.
static void prepare_variables(void) {
  for (char **entry = environ; *entry;) {
    char name[256];
    text_format(name, sizeof name, "%.*s", (int)strcspn(*entry, "="), *entry);
    bool is_removed = strncmp(name, "PMIX_", 5) == 0 && strcmp(name, "PMIX_INSTALL_PREFIX") != 0 &&
                      getenv(name) && unsetenv(name) == 0;
    entry = is_removed ? environ : entry + 1;
  }
  setenv("PMIX_MCA_gds", "hash", 1);
  topology_file_skip_plugins();
}

#define TEXT_INFO(key, text)                                                                       \
  {                                                                                                \
    key, 0, { PMIX_STRING, .data.string = (char *)(text) }                                         \
  }
#define NUMBER_INFO(key, number)                                                                   \
  {                                                                                                \
    key, 0, { PMIX_UINT32, .data.uint32 = (uint32_t)(number) }                                     \
  }

static pmix_status_t init_server(void) {
  static union {
    pmix_server_module_t functions;
    void *room[64]; // A later libpmix reads more members, and must find them empty.
  } module;
  module.functions = (pmix_server_module_t){.client_connected = on_connected,
                                            .client_finalized = on_finalized,
                                            .abort = on_abort,
                                            .fence_nb = on_fence,
                                            .spawn = on_spawn,
                                            .job_control = on_job_control};
  pmix_info_t info[] = {
      TEXT_INFO(PMIX_SERVER_TMPDIR, folder),
      TEXT_INFO(PMIX_SYSTEM_TMPDIR, folder),
      TEXT_INFO(PMIX_SERVER_NSPACE, PMIX_SERVER_NAME),
      {PMIX_SERVER_RANK, 0, {PMIX_PROC_RANK, .data.rank = 0}},
      TEXT_INFO(PMIX_HOSTNAME, pmix_server_host()),
      // The ranks then need not discover it themselves, unless each task sees other CPUs.
      {PMIX_SERVER_SHARE_TOPOLOGY, 0, {PMIX_BOOL, .data.flag = !job.ranks[0].starter}}};
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before); // for its threads
  pmix_status_t status = pmix.server_init(&module.functions, info, LENGTH(info));
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  return status;
}

static void append_text(struct buffer *buffer, const char *separator, const char *text) {
  buffer_append(buffer, separator, buffer->length > 0 ? strlen(separator) : 0);
  buffer_append(buffer, text, strlen(text));
}

// Makes texts like "a,b" and "0,1;2,3". Only its own name matters to a node, and several nodes may
// be on one host, so the others get numbers.
static void describe_nodes(struct buffer *names, struct buffer *ranks) {
  int count = control.shared->node_count;
  struct buffer *of_node = memory_zeroed((size_t)count, sizeof *of_node);
  char text[32];
  for (int rank = 0; rank < control.shared->world_size; rank++) {
    text_format(text, sizeof text, "%d", rank);
    append_text(&of_node[control.shared->ranks[control_find_slot(rank)].node], ",", text);
  }
  for (int node = 0; node < count; node++) {
    text_format(text, sizeof text, "distrun-node-%d", node);
    append_text(names, ",", node == control.shared->ranks[0].node ? pmix_server_host() : text);
    buffer_append(&of_node[node], "", 1);
    append_text(ranks, ";", of_node[node].data);
    buffer_free(&of_node[node]);
  }
  buffer_append(names, "", 1);
  buffer_append(ranks, "", 1);
  free(of_node);
}

// libpmix derives all else about a rank from the two maps, unless we describe the rank ourselves.
// We must do so if there are several apps.
struct rank_description {
  pmix_data_array_t array;
  pmix_info_t info[5];
};

static struct rank_description *describe_ranks(struct buffer *info) {
  size_t count = mpi_world_app_count() > 1 ? (size_t)control.shared->world_size : 0;
  struct rank_description *all = memory_zeroed(count + 1, sizeof *all);
  uint16_t *ranks_on_node = memory_zeroed((size_t)control.shared->node_count, sizeof(uint16_t));
  for (size_t rank = 0; rank < count; rank++) {
    int node = control.shared->ranks[control_find_slot((long long)rank)].node;
    uint16_t local_rank = ranks_on_node[node]++;
    all[rank] =
        (struct rank_description){{PMIX_INFO, LENGTH(all->info), all[rank].info},
                                  {{PMIX_RANK, 0, {PMIX_PROC_RANK, .data.rank = (pmix_rank_t)rank}},
                                   {PMIX_LOCAL_RANK, 0, {PMIX_UINT16, .data.uint16 = local_rank}},
                                   {PMIX_NODE_RANK, 0, {PMIX_UINT16, .data.uint16 = local_rank}},
                                   NUMBER_INFO(PMIX_NODEID, node),
                                   NUMBER_INFO(PMIX_APPNUM, mpi_world_app_of((int)rank))}};
    pmix_info_t entry = {PMIX_PROC_DATA, 0, {PMIX_DATA_ARRAY, .data.darray = &all[rank].array}};
    buffer_append(info, &entry, sizeof entry);
  }
  free(ranks_on_node);
  return all;
}

static bool has_succeeded(pmix_status_t status) {
  return status == PMIX_SUCCESS || status == PMIX_OPERATION_SUCCEEDED;
}

static pmix_status_t register_job(pmix_proc_t *process) {
  struct buffer names = {0};
  struct buffer ranks = {0};
  struct buffer info = {0};
  describe_nodes(&names, &ranks);
  int size = control.shared->world_size;
  pmix_info_t of_job[] = {TEXT_INFO(PMIX_NODE_MAP, names.data),
                          TEXT_INFO(PMIX_PROC_MAP, ranks.data),
                          NUMBER_INFO(PMIX_JOB_SIZE, size),
                          NUMBER_INFO(PMIX_UNIV_SIZE, size),
                          NUMBER_INFO(PMIX_MAX_PROCS, size),
                          NUMBER_INFO(PMIX_JOB_NUM_APPS, mpi_world_app_count()),
                          TEXT_INFO(PMIX_TMPDIR, folder),
                          TEXT_INFO(PMIX_NSDIR, folder),
                          {PMIX_TDIR_RMCLEAN, 0, {PMIX_BOOL, .data.flag = true}}};
  buffer_append(&info, of_job, sizeof of_job);
  struct rank_description *described = describe_ranks(&info);
  pmix_status_t status =
      pmix.server_register_nspace(process->nspace, job.size, (pmix_info_t *)info.data,
                                  info.length / sizeof *of_job, NULL, NULL);
  for (int i = 0; i < job.size && has_succeeded(status); i++) {
    process->rank = (pmix_rank_t)job.ranks[i].rank;
    status = pmix.server_register_client(process, geteuid(), getegid(), NULL, NULL, NULL);
  }
  free(described);
  buffer_free(&names);
  buffer_free(&ranks);
  buffer_free(&info);
  return status;
}

// The port is in the variables that libpmix would give a rank. Returns 0 if it is not.
static int find_port(const pmix_proc_t *process) {
  char **variables = NULL;
  int port = 0;
  pmix.server_setup_fork(process, &variables);
  for (char **entry = variables; entry && *entry; entry++) {
    if (strstr(*entry, ";tcp4://127.0.0.1:")) {
      port = (int)strtol(strrchr(*entry, ':') + 1, NULL, 10);
    }
    free(*entry);
  }
  free(variables);
  return port;
}

int pmix_server_start(struct error *error) {
  prepare_variables();
  struct error reason;
  if (!library_load(&pmix_library, &reason)) {
    error_set(error, "a program of Open MPI needs libpmix (the package libpmix2, or pmix): %s",
              reason.text);
    return 0;
  }
  const char *parent = getenv("TMPDIR");
  text_format(folder, sizeof folder, "%s/distrun-pmix-XXXXXX", parent && *parent ? parent : "/tmp");
  if (!mkdtemp(folder)) {
    error_set(error, "cannot make %s for Open MPI: %s", folder, strerror(errno));
    *folder = '\0';
    return 0;
  }
  uv_async_init(uv_default_loop(), &wake_up, serve_all);
  pmix_proc_t process = {0};
  text_format(process.nspace, sizeof process.nspace, "%s", mpi_world.name);
  pmix_status_t status = init_server();
  is_running = has_succeeded(status);
  if (is_running) {
    status = register_job(&process);
  }
  int port = has_succeeded(status) ? find_port(&process) : 0;
  if (port == 0) {
    error_set(error, "the server of %s did not start: %s", pmix_library.path,
              has_succeeded(status) ? "it does not listen on loopback" : pmix.Error_string(status));
  }
  return port;
}

static int remove_entry(const char *path, const struct stat *stat, int type, struct FTW *walk) {
  (void)remove(path);
  return 0;
}

void pmix_server_stop(void) {
  if (is_running) {
    is_running = false;
    pmix.server_finalize();
  }
  if (*folder) {
    (void)nftw(folder, remove_entry, 16, FTW_DEPTH | FTW_PHYS);
    *folder = '\0';
  }
}
