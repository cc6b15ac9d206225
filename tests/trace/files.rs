//! Saving and streaming.

use std::assert_matches;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Duration;

use gpuprof::Error;
use gpuprof::trace::{Activity, Export, Journal, Kinds, Sink, Summarizer, Tracer, scope, trace};
use gpuprof::watch::{Field, Route, Watch};
use sim::{Holder, Test, control};

use crate::common::Vectors;
use crate::driver::{Gpu, eventually};
use crate::support::{Spin, events, kernel_count, launch_many, read_json, validate};
use crate::test;

pub fn tests() -> Vec<Test> {
    vec![
        test!(streamed_saved_and_converted_files_agree),
        test!(a_bad_name_or_place_is_refused_at_the_start),
        test!(a_full_disk_spoils_no_earlier_file),
        test!(a_failed_start_leaves_no_file).simulator_only(),
        test!(saving_follows_a_link_and_keeps_the_mode),
        test!(an_exit_completes_the_file_as_cut_short),
        test!(a_kill_leaves_a_readable_journal),
        test!(readings_are_counter_tracks_of_their_gpu).simulator_only(),
        test!(hta_reads_two_ranks_of_every_kind_of_record).simulator_only().timeout(Duration::from_secs(900)),
        Test::role("forgets", forgets),
    ]
}

fn names_in(folder: &Path) -> Vec<String> {
    let mut names: Vec<_> = fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap())
        .collect();
    names.sort();
    names
}

fn convert(journal: &Path, sink: &mut impl Sink) {
    let mut journal = Journal::open(journal).unwrap();
    while let Some(batch) = journal.next_batch().unwrap() {
        sink.write(journal.info(), &batch).unwrap();
    }
    assert_eq!(journal.progress(), 1.0);
    sink.finish(journal.info()).unwrap();
}

fn streamed_saved_and_converted_files_agree() {
    let (gpu, folder) = (Gpu::new(0), tempfile::tempdir().unwrap());
    let file = |name| folder.path().join(name);
    let tracer =
        Tracer::new().rank(3).stream_to(file("streamed.JSON.GZ")).stream_to(file("streamed.gpuprof"));
    let ((), trace) = tracer.look_back(Duration::MAX).run(|| {
        let (_outer, _inner) = (scope("outer"), scope("\"rank\": 9\n\\"));
        launch_many(&gpu, 3000);
    });
    let (trace, mut summarizer) = (trace.unwrap(), Summarizer::new());
    trace.save(file("saved.json")).unwrap();
    convert(&file("streamed.gpuprof"), &mut Export::create(file("converted.json")).unwrap());
    convert(&file("streamed.gpuprof"), &mut summarizer);

    let saved = read_json(&file("saved.json"));
    assert!(saved == read_json(&file("streamed.JSON.GZ")) && saved == read_json(&file("converted.json")));
    assert_eq!(&summarizer.summary(), trace.summary());
    assert_eq!((events(&saved, "kernel").len(), &saved["distributedInfo"]["rank"]), (3000, &3.into()));
    for category in ["user_annotation", "gpu_user_annotation"] {
        let mut names: Vec<_> = events(&saved, category).iter().map(|event| event["name"].as_str()).collect();
        names.sort();
        assert_eq!(names, [Some("\"rank\": 9\n\\"), Some("outer")]);
    }
    assert_eq!(names_in(folder.path()).len(), 4);

    convert(&file("streamed.gpuprof"), &mut summarizer);
    let both = summarizer.summary();
    assert_eq!((kernel_count(&both), both.scope(["outer"]).unwrap().count, both.gpus.len()), (6000, 2, 2));
}

