use bitgrad_autograd::{DType, Error, ErrorKind, Result, Tensor};
use bitgrad_data::{Data, Dataset, Npy, write_npy};

use super::{Scratch, assert_refused, bit_flips};

fn npy(descr: &str, fortran: &str, shape: &str, values: &[u8]) -> Vec<u8> {
    let text = format!("{{'descr': {descr}, 'fortran_order': {fortran}, 'shape': ({shape}), }}\n");
    [b"\x93NUMPY\x01\x00", &(text.len() as u16).to_le_bytes()[..], text.as_bytes(), values].concat()
}

fn open(folder: &Scratch, content: &[u8]) -> Result<Npy> {
    Npy::open(folder.write("a.npy", content))
}

#[test]
fn every_real_dtype_is_read_in_both_byte_orders() {
    let cases: [(&str, &[u8], DType, f64); 12] = [
        ("b1", &[1], DType::U8, 1.0),
        ("u1", &[200], DType::U8, 200.0),
        ("i1", &(-3i8).to_le_bytes(), DType::I32, -3.0),
        ("u2", &50_000u16.to_le_bytes(), DType::I32, 50_000.0),
        ("i2", &(-300i16).to_le_bytes(), DType::I32, -300.0),
        ("u4", &70_000u32.to_le_bytes(), DType::I32, 70_000.0),
        ("i4", &(-70_000i32).to_le_bytes(), DType::I32, -70_000.0),
        ("u8", &9u64.to_le_bytes(), DType::I32, 9.0),
        ("i8", &(-9i64).to_le_bytes(), DType::I32, -9.0),
        ("f2", &[0x00, 0xbe], DType::F32, -1.5),
        ("f4", &2.5f32.to_le_bytes(), DType::F32, 2.5),
        ("f8", &0.1f64.to_le_bytes(), DType::F32, 0.1f32.into()),
    ];
    let folder = Scratch::new();
    for (code, little, dtype, value) in cases {
        let big: Vec<u8> = little.iter().rev().copied().collect();
        for (order, bytes) in [('<', little), ('>', &big)] {
            let file = npy(&format!("'{order}{code}'"), "False", "", bytes);
            let tensor = open(&folder, &file).unwrap().read().unwrap();
            assert_eq!((tensor.dtype(), tensor.rank(), tensor.item()), (dtype, 0, value), "{code}");
        }
    }
}

#[test]
fn rows_are_the_same_in_c_and_fortran_order() {
    let array = Tensor::arange(24).reshape([4, 2, 3]);
    let folder = Scratch::new();
    for (fortran, stored) in [("False", array.clone()), ("True", array.permute([2, 1, 0]))] {
        let bytes: Vec<u8> = stored.to_vec::<u8>().into_iter().flat_map(|x| [0, x]).collect();
        let file = open(&folder, &npy("'>i2'", fortran, "4, 2, 3", &bytes)).unwrap();
        assert_eq!(file.read().unwrap().to_vec::<i32>(), array.to_vec::<i32>());
        let batch = &file.batch(&[3, 0, 1]).unwrap()[0];
        assert_eq!(batch.shape(), [3, 2, 3]);
        assert_eq!(batch.to_vec::<i32>(), (18..24).chain(0..12).collect::<Vec<_>>());
        assert_refused(file.sample(4), ErrorKind::OutOfRange, &["row 4"]);
    }
}

#[test]
fn a_fortran_file_is_read_once_however_it_is_shuffled() {
    let folder = Scratch::new();
    // Rows of several tiles, and a last one that is not full.
    let array = Tensor::arange(37 * 150).reshape([37, 10, 5, 3]);
    let stored = array.permute([3, 2, 1, 0]).to_vec::<i32>();
    for width in [2, 4, 8] {
        let bytes = stored.iter().flat_map(|&x| i64::from(x).to_le_bytes().into_iter().take(width));
        let file = npy(&format!("'<i{width}'"), "True", "37, 10, 5, 3", &bytes.collect::<Vec<_>>());
        let batches = |data: Data| data.shuffled(0).batches(8);
        let read = batches(Data::new(open(&folder, &file).unwrap()));
        let expected = batches(Data::from_tensors([array.clone()]).unwrap());
        for (got, want) in read.epoch(0).zip(expected.epoch(0)) {
            assert_eq!(got.unwrap()[0].to_vec::<i32>(), want.unwrap()[0].to_vec::<i32>());
            // Any further read of the file would fail.
            folder.write("a.npy", "");
        }
    }
}

#[test]
fn a_fortran_file_of_several_blocks_keeps_its_rows() {
    // Two rows to a block of 16 MiB. Each element is marked with its row, and the last column too.
    const COLUMNS: usize = 700_000;
    let mut values = [1f64, 2.0, 3.0].map(f64::to_le_bytes).concat().repeat(COLUMNS - 1);
    values.extend([4f64, 5.0, 6.0].map(f64::to_le_bytes).concat());
    let folder = Scratch::new();
    let file = open(&folder, &npy("'<f8'", "True", &format!("3, {COLUMNS}"), &values)).unwrap();
    let file = file.with_dtype(DType::F64).unwrap();
    let ends = |rows: &Tensor| rows.slice(1, COLUMNS - 2..).to_vec::<f64>();
    assert_eq!(ends(&file.read().unwrap()), [1.0, 4.0, 2.0, 5.0, 3.0, 6.0]);
    assert_eq!(ends(&file.batch(&[2, 0]).unwrap()[0]), [3.0, 6.0, 1.0, 4.0]);
}

