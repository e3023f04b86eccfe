// Compiles only if our declarations equal the toolkit's, and links only if its libraries have the
// symbols. tests/spec/device/toolkit_spec.lua builds it.
#include <cuda.h>
#include <nccl.h>

#include "backend/stream/nccl_api.h"

#define X(name, value) _Static_assert(name == (value), #name);
CUDA_CONSTANTS(X)
NCCL_CONSTANTS(X)
#undef X

_Static_assert(offsetof(struct nccl_config, blocking) == offsetof(ncclConfig_t, blocking),
               "config");
_Static_assert(sizeof(ncclUniqueId) == 128 && sizeof(CUuuid) == 16, "sizes");
_Static_assert(sizeof(CUresult) == 4 && sizeof(ncclResult_t) == 4 && sizeof(ncclDataType_t) == 4 &&
                   sizeof(ncclRedOp_t) == 4 && sizeof(CUdevice) == 4 && sizeof(CUdeviceptr) == 8,
               "the types that we declare as integers");

// cuEventElapsedTime_v2 has the same signature, but drivers before 12.8 lack it. So we use the old
// name on purpose.
#ifdef cuEventElapsedTime
#undef cuEventElapsedTime
extern __typeof__(cuEventElapsedTime_v2) cuEventElapsedTime;
#endif

// cuda.h defines an outdated name as a macro for the current one. So a name is outdated if it
// expands to a text of another length.
#define EXPANDED(name) #name
#define X(name, parameters)                                                                        \
  CUresult(*const check_##name) parameters = name;                                                 \
  _Static_assert(sizeof #name == sizeof EXPANDED(name), #name " has a newer version");
CUDA_FUNCTIONS(X)
#undef X

#define X(result, name, parameters, optional) result(*const check_##name) parameters = name;
NCCL_FUNCTIONS(X)
#undef X

int main(void) { return 0; }
