-- What the collectives should give, in plain Lua on strings of bytes. It shares no code with them.
local ffi = require "ffi"

ffi.cdef "void *malloc(size_t); void free(void *);"

local reference = {}

reference.DTYPES = {
  "f32",
  "f64",
  "f16",
  "bf16",
  "i8",
  "u8",
  "i32",
  "u32",
  "i64",
  "u64",
  "i16",
  "u16",
  "bool",
  "f8_e4m3",
  "f8_e5m2",
}
reference.OPS = { "sum", "prod", "min", "max", "avg" }

-- Inputs repeat after a prime number of elements, so that long ones cost no more to work out.
local PERIOD = 251

local C_TYPES = {
  f32 = "float",
  f64 = "double",
  f16 = "uint16_t",
  bf16 = "uint16_t",
  i8 = "int8_t",
  u8 = "uint8_t",
  i32 = "int32_t",
  u32 = "uint32_t",
  i64 = "int64_t",
  u64 = "uint64_t",
  i16 = "int16_t",
  u16 = "uint16_t",
  bool = "bool",
  f8_e4m3 = "uint8_t",
  f8_e5m2 = "uint8_t",
}
local COARSE = { 0.5, 1, 2, -0.5, -1, -2 }
local i64, u64 = ffi.typeof "int64_t", ffi.typeof "uint64_t"
local HALVES = {
  f16 = { fraction = 10, bias = 15 },
  bf16 = { fraction = 7, bias = 127 },
  f8_e4m3 = { fraction = 3, bias = 7, largest = 0x7e },
  f8_e5m2 = { fraction = 2, bias = 15 },
}

function reference.size(dtype)
  return ffi.sizeof(C_TYPES[dtype])
end

function reference.is_real(dtype)
  return dtype:find "f" ~= nil
end

local function sign_bit(dtype)
  return 2 ^ (8 * reference.size(dtype) - 1)
end

-- The bits of the nearest real of 16 or 8 bits, with ties to even.
function reference.to_half(dtype, value)
  local fraction, bias = HALVES[dtype].fraction, HALVES[dtype].bias
  local size, infinity = math.abs(value), (2 * bias + 1) * 2 ^ fraction
  local exponent = size == 0 and 1 - bias or math.max(select(2, math.frexp(size)) - 1, 1 - bias)
  local steps = size / 2 ^ (exponent - fraction)
  local rounded = math.floor(steps + 0.5)
  rounded = rounded - steps == 0.5 and rounded - rounded % 2 or rounded
  return (1 / value < 0 and sign_bit(dtype) or 0)
    + math.min((exponent + bias - 1) * 2 ^ fraction + rounded, HALVES[dtype].largest or infinity)
end

function reference.from_half(dtype, bits)
  local fraction, bias = HALVES[dtype].fraction, HALVES[dtype].bias
  local field, steps = math.floor(bits % sign_bit(dtype) / 2 ^ fraction), bits % 2 ^ fraction
  local size = (field > 0 and steps + 2 ^ fraction or steps)
    * 2 ^ (math.max(field, 1) - bias - fraction)
  return bits >= sign_bit(dtype) and -size or size
end

local function round_to_f32(value)
  return ffi.new("float[1]", value)[0]
end

