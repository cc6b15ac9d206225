//! From CUPTI's records to ours. Each kind is read in its CUDA 11.8 form, which every later form starts with.

use std::ffi::c_char;
use std::num::NonZeroU32;

use cupti_sys::*;
use foldhash::HashMap;

use super::names::{Label, Names, c_text};
use super::walk::walk;
use crate::load::Cupti;
use crate::trace::attribute::Calls;
use crate::trace::batch::{Batch, Entry, NONE};
use crate::trace::scope::timeline::Marker;
use crate::trace::{Activity, Call, Gpu, Kernel, Kinds, Losses, Memory, Queue, Transfer, Wait};

/// Of contexts that came and went, the oldest are forgotten.
const MAX_CONTEXTS: usize = 1 << 14;

/// CUPTI's three records of transfers have the same fields, at different offsets.
macro_rules! push_transfer {
    ($decoder:ident, $batch:ident, $r:ident, $label:expr, $activity:path) => {{
        let queue = Queue { device: $r.deviceId, context: $r.contextId, stream: $r.streamId };
        let transfer = Transfer { queue, bytes: $r.bytes, graph: NonZeroU32::new($r.graphId) };
        let name = $decoder.label($label, $batch);
        let correlation = $decoder.correlation($r.correlationId, $r.graphId);
        $decoder.push($batch, ($r.start, $r.end), correlation, name, $activity(transfer));
    }};
}

#[derive(Debug)]
pub struct Decoder {
    cupti: &'static Cupti,
    names: Names,
    /// The device of each context.
    contexts: HashMap<u32, u32>,
    /// What some trace wants. Calls are also timed for the sake of scopes, and then make no record.
    pub kinds: Kinds,
    pub graph_ids_are_wrong: bool,
    pub gpus: Vec<Gpu>,
    pub losses: Losses,
}

impl Decoder {
    pub fn new(cupti: &'static Cupti) -> Self {
        Self {
            cupti,
            names: Names::new(),
            contexts: HashMap::default(),
            kinds: Kinds::empty(),
            graph_ids_are_wrong: false,
            gpus: Vec::new(),
            losses: Losses::default(),
        }
    }

    /// # Safety
    ///
    /// `buffer` must be 8-byte aligned and hold records in the layout of this CUPTI, whose names are still valid.
    pub unsafe fn decode(&mut self, buffer: &[u8], calls: &mut Calls, markers: &mut Vec<Marker>) -> Batch {
        // A launch is a call's 40 bytes and a kernel's 200 or more.
        let mut batch = Batch { entries: Vec::with_capacity(buffer.len() / 96), ..Batch::default() };
        self.names.next_batch();
        let mut waits = false;
        // SAFETY: the caller's promise. A record's kind says which struct it starts with.
        let unreadable = unsafe {
            walk(self.cupti, buffer, |kind, record| match kind {
                CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL => self.kernel(&*record.cast(), &mut batch),
                CUPTI_ACTIVITY_KIND_DRIVER | CUPTI_ACTIVITY_KIND_RUNTIME => {
                    self.call(&*record.cast(), calls, &mut batch);
                }
                CUPTI_ACTIVITY_KIND_MEMCPY => self.memcpy(&*record.cast(), &mut batch),
                CUPTI_ACTIVITY_KIND_MEMCPY2 => self.peer_memcpy(&*record.cast(), &mut batch),
                CUPTI_ACTIVITY_KIND_MEMSET => self.memset(&*record.cast(), &mut batch),
                CUPTI_ACTIVITY_KIND_MEMORY2 => self.memory(&*record.cast(), &mut batch),
                CUPTI_ACTIVITY_KIND_SYNCHRONIZATION => {
                    waits = true;
                    self.wait(&*record.cast(), &mut batch);
                }
                CUPTI_ACTIVITY_KIND_MARKER => markers.extend(marker(&*record.cast())),
                CUPTI_ACTIVITY_KIND_DEVICE => self.device(&*record.cast()),
                CUPTI_ACTIVITY_KIND_CONTEXT => self.context(&*record.cast()),
                _ => {}
            })
        };
        self.losses.unreadable_bytes += unreadable;
        // Afterwards, since a context's record may follow a wait for it.
        for entry in batch.entries.iter_mut().take_while(|_| waits) {
            if let Activity::Wait(wait) = &mut entry.activity {
                wait.device = self.contexts.get(&wait.context).copied();
            }
        }
        batch.entries.shrink_to_fit();
        batch
    }

    /// A forced flush leaves the times of unfinished work at zero.
    #[inline(always)]
    fn push(
        &mut self,
        batch: &mut Batch,
        (start, end): (u64, u64),
        correlation: u32,
        name: u32,
        activity: Activity,
    ) {
        if start == 0 || end < start {
            self.losses.unfinished += 1;
        } else {
            batch.entries.push(Entry { start, end, correlation, name, scope: NONE, activity });
        }
    }

    /// No id is better than one that leads to another call.
    #[inline]
    fn correlation(&self, id: u32, graph: u32) -> u32 {
        if graph != 0 && self.graph_ids_are_wrong { 0 } else { id }
    }

    fn label(&mut self, label: Label, batch: &mut Batch) -> u32 {
        self.names.label(self.cupti, label, batch).0
    }

    #[inline]
    unsafe fn kernel(&mut self, r: &CUpti_ActivityKernel8, batch: &mut Batch) {
        // SAFETY: the promise of `decode`'s caller.
        let name = unsafe { self.names.kernel(r.name, batch) };
        let kernel = Kernel {
            queue: Queue { device: r.deviceId, context: r.contextId, stream: r.streamId },
            grid: [r.gridX as u32, r.gridY as u32, r.gridZ as u32],
            block: [r.blockX as u16, r.blockY as u16, r.blockZ as u16],
            registers: r.registersPerThread,
            shared_bytes: r.staticSharedMemory.wrapping_add(r.dynamicSharedMemory) as u32,
            graph: NonZeroU32::new(r.graphId),
        };
        let correlation = self.correlation(r.correlationId, r.graphId);
        self.push(batch, (r.start, r.end), correlation, name, Activity::Kernel(kernel));
    }

