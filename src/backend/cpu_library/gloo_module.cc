// The adapter for Gloo's TCP transport, as a module that is loaded at first use.
//
// It uses only Gloo's sends and receives, and none of its collectives. When a pair fails, Gloo does
// not wake a thread that waits for a message which is partly read or written. Only the owner of the
// message's buffer can end such a wait, and Gloo's collectives keep their buffers to themselves.
#include <gloo/config.h>
#include <gloo/transport/context.h>
#include <gloo/transport/tcp/device.h>

#include <ifaddrs.h>
#include <netdb.h>
#include <sched.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <stdexcept>
#include <unordered_map>

extern "C" {
#include "backend/cpu_library/adapter.h"
}

namespace {

// An address is preceded by its length.
constexpr size_t ADDRESS_BYTES = 1 + gloo::transport::Address::kMaxByteSize;
// Gloo needs no timeout of its own, since ours cover every call.
constexpr std::chrono::hours NO_TIMEOUT{24 * 365};

bool interface_has_address(const std::string &interface, const std::string &address) {
  ifaddrs *list = nullptr;
  if (getifaddrs(&list) != 0) {
    return false;
  }
  bool found = false;
  for (const ifaddrs *entry = list; entry && !found; entry = entry->ifa_next) {
    char text[NI_MAXHOST];
    found = entry->ifa_addr && interface == entry->ifa_name &&
            getnameinfo(entry->ifa_addr, sizeof(sockaddr_in6), text, sizeof text, nullptr, 0,
                        NI_NUMERICHOST) == 0 &&
            address == text;
  }
  freeifaddrs(list);
  return found;
}

// GLOO_SOCKET_IFNAME may list several interfaces, of which we use the first.
std::string named_interface() {
  const char *names = std::getenv("GLOO_SOCKET_IFNAME");
  return names ? std::string(names, std::strcspn(names, ",")) : std::string();
}

// A world of one node has no address, and stays on loopback. Gloo takes the first address of an
// interface, so it is given the node's own address if the interface has that.
std::shared_ptr<gloo::transport::Device> make_device(const std::string &address,
                                                     const std::string &interface) {
  if (address.empty()) {
    try {
      return gloo::transport::tcp::CreateDevice("127.0.0.1");
    } catch (const std::exception &) {
      return gloo::transport::tcp::CreateDevice("::1");
    }
  }
  if (interface.empty() || interface_has_address(interface, address)) {
    return gloo::transport::tcp::CreateDevice(address.c_str());
  }
  gloo::transport::tcp::attr attributes;
  attributes.iface = interface;
  try {
    return gloo::transport::tcp::CreateDevice(attributes);
  } catch (const std::exception &) {
    throw std::runtime_error("GLOO_SOCKET_IFNAME names " + interface +
                             ", but this host has no such interface with an address");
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

// Each Gloo device has a thread, so there is only one for each address and interface. Devices are
// never destroyed, since contexts may outlive static objects.
std::shared_ptr<gloo::transport::Device> device_at(const std::string &address,
                                                   const std::string &interface) {
  using Place = std::pair<std::string, std::string>;
  static std::mutex lock;
  static auto *devices = new std::map<Place, std::shared_ptr<gloo::transport::Device>>;
  std::lock_guard<std::mutex> guard(lock);
  auto &device = (*devices)[{address, interface}];
  if (!device) {
    WithoutPreemption policy;
    device = make_device(address, interface);
  }
  return device;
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

// One thread at a time calls listen, connect, post and wait. Another may call abort and disconnect.
class Communicator {
public:
  explicit Communicator(const cpu_library_members &members)
      : size(members.size), member(members.member), slot(members.key), address(members.address),
        interface(named_interface()) {}

  std::vector<char> listen(int peer) {
    auto device = device_at(address, interface);
    std::lock_guard<std::mutex> guard(lock);
    throw_if_aborted();
    if (!context) {
      context = device->createContext(member, size);
      context->setTimeout(NO_TIMEOUT);
    }
    return context->createPair(peer)->address().bytes();
  }

  void connect(int peer, const std::vector<char> &peer_address) {
    context->getPair(peer)->connect(peer_address);
  }

  void *post(cpu_library_direction direction, int peer, uint64_t tag, void *data, size_t bytes) {
    auto owned = context->createUnboundBuffer(data, bytes);
    gloo::transport::UnboundBuffer *buffer = owned.get();
    {
      std::lock_guard<std::mutex> guard(lock);
      throw_if_aborted();
      messages[buffer] = {std::move(owned), direction};
    }
    if (direction == CPU_LIBRARY_SEND) {
      buffer->send(peer, slot ^ tag);
    } else {
      buffer->recv(peer, slot ^ tag);
    }
    return buffer;
  }

  void wait(void *handle) {
    const Message &message = messages.at(handle);
    bool is_complete = message.direction == CPU_LIBRARY_SEND ? message.buffer->waitSend()
                                                             : message.buffer->waitRecv();
    if (!is_complete) {
      throw std::runtime_error(ABORTED);
    }
    std::lock_guard<std::mutex> guard(lock);
    messages.erase(handle);
  }

  // A buffer's destructor waits until Gloo's I/O thread has let go of the buffer. That thread then
  // spins on a pair whose message has lost its buffer, so the pairs must be closed soon afterwards.
  void drop_messages() {
    std::lock_guard<std::mutex> guard(lock);
    messages.clear();
  }

  // A buffer remembers an abort that comes before its wait.
  void abort() {
    std::lock_guard<std::mutex> guard(lock);
    is_aborted = true;
    for (auto &entry : messages) {
      entry.second.buffer->abortWaitSend();
      entry.second.buffer->abortWaitRecv();
    }
  }

  // A wait that times out closes every pair in good order. Pair::close would reset the connections,
  // and Gloo ends a process whose connection is reset just as it is being set up.
  void disconnect() {
    abort();
    struct error expected;
    if (context) {
      attempt(&expected, [&] {
        context->createUnboundBuffer(nullptr, 0)->waitRecv(std::chrono::milliseconds(1));
      });
    }
  }

private:
  static constexpr const char *ABORTED = "the transfer was cancelled";

  struct Message {
    std::unique_ptr<gloo::transport::UnboundBuffer> buffer;
    cpu_library_direction direction;
  };

  void throw_if_aborted() const {
    if (is_aborted) {
      throw std::runtime_error(ABORTED);
    }
  }

  const int size, member;
  const uint64_t slot;
  const std::string address, interface;
  std::mutex lock; // held to change the members below, and the context's list of pairs
  bool is_aborted = false;
  std::shared_ptr<gloo::transport::Context> context;
  std::unordered_map<void *, Message> messages;
};

Communicator &as_communicator(void *handle) { return *static_cast<Communicator *>(handle); }

void *create_communicator(const cpu_library_members *members) { return new Communicator(*members); }

void close_communicator(void *handle) { delete &as_communicator(handle); }

bool listen_for_peer(void *handle, int peer, char *address, struct error *error) {
  return attempt(error, [&] {
    std::vector<char> bytes = as_communicator(handle).listen(peer);
    address[0] = static_cast<char>(bytes.size());
    std::memcpy(address + 1, bytes.data(), bytes.size());
  });
}

bool connect_to_peer(void *handle, int peer, const char *address, struct error *error) {
  size_t length = size_min(static_cast<unsigned char>(address[0]), ADDRESS_BYTES - 1);
  return attempt(error, [&] {
    as_communicator(handle).connect(peer, {address + 1, address + 1 + length});
  });
}

template <typename Body>
bool attempt_or_drop_messages(void *handle, struct error *error, Body body) {
  bool succeeded = attempt(error, body);
  if (!succeeded) {
    as_communicator(handle).drop_messages();
  }
  return succeeded;
}

bool post_message(void *handle, cpu_library_direction direction, int peer, uint64_t tag, void *data,
                  size_t bytes, void **message, struct error *error) {
  return attempt_or_drop_messages(handle, error, [&] {
    *message = as_communicator(handle).post(direction, peer, tag, data, bytes);
  });
}

bool wait_for_message(void *handle, void *message, struct error *error) {
  return attempt_or_drop_messages(handle, error, [&] { as_communicator(handle).wait(message); });
}

void abort_messages(void *handle) { as_communicator(handle).abort(); }

void disconnect_pairs(void *handle) { as_communicator(handle).disconnect(); }

const cpu_library_pairs pairs = {listen_for_peer,  connect_to_peer, post_message,
                                 wait_for_message, abort_messages,  disconnect_pairs};

} // namespace

#define QUOTE(text) #text
#define VERSION_TEXT(major, minor, patch) QUOTE(major) "." QUOTE(minor) "." QUOTE(patch)

extern "C" {
extern const cpu_library_adapter distrun_gloo_adapter;
extern const char *const distrun_gloo_version;
const cpu_library_adapter distrun_gloo_adapter = {ADDRESS_BYTES, create_communicator,
                                                  close_communicator, &pairs};
const char *const distrun_gloo_version =
    VERSION_TEXT(GLOO_VERSION_MAJOR, GLOO_VERSION_MINOR, GLOO_VERSION_PATCH);
}