fn a_bad_name_or_place_is_refused_at_the_start() {
    let folder = tempfile::tempdir().unwrap();
    let start = |name: &str| Tracer::new().stream_to(folder.path().join(name)).start().unwrap_err();
    fs::write(folder.path().join("earlier.gpuprof"), "mine").unwrap();
    fs::create_dir(folder.path().join("folder.json")).unwrap();
    assert!(
        ["trace.txt", "trace", "trace.gz"].iter().all(|name| matches!(start(name), Error::InvalidInput(_)))
    );
    assert!(
        ["no/trace.json", "earlier.gpuprof", "folder.json"]
            .iter()
            .all(|n| matches!(start(n), Error::Io { .. }))
    );
    assert_matches!(Journal::open(folder.path().join("earlier.gpuprof")), Err(Error::InvalidInput(_)));
    assert_matches!(Tracer::new().kinds(Kinds::empty()).start(), Err(Error::InvalidInput(_)));
    let summarised = Tracer::new().summary_only().run(|| ()).1.unwrap();
    assert_matches!(summarised.save(folder.path().join("empty.json")), Err(Error::InvalidInput(_)));
    assert_eq!(names_in(folder.path()), ["earlier.gpuprof", "folder.json"]);
}

fn a_full_disk_spoils_no_earlier_file() {
    let (gpu, folder) = (Gpu::new(0), tempfile::tempdir().unwrap());
    let names = ["trace.json", "trace.json.gz", "trace.pftrace"];
    names.iter().for_each(|name| fs::write(folder.path().join(name), "earlier").unwrap());
    let kept = trace(|| launch_many(&gpu, 20_000)).1.unwrap();
    // SAFETY: the pointer is valid. A write past the limit then fails, as on a full disk.
    unsafe {
        libc::signal(libc::SIGXFSZ, libc::SIG_IGN);
        libc::setrlimit(libc::RLIMIT_FSIZE, &libc::rlimit { rlim_cur: 100_000, rlim_max: 100_000 });
    }
    for file in names.map(|name| folder.path().join(name)) {
        let streamed = Tracer::new().stream_to(&file).run(|| launch_many(&gpu, 20_000)).1.map(drop);
        for result in [kept.save(&file), streamed] {
            assert_matches!(&result, Err(Error::Io { path, .. }) if *path == file);
        }
        assert_eq!(fs::read(&file).unwrap(), b"earlier");
    }
    assert_eq!(names_in(folder.path()), names);
}

fn a_failed_start_leaves_no_file() {
    let folder = tempfile::tempdir().unwrap();
    control::fail("cuptiActivityEnable", 999, 3);
    let tracer =
        Tracer::new().stream_to(folder.path().join("a.json")).stream_to(folder.path().join("a.gpuprof"));
    assert!(tracer.start().is_err());
    assert_eq!(names_in(folder.path()), [""; 0]);
}

fn saving_follows_a_link_and_keeps_the_mode() {
    let folder = tempfile::tempdir().unwrap();
    let (link, file) = (folder.path().join("latest.json"), folder.path().join("private.json"));
    fs::write(&file, "earlier").unwrap();
    fs::set_permissions(&file, fs::Permissions::from_mode(0o600)).unwrap();
    std::os::unix::fs::symlink(&file, &link).unwrap();
    trace(|| ()).1.unwrap().save(&link).unwrap();
    assert!(link.is_symlink() && events(&read_json(&file), "kernel").is_empty());
    assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o777, 0o600);
}

/// Streams five kernels to the file named, forgets its guards, and exits when released.
fn forgets() {
    let tracer = Tracer::new().flush_every(Duration::ZERO).stream_to(std::env::args_os().nth(3).unwrap());
    std::mem::forget((tracer.start().unwrap(), scope("forgotten")));
    launch_many(&Gpu::new(0), 5);
    sim::hold();
    std::process::exit(0);
}

fn an_exit_completes_the_file_as_cut_short() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("trace.json");
    Holder::start(sim::role("forgets").arg(&file)).unwrap().release().unwrap();
    let file = read_json(&file);
    assert_eq!(
        ["kernel", "user_annotation", "gpu_user_annotation"].map(|kind| events(&file, kind).len()),
        [5, 1, 1]
    );
    assert_eq!(file["gpuprof"]["cut_short"], true);
}

