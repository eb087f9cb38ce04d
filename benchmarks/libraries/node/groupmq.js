// GroupMQ, with a group for each ordering key.
const { Queue, Worker } = require("groupmq");
const Redis = require("ioredis");
const { scenario, runLibrary } = require("./harness.js");

const CONCURRENCY = 100;
const queue = new Queue({ redis: new Redis(scenario.dsn), namespace: scenario.queue });

runLibrary({
  sendMany: (batch) => Promise.all(batch.map(({ key, order }) => queue.add({ groupId: key, data: order }))),
  consume: (handle) => new Worker({ queue, concurrency: CONCURRENCY, handler: (job) => handle(job.data) }).run(),
});
