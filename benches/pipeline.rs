//! What a record costs from CUPTI's buffer to a summary or a file, beside the bare loop over the same buffers.
//!
//! It needs no GPU: the buffers are made here, and NVIDIA's own `cuptiActivityGetNextRecord` walks them. Each member but
//! `walk` decodes the records, finds their scopes, and gives them to a new sink. Exports go nowhere.
//!
//! With `--stream`, it instead streams 100 million records through all the sinks, and prints the peak memory. With
//! `--scale`, it times workloads of unusual shapes.

#[path = "pipeline/records.rs"]
mod records;
#[path = "pipeline/scale.rs"]
mod scale;

use std::ffi::{CStr, CString};
use std::hint::black_box;
use std::io::{self, Write};
use std::time::{Duration, Instant};

use criterion::{Criterion, Throughput};
use gpuprof::trace::{Export, Feed, Format, Info, Kinds, Sink, Summarizer, scope};
use records::{Buffers, Walker, now, this_thread};

/// A model's steps: 24 layers of 26 kernels with names of 443 characters, as in a PyTorch trace, over two streams.
struct Model {
    names: Vec<&'static CStr>,
    correlation: u32,
    gpu_time: u64,
    thread: u32,
}

impl Model {
    fn new() -> Self {
        let name = |index| {
            let name = format!("void at::native::kernel_{index:02}<{}>(int)", "c10::BFloat16, ".repeat(28));
            &*Box::leak(CString::new(&name[..443]).unwrap().into_boxed_c_str())
        };
        Self { names: (0..26).map(name).collect(), correlation: 0, gpu_time: now(), thread: this_thread() }
    }

    fn step(&mut self, buffers: &mut Buffers) {
        let _step = scope("step");
        for _ in 0..24 {
            let _layer = scope("layer");
            let called = now();
            for (index, name) in self.names.iter().enumerate() {
                self.correlation += 1;
                let jitter = u64::from(self.correlation.wrapping_mul(2_654_435_761) >> 22);
                let start = self.gpu_time + 1000;
                self.gpu_time = start + 2000 * (1 + index as u64) + jitter;
                buffers.kernel(
                    name,
                    if index % 8 == 7 { 13 } else { 7 },
                    (start, self.gpu_time),
                    self.correlation,
                );
                buffers.call(self.thread, (called, called + 1), self.correlation);
            }
        }
    }
}

struct Null<'a>(&'a mut u64);

impl Write for Null<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        *self.0 += black_box(bytes).len() as u64;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn pour(feed: &mut Feed, buffers: &Buffers, sinks: &mut [&mut dyn Sink]) {
    let info = Info::default();
    let mut emit = |batch| sinks.iter_mut().for_each(|sink| sink.write(&info, &batch).unwrap());
    for buffer in &buffers.full {
        // SAFETY: `Buffers` laid the records out, and their names are leaked.
        unsafe { feed.buffer(buffer, &mut emit) };
    }
    assert!(feed.drain(emit).is_empty());
}

const MEMBERS: [&str; 5] = ["walk", "summary", "perfetto", "chrome", "journal"];

/// One pass over the buffers. It returns the bytes written.
fn run(member: &str, walker: &Walker, feed: &mut Feed, buffers: &Buffers) -> u64 {
    let mut bytes = 0;
    let format = match member {
        "walk" => {
            buffers.full.iter().for_each(|buffer| walker.walk(buffer, |record| _ = black_box(record)));
            return 0;
        }
        "summary" => {
            let mut summarizer = Summarizer::new();
            pour(feed, buffers, &mut [&mut summarizer]);
            let summary = summarizer.summary();
            assert_eq!(summary.scope(["step", "layer"]).map(|layer| layer.total), Some(summary.total()));
            return 0;
        }
        "perfetto" => Format::Perfetto,
        "chrome" => Format::Chrome,
        _ => Format::Journal,
    };
    let mut export = Export::new(format, Null(&mut bytes));
    pour(feed, buffers, &mut [&mut export]);
    export.finish(&Info::default()).unwrap();
    drop(export);
    bytes
}

fn stream(feed: &mut Feed) {
    let (mut model, mut buffers, mut summarizer) = (Model::new(), Buffers::new(), Summarizer::new());
    let (mut chrome, mut perfetto) =
        (Export::new(Format::Chrome, io::sink()), Export::new(Format::Perfetto, io::sink()));
    while buffers.records < 100_000_000 {
        buffers.full.clear();
        model.step(&mut buffers);
        pour(feed, &buffers, &mut [&mut summarizer, &mut chrome, &mut perfetto]);
        feed.forget_scopes();
    }
    let kernels: u64 = summarizer.summary().kernels.iter().map(|kernel| kernel.count).sum();
    assert_eq!(2 * kernels, buffers.records);
    println!(
        "{} records streamed; the process's peak memory was {:.1} MiB",
        buffers.records,
        status_mib("VmHWM:")
    );
}

fn status_mib(key: &str) -> f64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let kib = status
        .lines()
        .find_map(|line| line.strip_prefix(key)?.trim().strip_suffix(" kB")?.parse::<f64>().ok());
    kib.unwrap() / 1024.0
}

fn main() {
    let mut feed = Feed::new(Kinds::default()).unwrap_or_else(|_| {
        // SAFETY: there is no other thread yet.
        unsafe {
            std::env::set_var("GPUPROF_CUPTI_LIB", sim::Cupti::V13_0.library().expect("NVIDIA's wheel"))
        };
        Feed::new(Kinds::default()).unwrap()
    });
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    match &arguments.iter().map(String::as_str).filter(|&argument| argument != "--bench").collect::<Vec<_>>()
        [..]
    {
        ["--stream"] => return stream(&mut feed),
        ["--scale"] => return scale::all(),
        ["--case", case, size] => return scale::one(&mut feed, case, size.parse().unwrap()),
        _ => {}
    }
    let (walker, mut model, mut buffers) = (Walker::new(), Model::new(), Buffers::new());
    (0..48).for_each(|_| model.step(&mut buffers));

    let mut criterion = Criterion::default().configure_from_args();
    let mut group = criterion.benchmark_group("pipeline");
    group.throughput(Throughput::Elements(buffers.records));
    for member in MEMBERS {
        group.bench_function(member, |bencher| bencher.iter(|| run(member, &walker, &mut feed, &buffers)));
    }
    group.finish();
    criterion.final_summary();

    if arguments.iter().any(|argument| argument == "--bench") {
        // Interleaved, so that a busy machine slows all alike.
        let mut best = [(Duration::MAX, 0); MEMBERS.len()];
        for (member, at) in (0..60).flat_map(|_| MEMBERS.into_iter().zip(0..)) {
            // The bare walk waits on memory alone, so a cold cache would slow it most, and flatter the ratios.
            (0..4).for_each(|_| _ = run("walk", &walker, &mut feed, &buffers));
            let began = Instant::now();
            let bytes = run(member, &walker, &mut feed, &buffers);
            best[at] = best[at].min((began.elapsed(), bytes));
        }
        println!("The best of 60 interleaved rounds, for each record:");
        for (member, (time, bytes)) in MEMBERS.into_iter().zip(best) {
            let (ns, ratio) =
                (time.as_nanos() as f64 / buffers.records as f64, time.div_duration_f64(best[0].0));
            println!("{member:>9} {ns:6.1} ns {ratio:5.1}x walk {:4} bytes", bytes.div_ceil(buffers.records));
        }
    }
}
