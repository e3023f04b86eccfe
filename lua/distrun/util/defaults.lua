-- The values of the options that the user has not given, in seconds.
return {
  TIMEOUT = 600,
  NOTICE = 30,
  GRACE = 10,
  HEARTBEAT = 30,
}
