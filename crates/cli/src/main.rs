//! The `bitgrad` command.

#![forbid(unsafe_code)]

fn main() -> std::process::ExitCode {
    bitgrad_cli::run(std::env::args_os()).into()
}
