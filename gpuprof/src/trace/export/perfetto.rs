//! Perfetto's protobuf: one sequence of track events, with interned names.

use std::io;

use foldhash::HashMap;

use super::lanes::Lanes;
use super::spans::Spans;
use super::wire::Wire;
use super::{Encoder, Out, gpu_title};
use crate::trace::batch::Entry;
use crate::trace::info::warning;
use crate::trace::name::{Name, NameTable};
use crate::trace::{Activity, Batch, Info, Kernel};

/// Field numbers, by message.
mod field {
    pub const PACKET: u64 = 1;
    // TracePacket
    pub const TIMESTAMP: u64 = 8;
    pub const SEQUENCE: u64 = 10;
    pub const EVENT: u64 = 11;
    pub const INTERNED: u64 = 12;
    pub const FLAGS: u64 = 13;
    pub const TRACK: u64 = 60;
    // TrackEvent
    pub const CATEGORY: u64 = 3;
    pub const ARGUMENT: u64 = 4;
    pub const TYPE: u64 = 9;
    pub const NAME: u64 = 10;
    pub const ON_TRACK: u64 = 11;
    pub const VALUE: u64 = 44;
    pub const FLOW: u64 = 47;
    // DebugAnnotation
    pub const KEY: u64 = 1;
    pub const NUMBER: u64 = 3;
    pub const POINTER: u64 = 7;
    pub const TEXT: u64 = 17;
    // InternedData, whose entries all have an id of 1 and a text of 2
    pub const CATEGORIES: u64 = 1;
    pub const NAMES: u64 = 2;
    pub const KEYS: u64 = 3;
    pub const TEXTS: u64 = 29;
    // TrackDescriptor
    pub const UUID: u64 = 1;
    pub const TITLE: u64 = 2;
    pub const PROCESS: u64 = 3;
    pub const THREAD: u64 = 4;
    pub const PARENT: u64 = 5;
    pub const COUNTER: u64 = 8;
    // ProcessDescriptor and ThreadDescriptor
    pub const PID: u64 = 1;
    pub const TID: u64 = 2;
    pub const PROGRAM: u64 = 6;
}
use field::*;

const BEGIN: u64 = 1;
const END: u64 = 2;
const INSTANT: u64 = 3;
const SAMPLE: u64 = 4;
const STATE_CLEARED: u64 = 1;
const NEEDS_STATE: u64 = 2;

/// Interned once; an id is an index plus one.
const CATEGORY_NAMES: [&str; 3] = ["kernel", "gpu_memcpy", "gpu_memset"];
const KEY_NAMES: [&str; 6] = ["launch", "bytes", "graph", "status", "address", "stream"];
#[derive(Clone, Copy)]
enum Key {
    Launch = 1,
    Bytes,
    Graph,
    Status,
    Address,
    Stream,
}

/// Past this much, scopes' names and launches' shapes are forgotten, and interned again under new ids when they recur.
const MAX_INTERNED_BYTES: usize = 8 << 20;
const PROCESS_TRACK: u64 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Track {
    Gpu(u32),
    Thread(u32),
    /// Scopes that do not nest with the others of their thread.
    Overlapping(u32),
    Nvtx(u32),
    Stream(u32, u32),
    StreamScopes(u32, u32),
    Waits(Option<u32>),
    Memory(u32),
    /// With its name's id.
    Counter(Option<u32>, u64),
}

type Shape = ([u32; 3], [u16; 3], u16, u32);

#[derive(Default)]
pub struct Perfetto {
    last_id: u64,
    last_track: u64,
    names: NameTable<u64>,
    titles: HashMap<Box<str>, u64>,
    shapes: HashMap<Shape, u64>,
    interned_bytes: usize,
    /// Never forgotten, so that a counter keeps its track.
    counters: HashMap<Box<str>, u64>,
    tracks: HashMap<Track, u64>,
    lanes: HashMap<Track, Lanes>,
    spans: Spans,
}

