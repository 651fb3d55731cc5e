// Runs the model that request.json names in onnxruntime-web's wasm provider, and writes answer.json.
// A tensor is its type, its dims, and either its strings or the name of a file with its bytes.
const fs = require("node:fs");

const ARRAYS = {
  bool: Uint8Array, uint8: Uint8Array, int8: Int8Array, uint16: Uint16Array, int16: Int16Array,
  uint32: Uint32Array, int32: Int32Array, uint64: BigUint64Array, int64: BigInt64Array,
  float16: Uint16Array, float32: Float32Array, float64: Float64Array,
};
const request = JSON.parse(fs.readFileSync("request.json", "utf8"));
const ort = require(request.package);
const answer = { loaded: false, results: [] };
let written = 0;

function read({ type, dims, strings, file }) {
  return new ort.Tensor(type, strings ?? new ARRAYS[type](new Uint8Array(fs.readFileSync(file)).buffer), dims);
}

function write({ type, dims, data }) {
  if (type === "string") return { type, dims, strings: data };
  const file = `result${written++}`;
  fs.writeFileSync(file, new Uint8Array(data.buffer, data.byteOffset, data.byteLength));
  return { type, dims, file };
}

function mapped(tensors, convert) {
  return Object.fromEntries(Object.entries(tensors).map(([name, tensor]) => [name, convert(tensor)]));
}

async function main() {
  ort.env.wasm.numThreads = 1;
  // The package is given paths, since it can read a file past 2 GiB, and fs.readFileSync cannot.
  const options = { executionProviders: ["wasm"], externalData: request.data };
  const session = await ort.InferenceSession.create(request.model, options);
  answer.loaded = true;
  for (const feed of request.feeds) answer.results.push(mapped(await session.run(mapped(feed, read)), write));
}

main()
  .catch((error) => { answer.error = String(error?.message ?? error); })
  .then(() => fs.writeFileSync("answer.json", JSON.stringify(answer)));
