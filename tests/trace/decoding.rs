//! Made-up records through NVIDIA's real libcupti, the decoder and the exporters.

use std::assert_matches;
use std::cell::RefCell;
use std::collections::HashSet;
use std::ffi::{CStr, CString};
use std::sync::atomic::{AtomicU32, Ordering};

use cupti_sys::*;
use gpuprof::trace::{
    Activity, Batch, Export, Feed, Format, Info, Journal, Kinds, Losses, Sink, Summarizer, scope,
};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use serde_json::Value;
use sim::{Cupti, Test};

use crate::records::{Buffers, now, this_thread};
use crate::support::{events, kernel_count, path, validate};
use crate::test;

pub fn tests() -> Vec<Test> {
    let with = |release: Cupti| {
        let name = format!("decoding::any_records_are_kept_or_counted_on_{release:?}");
        Test::new(name, move || any_records_are_kept_or_counted(release))
    };
    let others = [
        test!(slices_in_any_order_keep_their_times_in_perfetto),
        test!(a_damaged_or_cut_journal_is_an_error_or_a_prefix),
        test!(an_unknown_kind_is_counted),
        test!(scopes_are_found_after_correlation_ids_wrap),
        test!(scopes_that_overflow_the_log_are_counted_and_never_guessed),
        test!(scopes_entered_and_left_in_any_order_match_a_model),
        test!(any_markers_and_descriptions_give_valid_files),
        test!(a_hundred_thousand_kernels_and_long_names),
        test!(files_hold_a_name_or_a_deep_nest_about_once),
    ];
    // The later releases answer nothing without a driver.
    Cupti::SIMULATED
        .into_iter()
        .map(with)
        .chain(others)
        .map(|test| test.without_node().simulator_only())
        .collect()
}

fn feed(release: Cupti) -> Feed {
    feed_of(release, Kinds::all())
}

fn feed_of(release: Cupti, kinds: Kinds) -> Feed {
    // SAFETY: there is no other thread.
    unsafe { std::env::set_var("GPUPROF_CUPTI_LIB", release.library().unwrap()) };
    Feed::new(kinds).unwrap()
}

fn runner(cases: u32) -> TestRunner {
    TestRunner::new(Config {
        cases,
        rng_seed: RngSeed::Fixed(4),
        failure_persistence: None,
        ..Config::default()
    })
}

fn leak(name: impl Into<Vec<u8>>) -> &'static CStr {
    Box::leak(CString::new(name).unwrap().into_boxed_c_str())
}

fn decode(feed: &mut Feed, buffers: &Buffers) -> (Vec<Batch>, Losses) {
    let mut batches = Vec::new();
    // SAFETY: `Buffers` laid the records out, and their names are leaked.
    buffers.full.iter().for_each(|buffer| unsafe { feed.buffer(buffer, |batch| batches.push(batch)) });
    let losses = feed.drain(|batch| batches.push(batch));
    (batches, losses)
}

fn write(batches: &[Batch], sink: &mut impl Sink) {
    batches.iter().for_each(|batch| sink.write(&Info::default(), batch).unwrap());
    sink.finish(&Info::default()).unwrap();
}

fn export(batches: &[Batch], format: Format) -> Vec<u8> {
    let mut bytes = Vec::new();
    write(batches, &mut Export::new(format, &mut bytes));
    bytes
}

fn read_journal(bytes: &[u8]) -> gpuprof::Result<(Vec<Batch>, bool)> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    let mut journal = Journal::open(&file)?;
    let batches = std::iter::from_fn(|| journal.next_batch().transpose()).collect::<gpuprof::Result<_>>()?;
    Ok((batches, journal.info().cut_short))
}

/// Pushes a record of arbitrary bytes, after `fix` has made its pointers valid.
fn push_any<T: Copy>(
    buffers: &mut Buffers,
    kind: CUpti_ActivityKind,
    words: &[u64; 32],
    fix: impl FnOnce(&mut T),
) {
    assert!(size_of::<T>() <= size_of_val(words));
    // SAFETY: it fits, and any bytes make a record.
    let mut record = unsafe { words.as_ptr().cast::<T>().read() };
    fix(&mut record);
    buffers.push(kind, record);
}