-- Integers fill their whole range, so that sums and products wrap. Reals have both signs and many
-- digits, so that the order of a sum shows in its bits. `coarse` reals are for backends that promise
-- no order: their sums and products are exact in any.
local function element(dtype, rank, index, coarse)
  local mixed = u64(index + 1 + rank * 1009) * 6364136223846793 * 1442695040888963
  mixed = bit.bxor(mixed, bit.rshift(mixed, 29)) * 6364136223846793
  if dtype == "bool" then
    return tonumber(bit.rshift(mixed, 40)) % 2
  elseif not reference.is_real(dtype) then
    return ffi.new(C_TYPES[dtype] .. "[1]", bit.ror(mixed, 24))[0]
  elseif coarse and dtype:find "^f8" then
    return tonumber(bit.rshift(mixed, 40)) % 2 * 2 - 1
  elseif coarse then
    return COARSE[tonumber(bit.rshift(mixed, 40)) % #COARSE + 1]
  end
  local value = tonumber(bit.rshift(mixed, 11)) / 2 ^ 51 - 2
  if HALVES[dtype] then
    return reference.from_half(dtype, reference.to_half(dtype, value))
  end
  return dtype == "f32" and round_to_f32(value) or value
end

local function combine(dtype, op, a, b)
  if op == "min" or op == "max" then
    return (op == "min") == (b < a) and b or a
  elseif dtype == "bool" then
    return op == "prod" and a * b or math.max(a, b)
  elseif not reference.is_real(dtype) then
    return op == "prod" and u64(i64(a)) * i64(b) or u64(i64(a)) + i64(b)
  end
  local exact = op == "prod" and a * b or a + b
  return dtype == "f64" and exact or round_to_f32(exact)
end

local periods = {}

-- Repeats `pattern` up to a length of `bytes`. string.rep copies byte by byte, which would take
-- most of the suite's time.
function reference.tile(pattern, bytes)
  local memory, filled = ffi.C.malloc(bytes + #pattern), #pattern
  ffi.copy(memory, pattern, filled)
  while filled < bytes do
    ffi.copy(ffi.cast("char *", memory) + filled, memory, math.min(filled, bytes - filled))
    filled = 2 * filled
  end
  local tiled = ffi.string(memory, bytes)
  ffi.C.free(memory)
  return tiled
end

local function repeated(key, dtype, count, value_at)
  if not periods[key] then
    local array = ffi.new(C_TYPES[dtype] .. "[?]", PERIOD)
    for index = 0, PERIOD - 1 do
      array[index] = HALVES[dtype] and reference.to_half(dtype, value_at(index)) or value_at(index)
    end
    periods[key] = ffi.string(array, ffi.sizeof(array))
  end
  return reference.tile(periods[key], count * reference.size(dtype))
end

-- The first `count` elements of a world rank's input.
function reference.input(dtype, rank, count, coarse)
  return repeated(dtype .. (coarse and " coarse " or " ") .. rank, dtype, count, function(index)
    return element(dtype, rank, index, coarse)
  end)
end

-- The reduction of the inputs of these world ranks, in their order.
function reference.reduction(dtype, op, ranks, count, coarse)
  local key = dtype .. op .. (coarse and " coarse " or " ") .. table.concat(ranks, ",")
  return repeated(key, dtype, count, function(index)
    local total = element(dtype, ranks[1], index, coarse)
    for i = 2, #ranks do
      total = combine(dtype, op, total, element(dtype, ranks[i], index, coarse))
    end
    if op == "avg" then
      return dtype == "f64" and total / #ranks or round_to_f32(total / #ranks)
    end
    return total
  end)
end

-- The same, but rounded to the dtype after each step, as a scan is.
function reference.prefix(dtype, op, ranks, count)
  return repeated(
    dtype .. op .. " prefix " .. table.concat(ranks, ","),
    dtype,
    count,
    function(index)
      local total = element(dtype, ranks[1], index)
      for i = 2, #ranks do
        total = combine(dtype, op, total, element(dtype, ranks[i], index))
        total = HALVES[dtype] and reference.from_half(dtype, reference.to_half(dtype, total))
          or total
      end
      return total
    end
  )
end

-- Whether two averages of `size` coarse inputs differ by no more than rounding each step can cause.
function reference.are_close(dtype, a, b, size)
  local fraction = HALVES[dtype] and HALVES[dtype].fraction or dtype == "f32" and 23 or 52
  local pointer = ffi.typeof("const " .. C_TYPES[dtype] .. " *")
  local left, right = ffi.cast(pointer, a), ffi.cast(pointer, b)
  for i = 0, math.min(#a, #b) / reference.size(dtype) - 1 do
    local x, y = left[i], right[i]
    if HALVES[dtype] then
      x, y = reference.from_half(dtype, x), reference.from_half(dtype, y)
    end
    if x ~= x or math.abs(x - y) > (size + 2) * 2 ^ -fraction then
      return false
    end
  end
  return #a == #b
end

-- `count` elements of `bytes`, after the first `skip`.
function reference.slice(dtype, bytes, skip, count)
  return bytes:sub(skip * reference.size(dtype) + 1, (skip + count) * reference.size(dtype))
end

return reference
