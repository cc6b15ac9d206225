//! Gives each record its name, at the cost of one small lookup.

use std::ffi::{CStr, c_char};

use cupti_sys::{CUPTI_CB_DOMAIN_DRIVER_API, CUPTI_CB_DOMAIN_RUNTIME_API};
use foldhash::HashMap;

use crate::callbacks::demangle;
use crate::load::{Cupti, call};
use crate::trace::Batch;
use crate::trace::name::{self, Name};

/// A name that follows from a record's numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Label {
    Function { runtime: bool, id: u32 },
    Memcpy { direction: u8, from: u8, to: u8 },
    Memset(u32),
    Allocation(u32),
    Free(u32),
    Wait(u32),
}

impl Label {
    /// One word, which no address equals.
    #[inline]
    fn key(self) -> u64 {
        let (tag, value): (u64, u32) = match self {
            Self::Function { runtime, id } => (runtime.into(), id),
            Self::Memcpy { direction, from, to } => (2, u32::from_le_bytes([direction, from, to, 0])),
            Self::Memset(memory) => (3, memory),
            Self::Allocation(memory) => (4, memory),
            Self::Free(memory) => (5, memory),
            Self::Wait(kind) => (6, kind),
        };
        1 << 63 | tag << 32 | u64::from(value)
    }

    /// In Kineto's words, which HTA matches on. The lists follow CUPTI's enums.
    fn text(self, cupti: &Cupti) -> String {
        const DIRECTIONS: [&str; 10] =
            ["HtoD", "DtoH", "HtoA", "AtoH", "AtoA", "AtoD", "DtoA", "DtoD", "HtoH", "PtoP"];
        const MEMORY: [&str; 7] =
            ["Pageable", "Pinned", "Device", "Array", "Managed", "Device Static", "Managed Static"];
        const WAITS: [&str; 4] = ["Event Sync", "Stream Wait Event", "Stream Sync", "Context Sync"];
        let word = |words: &[&'static str], value: u32| {
            words.get((value as usize).wrapping_sub(1)).copied().unwrap_or("Unknown")
        };
        match self {
            Self::Function { runtime, id } => function(cupti, runtime, id),
            Self::Memcpy { direction, from, to } => format!(
                "Memcpy {} ({} -> {})",
                word(&DIRECTIONS, direction.into()),
                word(&MEMORY, from.into()),
                word(&MEMORY, to.into())
            ),
            Self::Memset(memory) => format!("Memset ({})", word(&MEMORY, memory)),
            Self::Allocation(memory) => format!("Allocation ({})", word(&MEMORY, memory)),
            Self::Free(memory) => format!("Free ({})", word(&MEMORY, memory)),
            Self::Wait(kind) => word(&WAITS, kind).to_owned(),
        }
    }
}

/// CUPTI's name for a function, less the release that it appends to the runtime's: `cudaMalloc_v3020`.
fn function(cupti: &Cupti, runtime: bool, id: u32) -> String {
    let domain = if runtime { CUPTI_CB_DOMAIN_RUNTIME_API } else { CUPTI_CB_DOMAIN_DRIVER_API };
    let mut name = std::ptr::null();
    // SAFETY: the pointer is valid for the call.
    if unsafe { call!(cupti.cuptiGetCallbackName(domain, id, &mut name)) }.is_err() || name.is_null() {
        return format!("{} function {id}", if runtime { "runtime" } else { "driver" });
    }
    // SAFETY: it is a static C string.
    let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
    match name.rsplit_once("_v") {
        Some((stem, release)) if release.parse::<u32>().is_ok_and(|release| release >= 1000) => {
            stem.to_owned()
        }
        _ => name.into_owned(),
    }
}

/// Whether the function of this name can give work to a GPU.
pub fn gives_work(function: &str) -> bool {
    ["Launch", "Memcpy", "Memset"].iter().any(|verb| function.contains(verb))
}

/// A name's index in the batch being made, and whether it [`gives_work`].
type Found = (u32, bool);

const RECENT: usize = 256;

#[derive(Debug)]
pub struct Names {
    /// By a label's key or a symbol's address. Good for one batch only: before 13.4.1, an address can come to hold
    /// another name.
    in_batch: HashMap<u64, Found>,
    /// The same, one to a slot, which takes half the time to look up.
    recent: Box<[Option<(u64, Found)>; RECENT]>,
    labels: HashMap<u64, (Name, bool)>,
    symbols: HashMap<Box<[u8]>, Name>,
    symbol_bytes: usize,
}

impl Names {
    pub fn new() -> Self {
        let (in_batch, labels, symbols) = Default::default();
        Self { in_batch, recent: Box::new([None; RECENT]), labels, symbols, symbol_bytes: 0 }
    }

    pub fn next_batch(&mut self) {
        self.in_batch.clear();
        self.recent.fill(None);
    }

    #[inline(always)]
    fn find(&mut self, key: u64, batch: &mut Batch, make: impl FnOnce(&mut Self) -> (Name, bool)) -> Found {
        let slot = (key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - RECENT.ilog2())) as usize;
        match self.recent[slot] {
            Some((same, found)) if same == key => found,
            _ => self.find_slowly(key, slot, batch, make),
        }
    }

    #[cold]
    fn find_slowly(
        &mut self,
        key: u64,
        slot: usize,
        batch: &mut Batch,
        make: impl FnOnce(&mut Self) -> (Name, bool),
    ) -> Found {
        let found = self.in_batch.get(&key).copied().unwrap_or_else(|| {
            let (name, launches) = make(self);
            let found = (batch.add_name(name), launches);
            self.in_batch.insert(key, found);
            found
        });
        self.recent[slot] = Some((key, found));
        found
    }

    #[inline(always)]
    pub fn label(&mut self, cupti: &Cupti, label: Label, batch: &mut Batch) -> Found {
        self.find(label.key(), batch, move |names| {
            let new = || {
                let text = label.text(cupti);
                let launches = gives_work(&text);
                (Name::new(text), launches)
            };
            names.labels.entry(label.key()).or_insert_with(new).clone()
        })
    }

    /// The index in `batch` of a kernel's demangled name.
    ///
    /// # Safety
    ///
    /// `symbol` must be null or a C string.
    #[inline(always)]
    pub unsafe fn kernel(&mut self, symbol: *const c_char, batch: &mut Batch) -> u32 {
        // SAFETY: the caller's promise.
        let text = move || unsafe { c_text(symbol) }.unwrap_or(b"(unnamed kernel)");
        self.find(symbol.addr() as u64, batch, move |names| (names.demangled(text()), false)).0
    }

    fn demangled(&mut self, symbol: &[u8]) -> Name {
        self.symbols.get(symbol).cloned().unwrap_or_else(|| {
            if self.symbol_bytes > name::BUDGET {
                (self.symbols, self.symbol_bytes) = Default::default();
            }
            let name = Name::new(demangle(&String::from_utf8_lossy(symbol)));
            self.symbol_bytes += symbol.len() + name.bytes();
            self.symbols.insert(symbol.into(), name.clone());
            name
        })
    }
}

/// # Safety
///
/// `text` must be null, or a C string that outlives the result.
pub unsafe fn c_text<'a>(text: *const c_char) -> Option<&'a [u8]> {
    // SAFETY: the caller's promise.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_bytes())
}
