use bitgrad_autograd::{ErrorKind, Result};
use bitgrad_data::{Csv, Table};

use super::{Scratch, assert_refused, bit_flips};

const CLEAN: &str = "west,total_rooms,town\n-122.25,880,Ulm\n0.5,7099.5,Gent\n";
const NUMBERS: &str = "west,total_rooms\n-122.25,880\n0.5,7099.5\n";
const VALUES: [f32; 4] = [-122.25, 880.0, 0.5, 7099.5];

fn read(content: impl AsRef<[u8]>, options: impl Fn(Csv) -> Csv) -> Result<Table> {
    options(Csv::new(Scratch::new().write("a.csv", content))).read()
}

fn named(csv: Csv) -> Csv {
    csv.columns(["west", "total_rooms"])
}

#[track_caller]
fn values(content: impl AsRef<[u8]>, options: impl Fn(Csv) -> Csv) -> Vec<f32> {
    let shown = String::from_utf8_lossy(content.as_ref());
    read(&content, options).unwrap_or_else(|error| panic!("{shown:?}: {error}")).values().to_vec()
}

/// The same table, as other people save it.
fn variants(clean: &str) -> Vec<Vec<u8>> {
    let each_line =
        |change: fn(&str) -> String| clean.lines().map(|line| change(line) + "\n").collect();
    let german = clean.replace(',', ";").replace('.', ",");
    let texts = [
        clean.to_string(),
        clean.trim_end().into(),
        clean.replace('\n', "\r\n"),
        clean.replace('\n', "\r"),
        clean.replace('\n', "\n\n  \n"),
        format!("{clean},\n\n,,\n"),
        format!("# Housing\n# in 1990, by town\n{clean}"),
        clean.replace(',', ";"),
        clean.replace(',', "\t"),
        clean.replace(',', "|"),
        clean.replace(',', " , "),
        clean.replace(',', "   "),
        clean.replace('-', "−"),
        clean.replace("880", "8.8E+02"),
        clean.replace("7099", "7'099"),
        clean.replace("7099.5", "\"7,099.5\""),
        clean.replace("total_rooms", "Total Rooms "),
        clean.replace("Ulm", "\"Ulm, \"\"Old\"\"\nTown\""),
        clean.replace("Ulm", "a;b;c").replace("Gent", "d;e;f"),
        clean.to_uppercase(),
        each_line(|line| format!("{line},")),
        each_line(|line| format!("\"{}\"", line.replace(',', "\",\""))),
        format!("\u{feff}{clean}"),
        format!("sep=;\r\n{german}"),
        german.replace(';', "\t"),
        german.replace("7099", "7.099"),
        german.replace("7099", "7\u{a0}099"),
        german.clone(),
    ];
    let utf16 = |mark: &str, order: fn(u16) -> [u8; 2]| {
        format!("{mark}{}", clean.replace(',', "\t")).encode_utf16().flat_map(order).collect()
    };
    let encoded = [
        utf16("\u{feff}", u16::to_le_bytes),
        utf16("\u{feff}", u16::to_be_bytes),
        utf16("", u16::to_le_bytes),
        [b"# Z\xfcrich\n\n", clean.as_bytes()].concat(),
    ];
    texts.into_iter().map(String::into_bytes).chain(encoded).collect()
}

#[test]
fn every_way_of_saving_gives_the_clean_values() {
    let headerless = NUMBERS.split_once('\n').unwrap().1;
    for (clean, options) in
        [(CLEAN, named as fn(_) -> _), (NUMBERS, |csv| csv), (headerless, |csv| csv)]
    {
        for variant in variants(clean) {
            let shown = String::from_utf8_lossy(&variant);
            assert_eq!(values(&variant, options), VALUES, "{shown:?}");
        }
    }
}

