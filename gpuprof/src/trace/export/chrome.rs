//! Chrome's JSON, with the categories, names and arguments that PyTorch's Kineto gives it.
//!
//! Events are put together from pieces: serialising each one costs four times as much.

use std::collections::BTreeSet;
use std::io;

use serde_json::json;

use super::spans::Spans;
use super::{Encoder, Out, gpu_title};
use crate::trace::batch::Entry;
use crate::trace::info::warning;
use crate::trace::name::Name;
use crate::trace::{Activity, Batch, Info, Queue, Scope};

/// Times count from the start of a period of about three months, as Kineto's do. A job's processes then share a base,
/// which HTA assumes, and a double still holds a time to about the nanosecond.
const BASE_PERIOD_NS: u64 = 7_889_238 * 1_000_000_000;

struct Json<'a>(&'a mut Vec<u8>);

impl Json<'_> {
    #[inline(always)]
    fn raw(&mut self, text: &str) -> &mut Self {
        self.0.extend_from_slice(text.as_bytes());
        self
    }

    #[inline(always)]
    fn quoted(&mut self, escaped: &str) -> &mut Self {
        self.raw("\"").raw(escaped).raw("\"")
    }

    #[inline(always)]
    fn int(&mut self, before: &str, number: impl itoa::Integer) -> &mut Self {
        self.raw(before).raw(itoa::Buffer::new().format(number))
    }

    /// Thousandths as a number with three decimals.
    #[inline(always)]
    fn milli(&mut self, before: &str, thousandths: u64) -> &mut Self {
        let digit = |divisor: u64| b'0' + (thousandths % 1000 / divisor % 10) as u8;
        self.int(before, thousandths / 1000).0.extend_from_slice(&[b'.', digit(100), digit(10), digit(1)]);
        self
    }

    #[inline(always)]
    fn triple<T: itoa::Integer>(&mut self, before: &str, [x, y, z]: [T; 3]) -> &mut Self {
        self.int(before, x).int(",", y).int(",", z).raw("]")
    }

    fn value(&mut self, value: &(impl serde::Serialize + ?Sized)) -> &mut Self {
        serde_json::to_writer(&mut *self.0, value).expect("strings and numbers fit a vector");
        self
    }

    /// Where and when. It returns the part written, which a flow event repeats.
    #[inline(always)]
    fn place(&mut self, pid: u32, tid: i64, time: u64, base: u64) -> std::ops::Range<usize> {
        let start = self.0.len();
        self.int(",\"pid\":", pid).int(",\"tid\":", tid).raw(",\"ts\":");
        self.milli(if time < base { "-" } else { "" }, time.abs_diff(base));
        start..self.0.len()
    }

    #[inline(always)]
    fn flow(&mut self, phase: &str, correlation: u32, place: std::ops::Range<usize>) {
        if correlation != 0 {
            self.raw(phase).int(",\"cat\":\"ac2g\",\"name\":\"ac2g\",\"id\":", correlation);
            self.0.extend_from_within(place);
            self.raw("},\n");
        }
    }
}

pub struct Chrome {
    pid: u32,
    base: u64,
    /// The rows in use, as device and stream, for their titles. Kineto puts waits for a context on stream -1.
    rows: BTreeSet<(u32, i64)>,
    last_row: Option<(u32, i64)>,
    spans: Spans,
}

impl Chrome {
    pub fn new(info: &Info, bytes: &mut Vec<u8>) -> Self {
        let start = info.start.as_nanos() as u64;
        let base = start - start % BASE_PERIOD_NS;
        let mut json = Json(bytes);
        // HTA takes the first line that has "rank":, with a space after it.
        json.int("{\"schemaVersion\": 1,\n\"distributedInfo\": {\"rank\": ", info.rank.unwrap_or(0));
        json.int("},\n\"displayTimeUnit\": \"ms\",\n\"baseTimeNanoseconds\": ", base)
            .raw(",\n\"traceEvents\": [\n");
        // A GPU's number is its pid, and in a container a process's id can be as small.
        let pid = if info.pid < 64 { info.pid + (1 << 22) } else { info.pid };
        Self { pid, base, rows: BTreeSet::new(), last_row: None, spans: Spans::default() }
    }

    #[inline]
    fn row(&mut self, row: (u32, i64)) {
        if self.last_row != Some(row) {
            self.last_row = Some(row);
            self.rows.insert(row);
        }
    }

