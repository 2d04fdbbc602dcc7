//! What CI starts with `mpirun`: the checks of data-parallel training, and jobs that end badly.

use std::path::PathBuf;

use bitgrad::prelude::*;
use bitgrad::{Error, ErrorKind};
use bitgrad_tests::{distributed, distributed_checks};
use clap::{Parser, ValueEnum};

#[derive(Parser)]
enum Task {
    /// Runs every check, or those whose names contain a text.
    Checks { filter: Option<String> },
    /// Trains and saves after every batch, until the last rank fails to fetch its fifth.
    Fail { how: Failure, checkpoint: PathBuf },
    /// Prints the number of batches in a checkpoint.
    Inspect { checkpoint: PathBuf },
}

#[derive(Clone, Copy, ValueEnum)]
enum Failure {
    Error,
    Panic,
    Exit,
    ExitOnThread,
    Abort,
    Hang,
}

/// With four samples in a batch, the last rank has the last of each.
const BAD_SAMPLE: usize = 19;

impl Dataset for Failure {
    fn len(&self) -> usize {
        40
    }

    fn sample(&self, index: usize) -> Result<Vec<Tensor>> {
        match self {
            _ if index != BAD_SAMPLE => Ok(vec![Tensor::ones([256]); 2]),
            Self::Error => Err(Error::new(ErrorKind::Io, "the planted error")),
            Self::Panic => panic!("the planted panic"),
            Self::Exit => std::process::exit(0),
            Self::ExitOnThread => std::thread::spawn(|| std::process::exit(0)).join().unwrap(),
            Self::Abort => std::process::abort(),
            Self::Hang => loop {
                std::thread::park();
            },
        }
    }
}

macro_rules! listed {
    ($($name:ident)*) => { [$((stringify!($name), distributed::$name as distributed::Check)),*] };
}

fn main() -> Result<()> {
    match Task::parse() {
        Task::Checks { filter } => {
            let (ranks, mut checks) = (Ranks::join()?, distributed_checks!(listed).to_vec());
            checks.retain(|(name, _)| name.contains(filter.as_deref().unwrap_or_default()));
            for (name, check) in &checks {
                check(&ranks).map_err(|error| error.context(name))?;
            }
            println!("rank {} of {} passed {} checks", ranks.rank(), ranks.count(), checks.len());
        }
        Task::Fail { how, checkpoint } => {
            let ranks = Ranks::join()?;
            let mut vars = Vars::new(ranks.device(), 0).distributed(&ranks);
            let dense = Dense::new(vars.scope("net"), 256, 256);
            let params = vars.params("net");
            Trainer::new(dense, mean_squared_error, Adam::new(&mut vars, &params, 1e-3))
                .callback(ModelCheckpoint::every(checkpoint, 1))
                .fit(&mut vars, &Data::new(how).batches(4), 1)?;
        }
        Task::Inspect { checkpoint } => {
            println!("{}", Checkpoint::load(checkpoint)?.history().batches_done());
        }
    }
    Ok(())
}
