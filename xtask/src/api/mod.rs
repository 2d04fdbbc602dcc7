//! `cargo xtask api`: the listing of all that a release has promised.

mod bindings;
mod changelog;
mod command;
mod features;
mod items;
mod listing;
mod merge;
mod rustdoc;

use std::fs;

use crate::{ApiOptions, Result, shell};
use changelog::Changelog;
use listing::Listing;

const LIBRARIES: [&str; 2] = ["bitgrad", "bitgrad-runtime"];

pub fn run(options: &ApiOptions) -> Result {
    let mut listings = Vec::new();
    for library in LIBRARIES {
        let mut lines = features::lines(library)?;
        lines.extend(items::lines(library)?);
        listings.push(Listing::new(library, lines)?);
    }
    let mut lines = features::lines("bitgrad-cli")?;
    lines.extend(command::lines()?);
    listings.push(Listing::new("command", lines)?);
    listings.push(Listing::new("c", bindings::c_lines()?)?);
    listings.push(Listing::new("python", bindings::python_lines()?)?);

    let text = fs::read_to_string(shell::root().join("CHANGELOG.md"))?;
    let changelog = Changelog::new(&text);
    let unnamed: String = listings
        .iter()
        .map(|listing| listing.show('-', &changelog.unnamed(&listing.lost())))
        .collect();
    let changes: String = listings.iter().map(Listing::changes).collect();
    if !unnamed.is_empty() {
        return Err(format!(
            "the public API has lost or changed these lines:\n{unnamed}\
             Programs that use them would break. If users gain by that, give the upgrade step in the \
             newest section of CHANGELOG.md, with each name in backticks."
        )
        .into());
    }
    if options.check && !changes.is_empty() {
        return Err(format!(
            "the public API has changed:\n{changes}\
             If that is meant to last, run `cargo xtask api` and commit api/."
        )
        .into());
    }
    if !options.check {
        fs::create_dir_all(shell::root().join("api"))?;
        listings.iter().try_for_each(Listing::save)?;
        print!("{changes}");
    }
    Ok(())
}
