// The adapter for Gloo's TCP transport, as a module that is loaded at first use.
#include <gloo/allgather.h>
#include <gloo/allreduce.h>
#include <gloo/broadcast.h>
#include <gloo/config.h>
#include <gloo/context.h>
#include <gloo/reduce.h>
#include <gloo/transport/context.h>
#include <gloo/transport/tcp/device.h>

#include <sched.h>

#include <cstdio>
#include <cstring>
#include <map>
#include <mutex>

extern "C" {
#include "backend/cpu_library/adapter.h"
}

namespace {

// An address is preceded by its length.
constexpr size_t ADDRESS_BYTES = 1 + gloo::transport::Address::kMaxByteSize;
// Gloo's collectives put a small number of their own in the top byte of a slot.
constexpr uint64_t EXCHANGE_SLOT = UINT64_C(0x7f) << 56;
// Gloo needs no timeout of its own, since ours cover every call.
constexpr std::chrono::hours NO_TIMEOUT{24 * 365};

std::shared_ptr<gloo::transport::Device> make_device(const char *address) {
  try {
    return gloo::transport::tcp::CreateDevice(*address ? address : "127.0.0.1");
  } catch (const std::exception &) {
    if (*address) {
      throw;
    }
    return gloo::transport::tcp::CreateDevice("::1");
  }
}

// Gloo's I/O thread spins while another thread holds a pair's lock, so on waking it must not push
// that thread off its core. SCHED_BATCH prevents that, and the I/O thread inherits the policy from
// the thread that makes the device.
class WithoutPreemption {
public:
  WithoutPreemption() : applies(sched_getscheduler(0) == SCHED_OTHER) { set(SCHED_BATCH); }
  ~WithoutPreemption() { set(SCHED_OTHER); }

private:
  void set(int policy) const {
    sched_param none{};
    if (applies) {
      (void)sched_setscheduler(0, policy, &none);
    }
  }
  bool applies;
};

// Each Gloo device has a thread, so there is only one for each address. Devices are never
// destroyed, since contexts may outlive static objects.
std::shared_ptr<gloo::transport::Device> device_at(const char *address) {
  static std::mutex lock;
  static auto *devices = new std::map<std::string, std::shared_ptr<gloo::transport::Device>>;
  std::lock_guard<std::mutex> guard(lock);
  auto &device = (*devices)[address];
  if (!device) {
    WithoutPreemption policy;
    device = make_device(address);
  }
  return device;
}

// Gloo's own rendezvous wants a store that can block. Ours passes the addresses through the gate.
class Mesh : public gloo::Context {
public:
  Mesh(const cpu_library_members &members, char *addresses)
      : Context(members.member, members.size) {
    setTimeout(NO_TIMEOUT);
    device_ = device_at(members.address);
    transportContext_ = device_->createContext(rank, size);
    transportContext_->setTimeout(NO_TIMEOUT);
    for (int peer = 0; peer < size; peer++, addresses += ADDRESS_BYTES) {
      if (peer != rank) {
        std::vector<char> bytes = transportContext_->createPair(peer)->address().bytes();
        addresses[0] = static_cast<char>(bytes.size());
        std::memcpy(addresses + 1, bytes.data(), bytes.size());
      }
    }
  }

