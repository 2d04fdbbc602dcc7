//! Runs one model at a time for `model.mjs`, which reads and writes this module's memory.
//!
//! A function that returns `false` has left its message in the text, which otherwise describes the
//! ports.

use std::cell::RefCell;
use std::fmt::Write;

use bitgrad_runtime::{DType, Error, ErrorKind, Model, Runner, Values};
use bytemuck::cast_slice;

#[derive(Default)]
struct State {
    file: Vec<u8>,
    /// That of each open axis, in the model's order.
    sizes: Vec<usize>,
    runner: Option<Runner>,
    /// Words, so that they are aligned for every type.
    inputs: Vec<Vec<u32>>,
    /// Where the last run left each output.
    outputs: Vec<*const u8>,
    text: String,
}

thread_local!(static STATE: RefCell<State> = RefCell::default());

impl State {
    fn load(&mut self, batch: usize) -> Result<(), Error> {
        let model = Model::from_bytes(&std::mem::take(&mut self.file))?;
        let sizes: Vec<_> = model.open_axes().zip(self.sizes.drain(..)).collect();
        let model = model.with_sizes(&sizes)?;
        self.runner = Some(model.runner(batch)?);
        self.inputs = model.inputs().iter().map(|port| vec![0; batch * port.size()]).collect();
        self.text.clear();
        for (side, ports) in [("input", model.inputs()), ("output", model.outputs())] {
            for port in ports {
                let (len, name) = (batch * port.size(), port.name().escape_debug());
                let _ = writeln!(self.text, "{side}\t{}\t{len}\t{name}", port.dtype());
            }
        }
        Ok(())
    }

    fn run(&mut self) -> Result<(), Error> {
        let runner = self
            .runner
            .as_mut()
            .ok_or_else(|| Error::new(ErrorKind::Usage, "no model is loaded"))?;
        let mut inputs = Vec::new();
        for (port, words) in runner.model().inputs().iter().zip(&self.inputs) {
            let len = if matches!(port.dtype(), DType::U8 | DType::I8) {
                words.len()
            } else {
                4 * words.len()
            };
            inputs.push(Values::from_bytes(port.dtype(), &cast_slice(words)[..len])?);
        }
        let outputs = runner.run_values(&inputs)?;
        self.outputs = outputs.iter().map(|(_, values)| values.as_bytes().as_ptr()).collect();
        Ok(())
    }
}

fn attempt(work: impl FnOnce(&mut State) -> Result<(), Error>) -> bool {
    STATE.with_borrow_mut(|state| {
        work(state).map_err(|error| state.text = error.to_string()).is_ok()
    })
}

// SAFETY, for each `no_mangle`: nothing else in the module has a name that starts with `bnn_`.

/// Room for the file that `bnn_load` will read.
#[unsafe(no_mangle)]
extern "C" fn bnn_file(len: usize) -> *mut u8 {
    STATE.with_borrow_mut(|state| {
        state.file = vec![0; len];
        state.file.as_mut_ptr()
    })
}

/// Gives the next open axis its size.
#[unsafe(no_mangle)]
extern "C" fn bnn_size(size: usize) {
    STATE.with_borrow_mut(|state| state.sizes.push(size));
}

#[unsafe(no_mangle)]
extern "C" fn bnn_load(batch: usize) -> bool {
    attempt(|state| state.load(batch))
}

#[unsafe(no_mangle)]
extern "C" fn bnn_input(port: usize) -> *mut u32 {
    STATE.with_borrow_mut(|state| state.inputs[port].as_mut_ptr())
}

#[unsafe(no_mangle)]
extern "C" fn bnn_run() -> bool {
    attempt(State::run)
}

#[unsafe(no_mangle)]
extern "C" fn bnn_output(port: usize) -> *const u8 {
    STATE.with_borrow(|state| state.outputs[port])
}

#[unsafe(no_mangle)]
extern "C" fn bnn_text() -> *const u8 {
    STATE.with_borrow(|state| state.text.as_ptr())
}

#[unsafe(no_mangle)]
extern "C" fn bnn_text_len() -> usize {
    STATE.with_borrow(|state| state.text.len())
}