    /// A kernel, copy or memset, and the end of the arrow from its call.
    #[inline(always)]
    fn gpu_work(&mut self, json: &mut Json<'_>, head: &str, name: &str, entry: &Entry, queue: Queue) {
        self.row((queue.device, queue.stream.into()));
        let place =
            json.raw(head).quoted(name).place(queue.device, queue.stream.into(), entry.start, self.base);
        json.milli(",\"dur\":", entry.nanoseconds()).int(",\"args\":{\"device\":", queue.device);
        json.int(",\"context\":", queue.context).int(",\"stream\":", queue.stream);
        correlation(json, entry);
        let graph = match entry.activity {
            Activity::Kernel(kernel) => {
                json.int(",\"registers per thread\":", kernel.registers)
                    .int(",\"shared memory\":", kernel.shared_bytes);
                json.triple(",\"grid\":[", kernel.grid).triple(",\"block\":[", kernel.block);
                kernel.graph
            }
            Activity::Memcpy(transfer) | Activity::Memset(transfer) => {
                json.int(",\"bytes\":", transfer.bytes);
                if entry.nanoseconds() > 0 {
                    json.raw(",\"memory bandwidth (GB/s)\":")
                        .value(&(transfer.bytes as f64 / entry.nanoseconds() as f64));
                }
                transfer.graph
            }
            _ => None,
        };
        if let Some(graph) = graph {
            json.int(",\"graph id\":", graph.get());
        }
        json.raw("}},\n").flow("{\"ph\":\"f\",\"bp\":\"e\"", entry.correlation, place);
    }

    #[inline]
    fn event(&mut self, json: &mut Json<'_>, batch: &Batch, entry: &Entry) {
        macro_rules! complete {
            ($category:literal) => {
                concat!("{\"ph\":\"X\",\"cat\":\"", $category, "\",\"name\":")
            };
        }
        let name = batch.names.get(entry.name as usize).map_or("", Name::escaped);
        match entry.activity {
            Activity::Kernel(kernel) => self.gpu_work(json, complete!("kernel"), name, entry, kernel.queue),
            Activity::Memcpy(copy) => self.gpu_work(json, complete!("gpu_memcpy"), name, entry, copy.queue),
            Activity::Memset(fill) => self.gpu_work(json, complete!("gpu_memset"), name, entry, fill.queue),
            Activity::Call(call) => {
                json.raw(if call.runtime { complete!("cuda_runtime") } else { complete!("cuda_driver") })
                    .quoted(name);
                let place = json.place(self.pid, call.thread.into(), entry.start, self.base);
                json.milli(",\"dur\":", entry.nanoseconds()).int(",\"args\":{\"cbid\":", call.id);
                correlation(json, entry);
                if call.status != 0 {
                    json.int(",\"status\":", call.status);
                }
                json.raw("}},\n");
                if call.launches {
                    json.flow("{\"ph\":\"s\"", entry.correlation, place);
                }
            }
            Activity::Scope(visit) => {
                let scope = &batch.scopes[entry.scope as usize];
                let row = (self.pid, visit.thread.into());
                annotation(
                    json,
                    complete!("user_annotation"),
                    scope,
                    row,
                    (entry.start, entry.end),
                    self.base,
                );
            }
            Activity::Wait(wait) => {
                // On its stream's row a wait would cut across kernels, and viewers would drop those.
                let pid = wait.device.inspect(|&device| self.row((device, -1))).unwrap_or(self.pid);
                json.raw(complete!("cuda_sync")).quoted(name).place(pid, -1, entry.start, self.base);
                json.milli(",\"dur\":", entry.nanoseconds())
                    .raw(",\"args\":{\"cuda_sync_kind\":")
                    .quoted(name);
                json.int(",\"context\":", wait.context)
                    .int(",\"stream\":", wait.stream.map_or(-1, i64::from));
                if let Some(device) = wait.device {
                    json.int(",\"device\":", device);
                }
                correlation(json, entry);
                json.raw("}},\n");
            }
            Activity::Allocation(memory) | Activity::Free(memory) => {
                json.raw("{\"ph\":\"i\",\"s\":\"t\",\"cat\":\"cuda_memory\",\"name\":").quoted(name);
                json.place(self.pid, 0, entry.start, self.base);
                json.int(",\"args\":{\"device\":", memory.device).int(",\"address\":", memory.address);
                correlation(json.int(",\"bytes\":", memory.bytes), entry);
                json.raw("}},\n");
            }
            Activity::Counter(counter) => {
                let pid = counter.device.inspect(|&device| self.row((device, -1))).unwrap_or(self.pid);
                json.raw("{\"ph\":\"C\",\"name\":").quoted(name).place(pid, 0, entry.start, self.base);
                json.raw(",\"args\":{\"value\":").value(&counter.value).raw("}},\n");
            }
        }
    }

