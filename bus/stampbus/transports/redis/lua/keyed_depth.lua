-- Returns ready, in flight, delayed, parked, blocked, and the milliseconds until a delay ends, or -1.
local expired_count, due_count = redis.call('ZCOUNT', leases, '-inf', now), redis.call('ZCOUNT', due_times, '-inf', now)
local ready = redis.call('ZCARD', turns) + expired_count + due_count
local in_flight, waiting = redis.call('ZCARD', leases) - expired_count, redis.call('ZCARD', due_times) - due_count
local blocked_count = redis.call('ZCARD', blocked)
local parked = redis.call('ZCARD', entries) - ready - in_flight - waiting - blocked_count
local next_due = waiting > 0 and redis.call('ZRANGE', due_times, due_count, due_count, 'WITHSCORES')[2] - now or -1
return {ready, in_flight, waiting, parked, blocked_count, next_due}