#[test]
fn titles_are_skipped_above_a_header() {
    let titles = ["Housing in 1990\n\n", "Housing,,\n,,\n", "2024-01-02\nSource: census; 1990\n"];
    for title in titles {
        assert_eq!(values(format!("{title}{CLEAN}"), named), VALUES, "{title}");
        assert_eq!(values(format!("{title}{NUMBERS}"), |csv| csv), VALUES, "{title}");
        let headerless = read(format!("{title}1,2\n3,4\n"), |csv| csv);
        assert_refused(headerless, ErrorKind::Format, &["line 1", "no header"]);
    }
    assert_eq!(values("Housing, west\n\na;b\n1,5;2\n", |csv| csv), [1.5, 2.0]);
}

#[test]
fn numpys_savetxt_has_a_column_between_spaces() {
    for top in ["", "r g b\n", "# r g b\n", "# pixels\n"] {
        let table = read(format!("{top}10 200 255\n11 100 101\n"), |csv| csv).unwrap();
        assert_eq!(table.values().shape(), [2, 3]);
        assert_eq!(table.values().to_vec::<f32>(), [10.0, 200.0, 255.0, 11.0, 100.0, 101.0]);
    }
    assert_eq!(read("# x,y\n1,2\n", |csv| csv).unwrap().column("x").unwrap().item::<f32>(), 1.0);
}

#[test]
fn an_empty_row_above_the_last_is_a_missing_value() {
    let cases = [
        ("a,b\n1,2\n\n,\n,\n3,4\n,\n", "line 4", 2),
        ("a,b\n,\n1,2\n", "line 2", 1),
        (",\n1,2\n", "line 1", 1),
        ("1\t2\n\t\n3\t4\n", "line 2", 1),
        ("a\r\n1\r\n\r\n \r\n2\r\n\r\n", "line 3", 2),
        ("\"a\nb\"\n\n1\n", "line 3", 1),
        ("\n1\n", "line 1", 1),
        ("a\n\"\"\n1\n", "line 2", 1),
    ];
    for (content, line, dropped) in cases {
        assert_refused(read(content, |csv| csv), ErrorKind::Format, &[line, "missing"]);
        let table = read(content, |csv| csv.drop_incomplete(true)).unwrap();
        assert_eq!(table.dropped(), dropped, "{content:?}");
    }
    assert_eq!(values("\na\n1\n2\n\n\n", |csv| csv), [1.0, 2.0]);
}

#[test]
fn a_first_row_that_is_not_numbers_does_not_vanish() {
    for row in ["?,?,?", "-,-,-", "1%,2%,3%", "$1,$2,$3", "1kg,2kg,3kg", "n.a.,n.a.,n.a.", "?,,"] {
        assert_refused(read(format!("{row}\n4,5,6\n"), |csv| csv), ErrorKind::Format, &["line 1"]);
        let below_names = read(format!("a,b,c\n{row}\n4,5,6\n"), |csv| csv);
        assert_refused(below_names, ErrorKind::Format, &["line 2"]);
    }
    assert_eq!(values("area,1stFloor,rent\n4,5,6\n", |csv| csv), [4.0, 5.0, 6.0]);
}

