//! Times QuickNet with its float layers in int8 against itself in `f32`, on one thread and in turns.
//! Arguments name layers to keep in float. With `--layers`, it also prints each kernel's time.

use std::time::{Duration, Instant};

use bitgrad_autograd::{Device, Result, Tensor, Vars, internal};
use bitgrad_export::Int8Options;
use bitgrad_runtime::Runner;
use bitgrad_runtime::internal::{description, executable, run_timed};
use bitgrad_zoo::Architecture;

const IMAGE: [usize; 3] = [224, 224, 3];
const TURNS: usize = 100;
const RUNS: usize = 3;

fn main() -> Result<()> {
    let (flags, kept): (Vec<_>, Vec<_>) = std::env::args().skip(1).partition(|it| it == "--layers");
    let mut vars = Vars::new(Device::cpu(), 0);
    let net = Architecture::QuickNet.build(vars.scope("net"), IMAGE, 1000);
    let float = bitgrad_export::export(&net, &vars, IMAGE)?;
    let image = Tensor::random_normal([&[1], &IMAGE[..]].concat(), 1);
    let options = kept.into_iter().fold(Int8Options::new(), Int8Options::keep_float);
    let (int8, _) = float.to_int8([Ok(vec![image.clone()])], &options)?;

    let pixels = image.to_vec::<f32>();
    let mut runners = [float.to_model()?.runner(1)?, int8.to_model()?.runner(1)?];
    let mut times = [(); 2].map(|()| Vec::new());
    for _ in 0..TURNS {
        for (runner, times) in runners.iter_mut().zip(&mut times) {
            // The first run of a turn brings the weights back into the caches.
            runner.run(&pixels)?;
            for _ in 0..RUNS {
                let start = Instant::now();
                runner.run(&pixels)?;
                times.push(start.elapsed());
            }
        }
    }
    let medians = times.map(|mut times| *times.select_nth_unstable(TURNS * RUNS / 2).1);
    for ((name, runner), median) in ["f32", "int8"].iter().zip(&mut runners).zip(medians) {
        if !flags.is_empty() {
            print_layers(runner, &image)?;
        }
        let size = runner.model().as_bytes().len() as f64 / f64::from(1 << 20);
        println!("{name}: {median:.3?}, {size:.2} MiB");
    }
    println!("int8 has {:.3} times the speed", medians[0].div_duration_f64(medians[1]));
    Ok(())
}

fn print_layers(runner: &mut Runner, image: &Tensor) -> Result<()> {
    let bytes = internal::bytes(image).unwrap_or_default();
    let nodes = executable(runner).plan().graph().nodes().to_vec();
    let mut times = vec![Duration::ZERO; nodes.len()];
    for _ in 0..TURNS {
        run_timed(runner, &[bytes], &mut times)?;
    }
    for (position, (node, time)) in nodes.iter().zip(times).enumerate() {
        let kernel = executable(runner).kernel_name(position);
        let layer = &description(runner.model()).layers[node.tag as usize].name;
        println!("{:>10.1?}  {layer}: {kernel}", time / TURNS as u32);
    }
    Ok(())
}
