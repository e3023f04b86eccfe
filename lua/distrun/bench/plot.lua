-- A benchmark's bandwidth and latency over size, as SVG.
local lazy = require "distrun.util.lazy"
local size = require "distrun.util.size"
local svg = require "distrun.util.svg"

local bench_table = lazy "distrun.bench.table"

local WIDTH, PANEL_WIDTH, PANEL_HEIGHT, TOP = 1000, 410, 300, 96
local COLOURS = {
  "#0072b2",
  "#d55e00",
  "#009e73",
  "#cc79a7",
  "#e69f00",
  "#56b4e9",
  "#6a3d9a",
  "#8c6d31",
  "#444444",
  "#b2182b",
}
local DASHES = { "none", "6 3", "2 3" }

---@class distrun.Series
---@field name string
---@field rows distrun.BenchRow[] by size
---@field colour string
---@field dash string

---@class distrun.Axis
---@field place fun(value: number): number from 0 to 1
---@field ticks {value: number, label: string}[]

---@param rows distrun.BenchRow[]
---@return distrun.Series[]
local function make_series(rows)
  local list, by_name, varies = {}, {}, false
  for _, row in ipairs(rows) do
    varies = varies or row.dtype ~= rows[1].dtype
  end
  for _, row in ipairs(rows) do
    local name = row.op
      .. (varies and row.bytes > 0 and " " .. row.dtype or "")
      .. ((row.redop == "none" or row.redop == "sum") and "" or " " .. row.redop)
    if not by_name[name] then
      local dash = DASHES[math.floor(#list / #COLOURS) % #DASHES + 1]
      by_name[name] =
        { name = name, rows = {}, colour = COLOURS[#list % #COLOURS + 1], dash = dash }
      list[#list + 1] = by_name[name]
    end
    table.insert(by_name[name].rows, row)
  end
  for _, series in ipairs(list) do
    table.sort(series.rows, function(a, b)
      return a.bytes < b.bytes
    end)
  end
  return list
end

---@param rows distrun.BenchRow[]
---@param field string
---@return number least of those above 0, or 1
---@return number most
local function range_of(rows, field)
  local least, most = math.huge, 0
  for _, row in ipairs(rows) do
    least, most =
      math.min(least, row[field] > 0 and row[field] or least), math.max(most, row[field])
  end
  return most > 0 and least or 1, most > 0 and most or 1
end

---@param least number
---@param most number
---@param base number
---@param label fun(value: number): string
---@return distrun.Axis
local function logarithmic_axis(least, most, base, label)
  local function power_of(value)
    return math.log(value) / math.log(base)
  end
  local first, last = math.floor(power_of(least) + 1e-9), math.ceil(power_of(most) - 1e-9)
  if first == last then
    first, last = math.max(first - 1, base == 2 and 0 or -math.huge), last + 1
  end
  local ticks, step = {}, math.ceil((last - first) / 7)
  for power = math.ceil(first / step) * step, last, step do
    ticks[#ticks + 1] = { value = base ^ power, label = label(base ^ power) }
  end
  return {
    ticks = ticks,
    place = function(value)
      return math.max(power_of(value) - first, 0) / (last - first)
    end,
  }
end

---@param most number
---@return distrun.Axis
local function linear_axis(most)
  local decade, ticks = 10 ^ math.floor(math.log10(most / 5)), {}
  local step = decade
    * (most / decade <= 7 and 1 or most / decade <= 14 and 2 or most / decade <= 35 and 5 or 10)
  local count = math.ceil(most / step)
  for i = 0, count do
    ticks[i + 1] = { value = i * step, label = ("%g"):format(i * step) }
  end
  return {
    ticks = ticks,
    place = function(value)
      return value / (count * step)
    end,
  }
end

---@param microseconds number
---@return string
local function label_time(microseconds)
  local units = { [-1] = "ns", [0] = "µs", "ms", "s" }
  local power = math.max(math.min(math.floor(math.log10(microseconds) / 3 + 1e-9), 2), -1)
  return ("%g %s"):format(microseconds / 1000 ^ power, units[power])
end

---@param drawing distrun.Drawing
---@param left number
---@param title string
---@param axes {x: distrun.Axis, y: distrun.Axis}
---@param list distrun.Series[]
---@param field string
local function draw_panel(drawing, left, title, axes, list, field)
  local right, bottom = left + PANEL_WIDTH, TOP + PANEL_HEIGHT
  local function x_of(bytes)
    return left + axes.x.place(bytes) * PANEL_WIDTH
  end
  local function y_of(value)
    return bottom - axes.y.place(value) * PANEL_HEIGHT
  end
  drawing:text(left, TOP - 14, title, { fill = svg.INK, font_size = 14, font_weight = "bold" })
  for _, tick in ipairs(axes.y.ticks) do
    drawing:add(
      "line",
      { x1 = left, x2 = right, y1 = y_of(tick.value), y2 = y_of(tick.value), stroke = svg.GRID }
    )
    drawing:text(left - 8, y_of(tick.value) + 4, tick.label, { text_anchor = "end" })
  end
  for _, tick in ipairs(axes.x.ticks) do
    drawing:add("line", {
      x1 = x_of(tick.value),
      x2 = x_of(tick.value),
      y1 = bottom,
      y2 = bottom + 5,
      stroke = svg.MUTED,
    })
    drawing:text(x_of(tick.value), bottom + 19, tick.label, { text_anchor = "middle" })
  end
  drawing:add("line", { x1 = left, x2 = right, y1 = bottom, y2 = bottom, stroke = svg.MUTED })
  drawing:text(left + PANEL_WIDTH / 2, bottom + 40, "Size", { text_anchor = "middle" })
  for _, series in ipairs(list) do
    local points = {}
    for _, row in ipairs(series.rows) do
      if row.bytes > 0 then
        points[#points + 1] = ("%.1f,%.1f"):format(x_of(row.bytes), y_of(row[field]))
        drawing:add(
          "circle",
          { cx = x_of(row.bytes), cy = y_of(row[field]), r = 2.5, fill = series.colour }
        )
      elseif field == "time_us" then -- a barrier has no size
        points = { ("%d,%.1f %d,%.1f"):format(left, y_of(row.time_us), right, y_of(row.time_us)) }
      end
    end
    drawing:add("polyline", {
      points = table.concat(points, " "),
      fill = "none",
      stroke = series.colour,
      stroke_width = 1.8,
      stroke_dasharray = series.dash,
      stroke_linejoin = "round",
    })
  end
end

---@param drawing distrun.Drawing
---@param list distrun.Series[]
---@return number bottom
local function draw_legend(drawing, list)
  local x, y = 64, TOP + PANEL_HEIGHT + 70
  for _, series in ipairs(list) do
    local width = 46 + #series.name * 6.4
    if x + width > WIDTH then
      x, y = 64, y + 20
    end
    drawing:add("line", {
      x1 = x,
      x2 = x + 20,
      y1 = y - 4,
      y2 = y - 4,
      stroke = series.colour,
      stroke_width = 3,
      stroke_dasharray = series.dash,
    })
    drawing:text(x + 26, y, series.name, { fill = svg.INK })
    x = x + width
  end
  return y + 20
end

---@param system distrun.BenchSystem
---@param rows distrun.BenchRow[]
---@return string
return function(system, rows)
  local drawing, list = svg.new(), make_series(rows)
  local title = bench_table.describe_system(system)
  drawing:text(64, 32, title, { fill = svg.INK, font_size = 18, font_weight = "bold" })
  local facts = {
    "distrun " .. system.distrun,
    #system.hosts == 1 and system.hosts[1] or #system.hosts .. " hosts",
  }
  facts[#facts + 1] = rows[1] and not list[1].name:find(rows[1].dtype, 1, true) and rows[1].dtype
    or nil
  facts[#facts + 1] = rows[1] and rows[1].in_place and "in place" or nil
  facts[#facts + 1] = rows[1] and rows[1].rewrite and "input rewritten before each call"
    or "input reused"
  drawing:text(64, 52, table.concat(facts, " · "))
  local least, most = range_of(rows, "bytes")
  local x = logarithmic_axis(least, most, 2, size.format)
  local field = system.world_size > 1 and "busbw" or "algbw" -- one rank has no bus
  local name = field == "busbw" and "Bus bandwidth (GB/s)" or "Algorithm bandwidth (GB/s)"
  draw_panel(
    drawing,
    64,
    name,
    { x = x, y = linear_axis(select(2, range_of(rows, field))) },
    list,
    field
  )
  least, most = range_of(rows, "time_us")
  draw_panel(
    drawing,
    560,
    "Time of a call",
    { x = x, y = logarithmic_axis(least, most, 10, label_time) },
    list,
    "time_us"
  )
  return drawing:finish(WIDTH, draw_legend(drawing, list))
end
