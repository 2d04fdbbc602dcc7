//! Sections, open sizes and state, in files that ask for the impossible.

use bitgrad_runtime::internal::{Description, Operator, Size, Term, read, seal, write};
use bitgrad_runtime::{DType, Error, ErrorKind, Limits, Model, Values};

use crate::exercise::with_zeros;
use crate::support::{capped, fixture};

fn edited(name: &str, edit: impl FnOnce(&mut Description)) -> Vec<u8> {
    let file = fixture(&format!("{name}.bnn"));
    let (mut description, data) = read(&file).unwrap();
    edit(&mut description);
    write(&description, &file[data..])
}

#[track_caller]
fn assert_refused(file: Vec<u8>, kind: ErrorKind, cause: &str) {
    let prepare = move || {
        let model = Model::from_bytes(&file)?;
        let sizes: Vec<_> = model.open_axes().map(|axis| (axis, 4)).collect();
        model.with_sizes(&sizes)?.runner(1).map(drop)
    };
    let error: Error = capped(1 << 20, prepare).unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(cause), "{error}");
}

#[test]
fn sections_rise_and_hold_what_they_claim() {
    let with = |description: &[u8]| {
        let mut file = [&fixture("stream.bnn")[..24], description].concat();
        seal(&mut file);
        file
    };
    assert_refused(with(&[2, 4, 1, 0, 4, 1, 0]), ErrorKind::Format, "out of order");
    assert_refused(with(&[1, 4, 2, 0, 0]), ErrorKind::Format, "longer than what it holds");
    assert_refused(with(&[1, 4, 1, 1, 0, 0, 0, 0]), ErrorKind::Format, "ends early");
    assert_refused(with(&[1, 5, 0xff, 0x7f]), ErrorKind::Format, "ends early");
    assert_refused(with(&[1, 100, 0]), ErrorKind::Unsupported, "section 100, which needs a newer");
}

#[test]
fn impossible_sizes_are_refused() {
    let refused = |edit: fn(&mut Description), cause| {
        assert_refused(edited("open_sizes", edit), ErrorKind::Format, cause);
    };
    refused(|m| m.axes[0].multiple = 0, "impossible open sizes");
    refused(|m| m.axes[1].name = "height".into(), "two axes are named");
    refused(|m| m.axes = vec![m.axes[0].clone(); 33], "impossible open sizes");
    refused(|m| m.inputs[0].shape[0] = Size::BATCH, "impossible open sizes");
    refused(|m| m.inputs[0].shape[0] = Size::Open(3), "impossible open sizes");
    refused(|m| m.size_values[0].rank = 2, "impossible open sizes");
    refused(|m| m.size_values[1].size = Size::Fixed(1 << 31), "does not fit i32");
    refused(|m| m.terms[0].left = Size::Open(3), "negative, or overflows");
    refused(|m| m.terms[1].right = Size::Fixed(0), "negative, or overflows");
    let squares = |m: &mut Description| {
        let square =
            |it| Term { operator: Operator::Multiply, left: Size::Open(it), right: Size::Open(it) };
        m.terms = (2..100).map(square).collect();
    };
    refused(squares, "damaged");
}

#[test]
fn a_size_outside_the_range_of_its_axis_is_refused() {
    let model = Model::from_bytes(&fixture("open_sizes.bnn")).unwrap();
    let ranges = ["height", "width", "depth"].map(|axis| model.axis_range(axis));
    assert_eq!(ranges, [Some(2..=usize::MAX), Some(2..=1000), None]);
    let at = |height, width| model.with_sizes(&[("height", height), ("width", width)]);
    assert!(at(5000, 1000).is_ok());
    let error = at(4, 1002).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Shape);
    assert!(error.to_string().contains("\"width\" must be at most 1000"), "{error}");
}

#[test]
fn impossible_state_is_refused() {
    let refused = |edit: fn(&mut Description), cause| {
        assert_refused(edited("stream", edit), ErrorKind::Format, cause);
    };
    refused(|m| m.states[0].next = 0, "\"hidden\" is f32[1, 4], and cannot carry");
    refused(|m| m.states[0].initial = m.states[0].next, "no constant to start from");
    refused(|m| m.states[0].initial = m.states[1].initial, "no constant to start from");
    refused(|m| m.states[1].next = 1000, "before it is defined");
    refused(|m| m.caches[0].axis = 4, "no axis 4");
    refused(|m| m.caches[0].rows = m.caches[1].rows, "cannot take");
    let resized = |capacity: usize| {
        edited("stream", |m| m.caches.iter_mut().for_each(|it| it.shape[1] = Size::Fixed(capacity)))
    };
    assert_refused(resized(0), ErrorKind::Format, "cannot be a cache");
    let (file, limits) = (resized(1 << 28), Limits::default().max_memory(1 << 30));
    let model =
        Model::from_bytes_within(&file, limits).unwrap().with_sizes(&[("length", 1)]).unwrap();
    let error = capped(1 << 20, move || model.runner(1).map(drop)).unwrap_err();
    assert!(error.to_string().contains("`max_memory`"), "{error}");
}

