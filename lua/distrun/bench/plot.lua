-- Draws a benchmark as SVG: one panel for bandwidth and one for latency, each over the size.
local bench_table = require "distrun.bench.table"
local lists = require "distrun.util.lists"
local size = require "distrun.util.size"
local svg = require "distrun.util.svg"

-- In pixels.
local WIDTH = 1000
local PANEL_WIDTH, PANEL_HEIGHT = 410, 300
local LEFT, RIGHT_PANEL_LEFT, TOP = 64, 560, 96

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
local DASHES_OF_EARLIER = { "5 4", "1.5 3", "9 3 1.5 3" }

---A run that is drawn with dashes, in the colours of the same series of the latest run.
---@class distrun.EarlierRun
---@field label string
---@field rows distrun.BenchRow[]

---One line of the plot.
---@class distrun.Series
---@field name string
---@field rows distrun.BenchRow[] sorted by size
---@field colour string
---@field dash string
---@field is_earlier? boolean

---@class distrun.Axis
---@field position fun(value: number): number where a value lies on the axis, from 0 to 1
---@field ticks {value: number, label: string}[]

---@param row distrun.BenchRow
---@param shows_dtype boolean
---@return string
local function name_series(row, shows_dtype)
  local name = row.op
  if shows_dtype and row.bytes > 0 then
    name = name .. " " .. row.dtype
  end
  if row.redop and row.redop ~= "none" and row.redop ~= "sum" then
    name = name .. " " .. row.redop
  end
  return name .. (row.is_second_placement and ", in place" or "")
end

---@param rows distrun.BenchRow[]
---@param has_several_dtypes boolean
---@return distrun.Series[] list
---@return table<string, distrun.Series> by_name
local function make_series(rows, has_several_dtypes)
  local list, by_name = {}, {}
  for _, row in ipairs(rows) do
    local name = name_series(row, has_several_dtypes)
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
  return list, by_name
end

