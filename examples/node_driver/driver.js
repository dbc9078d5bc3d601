// A whole driver in Node. It needs nothing of rollmesh but its protos:
//
//   export ROLLMESH_BEARER_TOKEN=$(cat run/token)
//   node driver.js PROTOS ROUTER STALENESS

import { randomUUID } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";
import grpc from "@grpc/grpc-js";
import { loadSync } from "@grpc/proto-loader";

const QUESTIONS = ["What is rain?", "What is a violin?", "What is Saturn?", "What is bread?"];
const TRANSIENT = [grpc.status.UNAVAILABLE, grpc.status.DEADLINE_EXCEEDED];
const PATIENCE_MS = 60_000;

const [protos, routerAddress, stalenessAddress] = process.argv.slice(2);
const options = { includeDirs: [protos], longs: Number, enums: String, defaults: true };
const files = ["rollmesh/v1/router.proto", "rollmesh/v1/staleness.proto"];
const { v1 } = grpc.loadPackageDefinition(loadSync(files, options)).rollmesh;
const connect = (Service, address) =>
  new Service(address, grpc.credentials.createInsecure(), { "grpc.enable_http_proxy": 0 });
const router = connect(v1.RouterService, routerAddress);
const staleness = connect(v1.StalenessService, stalenessAddress);

const metadata = new grpc.Metadata();
if (process.env.ROLLMESH_BEARER_TOKEN) {
  metadata.set("authorization", `Bearer ${process.env.ROLLMESH_BEARER_TOKEN}`);
}

// The protos call each of these RPCs safe to retry, so this waits out a service's restart.
async function call(service, method, request, timeoutMs = 30_000) {
  for (let giveUpAt; ; await sleep(250)) {
    try {
      return await new Promise((resolve, reject) => {
        const done = (error, reply) => (error ? reject(error) : resolve(reply));
        service[method](request, metadata, { deadline: Date.now() + timeoutMs }, done);
      });
    } catch (error) {
      giveUpAt ??= Date.now() + PATIENCE_MS;
      if (!TRANSIENT.includes(error.code) || Date.now() > giveUpAt) throw error;
    }
  }
}

const { runId } = (await call(staleness, "GetStatus", {})).run;
const leased = new Set();

async function trainOn(token) {
  const request = {
    purpose: "PURPOSE_TRAIN",
    runId,
    capacityToken: token.id,
    // The slot picks the prompt, so a slot that is granted again gets the same one.
    prompt: { messages: [{ role: "user", content: QUESTIONS[token.slot % QUESTIONS.length] }] },
    groupSize: 8,
    sampling: { temperature: 1, topK: 64, maxNewTokens: 16 },
    mask: { mode: "MASK_MODE_RECORD" },
    reward: { function: "reward.py:lowercase", mode: "REWARD_MODE_PER_SAMPLE" },
  };
  leased.add(token.id);
  try {
    const reply = await call(router, "Generate", request, 3_600_000);
    console.log(`slot ${token.slot}: reward ${reply.meanReward?.toFixed(2)}`);
  } catch (error) {
    const failure = { reason: "RELEASE_REASON_FAILED", detail: error.details };
    await call(staleness, "Release", { runId, capacityToken: token.id, ...failure });
  } finally {
    leased.delete(token.id);
  }
}

for (;;) {
  // This returns within a second, so the leases are renewed often enough.
  const wish = { runId, requestId: randomUUID(), count: 64, waitS: 1 };
  const { tokens, run } = await call(staleness, "Acquire", wish);
  if (run.phase !== "RUN_PHASE_RUNNING") {
    console.log(run.failure || `finished at version ${run.weights.version}`);
    process.exit(run.failure ? 1 : 0);
  }
  tokens.forEach(trainOn);
  await call(staleness, "Renew", { runId, capacityTokens: [...leased] });
}