    #[inline]
    fn call(&mut self, r: &CUpti_ActivityAPI, calls: &mut Calls, batch: &mut Batch) {
        // The middle of a call is safely inside its scope, even on a coarse clock.
        calls.insert(r.correlationId, r.threadId, r.start.midpoint(r.end));
        if self.kinds.contains(Kinds::CALLS) {
            let (runtime, id) = (r.kind == CUPTI_ACTIVITY_KIND_RUNTIME, r.cbid);
            let (name, launches) = self.names.label(self.cupti, Label::Function { runtime, id }, batch);
            let call = Call { thread: r.threadId, runtime, id, status: r.returnValue, launches };
            self.push(batch, (r.start, r.end), r.correlationId, name, Activity::Call(call));
        }
    }

    fn memcpy(&mut self, r: &CUpti_ActivityMemcpy5, batch: &mut Batch) {
        let label = Label::Memcpy { direction: r.copyKind, from: r.srcKind, to: r.dstKind };
        push_transfer!(self, batch, r, label, Activity::Memcpy);
    }

    fn peer_memcpy(&mut self, r: &CUpti_ActivityMemcpyPtoP4, batch: &mut Batch) {
        let label = Label::Memcpy { direction: r.copyKind, from: r.srcKind, to: r.dstKind };
        push_transfer!(self, batch, r, label, Activity::Memcpy);
    }

    fn memset(&mut self, r: &CUpti_ActivityMemset4, batch: &mut Batch) {
        push_transfer!(self, batch, r, Label::Memset(r.memoryKind.into()), Activity::Memset);
    }

    fn memory(&mut self, r: &CUpti_ActivityMemory3, batch: &mut Batch) {
        let memory = Memory { device: r.deviceId, address: r.address, bytes: r.bytes };
        let (label, activity) = match r.memoryOperationType {
            CUPTI_ACTIVITY_MEMORY_OPERATION_TYPE_ALLOCATION => {
                (Label::Allocation(r.memoryKind.0), Activity::Allocation(memory))
            }
            CUPTI_ACTIVITY_MEMORY_OPERATION_TYPE_RELEASE => {
                (Label::Free(r.memoryKind.0), Activity::Free(memory))
            }
            _ => return self.losses.dropped += 1,
        };
        let name = self.label(label, batch);
        self.push(batch, (r.timestamp, r.timestamp), r.correlationId, name, activity);
    }

    fn wait(&mut self, r: &CUpti_ActivitySynchronization, batch: &mut Batch) {
        let name = self.label(Label::Wait(r.type_.0), batch);
        let stream = Some(r.streamId).filter(|&stream| stream != u32::MAX);
        let wait = Wait { device: None, context: r.contextId, stream };
        self.push(batch, (r.start, r.end), r.correlationId, name, Activity::Wait(wait));
    }

    fn context(&mut self, r: &CUpti_ActivityContext) {
        if self.contexts.len() >= MAX_CONTEXTS {
            self.contexts.retain(|&context, _| context.abs_diff(r.contextId) < MAX_CONTEXTS as u32 / 4);
        }
        self.contexts.insert(r.contextId, r.deviceId);
    }

    unsafe fn device(&mut self, r: &CUpti_ActivityDevice4) {
        let uuid = u128::from_be_bytes(r.uuid.bytes.map(|byte: c_char| byte.to_ne_bytes()[0]));
        let hex = format!("{uuid:032x}");
        let gpu = Gpu {
            device: r.id,
            // CUDA 12's header calls this text shared, and 13's ours to free. A few leaked bytes are the lesser risk.
            // SAFETY: the promise of `decode`'s caller.
            name: unsafe { text(r.name) },
            uuid: format!(
                "GPU-{}-{}-{}-{}-{}",
                &hex[..8],
                &hex[8..12],
                &hex[12..16],
                &hex[16..20],
                &hex[20..]
            ),
            memory_bytes: r.globalMemorySize,
            compute_capability: (r.computeCapabilityMajor, r.computeCapabilityMinor),
            multiprocessors: r.numMultiprocessors,
        };
        // CUPTI also lists the GPUs that CUDA_VISIBLE_DEVICES hides, under ids that mean nothing to the program.
        if r.isCudaVisible != 0 {
            self.gpus.retain(|other| other.device != gpu.device);
            self.gpus.push(gpu);
            self.gpus.sort_by_key(|gpu| gpu.device);
        }
    }
}

/// Marks of an instant are neither a start nor an end, and are left out.
unsafe fn marker(r: &CUpti_ActivityMarker2) -> Option<Marker> {
    let starts = r.flags.0 & CUPTI_ACTIVITY_FLAG_MARKER_START.0 != 0;
    let ends = r.flags.0 & CUPTI_ACTIVITY_FLAG_MARKER_END.0 != 0;
    // SAFETY: the union holds only integers, and the name is valid by the promise of `decode`'s caller.
    let (thread, name) = unsafe { (r.objectId.pt.threadId, starts.then(|| text(r.name))) };
    (starts || ends).then_some(Marker { time: r.timestamp, id: r.id, thread, name })
}

unsafe fn text(text: *const c_char) -> String {
    // SAFETY: the promise of `decode`'s caller.
    String::from_utf8_lossy(unsafe { c_text(text) }.unwrap_or_default()).into_owned()
}
