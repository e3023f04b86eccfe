-- Lists of ranks as text like "0,2-5", and folding equal things that ranks say.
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

---@param list integer[]
---@return string
function ranks.format(list)
  local runs, first = {}, 1
  for i, rank in ipairs(list) do
    if list[i + 1] ~= rank + 1 then
      runs[#runs + 1] = first == i and tostring(rank) or list[first] .. "-" .. rank
      first = i + 1
    end
  end
  return table.concat(runs, ",")
end

---Like "rank 3" or "ranks 0-2".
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
    local first, last = tonumber(from or run:match "^%d+$"), tonumber(to or run)
    if not first or last < first or last >= ranks.WORLD_LIMIT then
      return nil
    end
    for rank = first, last do
      set[rank] = true
    end
  end
  return set
end

---Groups ranks by their text, in the order of each group's lowest rank.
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

---The ranks whose text is not the one that most have, or all of them on a tie.
---@param texts table<integer, string> by rank
---@return integer[] minority
---@return string? usual
function ranks.find_minority(texts)
  local most, usual, minority = 0, nil, {}
  for _, side in ipairs(ranks.fold(texts)) do
    usual = #side.ranks > most and side.text or #side.ranks < most and usual or nil
    most = math.max(most, #side.ranks)
  end
  for rank, text in pairs(texts) do
    minority[#minority + 1] = text ~= usual and rank or nil
  end
  return minority, usual
end

return ranks
