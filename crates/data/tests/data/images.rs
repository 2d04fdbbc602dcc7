use std::fs;
use std::io::Cursor;
use std::path::{Path, PathBuf};

use bitgrad_autograd::ErrorKind;
use bitgrad_data::{Data, Images};
use image::ImageFormat::{self, Jpeg, Png};
use image::{Rgb, RgbImage};

use super::{Scratch, assert_refused, bit_flips};

fn encoded(image: &RgbImage, format: ImageFormat) -> Vec<u8> {
    let mut bytes = Cursor::new(Vec::new());
    image.write_to(&mut bytes, format).unwrap();
    bytes.into_inner()
}

fn plain(width: u32, colour: [u8; 3], format: ImageFormat) -> Vec<u8> {
    encoded(&RgbImage::from_pixel(width, 8, Rgb(colour)), format)
}

/// Written by `record.py` beside it.
fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/images").join(name)
}

/// `picture` of `record.py`.
fn picture(height: u32, width: u32) -> RgbImage {
    let value = |x, y, channel: u32| (x * (37 + 20 * channel) + y * 101 + x * y % 7 * 29) as u8;
    RgbImage::from_fn(width, height, |x, y| Rgb([0, 1, 2].map(|channel| value(x, y, channel))))
}

#[test]
fn pixels_keep_their_place() {
    let folder = Scratch::new();
    let path = folder
        .write("a.png", encoded(&RgbImage::from_fn(3, 2, |x, y| Rgb([x as u8, y as u8, 9])), Png));
    let image = Images::new([2, 3, 3]).read(&path).unwrap();
    assert_eq!(image.to_vec::<u8>(), [0, 0, 9, 1, 0, 9, 2, 0, 9, 0, 1, 9, 1, 1, 9, 2, 1, 9]);
    let red = folder.write("red.jpg", plain(5, [255, 0, 0], Png));
    assert_eq!(Images::new([1, 2, 1]).read(&red).unwrap().to_vec::<u8>(), [76, 76]);
    assert_refused(Images::new([1, 2, 5]).read(&red), ErrorKind::Shape, &["[1, 2, 5]"]);
}

#[test]
fn a_photo_is_turned_upright() {
    let jpeg =
        encoded(&RgbImage::from_fn(16, 8, |x, _| Rgb([if x < 8 { 0 } else { 255 }; 3])), Jpeg);
    let quarter_turn =
        b"\xff\xe1\0\x22Exif\0\0MM\0*\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0\x06\0\0\0\0\0\0";
    let folder = Scratch::new();
    let path = folder.write("a.jpg", [&jpeg[..2], quarter_turn, &jpeg[2..]].concat());
    let pixels = Images::new([16, 8, 1]).read(path).unwrap().to_vec::<u8>();
    assert!(pixels[..64].iter().all(|&x| x < 5) && pixels[64..].iter().all(|&x| x > 250));
}

#[test]
fn subfolders_are_classes_and_decoding_waits() {
    let folder = Scratch::new();
    let images = Images::new([2, 2, 1]);
    assert_refused(images.folder(folder.path("")), ErrorKind::Format, &["no subfolders"]);
    folder.write("dog/old/1.PNG", plain(3, [30; 3], Png));
    folder.write("dog/z.png", "not decoded until it is needed");
    folder.write("cat/2.jpeg", plain(16, [128; 3], Jpeg));
    folder.write("cat/1.png", plain(9, [10; 3], Png));
    for litter in ["cat/._1.png", "cat/Thumbs.db", ".cache/1.png", "__MACOSX/a", "README"] {
        folder.write(litter, "x");
    }
    let found = images.folder(folder.path("")).unwrap();
    assert_eq!(found.classes(), ["cat", "dog"]);
    let batches = Data::new(found).batches(3);
    let batch = batches.get(0, 0).unwrap();
    assert_eq!(batch[0].to_vec::<u8>(), [[10; 4], [128; 4], [30; 4]].concat());
    assert_eq!(batch[1].to_vec::<i32>(), [0, 0, 1]);
    assert_refused(batches.get(0, 1), ErrorKind::Format, &["z.png", "not a PNG, JPEG"]);

    folder.write("eel/notes.txt", "x");
    assert_refused(images.folder(folder.path("")), ErrorKind::Format, &["eel", "no PNG, JPEG"]);
    folder.write("a.png", "x");
    assert_refused(images.folder(folder.path("")), ErrorKind::Format, &["a.png", "no class"]);
}