fn any_record() -> impl Strategy<Value = (u8, [u64; 32], Vec<u8>)> {
    let word = prop_oneof![Just(0), Just(u64::MAX), 0..12u64, Just(1 | 1 << 32), any::<u64>()];
    let name = prop_oneof![any::<String>().prop_map(String::into_bytes), any::<Vec<u8>>()];
    (
        0..8u8,
        prop::array::uniform32(word),
        name.prop_map(|name| name.into_iter().filter(|&byte| byte != 0).collect()),
    )
}

fn fill(records: &[(u8, [u64; 32], Vec<u8>)]) -> Buffers {
    let mut buffers = Buffers::new();
    for (kind, words, name) in records {
        let (b, name) = (&mut buffers, leak([b"k", &name[..]].concat()).as_ptr());
        match kind {
            0 | 1 => {
                push_any(b, CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, words, |r: &mut CUpti_ActivityKernel8| {
                    r.name = name
                })
            }
            2 => push_any::<CUpti_ActivityMemcpy5>(b, CUPTI_ACTIVITY_KIND_MEMCPY, words, |_| {}),
            3 => push_any::<CUpti_ActivityMemcpyPtoP4>(b, CUPTI_ACTIVITY_KIND_MEMCPY2, words, |_| {}),
            4 => push_any::<CUpti_ActivityMemset4>(b, CUPTI_ACTIVITY_KIND_MEMSET, words, |_| {}),
            5 => push_any::<CUpti_ActivityMemory3>(b, CUPTI_ACTIVITY_KIND_MEMORY2, words, |_| {}),
            6 => push_any::<CUpti_ActivitySynchronization>(
                b,
                CUPTI_ACTIVITY_KIND_SYNCHRONIZATION,
                words,
                |_| {},
            ),
            _ => push_any(b, CUPTI_ACTIVITY_KIND_RUNTIME, words, |r: &mut CUpti_ActivityAPI| r.cbid %= 2000),
        }
    }
    buffers
}

fn any_records_are_kept_or_counted(release: Cupti) {
    let feed = RefCell::new(feed(release));
    let check = |records: Vec<(u8, [u64; 32], Vec<u8>)>| {
        let (batches, losses) = decode(&mut feed.borrow_mut(), &fill(&records));
        let decoded: Vec<_> = batches.iter().flat_map(Batch::records).collect();
        prop_assert_eq!(decoded.len() as u64 + losses.unfinished + losses.dropped, records.len() as u64);

        // A kernel's start and end are its third and fourth words.
        let whole =
            records.iter().filter(|(kind, words, _)| *kind < 2 && words[2] != 0 && words[3] >= words[2]);
        let expected: Vec<_> =
            whole.map(|(.., name)| format!("k{}", String::from_utf8_lossy(name))).collect();
        let chrome = export(&batches, Format::Chrome);
        let parsed = serde_json::from_slice(&chrome).unwrap();
        let names: Vec<_> =
            events(&parsed, "kernel").iter().map(|event| event["name"].as_str().unwrap()).collect();
        prop_assert_eq!(names, expected.clone());

        let mut summarizer = Summarizer::new();
        write(&batches, &mut summarizer);
        prop_assert_eq!(kernel_count(&summarizer.summary()), expected.len() as u64);
        let tables = format!("{0}{0:#}", summarizer.summary());
        prop_assert!(!tables.chars().any(|c| c.is_control() && c != '\n'));

        let (again, cut_short) = read_journal(&export(&batches, Format::Journal)).unwrap();
        prop_assert!(!cut_short && export(&again, Format::Chrome) == chrome);
        prop_assert!(export(&again, Format::Perfetto) == export(&batches, Format::Perfetto));
        Ok(())
    };
    runner(100).run(&prop::collection::vec(any_record(), 0..60), check).unwrap();
}