#[inline(always)]
fn packet(bytes: &mut Vec<u8>, body: impl FnOnce(&mut Wire<'_>)) {
    Wire(bytes).message(PACKET, |packet| body(packet.varint(SEQUENCE, 1u64)));
}

#[inline(always)]
fn event(bytes: &mut Vec<u8>, time: u64, kind: u64, track: u64, body: impl FnOnce(&mut Wire<'_>)) {
    packet(bytes, |packet| {
        if kind != END {
            packet.varint(FLAGS, NEEDS_STATE);
        }
        packet
            .varint(TIMESTAMP, time)
            .message(EVENT, |event| body(event.varint(TYPE, kind).varint(ON_TRACK, track)));
    });
}

#[inline(always)]
fn slice(
    bytes: &mut Vec<u8>,
    (start, end): (u64, u64),
    track: u64,
    name: u64,
    body: impl FnOnce(&mut Wire<'_>),
) {
    event(bytes, start, BEGIN, track, |event| body(event.varint(NAME, name)));
    event(bytes, end, END, track, |_| {});
}

#[inline(always)]
fn argument(event: &mut Wire<'_>, key: Key, kind: u64, value: impl Into<u64>) {
    event.message(ARGUMENT, |argument| _ = argument.varint(KEY, key as u64).varint(kind, value));
}

fn intern(bytes: &mut Vec<u8>, table: u64, id: u64, text: &str) {
    packet(bytes, |packet| {
        packet
            .message(INTERNED, |data| _ = data.message(table, |entry| _ = entry.varint(1, id).text(2, text)));
    });
}

fn describe(bytes: &mut Vec<u8>, id: u64, body: impl FnOnce(&mut Wire<'_>)) {
    packet(bytes, |packet| _ = packet.message(TRACK, |track| body(track.varint(UUID, id))));
}

impl Perfetto {
    pub fn new(info: &Info, bytes: &mut Vec<u8>) -> Self {
        packet(bytes, |packet| _ = packet.varint(FLAGS, STATE_CLEARED));
        (1..).zip(CATEGORY_NAMES).for_each(|(id, name)| intern(bytes, CATEGORIES, id, name));
        (1..).zip(KEY_NAMES).for_each(|(id, name)| intern(bytes, KEYS, id, name));
        let program =
            info.rank.map_or_else(|| info.program.clone(), |rank| format!("{} (rank {rank})", info.program));
        describe(bytes, PROCESS_TRACK, |track| {
            track.message(PROCESS, |process| _ = process.varint(PID, info.pid).text(PROGRAM, &program));
        });
        Self { last_track: PROCESS_TRACK, ..Self::default() }
    }

    fn intern(&mut self, bytes: &mut Vec<u8>, table: u64, text: &str) -> u64 {
        if self.interned_bytes > MAX_INTERNED_BYTES {
            (self.titles, self.shapes, self.interned_bytes) = Default::default();
        }
        self.interned_bytes += 48 + text.len();
        self.last_id += 1;
        intern(bytes, table, self.last_id, text);
        self.last_id
    }

    fn name(&mut self, bytes: &mut Vec<u8>, name: &Name) -> u64 {
        if self.names.is_full() {
            self.names = NameTable::default();
        }
        self.names.get_or_insert_with(name, || {
            self.last_id += 1;
            intern(bytes, NAMES, self.last_id, name.text());
            self.last_id
        })
    }

    /// A name that is no record's own, and may never recur.
    fn title(&mut self, bytes: &mut Vec<u8>, title: &str) -> u64 {
        self.titles.get(title).copied().unwrap_or_else(|| {
            let id = self.intern(bytes, NAMES, title);
            self.titles.insert(title.into(), id);
            id
        })
    }

    /// One interned text is far smaller than eight numbers with each launch.
    #[inline]
    fn shape(&mut self, bytes: &mut Vec<u8>, kernel: &Kernel) -> u64 {
        let shape @ (grid, block, registers, shared) =
            (kernel.grid, kernel.block, kernel.registers, kernel.shared_bytes);
        self.shapes.get(&shape).copied().unwrap_or_else(|| {
            let text =
                format!("grid {grid:?}, block {block:?}, {registers} registers, {shared} B shared memory");
            let id = self.intern(bytes, TEXTS, &text);
            self.shapes.insert(shape, id);
            id
        })
    }

    #[inline]
    fn track(&mut self, bytes: &mut Vec<u8>, info: &Info, track: Track) -> u64 {
        self.tracks.get(&track).copied().unwrap_or_else(|| {
            let id = self.add_track(bytes, info, track);
            self.tracks.insert(track, id);
            id
        })
    }

    #[inline]
    fn lane(&mut self, bytes: &mut Vec<u8>, info: &Info, track: Track, (start, end): (u64, u64)) -> u64 {
        if let Some(lane) = self.lanes.get_mut(&track).and_then(|lanes| lanes.find(start, end)) {
            return lane;
        }
        let lane = self.add_track(bytes, info, track);
        self.lanes.entry(track).or_default().add(lane, start, end);
        lane
    }

    #[cold]
    fn add_track(&mut self, bytes: &mut Vec<u8>, info: &Info, track: Track) -> u64 {
        let (device, title) = match track {
            Track::Gpu(device) => (None, gpu_title(info, device)),
            Track::Thread(_) => (None, String::new()),
            Track::Overlapping(thread) => (None, format!("Overlapping scopes of thread {thread}")),
            Track::Nvtx(thread) => (None, format!("NVTX ranges of thread {thread}")),
            Track::Stream(device, stream) => (Some(device), format!("stream {stream}")),
            Track::StreamScopes(device, stream) => (Some(device), format!("stream {stream} scopes")),
            Track::Waits(device) => (device, "waits".to_owned()),
            Track::Memory(device) => (Some(device), "memory".to_owned()),
            Track::Counter(device, name) => (
                device,
                self.counters
                    .iter()
                    .find(|(_, id)| **id == name)
                    .map(|(name, _)| name.to_string())
                    .unwrap_or_default(),
            ),
        };
        let parent = device.map_or(PROCESS_TRACK, |device| self.track(bytes, info, Track::Gpu(device)));
        self.last_track += 1;
        describe(bytes, self.last_track, |descriptor| match track {
            Track::Thread(id) => {
                _ = descriptor.message(THREAD, |thread| _ = thread.varint(PID, info.pid).varint(TID, id))
            }
            Track::Counter(..) => {
                _ = descriptor.varint(PARENT, parent).text(TITLE, &title).message(COUNTER, |_| {})
            }
            _ => _ = descriptor.varint(PARENT, parent).text(TITLE, &title),
        });
        self.last_track
    }

    #[inline]
    fn entry(&mut self, bytes: &mut Vec<u8>, info: &Info, batch: &Batch, entry: &Entry, name: u64) {
        let times = (entry.start, entry.end);
        let flow = |event: &mut Wire<'_>| {
            if entry.correlation != 0 {
                event.fixed64(FLOW, entry.correlation.into());
            }
        };
        let on_gpu = |event: &mut Wire<'_>, category: u64, graph: Option<std::num::NonZeroU32>| {
            flow(event.varint(CATEGORY, category));
            graph.into_iter().for_each(|graph| argument(event, Key::Graph, NUMBER, graph.get()));
        };
        match &entry.activity {
            Activity::Kernel(kernel) => {
                let lane =
                    self.lane(bytes, info, Track::Stream(kernel.queue.device, kernel.queue.stream), times);
                let shape = self.shape(bytes, kernel);
                slice(bytes, times, lane, name, |event| {
                    on_gpu(event, 1, kernel.graph);
                    argument(event, Key::Launch, TEXT, shape);
                });
            }
            Activity::Memcpy(transfer) | Activity::Memset(transfer) => {
                let lane = self.lane(
                    bytes,
                    info,
                    Track::Stream(transfer.queue.device, transfer.queue.stream),
                    times,
                );
                slice(bytes, times, lane, name, |event| {
                    on_gpu(
                        event,
                        if matches!(entry.activity, Activity::Memcpy(_)) { 2 } else { 3 },
                        transfer.graph,
                    );
                    argument(event, Key::Bytes, NUMBER, transfer.bytes);
                });
            }
            Activity::Call(call) => {
                let track = self.track(bytes, info, Track::Thread(call.thread));
                slice(bytes, times, track, name, |event| {
                    if call.launches {
                        flow(event);
                    }
                    if call.status != 0 {
                        argument(event, Key::Status, NUMBER, call.status);
                    }
                });
            }
            Activity::Scope(visit) => {
                let track = match (visit.nvtx, visit.nested) {
                    (false, true) => self.track(bytes, info, Track::Thread(visit.thread)),
                    (false, false) => self.lane(bytes, info, Track::Overlapping(visit.thread), times),
                    (true, _) => self.lane(bytes, info, Track::Nvtx(visit.thread), times),
                };
                slice(bytes, times, track, name, |_| {});
            }
            Activity::Wait(wait) => {
                let lane = self.lane(bytes, info, Track::Waits(wait.device), times);
                slice(bytes, times, lane, name, |event| {
                    wait.stream.into_iter().for_each(|stream| argument(event, Key::Stream, NUMBER, stream));
                });
            }
            Activity::Allocation(memory) | Activity::Free(memory) => {
                let track = self.track(bytes, info, Track::Memory(memory.device));
                event(bytes, entry.start, INSTANT, track, |event| {
                    argument(event.varint(NAME, name), Key::Bytes, NUMBER, memory.bytes);
                    argument(event, Key::Address, POINTER, memory.address);
                });
            }
            Activity::Counter(counter) => {
                let name = *self.counters.entry(batch.name(entry).into()).or_insert(name);
                let track = self.track(bytes, info, Track::Counter(counter.device, name));
                event(bytes, entry.start, SAMPLE, track, |event| {
                    _ = event.fixed64(VALUE, counter.value.to_bits())
                });
            }
        }
    }

    fn scopes_on_gpu(&mut self, info: &Info, batch: Option<&Batch>, out: &mut Out<'_>) -> io::Result<()> {
        let mut spans = std::mem::take(&mut self.spans);
        spans.add(batch, |scope, span| {
            let (times, name) = ((span.start, span.end), self.title(out.bytes, scope.name()));
            let lane =
                self.lane(out.bytes, info, Track::StreamScopes(span.queue.device, span.queue.stream), times);
            slice(out.bytes, times, lane, name, |_| {});
            out.spill()
        })?;
        self.spans = spans;
        Ok(())
    }
}

impl Encoder for Perfetto {
    fn write(&mut self, info: &Info, batch: &Batch, out: &mut Out<'_>) -> io::Result<()> {
        let mut names = vec![0; batch.names.len()];
        for entry in &batch.entries {
            let name = match names.get_mut(entry.name as usize) {
                Some(id @ 0) => {
                    *id = self.name(out.bytes, &batch.names[entry.name as usize]);
                    *id
                }
                Some(id) => *id,
                None => self.title(out.bytes, batch.name(entry)),
            };
            self.entry(out.bytes, info, batch, entry, name);
            out.spill()?;
        }
        self.scopes_on_gpu(info, Some(batch), out)
    }

    fn finish(&mut self, info: &Info, out: &mut Out<'_>) -> io::Result<()> {
        self.scopes_on_gpu(info, None, out)?;
        if let Some(warning) = warning(&info.losses, info.cut_short) {
            let name = self.title(out.bytes, &warning);
            event(out.bytes, info.start.as_nanos() as u64, INSTANT, PROCESS_TRACK, |event| {
                _ = event.varint(NAME, name)
            });
        }
        Ok(())
    }
}
