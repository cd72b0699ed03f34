// Run one active-learning round from Node.js, with stubs loaded from protos/.
// A running `skysift train --watch` retrains the model.
//
//     npm install && node round.js HOST:PORT SCENE_DIRECTORY BUDGET BOXES.json
//
// BOXES.json simulates the labellers: {"scene.tif": [[left, top, right, bottom], ...]}.
import { readFileSync } from "node:fs";
import { resolve as resolvePath } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import grpc from "@grpc/grpc-js";
import protoLoader from "@grpc/proto-loader";
import googleProtos from "google-proto-files";

const CLASS_NAME = "plane";
const POLL_INTERVAL_MS = 500;

const [address, sceneDirectory, budget, boxesPath] = process.argv.slice(2);
const { skysift, google } = grpc.loadPackageDefinition(
  protoLoader.loadSync("skysift/v1/selection.proto", {
    includeDirs: [resolvePath(import.meta.dirname, "../../protos"), googleProtos.getProtoPath("..")],
    longs: Number,
    defaults: true,
  }),
);
const credentials = grpc.credentials.createInsecure();
const selectionClient = new skysift.v1.SelectionService(address, credentials);
const operationsClient = new google.longrunning.Operations(address, credentials);

/** Call a unary or client-streaming RPC with one request, and return its response. */
function callRpc(client, method, request) {
  return new Promise((resolve, reject) => {
    const callback = (error, response) => (error ? reject(error) : resolve(response));
    if (client[method].requestStream) client[method](callback).end(request);
    else client[method](request, callback);
  });
}

/** Start a selection, wait for its operation, and return the batch with its picks. */
async function selectBatch() {
  const requestId = crypto.randomUUID();
  let operation = await callRpc(selectionClient, "Select", { requestId, budget: Number(budget) });
  while (!operation.done) {
    const waitRequest = { name: operation.name, timeout: { seconds: 5 } };
    operation = await callRpc(operationsClient, "WaitOperation", waitRequest);
  }
  if (operation.error) throw new Error(operation.error.message);
  return callRpc(selectionClient, "GetBatch", { id: requestId });
}

/** Return the version of the served model, or 0 before the first training run. */
async function getServedVersion() {
  const { models } = await callRpc(selectionClient, "GetStatus", {});
  return models[0]?.version ?? 0;
}

/** Download the chips of a batch, each of which arrives in one or more parts, and count them. */
async function countChips(batchId) {
  let chipCount = 0;
  for await (const part of selectionClient.StreamChips({ batch: batchId })) {
    if (part.lastPart) chipCount += 1;
  }
  return chipCount;
}

/** Return a labelled object for each box that overlaps the window of `pick`. */
function labelPick(pick, boxesByScene) {
  const { col, row, width, height } = pick.window;
  return (boxesByScene[pick.scene] ?? [])
    .map(([minX, minY, maxX, maxY]) => ({ minX, minY, maxX, maxY }))
    .filter((box) => box.minX < col + width && box.maxX > col)
    .filter((box) => box.minY < row + height && box.maxY > row)
    .map((box) => ({ className: CLASS_NAME, image: pick.scene, box }));
}

await callRpc(selectionClient, "AddScenes", { paths: [sceneDirectory], classes: [CLASS_NAME] });
const initialVersion = await getServedVersion();
const { batch, picks } = await selectBatch();
const chipCount = await countChips(batch.id);

const boxesByScene = JSON.parse(readFileSync(boxesPath, "utf8"));
const objects = picks.flatMap((pick) => labelPick(pick, boxesByScene));
const submitRequest = { batch: batch.id, allReviewed: true, labels: { objects } };
const { done: donePickCount } = await callRpc(selectionClient, "SubmitLabels", submitRequest);

while ((await getServedVersion()) === initialVersion) await sleep(POLL_INTERVAL_MS);
const { batch: nextBatch } = await selectBatch();
console.log(JSON.stringify({ chipCount, donePickCount, nextBatch }));
selectionClient.close();
operationsClient.close();