    fn scopes_on_gpu(&mut self, batch: Option<&Batch>, out: &mut Out<'_>) -> io::Result<()> {
        self.spans.add(batch, |scope, span| {
            let head = "{\"ph\":\"X\",\"cat\":\"gpu_user_annotation\",\"name\":";
            let row = (span.queue.device, span.queue.stream.into());
            annotation(&mut Json(out.bytes), head, scope, row, (span.start, span.end), self.base);
            out.spill()
        })
    }
}

#[inline(always)]
fn correlation(json: &mut Json<'_>, entry: &Entry) {
    if entry.correlation != 0 {
        json.int(",\"correlation\":", entry.correlation);
    }
}

fn annotation(
    json: &mut Json<'_>,
    head: &str,
    scope: &Scope,
    row: (u32, i64),
    (start, end): (u64, u64),
    base: u64,
) {
    json.raw(head).value(scope.name()).place(row.0, row.1, start, base);
    json.milli(",\"dur\":", end - start).int(",\"args\":{\"External id\":", scope.id()).raw("}},\n");
}

impl Encoder for Chrome {
    fn write(&mut self, _: &Info, batch: &Batch, out: &mut Out<'_>) -> io::Result<()> {
        for entry in &batch.entries {
            self.event(&mut Json(out.bytes), batch, entry);
            out.spill()?;
        }
        self.scopes_on_gpu(Some(batch), out)
    }

    fn finish(&mut self, info: &Info, out: &mut Out<'_>) -> io::Result<()> {
        self.scopes_on_gpu(None, out)?;
        let start = (info.start.as_nanos() as u64).saturating_sub(self.base) / 1000;
        let mut describe = |what: &str, pid: u32, tid: i64, args| {
            let event = json!({"ph": "M", "name": what, "pid": pid, "tid": tid, "ts": start, "args": args});
            Json(out.bytes).value(&event).raw(",\n");
            out.spill()
        };
        describe("process_name", self.pid, 0, json!({"name": info.program}))?;
        for device in self.rows.iter().map(|row| row.0).collect::<BTreeSet<_>>() {
            describe("process_name", device, 0, json!({"name": gpu_title(info, device)}))?;
            describe("process_sort_index", device, 0, json!({"sort_index": 5_000_000 + u64::from(device)}))?;
        }
        for &(device, stream) in &self.rows {
            let name = if stream < 0 { "waits".to_owned() } else { format!("stream {stream}") };
            describe("thread_name", device, stream, json!({"name": name}))?;
        }
        let mut json = Json(out.bytes);
        if let Some(text) = warning(&info.losses, info.cut_short) {
            json.value(&json!({"ph": "i", "s": "g", "name": text, "pid": self.pid, "tid": 0, "ts": start}))
                .raw(",\n");
        }
        // HTA 0.5 keeps row numbers in the narrowest type that holds every correlation id. With pandas 3 it then fails on
        // a trace of more events than that, unless one id is large.
        json.value(&json!({
            "ph": "X", "cat": "gpuprof", "name": "trace start", "pid": self.pid, "tid": 0, "ts": start, "dur": 0,
            "args": {"correlation": i32::MAX},
        }));
        let gpus = info.gpus.iter().map(|gpu| {
            json!({
                "id": gpu.device, "name": gpu.name, "uuid": gpu.uuid, "totalGlobalMem": gpu.memory_bytes,
                "computeMajor": gpu.compute_capability.0, "computeMinor": gpu.compute_capability.1,
                "numSms": gpu.multiprocessors,
            })
        });
        json.raw("\n],\n\"deviceProperties\": ").value(&gpus.collect::<Vec<_>>());
        json.int(",\n\"cupti_version\": ", info.cupti_version).raw(",\n\"gpuprof\": ");
        json.value(&json!({"losses": info.losses, "cut_short": info.cut_short})).raw("\n}\n");
        Ok(())
    }
}