fn slices_in_any_order_keep_their_times_in_perfetto() {
    let (feed, file) = (RefCell::new(feed(Cupti::V13_0)), tempfile::NamedTempFile::new().unwrap());
    let check = |mut slices: Vec<(u64, u64)>| {
        let mut buffers = Buffers::new();
        for &(start, length) in &slices {
            buffers.kernel(leak(format!("{start} {length}")), 7, (start, start + length), 0);
        }
        std::fs::write(&file, export(&decode(&mut feed.borrow_mut(), &buffers).0, Format::Perfetto)).unwrap();
        let read = validate("perfetto", file.path());
        let mut found = Vec::new();
        for slice in read["slices"].as_array().unwrap() {
            let (start, length) = (slice["start"].as_u64().unwrap(), slice["duration"].as_u64().unwrap());
            prop_assert_eq!(slice["name"].as_str().unwrap(), format!("{start} {length}"));
            found.push((start, length));
        }
        found.sort_unstable();
        slices.sort_unstable();
        prop_assert_eq!(found, slices);
        Ok(())
    };
    runner(4).run(&prop::collection::vec((1..400u64, 0..12u64), 1500..2000), check).unwrap();
}

fn a_damaged_or_cut_journal_is_an_error_or_a_prefix() {
    let (mut feed, mut batches) = (feed(Cupti::V13_0), Vec::new());
    for correlation in 1..=3 {
        let (mut buffers, scopes) = (Buffers::new(), [scope("outer"), scope("inner")]);
        buffers.kernel(c"kernel", 7, (now(), now() + 5), correlation);
        buffers.call(this_thread(), (now(), now()), correlation);
        drop(scopes);
        batches.extend(decode(&mut feed, &buffers).0);
    }
    let whole = export(&batches, Format::Journal);
    let mut longest = None;
    for length in 0..whole.len() {
        let read = read_journal(&whole[..length]).ok().map(|(batches, cut_short)| (cut_short, batches.len()));
        assert!(read >= longest && read.is_none_or(|(cut_short, _)| cut_short));
        longest = read;
    }
    assert_eq!(longest, Some((true, batches.len())));

    let refused = std::cell::Cell::new(0);
    let check = |changes: Vec<(usize, u8)>| {
        let mut damaged = whole.clone();
        changes.into_iter().for_each(|(at, byte)| damaged[at] = byte);
        match read_journal(&damaged) {
            Ok((batches, _)) => {
                write(&batches, &mut Summarizer::new());
                export(&batches, Format::Perfetto);
                prop_assert!(
                    serde_json::from_slice::<serde_json::Value>(&export(&batches, Format::Chrome)).is_ok()
                );
            }
            Err(_) => refused.set(refused.get() + 1),
        }
        Ok(())
    };
    runner(2000).run(&prop::collection::vec((0..whole.len(), any::<u8>()), 1..4), check).unwrap();
    assert!((100..2000).contains(&refused.get()));
}

fn an_unknown_kind_is_counted() {
    let (mut feed, mut buffers) = (feed(Cupti::V13_0), Buffers::new());
    buffers.kernel(c"before", 7, (1, 2), 0);
    buffers.full[0].extend([9999; 64]);
    let (batches, losses) = decode(&mut feed, &buffers);
    assert_matches!(batches[0].records().next().unwrap().activity, Activity::Kernel(_));
    assert!(losses.unreadable_bytes >= 512, "{losses}");
}

fn scopes_are_found_after_correlation_ids_wrap() {
    let (mut feed, mut before, mut after) =
        (feed_of(Cupti::V13_0, Kinds::default()), Buffers::new(), Buffers::new());
    before.call(this_thread(), (now(), now()), u32::MAX);
    decode(&mut feed, &before);
    let _late = scope("late");
    after.kernel(c"kernel", 7, (1, 2), 1);
    after.full.push(Vec::new());
    after.call(this_thread(), (now(), now()), 1);
    let (batches, losses) = decode(&mut feed, &after);
    let kernel = batches.iter().flat_map(Batch::records).find(|record| record.name == "kernel").unwrap();
    assert_eq!((path(&kernel), losses), ("late".to_owned(), Losses::default()));
}

