// Gloo by itself, for scripts/compare: its own all_reduce from a C++ loop, with the method of
// collectives.lua. It is started by distrun, and finds its peers through files.
// Usage: gloo_all_reduce FOLDER INTERFACE BYTES...
#include <gloo/allreduce.h>
#include <gloo/math.h>
#include <gloo/rendezvous/context.h>
#include <gloo/rendezvous/file_store.h>
#include <gloo/transport/tcp/device.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>

namespace {

constexpr int BATCHES = 5;
constexpr double BATCH_SECONDS = 0.005;

using Context = std::shared_ptr<gloo::rendezvous::Context>;
using Reduction = void (*)(void *, const void *, const void *, size_t);

void all_reduce(const Context &context, float *input, float *output, size_t count,
                Reduction reduction) {
  gloo::AllreduceOptions options(context);
  options.setInput(input, count);
  options.setOutput(output, count);
  options.setReduceFunction(reduction);
  gloo::allreduce(options);
}

float slowest(const Context &context, float seconds) {
  float most = 0;
  all_reduce(context, &seconds, &most, 1, gloo::max<float>);
  return most;
}

double measure(const Context &context, size_t count) {
  std::vector<float> input(count, 1);
  std::vector<float> output(count);
  double best = 1e9;
  for (int calls = context->size, batches = 0; batches < BATCHES;) {
    (void)slowest(context, 0);
    auto start = std::chrono::steady_clock::now();
    for (int call = 0; call < calls; call++) {
      all_reduce(context, input.data(), output.data(), count, gloo::sum<float>);
    }
    std::chrono::duration<float> own = std::chrono::steady_clock::now() - start;
    double seconds = slowest(context, own.count());
    bool is_too_short = seconds < BATCH_SECONDS;
    best = is_too_short ? 1e9 : std::min(best, seconds / calls);
    batches = is_too_short ? 0 : batches + 1;
    calls *= is_too_short ? 2 : 1;
  }
  if (output.back() != static_cast<float>(context->size)) {
    throw std::runtime_error("wrong result");
  }
  return best;
}

int variable(const char *name) {
  const char *text = std::getenv(name);
  return text ? static_cast<int>(std::strtol(text, nullptr, 10)) : 0;
}

} // namespace

int main(int argc, char **argv) try {
  gloo::transport::tcp::attr place;
  place.iface = argv[2];
  auto device = gloo::transport::tcp::CreateDevice(place);
  gloo::rendezvous::FileStore store(argv[1]);
  auto context =
      std::make_shared<gloo::rendezvous::Context>(variable("RANK"), variable("WORLD_SIZE"));
  context->connectFullMesh(store, device);
  for (int i = 3; i < argc; i++) {
    double seconds = measure(context, std::strtoul(argv[i], nullptr, 10) / sizeof(float));
    if (context->rank == 0) {
      std::printf("%g\n", seconds);
    }
  }
  return 0;
} catch (const std::exception &exception) {
  (void)std::fprintf(stderr, "%s\n", exception.what());
  return 1;
}
