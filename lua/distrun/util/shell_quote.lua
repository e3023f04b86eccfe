-- Makes one word for a shell of any text. A ~ at its start is left for the shell to expand.

---@param word string
---@return string
return function(word)
  if word:find "^~?[%w_./=-]+$" then
    return word
  end
  return "'" .. word:gsub("'", [['\'']]) .. "'"
end
