// The Node.js counterpart of `harness/producer.py` and `harness/handler_counter.py`, for drain cases with keys.
const fs = require("node:fs");

const scenario = JSON.parse(process.env.BENCHMARK_SCENARIO);
const BATCH_SIZE = 1000;
const handledIds = new Set();
let callCount = 0;

function writeEvent(event, data) {
  fs.writeFileSync(`${event}.part`, JSON.stringify({ timestamp: performance.now() / 1000, ...data }));
  fs.renameSync(`${event}.part`, `${event}.json`);
}

async function recordCall(order) {
  handledIds.add(order.id);
  callCount += 1;
  if (callCount === 1) writeEvent("first", { pid: process.pid });
  if (callCount === scenario.count) writeEvent("last", { handled: handledIds.size });
}

function createOrder(id) {
  const order = { id, customer: "customer-1000@example.com", cents: 1000, note: "", sent_at: 0 };
  return { ...order, note: "x".repeat(scenario.size - JSON.stringify(order).length) };
}

// With the argument `fill`, this passes batches of {key, order} to `sendMany`. Otherwise it starts the worker.
async function runLibrary({ sendMany, consume }) {
  if (!process.argv.includes("fill")) return consume(recordCall);
  for (let start = 0; start < scenario.count; start += BATCH_SIZE) {
    const ids = Array.from({ length: Math.min(BATCH_SIZE, scenario.count - start) }, (_, index) => start + index);
    await sendMany(ids.map((id) => ({ key: `key-${id % scenario.key_count}`, order: createOrder(id) })));
  }
  process.exit(0);
}

module.exports = { scenario, runLibrary };
