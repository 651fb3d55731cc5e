// Loads the model that model.json names in onnxruntime-web's wasm provider, then runs feed.json for each line of stdin.
// After the load and after each run it writes answer.json, and says so.
// A tensor is its type, its dims, and either its strings or the name of a file with its bytes.
const fs = require("node:fs");
const readline = require("node:readline");

const ARRAYS = {
  bool: Uint8Array, uint8: Uint8Array, int8: Int8Array, uint16: Uint16Array, int16: Int16Array,
  uint32: Uint32Array, int32: Int32Array, uint64: BigUint64Array, int64: BigInt64Array,
  float16: Uint16Array, float32: Float32Array, float64: Float64Array,
};
const request = JSON.parse(fs.readFileSync("model.json", "utf8"));
const ort = require(request.package);

function read({ type, dims, strings, file }) {
  return new ort.Tensor(type, strings ?? new ARRAYS[type](new Uint8Array(fs.readFileSync(file)).buffer), dims);
}

function write({ type, dims, data }, number) {
  if (type === "string") return { type, dims, strings: data };
  const file = `output${number}`;
  fs.writeFileSync(file, new Uint8Array(data.buffer, data.byteOffset, data.byteLength));
  return { type, dims, file };
}

function mapped(tensors, convert) {
  return Object.fromEntries(Object.entries(tensors).map(([name, tensor], at) => [name, convert(tensor, at)]));
}

async function answer(action) {
  const result = await action().catch((error) => ({ error: String(error?.message ?? error) }));
  fs.writeFileSync("answer.json", JSON.stringify(result));
  console.log("zoomake: answered");
}

async function main() {
  let session;
  await answer(async () => {
    ort.env.wasm.numThreads = request.threads;
    const idle = process.memoryUsage.rss();
    // The package is given paths, since it can read a file past 2 GiB, and fs.readFileSync cannot.
    const options = { executionProviders: ["wasm"], externalData: request.data };
    session = await ort.InferenceSession.create(request.model, options);
    return { pid: process.pid, idle };
  });
  for await (const _ of readline.createInterface({ input: process.stdin })) {
    const feed = JSON.parse(fs.readFileSync("feed.json", "utf8"));
    await answer(async () => {
      const inputs = mapped(feed, read);
      const started = performance.now();
      const outputs = await session.run(inputs);
      return { seconds: (performance.now() - started) / 1000, outputs: mapped(outputs, write) };
    });
  }
}

main();