#[test]
fn damage_is_refused() {
    let folder = Scratch::new();
    let images = Images::new([8, 8, 3]);
    let read = |content: &[u8]| images.read(folder.write("a.img", content));
    let (png, jpeg) = (plain(8, [1, 2, 3], Png), plain(8, [1, 2, 3], Jpeg));
    // The last 12 bytes of a PNG follow its pixels.
    for file in [&png[..png.len() - 12], &jpeg] {
        for len in 0..file.len() {
            assert_refused(read(&file[..len]), ErrorKind::Format, &["a.img"]);
        }
    }
    for tensor in bit_flips(&png).filter_map(|flipped| read(&flipped).ok()) {
        assert_eq!(tensor.to_vec::<u8>(), [1, 2, 3].repeat(64));
    }
    let mut huge = jpeg.clone();
    let frame = huge.windows(2).position(|marker| marker == [0xff, 0xc0]).unwrap();
    huge[frame + 5..][..4].fill(0xf0);
    assert_refused(read(&huge), ErrorKind::Format, &["max_bytes"]);
}

#[test]
fn every_format_is_found_by_its_content_and_read_whole() {
    let (folder, images, pixels) =
        (Scratch::new(), Images::new([6, 5, 3]), picture(6, 5).into_raw());
    for (number, format) in ["bmp", "gif", "tiff", "webp"].into_iter().enumerate() {
        let file = fs::read(fixture(&format!("small.{format}"))).unwrap();
        folder.write(&format!("all/{number}"), &file);
        folder.write(&format!("all/{number}.download"), &file);
        for len in 0..file.len() {
            match images.read(folder.write("cut", &file[..len])) {
                Ok(read) => assert_eq!(read.to_vec::<u8>(), pixels, "{len} bytes of the {format}"),
                Err(error) => assert!(error.to_string().contains("cut: "), "{error}"),
            }
        }
    }
    folder.write("all/png", encoded(&picture(6, 5), Png));
    for (name, text) in [("a.csv", "BMI,age,weight\n"), ("b.csv", "P1,P2\n"), ("c", "")] {
        folder.write(&format!("all/{name}"), text);
    }
    let found = Images::list(folder.path("all")).unwrap();
    assert_eq!(found.len(), 9);
    for path in found {
        assert_eq!(images.read(&path).unwrap().to_vec::<u8>(), pixels, "{path:?}");
    }
    let lossy = images.read(fixture("lossy.webp")).unwrap().to_vec::<u8>();
    assert!(lossy.iter().zip([200, 100, 50].repeat(30)).all(|(got, want)| got.abs_diff(want) < 4));
}

#[test]
fn an_image_that_cannot_be_read_is_named_and_never_passed_over() {
    let files: [(&str, &[u8]); 6] = [
        ("IMG_1.HEIC", b"anything"),
        ("phone", b"\0\0\0\x18ftypheic\0\0\0\0"),
        ("web", b"\0\0\0\x1cftypavif\0\0\0\0"),
        ("face", b"P5\n1 1\n255\n\x07"),
        ("empty.webp", b""),
        ("missing.jpg", b"<html>404</html>"),
    ];
    for (name, content) in files {
        let folder = Scratch::new();
        folder.write("cat/good.png", plain(1, [0; 3], Png));
        folder.write(&format!("cat/{name}"), content);
        let data = Data::new(Images::new([1, 1, 1]).folder(folder.path("")).unwrap());
        assert_refused(data.tensors(), ErrorKind::Format, &[name]);
    }
    let folder = Scratch::new();
    let path = folder.path("depth.tiff");
    image::Rgb32FImage::from_pixel(1, 1, Rgb([0.5, 200.0, 0.0])).save(&path).unwrap();
    assert_refused(Images::new([1, 1, 3]).read(path), ErrorKind::OutOfRange, &["depth", "200"]);
}