#[test]
fn limits_apply_at_the_sizes_that_are_asked_for() {
    let limits = Limits::default().max_work(10_000);
    let file = edited("open_sizes", |m| m.axes.iter_mut().for_each(|axis| axis.example = 1000));
    let model = Model::from_bytes_within(&file, limits).unwrap();
    let at = |size: usize| model.with_sizes(&[("height", size), ("width", size)])?.runner(1);
    assert!(at(4).is_ok());
    assert!(at(100).unwrap_err().to_string().contains("`max_work`"));
}

#[test]
fn a_saved_cache_cannot_claim_more_than_it_holds() {
    let model = Model::from_bytes(&fixture("stream.bnn")).unwrap();
    let mut runner = model.with_sizes(&[("length", 1)]).unwrap().runner(1).unwrap();
    let empty = runner.save_state();
    // The magic, the model, ten sizes, the two states, the two lengths, and the checksum.
    assert_eq!(empty.len(), 8 + 4 + 10 * 8 + (16 + 4) + 2 * 4 + 4);
    runner.run_values(&[Values::new(&[0.5f32; 4])]).unwrap();
    let before = runner.save_state();
    for length in [1, 8, u32::MAX] {
        let mut claim = empty[..empty.len() - 8].to_vec();
        claim.extend(length.to_le_bytes());
        claim.extend(crc32fast::hash(&claim).to_le_bytes());
        assert!(runner.restore_state(&claim).unwrap_err().to_string().contains("damaged"));
        assert_eq!(runner.save_state(), before);
    }
}

#[test]
fn changed_bytes_of_a_saved_state_cause_no_panic() {
    let model = Model::from_bytes(&fixture("stream.bnn")).unwrap();
    let model = model.with_sizes(&[("length", 2)]).unwrap();
    let mut runner = model.runner(1).unwrap();
    with_zeros(&model, 1, |inputs| runner.run_named(inputs).map(drop)).unwrap();
    let (saved, mut restored) = (runner.save_state(), 0);
    for at in 0..saved.len() - 4 {
        for byte in [1, 0x7f, 0xff] {
            let mut changed = saved[..saved.len() - 4].to_vec();
            changed[at] = byte;
            changed.extend(crc32fast::hash(&changed).to_le_bytes());
            restored += usize::from(runner.restore_state(&changed).is_ok());
            let _ = with_zeros(&model, 1, |inputs| runner.run_named(inputs).map(drop));
        }
    }
    assert!(restored > saved.len() && restored < 3 * (saved.len() - 4), "{restored}");
}

#[test]
fn a_stream_allocates_nothing_and_neither_does_handing_it_on() {
    let model = Model::from_bytes(&fixture("stream.bnn")).unwrap();
    let model = model.with_sizes(&[("length", 2)]).unwrap();
    let (mut fast, mut compact) = (model.runner(2).unwrap(), model.compact_runner(2).unwrap());
    let saved = fast.save_state();
    let allocated = with_zeros(&model, 2, |inputs| {
        allocation_counter::measure(|| {
            fast.run_named(inputs).unwrap();
            compact.swap_state(&mut fast).unwrap();
            compact.run_named(inputs).unwrap();
            compact.restore_state(&saved).unwrap();
            compact.reset();
        })
    });
    assert_eq!(allocated.count_total, 0);
}

#[test]
fn bytes_become_values_only_if_they_are_whole_elements() {
    let words = [0u32; 4];
    let bytes: &[u8] = bytemuck::cast_slice(&words);
    assert_eq!(Values::from_bytes(DType::F32, bytes).unwrap().as_bytes().len(), 16);
    assert_eq!(Values::from_bytes(DType::U8, &bytes[1..4]).unwrap().dtype(), DType::U8);
    assert!(Values::from_bytes(DType::I32, &bytes[..6]).is_err());
    assert!(Values::from_bytes(DType::F32, &bytes[1..5]).is_err());
    assert!(Values::from_bytes(DType::Bit, bytes).is_err());
}