fn a_kill_leaves_a_readable_journal() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("trace.gpuprof");
    let holder = Holder::start(sim::role("forgets").arg(&file)).unwrap();
    let read = || {
        let mut summarizer = Summarizer::new();
        convert(&file, &mut summarizer);
        summarizer.summary()
    };
    eventually("a periodic flush", || Journal::open(&file).is_ok() && kernel_count(&read()) == 5);
    drop(holder);
    let summary = read();
    assert!(summary.cut_short && summary.to_string().ends_with("The trace was cut short."));
    assert_eq!(summary.scope(["forgotten"]).unwrap().total, summary.total());
}

/// Short traces, whose correlation ids are fewer than their events.
fn hta_reads_two_ranks_of_every_kind_of_record() {
    let folder = tempfile::tempdir().unwrap();
    for rank in 0..2 {
        let tracer = Tracer::new().rank(rank).stream_to(folder.path().join(format!("{rank}.json")));
        let (worked, traced) = tracer.run(|| {
            let mut vectors = Vectors::new()?;
            (0..30).try_for_each(|_| (scope("step"), vectors.add()).1)?;
            vectors.verify(4)
        });
        assert!(worked.is_ok() && traced.is_ok());
    }
    let found = validate("hta", folder.path());
    assert_eq!(found["ranks"], serde_json::json!([0, 1]));
    assert!(found["kernels"]["COMPUTATION vector_add"].as_f64().unwrap() > 0.0, "{found}");
    assert_eq!(
        found["kernels"].as_object().unwrap().len(),
        4,
        "a kernel, two kinds of copy and a memset: {found}"
    );
}

fn readings_are_counter_tracks_of_their_gpu() {
    let (gpu, folder) = (Gpu::new(0), tempfile::tempdir().unwrap());
    let (json, perfetto) = (folder.path().join("trace.json"), folder.path().join("trace.pftrace"));
    let recording = Tracer::new().stream_to(&json).look_back(Duration::MAX).start().unwrap();
    let watch =
        Watch::new([Field::SM_ACTIVE]).every(Duration::from_millis(100)).route(Route::Nvml).start().unwrap();
    Spin::new(&gpu).launch(Duration::from_secs(1), 0);
    let readings: Vec<_> = watch.take(3).map(Result::unwrap).collect();
    readings[..2].iter().for_each(|reading| recording.add_reading(reading).unwrap());
    let mut trace = recording.finish().unwrap();
    trace.add_reading(&readings[2]);
    trace.save(&perfetto).unwrap();

    let counters: Vec<_> =
        trace.records().filter(|record| matches!(record.activity, Activity::Counter(_))).collect();
    let last_began =
        (readings[2].time() - readings[2].interval()).duration_since(std::time::UNIX_EPOCH).unwrap();
    assert_eq!(counters.iter().map(|counter| counter.start).max(), Some(last_began));
    let json = read_json(&json);
    let samples: Vec<_> =
        json["traceEvents"].as_array().unwrap().iter().filter(|event| event["ph"] == "C").collect();
    assert_eq!(samples.len(), 2);
    let is_sm_active = |value: &serde_json::Value| (value.as_f64().unwrap() - 0.8).abs() < 1e-6;
    assert!(
        samples.iter().all(|e| e["name"] == "SMACT" && e["pid"] == 0 && is_sm_active(&e["args"]["value"]))
    );
    let perfetto = validate("perfetto", &perfetto);
    let samples = perfetto["counters"].as_array().unwrap();
    assert_eq!(samples.len(), 3);
    assert!(
        samples.iter().all(|e| e["track"] == "GPU 0 (Simulated H100)/SMACT" && is_sm_active(&e["value"]))
    );
}