fn scopes_that_overflow_the_log_are_counted_and_never_guessed() {
    let (mut feed, outer) = (feed(Cupti::V13_0), scope("outer"));
    let (mut first, mut second) = (Buffers::new(), Buffers::new());
    launch(&mut first, c"kernel", 7);
    (0..500_000).for_each(|_| drop(scope("brief")));
    let last = scope("last");
    launch(&mut first, c"kernel", 7);
    let (mut batches, losses) = decode(&mut feed, &first);
    launch(&mut second, c"kernel", 7);
    drop((last, outer));
    batches.extend(decode(&mut feed, &second).0);

    let records = || batches.iter().flat_map(Batch::records);
    let scopes: Vec<_> = records().filter(|record| record.name == "kernel").map(|r| path(&r)).collect();
    assert_eq!((scopes, losses.unknown_scope), (["outer", "", "outer/last"].map(String::from).to_vec(), 1));
    let stays = records().filter(|record| matches!(record.activity, Activity::Scope(_))).count() as u64;
    assert!(losses.dropped > 0 && stays + losses.dropped == 500_002, "{stays} kept, {losses}");
}

/// A kernel of this name, launched now.
fn launch(buffers: &mut Buffers, name: &'static CStr, stream: u32) {
    static CORRELATION: AtomicU32 = AtomicU32::new(1);
    let (time, correlation) = (now(), CORRELATION.fetch_add(1, Ordering::Relaxed));
    buffers.kernel(name, stream, (time, time + 5), correlation);
    buffers.call(this_thread(), (time, time), correlation);
    // On a coarse clock, the next scope would otherwise seem to hold the call.
    while now() == time {}
}

fn scopes_entered_and_left_in_any_order_match_a_model() {
    let (feed, all) = (RefCell::new(feed(Cupti::V13_0)), RefCell::new(Vec::new()));
    let check = |steps: Vec<(u8, prop::sample::Index)>| {
        let (mut buffers, mut open, mut expected) = (Buffers::new(), Vec::new(), Vec::new());
        for (number, (step, which)) in steps.iter().enumerate() {
            let current = open.last().map(|(path, _): &(String, _)| path.clone());
            match step {
                0..3 => {
                    let path = current.map_or(number.to_string(), |outer| format!("{outer}/{number}"));
                    open.push((path, scope(number.to_string())));
                }
                3 if !open.is_empty() => drop(open.remove(which.index(open.len()))),
                4 => drop(open.pop()),
                _ => {
                    launch(&mut buffers, c"kernel", which.index(3) as u32);
                    expected.push(current.unwrap_or_default());
                }
            }
        }
        drop(open);
        let (batches, losses) = decode(&mut feed.borrow_mut(), &buffers);
        let (again, _) = read_journal(&export(&batches, Format::Journal)).unwrap();
        let kernels = again.iter().flat_map(Batch::records).filter(|record| record.name == "kernel");
        prop_assert_eq!(
            (kernels.map(|kernel| path(&kernel)).collect::<Vec<_>>(), losses),
            (expected, Losses::default())
        );
        all.borrow_mut().extend(batches);
        Ok(())
    };
    runner(60).run(&prop::collection::vec((0..7u8, any::<prop::sample::Index>()), 0..400), check).unwrap();
    assert_stays_keep_their_times_in_perfetto(&all.into_inner());
}

fn assert_stays_keep_their_times_in_perfetto(batches: &[Batch]) {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, export(batches, Format::Perfetto)).unwrap();
    let read = validate("perfetto", file.path());
    let times = |slice: &Value| ["start", "duration"].map(|key| u128::from(slice[key].as_u64().unwrap()));
    let slices = read["slices"].as_array().unwrap().iter();
    let found: HashSet<_> = slices.map(|slice| (slice["name"].as_str().unwrap(), times(slice))).collect();
    let stays: Vec<_> = batches
        .iter()
        .flat_map(Batch::records)
        .filter(|r| matches!(r.activity, Activity::Scope(_)))
        .collect();
    assert!(stays.len() > 100);
    for stay in stays {
        assert!(found.contains(&(stay.name, [stay.start.as_nanos(), stay.duration.as_nanos()])), "{stay:?}");
    }
}

