-- Parses and formats lists of ranks, such as "0,2-5", and groups the ranks that have the same text.
local ranks = {}

ranks.WORLD_LIMIT = 131072

---@param count integer
---@return integer[] all from 0 to count - 1
function ranks.all(count)
  local list = {}
  for i = 1, count do
    list[i] = i - 1
  end
  return list
end

---Writes consecutive ranks as a range: {0, 2, 3, 4, 5} gives "0,2-5".
---@param list integer[]
---@return string
function ranks.format(list)
  local runs, first = {}, 1
  for i, rank in ipairs(list) do
    if list[i + 1] ~= rank + 1 then
      if first == i then
        runs[#runs + 1] = tostring(rank)
      else
        runs[#runs + 1] = list[first] .. "-" .. rank
      end
      first = i + 1
    end
  end
  return table.concat(runs, ",")
end

---Names ranks for a message, like "rank 3" or "ranks 0-2".
---@param list integer[]
---@return string
function ranks.label(list)
  return (#list == 1 and "rank " or "ranks ") .. ranks.format(list)
end

---@param text string
---@return table<integer, true>? set nil if the text is malformed
function ranks.parse(text)
  local set = {}
  for run in (text .. ","):gmatch "%s*(.-)%s*," do
    local from, to = run:match "^(%d+)%-(%d+)$"
    if not from then
      from, to = run:match "^%d+$", run
    end
    local first, last = tonumber(from), tonumber(to)
    if not first or last < first or last >= ranks.WORLD_LIMIT then
      return nil
    end
    for rank = first, last do
      set[rank] = true
    end
  end
  return set
end

---Groups ranks by their text, in the order of each group's lowest rank. The order comes from
---`pairs`, which distrun replaces by util/sorted_pairs.lua.
---@param texts table<integer, string> by rank
---@return {ranks: integer[], text: string}[]
function ranks.fold(texts)
  local groups, by_text = {}, {}
  for rank, text in pairs(texts) do
    if not by_text[text] then
      by_text[text] = { ranks = {}, text = text }
      groups[#groups + 1] = by_text[text]
    end
    table.insert(by_text[text].ranks, rank)
  end
  return groups
end

---Finds the ranks whose text is not the most common one. If several texts are equally common, then
---no text is the usual one, and all the ranks are returned.
---@param texts table<integer, string> by rank
---@return integer[] minority
---@return string? usual the most common text
function ranks.find_minority(texts)
  local usual
  local largest = 0
  for _, side in ipairs(ranks.fold(texts)) do
    if #side.ranks > largest then
      usual = side.text
      largest = #side.ranks
    elseif #side.ranks == largest then
      usual = nil
    end
  end
  local minority = {}
  for rank, text in pairs(texts) do
    if text ~= usual then
      minority[#minority + 1] = rank
    end
  end
  return minority, usual
end

return ranks
