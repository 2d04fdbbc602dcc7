// Runs a .bnn model, in a browser or in node.

const ARRAYS = { f32: Float32Array, u8: Uint8Array, i8: Int8Array, i32: Int32Array };

// Returns a function from an object of inputs to an object of outputs, each a flat array. `sizes` are
// those of the model's open axes, in order. If the model has state, each call goes on from the last.
export async function load(module, file, batch = 1, sizes = []) {
  const { exports } = await WebAssembly.instantiate(module);
  // Growing the memory detaches old views, so each use makes its own.
  const view = (type, address, length) => new ARRAYS[type](exports.memory.buffer, address >>> 0, length);
  const text = () => new TextDecoder().decode(view("u8", exports.bnn_text(), exports.bnn_text_len()));

  view("u8", exports.bnn_file(file.length), file.length).set(file);
  sizes.forEach((size) => exports.bnn_size(size));
  if (!exports.bnn_load(batch)) throw new Error(text());
  const ports = { input: [], output: [] };
  for (const line of text().split("\n").filter(Boolean)) {
    const [side, type, length, name] = line.split("\t");
    ports[side].push({ type, length: Number(length), name });
  }

  return (inputs) => {
    ports.input.forEach(({ type, length, name }, port) => {
      if (inputs[name]?.length !== length) throw new Error(`"${name}" takes ${length} values`);
      view(type, exports.bnn_input(port), length).set(inputs[name]);
    });
    if (!exports.bnn_run()) throw new Error(text());
    const copy = ({ type, length, name }, port) => [name, view(type, exports.bnn_output(port), length).slice()];
    return Object.fromEntries(ports.output.map(copy));
  };
}
