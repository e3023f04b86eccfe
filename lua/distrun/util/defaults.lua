-- The values of the options that the user has not given, in seconds.
return {
  TIMEOUT = 600,
  NOTICE = 30,
  GRACE = 10,
  PROGRAM_GRACE = 30, -- as in torchrun, since a checkpoint takes time
  HEARTBEAT = 30,
}
