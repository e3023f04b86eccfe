-- Counts things for a message, like "no ranks", "1 rank" or "2 ranks".

---@param number integer
---@param noun string
---@return string
return function(number, noun)
  return ("%s %s%s"):format(number == 0 and "no" or number, noun, number == 1 and "" or "s")
end
