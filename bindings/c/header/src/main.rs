//! Prints `bitgrad.h`: `cargo run -p bitgrad-header > c/include/bitgrad.h`.

use std::path::Path;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let library = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let config = cbindgen::Config::from_file(library.join("header/cbindgen.toml"))?;
    let builder = cbindgen::Builder::new().with_config(config).with_src(library.join("src/lib.rs"));
    builder.generate()?.write(std::io::stdout());
    Ok(())
}
