// Compiles only if our declarations equal those of AscendCL and HCCL, whose header is C++.
// tests/interop/vendors_spec.lua builds it.
#include <acl/acl.h>
#include <acl/error_codes/rt_error_codes.h>
#include <hccl/hccl.h>

#include "backend/stream/hccl_api.h"

#define X(name, value) static_assert(name == (value), #name);
ACL_CONSTANTS(X)
HCCL_CONSTANTS(X)
#undef X

#define X(result, name, parameters, optional) result(*check_##name) parameters = name;
ACL_FUNCTIONS(X)
HCCL_FUNCTIONS(X)
#undef X

#define SAME(field) (offsetof(hccl_item, field) == offsetof(HcclSendRecvItem, field))
static_assert(sizeof(hccl_item) == sizeof(HcclSendRecvItem) && SAME(buf) && SAME(count) &&
                  SAME(dataType) && SAME(remoteRank),
              "an item");
static_assert(sizeof(aclrtUuid) == 16 && sizeof(aclrtStreamStatus) == 4 && sizeof(HcclResult) == 4,
              "sizes");