#[test]
fn what_cannot_be_read_for_sure_names_its_line_and_cause() {
    let cases: [(&str, &[&str]); 21] = [
        ("```csv\nwest,total_rooms\n1,2\n```\n", &["line 4", "found 1"]),
        ("west,total_rooms\n1.5-,2\n", &["line 2", "1.5-", "not a number"]),
        ("west,total_rooms\n１２,2\n", &["line 2", "not a number"]),
        ("west,total_rooms\ninf,2\n", &["line 2", "finite"]),
        ("west,total_rooms\r\n\r\n1,2\r\n3,\r\n", &["line 4", "total_rooms", "missing"]),
        ("west,total_rooms\r1,2\r\r3,#DIV/0!", &["line 4", "#DIV/0!", "not a number"]),
        ("west,total_rooms\ndeg,count\n1,2\n", &["line 2", "deg"]),
        ("west,total_rooms\n(1.5),2\n", &["line 2", "not a number"]),
        ("west,total_rooms\n1e39,2\n", &["line 2", "finite"]),
        ("west,total_rooms\n1,2\n1,5,2\n", &["line 3", "expected 2 cells", "found 3"]),
        ("west,total_rooms,town\n1,2,a\n3,4,b\n1,5,2,\n", &["line 4", "found 4"]),
        ("west,total_rooms,town\n1,2,a\n3,4", &["line 3", "found 2"]),
        ("west;total_rooms\n1;1.234\n", &["line 2", "1.234", "ambiguous", "decimal_comma"]),
        ("west,total_rooms\n1,\"1,234\"\n", &["line 2", "ambiguous"]),
        ("west;total_rooms\n1,5;2\n2.5;2\n", &["line 3", "2.5", "decimal comma"]),
        ("west,total_rooms,x\n1,2,\"a\n3,4,b\n", &["line 2", "quote"]),
        ("west,total_rooms,x\n1,2,\"a\n3,4,\"b\n5,6,c\n", &["line 2", "quote"]),
        ("x,west,total_rooms\na,1,2\nb,3,4\nTotal,4,6\n", &["line 4", "total"]),
        ("west,total_rooms,west\n1,2,3\n", &["line 1", "columns 1 and 3"]),
        ("Title\nwest,rooms\n1,2\n", &["line 2", "no column \"total_rooms\"", "\"rooms\""]),
        ("west,total_rooms\n", &["no rows"]),
    ];
    for (content, phrases) in cases {
        assert_refused(read(content, named), ErrorKind::Format, &[&["a.csv"], phrases].concat());
    }
}

#[test]
fn data_is_never_taken_for_a_header_nor_a_header_for_data() {
    let cases: [(&[u8], &[&str]); 17] = [
        (b"1,2x,3\n4,5,6\n", &["line 1", "2x"]),
        (b"1,2\n3,4,5\n6,7,8\n", &["line 1", "found 2"]),
        (b"0,1,2\n0.5,1.5,2.5\n", &["line 1", "header or data"]),
        (b"0,1,2\n3,0,1\n", &["line 1", "header or data"]),
        (b"0\n7\n", &["line 1", "header or data"]),
        (b"a,b\nlow,high\n1,2\n", &["line 2", "low"]),
        (b"a,b\n1,2\n3\n4,5\n", &["line 3", "found 1"]),
        (b"10 200 255\n10 200 255\n10 200\n", &["line 3", "found 2"]),
        (b"price\n1 234\n2 345\n", &["line 1", "no header"]),
        (b",0,1\n0,5,6\n", &["line 1", "header or data"]),
        (b",a,b\n0,5,6\n", &["line 1", "row index"]),
        (b"a,b\n1,5,2,5\n3,5,4,5\n", &["line 1", "4 cells"]),
        (b"price\n1,5\n2,5\n", &["line 1", "separator"]),
        (b"", &["empty"]),
        (b"\n \n", &["no rows"]),
        (b"\x93NUMPY\x01\x00v\x00{}", &["not text"]),
        (b"PK\x03\x04", &["workbook"]),
    ];
    for (content, phrases) in cases {
        assert_refused(read(content, |csv| csv), ErrorKind::Format, phrases);
    }
}

