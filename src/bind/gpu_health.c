// The state of this rank's NVIDIA GPU, for check/gpu.lua.
#include "bind/bind.h"
#include "device/cuda/health.h"

// read_gpu_health(pci) gives a distrun.GpuHealth, or nil and the reason.
static int read_gpu_health(lua_State *L) {
  struct gpu_health health;
  struct error error;
  if (!health_read(luaL_checkstring(L, 1), &health, &error)) {
    return bind_push_nil_error(L, error.text);
  }
  lua_newtable(L);
  bind_set_text(L, "loss", health.loss);
  bind_set_text(L, "throttle_reason", health.throttle_reason);
  bind_set_number(L, "uncorrected_errors", (double)health.uncorrected_errors);
  bind_set_number(L, "nvlink_recoveries", (double)health.nvlink_recoveries);
  bind_set_number(L, "pending_remaps", health.is_remap_pending + health.is_retirement_pending);
  bind_set_number(L, "failed_remaps", health.has_remap_failed);
  bind_set_number(L, "active_nvlinks", health.active_nvlinks);
  bind_set_number(L, "pcie_width", health.pcie_width);
  bind_set_number(L, "max_pcie_width", health.max_pcie_width);
  bind_set_number(L, "processes", health.processes);
  bind_push_section(L, "xids");
  for (int i = 0; i < health.xid_count; i++) {
    lua_pushnumber(L, (double)health.xids[i]);
    lua_rawseti(L, -2, i + 1);
  }
  lua_pop(L, 1);
  return 1;
}

void bind_open_gpu_health(lua_State *L) {
  luaL_register(L, NULL, (luaL_Reg[]){{"read_gpu_health", read_gpu_health}, {0}});
}
