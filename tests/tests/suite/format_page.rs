//! `docs/formats.md` lists every code that a `.bnn` file can hold, under its own number.

use bitgrad_ir::{Binary, Enumeration, Pooling, Reduction, Repr, Requirement, Unary};
use bitgrad_runtime::internal::{Operator, SECTIONS, Tag};

const PAGE: &str = include_str!("../../../docs/formats.md");

#[track_caller]
fn assert_stated(text: String) {
    assert!(PAGE.contains(&text), "docs/formats.md must say {text:?}");
}

fn row(tag: Tag) -> String {
    format!("\n| {} | {} |", tag.code(), tag.name())
}

fn codes<T: Enumeration>() -> String {
    let codes = T::ALL.iter().map(|variant| format!("{} {}", variant.code(), variant.name()));
    codes.collect::<Vec<_>>().join(", ")
}

#[test]
fn every_tag_has_its_row() {
    Tag::ALL.iter().for_each(|&tag| assert_stated(row(tag)));
}

#[test]
fn every_section_has_its_row() {
    for (tag, field) in SECTIONS {
        assert_stated(format!("\n| {tag} | {} |", field.replace('_', " ")));
    }
}

#[test]
fn every_list_of_codes_is_whole() {
    assert_stated(format!("{} {} |", row(Tag::Unary), codes::<Unary>()));
    assert_stated(format!("{} {} |", row(Tag::Binary), codes::<Binary>()));
    assert_stated(format!("{} {};", row(Tag::Reduce), codes::<Reduction>()));
    assert_stated(format!("{} {};", row(Tag::Pool), codes::<Pooling>()));
    assert_stated(format!("{} {} |", row(Tag::Assert), codes::<Requirement>()));
    assert_stated(format!("on two sizes: {}.", codes::<Operator>()));
    assert_stated(format!("| dtype | A number: {} |", codes::<Repr>()));
}
