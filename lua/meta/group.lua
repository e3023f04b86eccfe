---@meta
-- Groups and their calls on tensors, which src/bind/ implements.

---@class distrun.CallOptions
---@field op? "sum"|"prod"|"min"|"max"|"avg"
---@field root? integer
---@field out? distrun.Tensor
---@field counts? integer[]
---@field send_counts? integer[]
---@field recv_counts? integer[]
---@field async? boolean
---@field timeout? distrun.Duration

---@class distrun.Work
---@field wait fun(self: distrun.Work): any, integer[]?
---@field done fun(self: distrun.Work): boolean

---@alias distrun.Result distrun.Tensor|distrun.Work a work with `async`

---@class distrun.Group
---@field rank fun(self: distrun.Group): integer
---@field size fun(self: distrun.Group): integer
---@field ranks fun(self: distrun.Group): integer[]
---@field barrier fun(self: distrun.Group, options?: distrun.CallOptions): distrun.Work?
---@field all_reduce fun(self: distrun.Group, data: distrun.Tensor|number, options?: distrun.CallOptions): any
---@field reduce fun(self: distrun.Group, data: distrun.Tensor|number, options?: distrun.CallOptions): any
---@field broadcast fun(self: distrun.Group, t: distrun.Tensor, options?: distrun.CallOptions): distrun.Result
---@field all_gather fun(self: distrun.Group, t: distrun.Tensor, options?: distrun.CallOptions): distrun.Result
---@field gather fun(self: distrun.Group, t: distrun.Tensor, options?: distrun.CallOptions): distrun.Result?
---@field scatter fun(self: distrun.Group, t: distrun.Tensor?, options?: distrun.CallOptions): distrun.Result
---@field reduce_scatter fun(self: distrun.Group, t: distrun.Tensor, options?: distrun.CallOptions): distrun.Result
---@field all_to_all fun(self: distrun.Group, t: distrun.Tensor, options?: distrun.CallOptions): distrun.Result, integer[]?
---@field send fun(self: distrun.Group, t: distrun.Tensor, to: integer, options?: distrun.CallOptions): distrun.Result
---@field recv fun(self: distrun.Group, t: distrun.Tensor, from: integer, options?: distrun.CallOptions): distrun.Result
---@field sendrecv fun(self: distrun.Group, t: distrun.Tensor, to: integer, into: distrun.Tensor, from: integer, options?: distrun.CallOptions): distrun.Result

---@class distrun.WorldCalls
---@field barrier fun(options?: distrun.CallOptions): distrun.Work?
---@field all_reduce fun(data: distrun.Tensor|number, options?: distrun.CallOptions): any
---@field reduce fun(data: distrun.Tensor|number, options?: distrun.CallOptions): any
---@field broadcast fun(t: distrun.Tensor, options?: distrun.CallOptions): distrun.Result
---@field all_gather fun(t: distrun.Tensor, options?: distrun.CallOptions): distrun.Result
---@field gather fun(t: distrun.Tensor, options?: distrun.CallOptions): distrun.Result?
---@field scatter fun(t: distrun.Tensor?, options?: distrun.CallOptions): distrun.Result
---@field reduce_scatter fun(t: distrun.Tensor, options?: distrun.CallOptions): distrun.Result
---@field all_to_all fun(t: distrun.Tensor, options?: distrun.CallOptions): distrun.Result, integer[]?
---@field send fun(t: distrun.Tensor, to: integer, options?: distrun.CallOptions): distrun.Result
---@field recv fun(t: distrun.Tensor, from: integer, options?: distrun.CallOptions): distrun.Result
---@field sendrecv fun(t: distrun.Tensor, to: integer, into: distrun.Tensor, from: integer, options?: distrun.CallOptions): distrun.Result
