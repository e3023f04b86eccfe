-- The stack of any program, from the text of src/supervisor/native_stack.h to the lines of a report.
local native_stack = {}

local SHOWN_FRAME_LIMIT = 8
-- Frames in these libraries are not the user's, even if they have debug information.
-- stylua: ignore
local SYSTEM_LIBRARIES = {
  "^libc[.-]", "^libm[.-]", "^ld%-", "^libpthread", "^libstdc%+%+", "^libgfortran", "^libgcc", "^%[vdso",
}

-- These calls of Open MPI end in a function of its own, and so leave no frame.
local INNER_NAMES = { ompi_mpi_abort = "Abort", ompi_mpi_finalize = "Finalize" }

---@class distrun.NativeFrame
---@field name? string
---@field line? string like "ring.c:6"
---@field binary string

---@class distrun.NativeStack
---@field call? string the function that the user's code has called
---@field is_in_mpi? boolean that function is MPI's
---@field location? string the user's line, or else the function or the binary
---@field traceback? string
---@field note? string why there is no stack

---@param text string
---@return distrun.NativeFrame[]
local function parse(text)
  local frames = {}
  for name, file, line, binary in text:gmatch "([^\t\n]*)\t([^\t\n]*)\t(%d+)\t([^\n]*)\n" do
    frames[#frames + 1] = {
      name = name:match "^[^@]+", -- The version of a symbol follows that sign.
      line = file ~= "" and line ~= "0" and file:match "[^/]*$" .. ":" .. line or nil,
      binary = binary:match "[^/]*$",
    }
  end
  return frames
end

---Gives "MPI_Recv" for that function, for its profiling name, and for its bindings in Fortran.
---@param frame distrun.NativeFrame
---@return string?
local function mpi_name_of(frame)
  local name = frame.name or ""
  local call = name:match "^P?MPIX?_(%u[%l%d_]*)$" or INNER_NAMES[name]
  if not call and frame.binary:find "^libmpi" then
    call = name:lower():match "^pmpi_(.-)_*$"
      or name:lower():match "^mpi_(.-)_*$"
      or name:match "^ompi_(.*)_f$"
    call = call and call:gsub("_f08%w*$", ""):gsub("^%l", string.upper)
  end
  return call and "MPI_" .. call
end

---@param frame distrun.NativeFrame
---@return boolean
local function is_of_system(frame)
  for _, pattern in ipairs(SYSTEM_LIBRARIES) do
    if frame.binary:find(pattern) then
      return true
    end
  end
  return frame.name == "_start"
end

---Finds where the user's code begins, from the inside. That is outside the outermost frame of MPI's
---libraries, or else outside the system's.
---@param frames distrun.NativeFrame[]
---@return integer first
---@return string? mpi_call
local function find_users_frame(frames)
  local first, call, inner_name = 1, nil, nil
  while frames[first] and is_of_system(frames[first]) do
    first = first + 1
  end
  for i, frame in ipairs(frames) do
    local name = mpi_name_of(frame)
    if name or frame.binary:find "^libmpi" then
      first, call, inner_name = i + 1, name or call, frame.name or inner_name or "MPI"
    end
  end
  return first, call or inner_name -- A call that ends in another one leaves no frame.
end

---@param text string
---@return distrun.NativeStack
function native_stack.describe(text)
  local frames = parse(text)
  local first, mpi_call = find_users_frame(frames)
  local called = frames[first - 1]
  local stack = { note = text:match "^Note: (.*)", is_in_mpi = mpi_call ~= nil }
  stack.call = mpi_call or called and (called.name or called.binary:match "^[^.]*"):gsub("^_+", "")
  local lines = {}
  for i = first, #frames do
    local frame = frames[i]
    stack.location = stack.location or not is_of_system(frame) and frame.line or nil
    if frame.name and not is_of_system(frame) and #lines < SHOWN_FRAME_LIMIT then
      lines[#lines + 1] = ("%s: in %s"):format(frame.line or frame.binary, frame.name)
    end
    if frame.name == "MAIN__" then -- The compiler has written the `main` of a Fortran program.
      lines[#lines] = lines[#lines]:gsub("MAIN__$", "main")
      break
    end
  end
  stack.location = stack.location or frames[first] and frames[first].binary
  stack.traceback = lines[1] and table.concat(lines, "\n")
  return stack
end

return native_stack