/// NVTX ranges that overlap, repeat an id or lack an end, and devices and contexts of any content.
fn any_markers_and_descriptions_give_valid_files() {
    let (feed, all) = (RefCell::new(feed(Cupti::V13_0)), RefCell::new(Vec::new()));
    let check = |records: Vec<(u8, [u64; 32], Vec<u8>)>| {
        let mut buffers = Buffers::new();
        for (kind, words, name) in &records {
            let (b, name) =
                (&mut buffers, if name.is_empty() { std::ptr::null() } else { leak(&name[..]).as_ptr() });
            match kind {
                0 => push_any(b, CUPTI_ACTIVITY_KIND_DEVICE, words, |r: &mut CUpti_ActivityDevice4| {
                    r.name = name
                }),
                1 => push_any::<CUpti_ActivityContext>(b, CUPTI_ACTIVITY_KIND_CONTEXT, words, |_| {}),
                _ => push_any(b, CUPTI_ACTIVITY_KIND_MARKER, words, |r: &mut CUpti_ActivityMarker2| {
                    (r.name, r.id, r.flags.0) = (name, r.id % 4, 1 << (kind % 3));
                }),
            }
        }
        let (batches, losses) = decode(&mut feed.borrow_mut(), &buffers);
        let parsed = serde_json::from_slice(&export(&batches, Format::Chrome)).unwrap();
        let names =
            events(&parsed, "user_annotation").into_iter().map(|event| event["name"].as_str().unwrap());
        prop_assert!(
            names.eq(batches.iter().flat_map(Batch::records).map(|record| record.name)) && losses.is_empty()
        );
        all.borrow_mut().extend(batches);
        Ok(())
    };
    runner(100).run(&prop::collection::vec(any_record(), 0..60), check).unwrap();
    assert_stays_keep_their_times_in_perfetto(&all.into_inner());
}

fn files_hold_a_name_or_a_deep_nest_about_once() {
    const LAUNCHES: usize = 60_000;
    let (mut feed, mut batches, mut open) = (feed(Cupti::V13_0), Vec::new(), Vec::new());
    let names: Vec<_> = (0..4000).map(|index| leak(format!("{index:x<5000}"))).collect();
    for names in names.chunks(500).cycle().take(LAUNCHES / 500) {
        let mut buffers = Buffers::new();
        for name in names {
            open.push(scope("level"));
            launch(&mut buffers, name, 7);
        }
        batches.extend(decode(&mut feed, &buffers).0);
    }
    drop(open);
    batches.extend(decode(&mut feed, &Buffers::new()).0);
    let [journal, perfetto] = [Format::Journal, Format::Perfetto].map(|format| export(&batches, format));
    assert!(
        journal.len().max(perfetto.len()) < 5000 * names.len() + 400 * LAUNCHES,
        "{} and {}",
        journal.len(),
        perfetto.len()
    );
    assert!(export(&read_journal(&journal).unwrap().0, Format::Perfetto) == perfetto);
}

fn a_hundred_thousand_kernels_and_long_names() {
    let (mut feed, mut buffers) = (feed(Cupti::V13_0), Buffers::new());
    for index in 0..100_000u64 {
        let name = format!("{index:x<width$}", width = if index % 20 == 0 { 5000 } else { 60 });
        buffers.kernel(leak(name), 7, (1 + 10 * index, 6 + 10 * index), 0);
    }
    let (batches, mut summarizer) = (decode(&mut feed, &buffers).0, Summarizer::new());
    write(&batches, &mut summarizer);
    let summary = summarizer.summary();
    assert_eq!((summary.kernels.len(), summary.gpus[0].busy.as_nanos()), (100_000, 500_000));
    assert!(summary.to_string().len() < 4000 && summary.to_string().ends_with("and 99980 more"));
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, export(&batches, Format::Perfetto)).unwrap();
    let read = validate("perfetto", file.path());
    let names = read["slices"].as_array().unwrap().iter().map(|slice| slice["name"].as_str().unwrap());
    assert!(names.eq(batches.iter().flat_map(Batch::records).map(|record| record.name)));
}