  void connect(const char *addresses) {
    for (int peer = 0; peer < size; peer++, addresses += ADDRESS_BYTES) {
      size_t length = size_min(static_cast<unsigned char>(addresses[0]), ADDRESS_BYTES - 1);
      if (peer != rank) {
        getPair(peer)->connect({addresses + 1, addresses + 1 + length});
      }
    }
  }
};

std::shared_ptr<Mesh> &mesh_of(void *communicator) {
  return *static_cast<std::shared_ptr<Mesh> *>(communicator);
}

template <typename Body> bool attempt(struct error *error, Body body) {
  try {
    body();
    return true;
  } catch (const std::exception &exception) {
    const char *text = exception.what();
    const char *after_source = *text == '[' ? std::strstr(text, "] ") : nullptr;
    (void)std::snprintf(error->text, sizeof error->text, "Gloo: %s",
                        after_source ? after_source + 2 : text);
    return false;
  }
}

template <typename Element, typename Options>
void set_reduction(Options &options, const operation &job, cpu_library_combine *combine) {
  if (job.input != job.output) {
    options.setInput(static_cast<Element *>(const_cast<void *>(job.input)), job.count);
  }
  options.setOutput(static_cast<Element *>(job.output), job.count);
  options.setReduceFunction([&job, combine](void *out, const void *a, const void *b, size_t count) {
    combine(job.dtype, job.op, out, a, b, count);
  });
}

// Gloo needs only the width of an element, since the arithmetic is ours.
template <typename Options>
void describe_reduction(Options &options, const operation &job, cpu_library_combine *combine) {
  switch (dtype_size(job.dtype)) {
  case 1:
    return set_reduction<uint8_t>(options, job, combine);
  case 2:
    return set_reduction<uint16_t>(options, job, combine);
  case 4:
    return set_reduction<uint32_t>(options, job, combine);
  default:
    return set_reduction<uint64_t>(options, job, combine);
  }
}

void run_collective(const std::shared_ptr<Mesh> &mesh, const operation &job,
                    cpu_library_combine *combine) {
  char *output = static_cast<char *>(job.output);
  if (job.pattern == PATTERN_ALL_REDUCE) {
    gloo::AllreduceOptions options(mesh);
    describe_reduction(options, job, combine);
    gloo::allreduce(options);
  } else if (job.pattern == PATTERN_REDUCE) {
    gloo::ReduceOptions options(mesh);
    describe_reduction(options, job, combine);
    options.setRoot(job.root);
    gloo::reduce(options);
  } else if (job.pattern == PATTERN_BROADCAST) {
    gloo::BroadcastOptions options(mesh);
    options.setOutput(output, job.count);
    options.setRoot(job.root);
    gloo::broadcast(options);
  } else {
    std::memmove(output + static_cast<size_t>(mesh->rank) * job.count, job.input, job.count);
    gloo::AllgatherOptions options(mesh);
    options.setOutput(output, static_cast<size_t>(mesh->size) * job.count);
    gloo::allgather(options);
  }
}

void exchange_pieces(Mesh &mesh, const char *input, char *output, const piece *pieces) {
  std::vector<std::unique_ptr<gloo::transport::UnboundBuffer>> sends;
  std::vector<std::unique_ptr<gloo::transport::UnboundBuffer>> receives;
  // Each member starts with a different peer, so that they do not all send to the same one first.
  for (int step = 1; step < mesh.size; step++) {
    int peer = (mesh.rank + step) % mesh.size;
    const piece &each = pieces[peer];
    if (each.receive_bytes > 0) {
      receives.push_back(
          mesh.createUnboundBuffer(output + each.receive_offset, each.receive_bytes));
      receives.back()->recv(peer, EXCHANGE_SLOT);
    }
    if (each.send_bytes > 0) {
      sends.push_back(
          mesh.createUnboundBuffer(const_cast<char *>(input) + each.send_offset, each.send_bytes));
      sends.back()->send(peer, EXCHANGE_SLOT);
    }
  }
  for (auto &receive : receives) {
    receive->waitRecv();
  }
  for (auto &send : sends) {
    send->waitSend();
  }
}

bool open_mesh(void **communicator, const cpu_library_members *members, char *addresses,
               struct error *error) {
  return attempt(error, [&] {
    *communicator = new std::shared_ptr<Mesh>(std::make_shared<Mesh>(*members, addresses));
  });
}

bool connect_mesh(void *communicator, const char *addresses, struct error *error) {
  return attempt(error, [&] { mesh_of(communicator)->connect(addresses); });
}

bool run(void *communicator, const operation *job, cpu_library_combine *combine,
         struct error *error) {
  return attempt(error, [&] { run_collective(mesh_of(communicator), *job, combine); });
}

bool exchange(void *communicator, const char *input, char *output, const piece *pieces,
              struct error *error) {
  return attempt(error, [&] { exchange_pieces(*mesh_of(communicator), input, output, pieces); });
}

// Gloo has no abort. But a wait that times out closes every pair, which fails every call that waits
// on one.
void abort_calls(void *communicator) {
  struct error expected;
  attempt(&expected, [&] {
    mesh_of(communicator)->createUnboundBuffer(nullptr, 0)->waitRecv(std::chrono::milliseconds(1));
  });
}

void close_mesh(void *communicator) { delete &mesh_of(communicator); }

} // namespace

#define QUOTE(text) #text
#define VERSION_TEXT(major, minor, patch) QUOTE(major) "." QUOTE(minor) "." QUOTE(patch)

extern "C" {
extern const cpu_library_adapter distrun_gloo_adapter;
extern const char *const distrun_gloo_version;
const cpu_library_adapter distrun_gloo_adapter = {
    ADDRESS_BYTES, open_mesh, connect_mesh, run, exchange, abort_calls, close_mesh, nullptr, false};
const char *const distrun_gloo_version =
    VERSION_TEXT(GLOO_VERSION_MAJOR, GLOO_VERSION_MINOR, GLOO_VERSION_PATCH);
}
