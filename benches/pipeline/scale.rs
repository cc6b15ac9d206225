//! Unusual workloads, each at two sizes, to show that time and memory grow no faster than the job.

use std::ffi::{CStr, CString};
use std::io;
use std::process::Command;
use std::time::Duration;

use gpuprof::trace::{Batch, Export, Feed, Format, Info, Journal, Sink, Summarizer, scope};

use crate::records::{Buffers, now, this_thread};
use crate::status_mib;

/// Each with the smaller of its sizes.
const CASES: [(&str, u32); 5] =
    [("kernels", 10_000), ("name-length", 500), ("scopes", 100_000), ("depth", 20_000), ("streams", 10_000)];

/// Runs each case in a process of its own, which has its own peak of memory.
pub fn all() {
    println!("Processor time in ns a launch, the journal's bytes a launch, and the growth of memory in MiB:");
    println!(
        "{:>11} {:>7} {:>7}  decode summary perfetto  chrome journal  reread   bytes  memory",
        "", "size", "launches"
    );
    for (case, size) in CASES.into_iter().flat_map(|(case, size)| [(case, size), (case, 10 * size)]) {
        let mut child = Command::new(std::env::current_exe().unwrap());
        assert!(child.args(["--case", case, &size.to_string()]).status().unwrap().success());
    }
}

/// Unlike the wall clock, it leaves out the time that a busy machine gives to others.
fn processor_time() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is valid.
    unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

fn timed<T>(total: &mut Duration, work: impl FnOnce() -> T) -> T {
    let began = processor_time();
    let output = work();
    *total += processor_time() - began;
    output
}

/// A template's mangled name, of about this length before and after demangling.
fn symbol(index: u32, length: u32) -> &'static CStr {
    let symbol = format!("_Z6kernelILi{index}E{}Evv", "N3c108BFloat16E".repeat(length as usize / 15));
    Box::leak(CString::new(symbol).unwrap().into_boxed_c_str())
}

struct Run<'a> {
    feed: &'a mut Feed,
    buffers: Buffers,
    thread: u32,
    launches: u32,
    decoding: Duration,
    sinks: [(&'a mut dyn Sink, Duration); 4],
}

impl Run<'_> {
    fn launch(&mut self, name: &'static CStr, stream: u32) {
        self.launches += 1;
        let time = now();
        self.buffers.kernel(name, stream, (time, time + 20), self.launches);
        self.buffers.call(self.thread, (time, time), self.launches);
        if self.launches.is_multiple_of(500) {
            self.pour();
        }
    }

    fn pour(&mut self) {
        let mut batches = Vec::<Batch>::new();
        timed(&mut self.decoding, || {
            for buffer in self.buffers.full.drain(..) {
                // SAFETY: `Buffers` laid the records out, and their names are leaked.
                unsafe { self.feed.buffer(&buffer, |batch| batches.push(batch)) };
            }
            assert!(self.feed.drain(|batch| batches.push(batch)).is_empty());
            self.feed.forget_scopes();
        });
        for (sink, time) in &mut self.sinks {
            timed(time, || batches.iter().for_each(|batch| sink.write(&Info::default(), batch).unwrap()));
        }
    }
}

pub fn one(feed: &mut Feed, case: &str, size: u32) {
    let (count, length, launches) = match case {
        "kernels" => (size, 443, 5 * size),
        "name-length" => (1000, size, 200_000),
        _ => (26, 443, size),
    };
    let names: Vec<_> = (0..count).map(|index| symbol(index, length)).collect();
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("trace.gpuprof");
    let (before, mut summarizer) = (status_mib("VmRSS:"), Summarizer::new());
    let mut exports = [
        Export::new(Format::Perfetto, io::sink()),
        Export::new(Format::Chrome, io::sink()),
        Export::create(&file).unwrap(),
    ];
    let [perfetto, chrome, journal] = exports.each_mut();
    let sinks =
        [&mut summarizer as &mut dyn Sink, perfetto, chrome, journal].map(|sink| (sink, Duration::ZERO));
    let (buffers, thread) = (Buffers::new(), this_thread());
    let mut run = Run { feed, buffers, thread, launches: 0, decoding: Duration::ZERO, sinks };

    let mut open = vec![scope("all")];
    for (index, name) in (0..launches).zip(names.iter().cycle()) {
        let _request = (case == "scopes").then(|| scope(format!("request {index}")));
        open.extend((case == "depth").then(|| scope("level")));
        run.launch(name, if case == "streams" { index } else { 7 });
    }
    // A vector drops the outermost first.
    timed(&mut run.decoding, || drop(open));
    run.pour();

    let finish = |(sink, mut time): (&mut dyn Sink, Duration)| {
        timed(&mut time, || sink.finish(&Info::default()).unwrap());
        time
    };
    let (decode, [mut summary, perfetto, chrome, journal]) = (run.decoding, run.sinks.map(finish));
    let (rows, mut reread) = (timed(&mut summary, || summarizer.summary().kernels), Duration::ZERO);
    assert_eq!(rows.iter().map(|row| row.count).sum::<u64>(), u64::from(launches));
    let memory = status_mib("VmHWM:") - before;
    timed(&mut reread, || {
        let mut journal = Journal::open(&file).unwrap();
        while journal.next_batch().unwrap().is_some() {}
    });

    let times = [decode, summary, perfetto, chrome, journal, reread];
    let times = times.map(|time| format!("{:8}", time.as_nanos() / u128::from(launches))).concat();
    let bytes = file.metadata().unwrap().len() / u64::from(launches);
    println!("{case:>11} {size:7} {launches:8} {times}{bytes:8}{memory:8.0}");
}