#[test]
fn values_never_change_silently() {
    let folder = Scratch::new();
    let big = npy("'<i8'", "False", "2,", &[1i64, 1 << 40].map(i64::to_le_bytes).concat());
    let file = open(&folder, &big).unwrap();
    assert_refused(file.read(), ErrorKind::OutOfRange, &["a.npy", "row 1", "i32"]);
    assert_eq!(
        file.with_dtype(DType::F32).unwrap().read().unwrap().to_vec::<f32>(),
        [1.0, 2f32.powi(40)]
    );
    let half = open(&folder, &npy("'<f4'", "False", "1,", &0.5f32.to_le_bytes())).unwrap();
    assert_refused(half.with_dtype(DType::I32).unwrap().read(), ErrorKind::OutOfRange, &["0.5"]);
}

#[test]
fn headers_from_python_2_are_read() {
    let folder = Scratch::new();
    for (descr, shape, want) in [("'|u1'", "2L, 3L", &[2, 3][..]), ("u'|u1'", "6L,", &[6])] {
        let file = open(&folder, &npy(descr, "False", shape, &[1, 2, 3, 4, 5, 6])).unwrap();
        let tensor = file.read().unwrap();
        assert_eq!((tensor.shape(), tensor.to_vec::<u8>()), (want, vec![1, 2, 3, 4, 5, 6]));
    }
    let unspaced = npy("'|u1'", "False", "1L2,", &[0; 12]);
    assert_refused(open(&folder, &unspaced), ErrorKind::Format, &["a.npy", "header"]);
}

#[test]
fn damage_is_refused() {
    let folder = Scratch::new();
    let good = npy("'|u1'", "False", "2, 2", &[1, 2, 3, 4]);
    for len in 1..good.len() {
        assert_refused(open(&folder, &good[..len]), ErrorKind::Format, &["a.npy", "truncated"]);
    }
    for flipped in bit_flips(&good) {
        match open(&folder, &flipped).and_then(|file| file.read()) {
            Ok(tensor) => assert_eq!(tensor.shape(), [2, 2]),
            Err(error) => assert!(error.to_string().contains("a.npy"), "{error}"),
        }
    }
    let shaped = |shape: &str| npy("'<f4'", "False", shape, &[0; 4]);
    for (content, kind, cause) in [
        (shaped("1048576, 262144"), ErrorKind::Format, "truncated"),
        (shaped("4294967296, 4294967296"), ErrorKind::Format, "too large"),
        (shaped("0xffffffffff, 0xffffffffff"), ErrorKind::Format, "shape"),
        (shaped("-1,"), ErrorKind::Format, "shape"),
        (shaped("1 1"), ErrorKind::Format, "shape"),
        (npy("[('a', '<f4')]", "False", "1,", &[0; 4]), ErrorKind::Unsupported, "records"),
        (npy("'<f4'", "0", "1,", &[0; 4]), ErrorKind::Format, "`fortran_order`"),
        (shaped("0,"), ErrorKind::Format, "too long"),
        (shaped(&"(".repeat(5000)), ErrorKind::Unsupported, "records"),
        (b"\x93NUMPY\x02\x00\xff\xff\xff\xff".to_vec(), ErrorKind::Format, "limit"),
        (b"PK\x03\x04".to_vec(), ErrorKind::Format, ".npz"),
        (b"1,2,3\n4,5,6\n".to_vec(), ErrorKind::Format, "not a .npy"),
        (npy("'|O'", "False", "1,", b"pickle"), ErrorKind::Unsupported, "|O"),
        (npy("'<c8'", "False", "1,", &[0; 8]), ErrorKind::Unsupported, "<c8"),
    ] {
        assert_refused(open(&folder, &content), kind, &["a.npy", cause]);
    }
}

#[test]
fn written_batches_are_one_array_or_nothing() {
    let folder = Scratch::new();
    let path = folder.path("out.npy");
    let batches =
        [Tensor::from([[1.0, 2.0], [3.0, 4.0]]), Tensor::from([[5.0, 6.0]]).cast(DType::BF16)];
    assert_eq!(write_npy(&path, batches.clone().map(Ok)).unwrap(), 3);

    let failure = Err(Error::new(ErrorKind::Io, "unplugged"));
    assert_refused(
        write_npy(&path, [Ok(batches[0].clone()), failure]),
        ErrorKind::Io,
        &["unplugged"],
    );
    let uneven = [Tensor::ones([1, 2]), Tensor::ones([1, 3])];
    assert_refused(write_npy(&path, uneven.map(Ok)), ErrorKind::Shape, &["f32[1, 3]"]);

    let written = npyz::NpyFile::new(std::fs::File::open(&path).unwrap()).unwrap();
    assert_eq!(written.shape(), [3, 2]);
    assert_eq!(written.into_vec::<f32>().unwrap(), [1.0, 2.0, 3.0, 4.0, 5.0, 6.0]);

    assert_eq!(write_npy(folder.path("none.npy"), []).unwrap(), 0);
    let pair = Data::zip(Npy::open(&path).unwrap(), Npy::open(folder.path("none.npy")).unwrap());
    assert_refused(pair, ErrorKind::Shape, &["3 samples with 0"]);
}
