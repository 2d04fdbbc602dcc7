//! What the mutation tests and the fuzzer do with a file.

use bitgrad_cpu::Cpu;
use bitgrad_runtime::internal::{at_example_sizes, runner_on};
use bitgrad_runtime::{DType, Error, Limits, Model, Port, Values};

/// Small, so that a run of whatever is let through is short.
pub const MAX_MEMORY: u64 = 8 << 20;

/// Loads the file, and runs it on zeros on each of `cpus`. Open axes get two sizes, and a stream goes on
/// from a state that was saved.
pub fn exercise(file: &[u8], cpus: impl IntoIterator<Item = Cpu>) -> Result<(), Error> {
    let limits = Limits::default().max_memory(MAX_MEMORY).max_work(1 << 20);
    let model = at_example_sizes(&Model::from_bytes_within(file, limits)?)?;
    let doubled = |axis| Some((axis, model.axis_size(axis)?.saturating_mul(2)));
    let doubled: Vec<_> = model.open_axes().filter_map(doubled).collect();
    let larger = model.with_sizes(&doubled).ok().filter(|_| !doubled.is_empty());
    let batch = model.fixed_batch_size().unwrap_or(2);
    for cpu in cpus {
        for model in [&model].into_iter().chain(&larger) {
            let mut runner = runner_on(model, batch, cpu)?;
            with_zeros(model, batch, |inputs| runner.run_named(inputs).map(drop))?;
            if model.has_state() {
                runner.restore_state(&runner.save_state()).expect("it has just been saved");
                with_zeros(model, batch, |inputs| runner.run_named(inputs).map(drop))?;
            }
        }
    }
    Ok(())
}

/// Gives `run` a batch of zeros for each input.
pub fn with_zeros<T>(model: &Model, batch: usize, run: impl FnOnce(&[(&str, Values)]) -> T) -> T {
    let len = |port: &Port| batch * port.size();
    let bytes = |port: &Port| len(port) * if port.dtype() == DType::U8 { 1 } else { 4 };
    let zeros = vec![0i32; model.inputs().iter().map(bytes).max().unwrap_or(0).div_ceil(4)];
    let values = |port: &Port| match port.dtype() {
        DType::F32 => Values::new(&bytemuck::cast_slice::<_, f32>(&zeros)[..len(port)]),
        DType::U8 => Values::new(&bytemuck::cast_slice::<_, u8>(&zeros)[..len(port)]),
        DType::I8 => Values::new(&bytemuck::cast_slice::<_, i8>(&zeros)[..len(port)]),
        _ => Values::new(&zeros[..len(port)]),
    };
    let inputs: Vec<_> = model.inputs().iter().map(|port| (port.name(), values(port))).collect();
    run(&inputs)
}