#[test]
fn settings_decide_what_is_ambiguous() {
    assert_eq!(values("1.234;2\n", Csv::decimal_point), [1.234, 2.0]);
    assert_eq!(values("1.234;2\n", Csv::decimal_comma), [1234.0, 2.0]);
    assert_eq!(values("1.234;2\n3;0,5\n", |csv| csv), [1234.0, 2.0, 3.0, 0.5]);
    assert_eq!(values("1.234,2\n", |csv| csv), [1.234, 2.0]);
    assert_eq!(values("0,1\n0.5,1.5\n", Csv::headerless), [0.0, 1.0, 0.5, 1.5]);
    assert_eq!(values("0,1\n2,3\n", Csv::header), [2.0, 3.0]);
    assert_eq!(values(",0,1\n0,5,6\n", |csv| csv.columns(["1", "0"])), [6.0, 5.0]);
    assert_eq!(values("price\n1,5\n2\n", |csv| csv.columns(["price"])), [1.5, 2.0]);
    assert_eq!(values("price\n1,5\n", |csv| csv.separator(b';')), [1.5]);
    assert_eq!(values("x,X\n1,2\n", |csv| csv.columns(["X"])), [2.0]);
    assert_eq!(values(b"Gr\xf6\xdfe\n3\n", |csv| csv.columns(["größe"])), [3.0]);
}

#[test]
fn incomplete_rows_are_counted() {
    let content = "west,total_rooms,town\n1,,a\n2,3,\nn/a,4,b\nNaN,5,c\n";
    let table = read(content, |csv| named(csv).drop_incomplete(true)).unwrap();
    assert_eq!(
        (table.column("total_rooms").unwrap().to_vec::<f32>(), table.dropped()),
        (vec![3.0], 3)
    );
    assert_refused(table.column("town"), ErrorKind::Usage, &["town"]);
    assert_eq!(read("x\n1\n\"\"\n", |csv| csv.drop_incomplete(true)).unwrap().dropped(), 1);
}

#[test]
fn rows_stream_until_a_late_error() {
    let rows: String = (0..9000).map(|row| format!("{row};{row},5\r\n")).collect();
    let folder = Scratch::new();
    let csv = Csv::new(folder.write("a.csv", format!("a;b\r\n{rows}1;x\r\n1;2\r\n")));
    let mut batches = csv.batches(4500).unwrap();
    assert_eq!(batches.names(), ["a", "b"]);
    assert_eq!(batches.next().unwrap().unwrap().shape(), [4500, 2]);
    assert_eq!(batches.next().unwrap().unwrap().to_vec::<f32>()[8998..], [8999.0, 8999.5]);
    assert_refused(batches.next().unwrap(), ErrorKind::Format, &["a.csv", "line 9002"]);
    assert!(batches.next().is_none());
    let long = read(format!("1\n{}", "2".repeat(50_000)), |csv| csv.max_row_bytes(100));
    assert_refused(long, ErrorKind::Format, &["line 2", "max_row_bytes"]);
}

#[test]
fn no_flipped_bit_causes_a_panic() {
    for flipped in bit_flips(b"west;total_rooms\n\"1,5\";-2\n") {
        for error in [read(&flipped, named).err(), read(&flipped, |csv| csv).err()].iter().flatten()
        {
            assert_eq!(error.kind(), ErrorKind::Format, "{error}");
        }
    }
}

/// As pandas writes a frame without names after `drop(columns=0)`, or one with a column for each year.
#[test]
fn numbered_columns_need_not_start_at_0() {
    for names in ["1,2,3", "2020,2021,2022"] {
        let file = format!("{names}\n10,200,255\n");
        assert_refused(read(&file, |csv| csv), ErrorKind::Format, &["line 1", "`header`"]);
        assert_eq!(values(&file, Csv::header), [10.0, 200.0, 255.0]);
    }
    assert_eq!(values("1,2,3\n4,5,6\n", |csv| csv), [1.0, 2.0, 3.0, 4.0, 5.0, 6.0]);
}

#[test]
fn integers_are_read_exactly() {
    let table = read("a,b\n16777217,-2147483648\n2.147483647e+09,3.0\n", Csv::integers).unwrap();
    assert_eq!(table.values().to_vec::<i32>(), [16_777_217, i32::MIN, i32::MAX, 3]);
    for cell in ["2147483648", "16777217.5", "inf"] {
        let refused = read(format!("a\n1\n{cell}\n"), Csv::integers);
        assert_refused(refused, ErrorKind::Format, &["line 3", cell, "i32"]);
    }
}