#[cfg(unix)]
#[test]
fn links_are_followed_but_not_in_circles() {
    use std::os::unix::fs::symlink;
    let folder = Scratch::new();
    folder.write("elsewhere/1.png", plain(1, [0; 3], Png));
    fs::create_dir(folder.path(".set")).unwrap();
    symlink(folder.path("elsewhere"), folder.path(".set/cat")).unwrap();
    symlink("nothing", folder.path("elsewhere/.#lock")).unwrap();
    assert_eq!(Images::list(folder.path(".set")).unwrap(), [folder.path(".set/cat/1.png")]);
    symlink(folder.path(".set"), folder.path("elsewhere/up")).unwrap();
    assert_refused(Images::list(folder.path(".set")), ErrorKind::Format, &["up", "leads back"]);
    assert_refused(Images::list(folder.path(".absent")), ErrorKind::Io, &[".absent"]);
}

#[test]
fn a_class_list_decides_the_labels() {
    let (folder, images) = (Scratch::new(), Images::new([1, 1, 1]));
    for name in ["cat/1.png", "dog/1.png"] {
        folder.write(name, plain(1, [0; 3], Png));
    }
    folder.write("ant/notes.txt", "none yet");
    let read = |classes: &[&str]| images.folder_with_classes(folder.path(""), classes);
    let found = read(&["dog", "ant", "bee", "cat"]).unwrap();
    assert_eq!(found.classes(), ["dog", "ant", "bee", "cat"]);
    assert_eq!(Data::new(found).tensors().unwrap()[1].to_vec::<i32>(), [3, 0]);
    assert_refused(read(&["cat", "Dog"]), ErrorKind::Mismatch, &["`dog` is not in the list"]);
    assert_refused(read(&["cat", "dog", "cat"]), ErrorKind::Usage, &["`cat` is listed twice"]);
}

#[test]
fn imagenet_preprocessing_is_larq_zoos() {
    let folder = Scratch::new();
    let some = [0, 1].into_iter().chain((9..222).step_by(17)).chain([222, 223]).collect();
    for (image, size, kept) in
        [(picture(301, 404), 224, some), (picture(31, 20), 16, Vec::from_iter(0..16))]
    {
        let path = folder.write("a.bmp", encoded(&image, ImageFormat::Bmp));
        let got = Images::new([size, size, 3]).imagenet().read(path).unwrap().to_vec::<f32>();
        let pixels = kept.iter().flat_map(|y| kept.iter().map(move |x| y * size + x));
        let got: Vec<f32> = pixels.flat_map(|at| got[at * 3..][..3].to_vec()).collect();
        let file = fs::read(fixture(&format!("imagenet_{size}.npy"))).unwrap();
        let want: Vec<f32> = npyz::NpyFile::new(&file[..]).unwrap().into_vec().unwrap();
        assert_eq!(got.len(), want.len());
        for (got, want) in got.into_iter().zip(want) {
            assert!((got - want).abs() < 1e-5, "{got} for {want}, at the size {size}");
        }
    }
}

#[test]
fn imagenet_preprocessing_keeps_the_proportions_of_any_size() {
    // For a height of 32, half of the largest window stays: 32 by 64 pixels, which need no resizing.
    let (folder, image) = (Scratch::new(), picture(100, 128));
    let path = folder.write("a.bmp", encoded(&image, ImageFormat::Bmp));
    let got = Images::new([32, 64, 3]).imagenet().read(&path).unwrap().to_vec::<f32>();
    for (at, pixel) in (0..).zip(got.chunks(3)) {
        let red = f32::from(image.get_pixel(32 + at % 64, 34 + at / 64)[0]);
        assert!((pixel[0] - (red / 255.0 - 0.485) / 0.229).abs() < 1e-5);
    }
    assert_refused(Images::new([8, 8, 1]).imagenet().read(path), ErrorKind::Shape, &["width, 3]"]);
}
