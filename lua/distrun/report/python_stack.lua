-- The stacks of a Python rank, from the text that its processes send to the lines of a report.
--
-- Each process starts with the line "Process in FOLDER", and the rank's main process comes first.
-- Frames follow in the format of Python's faulthandler, with the most recent call first. A line that
-- starts with "Thread" or "Current thread" begins another thread, and "Note: " adds a remark.
local python_stack = {}

local SHOWN_FRAME_LIMIT = 8
-- python/distrun_observer/stacks.py tells libraries from the user's code in the same way.
local LIBRARY_PATTERNS = {
  "/site%-packages/(.*)",
  "/dist%-packages/(.*)",
  "/lib6?4?/python3[^/]*/(.*)",
  "/torchinductor_.*/(.*)",
  "^(<frozen.*)",
  "^(<eval.*)",
}

-- Decorators and dispatchers have names like these, which say nothing about what was called.
local WRAPPER_PATTERNS = { "^_[^_]", "wrap", "^inner$", "^decorate_", "^__call__$" }

---@class distrun.PythonFrame
---@field place string like "train.py:7"
---@field name string of the function
---@field is_users boolean

---@class distrun.PythonProcess
---@field threads distrun.PythonFrame[][] the main or the crashed one first
---@field notes string[]

---@class distrun.PythonStack
---@field location? string the innermost line of the user's code
---@field traceback? string

---@param file string
---@param folder? string
---@return string shortened
---@return boolean is_users
local function shorten(file, folder)
  for _, pattern in ipairs(LIBRARY_PATTERNS) do
    local rest = file:match(pattern)
    if rest then
      return rest, false
    end
  end
  if folder and file:sub(1, #folder + 1) == folder .. "/" then
    return file:sub(#folder + 2), true
  end
  return file, true
end

---@param text string
---@return distrun.PythonProcess[]
local function parse(text)
  local processes, folder = { { threads = {}, notes = {} } }, nil
  local process, frames, is_cut = processes[1], nil, false
  for line in text:gmatch "[^\n]+" do
    local file, number, name = line:match '^ *File "(.*)", line (%d+),? in (.*)'
    if line:find "^Process in " then
      process = folder and { threads = {}, notes = {} } or process
      processes[#processes + (folder and 1 or 0)] = process
      folder, frames = line:sub(#"Process in " + 1), nil
    elseif line:find "^Note: " then
      table.insert(process.notes, line:sub(#"Note: " + 1))
    elseif line:find "^Thread" or line:find "^Current thread" or file and not frames then
      frames, is_cut = {}, false
      table.insert(process.threads, line:find "^Current" and 1 or #process.threads + 1, frames)
    end
    if file and frames and not is_cut and not file:find "/distrun_observer/" then
      local short, is_users = shorten(file, folder)
      table.insert(frames, { place = short .. ":" .. number, name = name, is_users = is_users })
      -- A forked worker still has the frames of its parent below this one.
      is_cut = name == "_bootstrap"
    end
  end
  return processes
end

---@param frames distrun.PythonFrame[]
---@param caller integer the index of the user's innermost frame
---@return distrun.PythonFrame?
local function find_called_frame(frames, caller)
  for i = caller - 1, 1, -1 do
    local is_wrapper = false
    for _, pattern in ipairs(WRAPPER_PATTERNS) do
      is_wrapper = is_wrapper or frames[i].name:find(pattern) ~= nil
    end
    if not is_wrapper then
      return frames[i]
    end
  end
  return frames[caller - 1]
end

---The user's frames, and before them the function of a library that the user's code has called.
---@param frames distrun.PythonFrame[]
---@return distrun.PythonFrame[] shown
---@return distrun.PythonFrame? innermost of the user's
local function select_frames(frames)
  local shown, innermost = {}, nil
  for i, frame in ipairs(frames) do
    -- Outside `python -c`, the file "<string>" is code that a library has generated.
    local is_generated = frame.place:find "^<string>" and not frames[#frames].place:find "^<string>"
    if frame.is_users and not is_generated and #shown < SHOWN_FRAME_LIMIT then
      shown[1] = shown[1] or find_called_frame(frames, i)
      shown[#shown + 1] = frame
      innermost = innermost or frame
    end
  end
  return innermost and shown or { unpack(frames, 1, math.min(#frames, SHOWN_FRAME_LIMIT)) },
    innermost
end

---@param frames distrun.PythonFrame[]
---@param margin string
---@return string
local function format_frames(frames, margin)
  local lines = {}
  for i, frame in ipairs(frames) do
    lines[i] = ("%s%s: in %s\n"):format(margin, frame.place, frame.name)
  end
  return table.concat(lines)
end

---Other threads and processes are shown only while they run the user's code, and equal ones once.
---@param processes distrun.PythonProcess[]
---@return string
local function format_helpers(processes)
  local parts, is_shown = {}, {}
  for i, process in ipairs(processes) do
    for j, frames in ipairs(process.threads) do
      local shown, innermost = select_frames(frames)
      local part = (i > 1 and "in a child process:\n" or "in another thread:\n")
        .. format_frames(shown, "  ")
      if innermost and i + j > 2 and not is_shown[part] then
        parts[#parts + 1], is_shown[part] = part, true
      end
    end
  end
  return table.concat(parts)
end

---@param text? string
---@return distrun.PythonStack
function python_stack.describe(text)
  local processes = parse(text or "")
  local shown, innermost = select_frames(processes[1].threads[1] or {})
  local traceback = format_frames(shown, "")
  for _, note in ipairs(processes[1].notes) do
    traceback = traceback .. note .. "\n"
  end
  traceback = traceback .. format_helpers(processes)
  innermost = innermost or shown[1]
  return {
    location = innermost and innermost.place,
    traceback = traceback ~= "" and traceback:sub(1, -2) or nil,
  }
end

return python_stack
