// node check.mjs PLAIN.wasm SIMD.wasm SCALAR.wasm [MODEL.bnn INPUT LENGTH]
//
// Prints the desktop example's lines from the first build. The other two have `all-kernels`: checks
// them against the fixtures, and reports their speed on the MNIST network, or on a model of your own with one input.

import assert from "node:assert/strict";
import { readFileSync, readdirSync } from "node:fs";
import { load } from "./model.mjs";

const FIXTURES = new URL("../../tests/fixtures/models/", import.meta.url);
const fixture = (name) => readFileSync(new URL(name, FIXTURES));
const [plain, simd, scalar] = process.argv.slice(2, 5).map((path) => new WebAssembly.Module(readFileSync(path)));

const models = readdirSync(FIXTURES).filter((name) => name.endsWith(".json"));
assert(models.length > 0);
for (const module of [simd, scalar]) {
  for (const name of models) {
    const recorded = JSON.parse(fixture(name));
    const run = await load(module, fixture(name.replace(".json", ".bnn")), recorded.batch, Object.values(recorded.sizes ?? {}));
    for (const { inputs, outputs } of [recorded, ...(recorded["later runs"] ?? [])]) {
      const results = run(inputs);
      for (const [output, wanted] of Object.entries(outputs)) {
        const close = (x, at) => Math.abs(results[output][at] - x) <= 1e-4 * Math.max(Math.abs(x), 1);
        assert(wanted.every(close), `${name}, ${output}: ${results[output]}`);
      }
    }
  }
  await assert.rejects(load(module, fixture("fashion.bnn").subarray(0, 100)), /truncated/);
}

for (const name of ["open_sizes.bnn", "stream.bnn"]) {
  await assert.rejects(load(plain, fixture(name)), /needs the `open-sizes` feature/);
}

const [classify, images] = [await load(plain, fixture("fashion.bnn")), fixture("fashion.images")];
for (let start = 0; start < images.length; start += 784) {
  const outputs = classify({ image: images.subarray(start, start + 784) });
  console.log(`${outputs.class[0]} [${outputs.probabilities.join(", ")}]`);
}

const [path, input = "image", length = 784] = process.argv.slice(5);
const file = path ? readFileSync(path) : fixture("fashion.bnn");
const inputs = { [input]: Uint8Array.from({ length: Number(length) }, (_, at) => images[at % images.length]) };
const runs = [await load(simd, file), await load(scalar, file)];
const best = runs.map(() => Infinity);
for (const end = performance.now() + 2000; performance.now() < end; ) {
  runs.forEach((run, build) => {
    const start = performance.now();
    run(inputs);
    best[build] = Math.min(best[build], performance.now() - start);
  });
}
const [fast, slow] = best.map((time) => time.toFixed(3));
console.error(`best run: ${fast} ms with SIMD128, ${slow} ms without (${(best[1] / best[0]).toFixed(2)}x)`);
