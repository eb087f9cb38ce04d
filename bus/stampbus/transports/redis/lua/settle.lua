-- Deletes the entries whose ids end ARGV.
redis.call('XDEL', stream, unpack(ARGV, 2))
redis.call('XACK', stream, group, unpack(ARGV, 2))