---@param rows distrun.BenchRow[]
---@param earlier distrun.EarlierRun[]
---@return distrun.Series[] list with the latest run's last, so that they are drawn on top
---@return distrun.Series[] legend
---@return distrun.BenchRow[] all_rows
local function list_all_series(rows, earlier)
  local has_several_dtypes = #lists.union { lists.pluck(rows, "dtype") } > 1
  local latest, by_name = make_series(rows, has_several_dtypes)
  local list, legend, all = {}, lists.union { latest }, { rows }
  for i, run in ipairs(earlier) do
    local dash = DASHES_OF_EARLIER[(i - 1) % #DASHES_OF_EARLIER + 1]
    for _, series in ipairs((make_series(run.rows, has_several_dtypes))) do
      series.colour, series.dash = (by_name[series.name] or {}).colour or svg.MUTED, dash
      series.is_earlier = true
      list[#list + 1] = series
    end
    legend[#legend + 1], all[#all + 1] =
      { name = run.label, colour = svg.MUTED, dash = dash }, run.rows
  end
  return lists.union { list, latest }, legend, lists.union(all)
end

---The range of a field's values above 0. It is 1 to 1 if there are no such values.
---@param rows distrun.BenchRow[]
---@param field string
---@return number least
---@return number most
local function range_of(rows, field)
  local least, most = math.huge, 0
  for _, row in ipairs(rows) do
    if row[field] > 0 then
      least = math.min(least, row[field])
      most = math.max(most, row[field])
    end
  end
  if most == 0 then
    return 1, 1
  end
  return least, most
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
  if first == last then -- a single value gets room on both sides
    first, last = first - 1, last + 1
    if base == 2 then -- this is the axis of sizes, and no size is below 1 byte
      first = math.max(first, 0)
    end
  end
  local ticks, step = {}, math.ceil((last - first) / 7)
  for power = math.ceil(first / step) * step, last, step do
    ticks[#ticks + 1] = { value = base ^ power, label = label(base ^ power) }
  end
  return {
    ticks = ticks,
    position = function(value)
      return math.max(power_of(value) - first, 0) / (last - first)
    end,
  }
end

---The distance between ticks: 1, 2, 5 or 10 times a power of ten, so that at most 7 steps reach `most`.
---@param most number
---@return number
local function choose_step(most)
  local decade = 10 ^ math.floor(math.log10(most / 5))
  for _, multiple in ipairs { 1, 2, 5 } do
    if most / decade <= 7 * multiple then
      return decade * multiple
    end
  end
  return decade * 10
end

---@param most number
---@return distrun.Axis
local function linear_axis(most)
  local step = choose_step(most)
  local ticks = {}
  local count = math.ceil(most / step)
  for i = 0, count do
    ticks[i + 1] = { value = i * step, label = ("%g"):format(i * step) }
  end
  return {
    ticks = ticks,
    position = function(value)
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
    return left + axes.x.position(bytes) * PANEL_WIDTH
  end
  local function y_of(value)
    return bottom - axes.y.position(value) * PANEL_HEIGHT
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
        local dot = { cx = x_of(row.bytes), cy = y_of(row[field]), r = 2.5, fill = series.colour }
        if series.is_earlier then
          dot.r = 1.5
        elseif row.is_regression then
          dot.r, dot.stroke, dot.stroke_width = 4, svg.ALERT, 2.5
        end
        drawing:add("circle", dot)
      elseif field == "time_us" then -- a barrier has no size, so its time is a level line
        points = { ("%d,%.1f %d,%.1f"):format(left, y_of(row.time_us), right, y_of(row.time_us)) }
      end
    end
    drawing:add("polyline", {
      points = table.concat(points, " "),
      fill = "none",
      stroke = series.colour,
      stroke_width = series.is_earlier and 1.2 or 1.8,
      stroke_dasharray = series.dash,
      stroke_linejoin = "round",
    })
  end
end

---@param drawing distrun.Drawing
---@param list distrun.Series[]
---@return number bottom
local function draw_legend(drawing, list)
  local x, y = LEFT, TOP + PANEL_HEIGHT + 70
  for _, series in ipairs(list) do
    local width = 46 + #series.name * 6.4
    if x + width > WIDTH then
      x, y = LEFT, y + 20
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
---@param list distrun.Series[]
---@return string
local function make_subtitle(system, rows, list)
  local facts = {
    "distrun " .. system.distrun,
    #system.hosts == 1 and system.hosts[1] or #system.hosts .. " hosts",
    system.date and (system.date:gsub("T(%d+:%d+).*", " %1 UTC")),
  }
  local first = rows[1]
  if first and not list[1].name:find(first.dtype, 1, true) then -- the legend does not show it
    table.insert(facts, first.dtype)
  end
  if first and first.in_place then
    table.insert(facts, "in place")
  end
  if first and first.rewrite then
    table.insert(facts, "input rewritten before each call")
  elseif first and first.rotate then
    table.insert(facts, "buffers rotated")
  else
    table.insert(facts, "input reused")
  end
  return table.concat(facts, " · ")
end

---@param system distrun.BenchSystem
---@param rows distrun.BenchRow[]
---@param earlier distrun.EarlierRun[]
---@return string svg
return function(system, rows, earlier)
  local drawing = svg.new()
  local list, legend, all = list_all_series(rows, earlier)
  local title = bench_table.describe_system(system)
  drawing:text(LEFT, 32, title, { fill = svg.INK, font_size = 18, font_weight = "bold" })
  drawing:text(LEFT, 52, make_subtitle(system, rows, legend))
  local least_bytes, most_bytes = range_of(all, "bytes")
  local size_axis = logarithmic_axis(least_bytes, most_bytes, 2, size.format)

  local field, name = "busbw", "Bus bandwidth (GB/s)"
  if system.world_size == 1 then -- the bus bandwidth of one rank means nothing
    field, name = "algbw", "Algorithm bandwidth (GB/s)"
  end
  local _, most_bandwidth = range_of(all, field)
  draw_panel(drawing, LEFT, name, { x = size_axis, y = linear_axis(most_bandwidth) }, list, field)

  local least_time, most_time = range_of(all, "time_us")
  local time_axes = { x = size_axis, y = logarithmic_axis(least_time, most_time, 10, label_time) }
  draw_panel(drawing, RIGHT_PANEL_LEFT, "Time of a call", time_axes, list, "time_us")
  return drawing:finish(WIDTH, draw_legend(drawing, legend))
end
