//! The desktop example on a Cortex-M4, with 64 KiB of heap and the weights in flash.

#![no_std]
#![no_main]

use core::mem::MaybeUninit;
use core::panic::PanicInfo;

use bitgrad_runtime::{Error, Model, Values};
use cortex_m_semihosting::{debug, heprintln, hprint, hprintln};
use embedded_alloc::LlffHeap;

/// Weights are read in place only if the file starts on a multiple of 4.
#[repr(C, align(4))]
struct Aligned<T: ?Sized>(T);

static MODEL: &Aligned<[u8]> =
    &Aligned(*include_bytes!("../../../tests/fixtures/models/fashion.bnn"));
static IMAGES: &[u8] = include_bytes!("../../../tests/fixtures/models/fashion.images");

const HEAP_BYTES: usize = 64 << 10;

#[global_allocator]
static HEAP: LlffHeap = LlffHeap::empty();

fn classify() -> Result<(), Error> {
    let model = Model::from_static(&MODEL.0)?;
    let mut runner = model.compact_runner(1)?;
    heprintln!("the model and its runner hold {} of {} bytes of heap", HEAP.used(), HEAP_BYTES);
    for image in IMAGES.chunks(model.inputs()[0].size()) {
        let outputs = runner.run_named(&[("image", Values::new(image))])?;
        hprint!("{} ", outputs.get::<i32>("class")?[0]);
        // In millionths, since printing a float takes 12 KiB of flash.
        for (class, probability) in outputs.get::<f32>("probabilities")?.iter().enumerate() {
            hprint!("{}{}e-6", if class == 0 { "[" } else { ", " }, (probability * 1e6) as u32);
        }
        hprintln!("]");
    }
    Ok(())
}

#[cortex_m_rt::entry]
fn main() -> ! {
    static mut MEMORY: [MaybeUninit<u8>; HEAP_BYTES] = [MaybeUninit::uninit(); HEAP_BYTES];
    // SAFETY: this runs once, before any allocation, and nothing else uses that memory.
    unsafe { HEAP.init(MEMORY.as_mut_ptr() as usize, HEAP_BYTES) };
    if let Err(error) = classify() {
        heprintln!("{}", error);
        exit(debug::EXIT_FAILURE)
    }
    exit(debug::EXIT_SUCCESS)
}

/// A build that never reads `info` holds no panic's message or place.
#[panic_handler]
fn panic(info: &PanicInfo) -> ! {
    if cfg!(debug_assertions) {
        heprintln!("{}", info);
    } else {
        heprintln!("panicked; build with debug assertions to see where");
    }
    exit(debug::EXIT_FAILURE)
}

fn exit(status: debug::ExitStatus) -> ! {
    loop {
        debug::exit(status);
    }
}
