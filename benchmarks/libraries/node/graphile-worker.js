// graphile-worker, with a named queue for each ordering key.
const { Logger, makeWorkerUtils, run } = require("graphile-worker");
const { scenario, runLibrary } = require("./harness.js");

const CONCURRENCY = 10;
const options = { connectionString: scenario.dsn, logger: new Logger(() => () => {}) };
let workerUtils;

runLibrary({
  async sendMany(batch) {
    workerUtils ??= await makeWorkerUtils(options);
    await workerUtils.addJobs(batch.map(({ key, order }) => ({ identifier: "order", payload: order, queueName: key })));
  },
  consume: (handle) => run({ ...options, concurrency: CONCURRENCY, taskList: { order: handle } }),
});
