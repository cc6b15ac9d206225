//! Kernel names as their authors wrote them.

use std::borrow::Cow;
use std::fmt;
use std::sync::{Arc, LazyLock, PoisonError, RwLock};

use cpp_demangle::{DemangleOptions, ParseOptions, Symbol};
use foldhash::HashMap;

/// Back-references let a short symbol expand without bound.
const MAX_NAME_BYTES: usize = 64 << 10;
/// How deep a symbol is read on the caller's stack, which may be small. A level takes up to 10 KiB in a debug build.
const SHALLOW: u32 = 64;
/// CUTLASS's and PyTorch's templates go deeper, and are read on a stack of their own.
const DEEP: u32 = 512;
const DEEP_STACK_BYTES: usize = 32 << 20;
const CACHE_BYTES: usize = 32 << 20;

pub(super) fn is_mangled(symbol: &str) -> bool {
    symbol.starts_with("_Z")
}

/// A C++ symbol's readable form. Anything else, and a symbol that cannot be read, comes back as it is.
pub(crate) fn demangle(symbol: &str) -> Cow<'_, str> {
    let deep = || {
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().stack_size(DEEP_STACK_BYTES);
            thread.spawn_scoped(scope, || read(symbol, DEEP)).ok()?.join().ok()?
        })
    };
    let readable = || read(symbol, SHALLOW).or_else(deep);
    is_mangled(symbol).then(readable).flatten().map_or(Cow::Borrowed(symbol), Cow::Owned)
}

fn read(symbol: &str, depth: u32) -> Option<String> {
    struct Bounded(String);
    impl fmt::Write for Bounded {
        fn write_str(&mut self, text: &str) -> fmt::Result {
            self.0.push_str(text);
            if self.0.len() > MAX_NAME_BYTES { Err(fmt::Error) } else { Ok(()) }
        }
    }
    let parsed = Symbol::new_with_options(symbol, &ParseOptions::default().recursion_limit(depth)).ok()?;
    let mut name = Bounded(String::new());
    parsed.structured_demangle(&mut name, &DemangleOptions::new().recursion_limit(depth)).ok()?;
    Some(name.0)
}

/// [`demangle`] through a cache. Its key is the text, since CUPTI reuses a name's address once a module is unloaded.
pub(super) fn shared(symbol: &str) -> Arc<str> {
    #[derive(Default)]
    struct Cache {
        names: HashMap<Box<str>, Arc<str>>,
        bytes: usize,
    }
    static CACHE: LazyLock<RwLock<Cache>> = LazyLock::new(RwLock::default);

    if let Some(name) = CACHE.read().unwrap_or_else(PoisonError::into_inner).names.get(symbol) {
        return name.clone();
    }
    let name = Arc::<str>::from(demangle(symbol));
    let mut cache = CACHE.write().unwrap_or_else(PoisonError::into_inner);
    if cache.bytes > CACHE_BYTES {
        *cache = Cache::default();
    }
    cache.bytes += symbol.len() + name.len();
    cache.names.insert(symbol.into(), name.clone());
    name
}

#[cfg(test)]
mod tests {
    use super::demangle;

    #[test]
    fn cpp_names_are_read_and_others_kept() {
        assert_eq!(demangle("_Z6VecAddPKiS0_Pii"), "VecAdd(int const*, int const*, int*, int)");
        assert_eq!(demangle("vector_add"), "vector_add");
        assert_eq!(demangle("f"), "f");
        assert_eq!(demangle("_Zbroken"), "_Zbroken");
    }

    #[test]
    fn deep_templates_are_read_on_a_small_stack() {
        let symbol = format!("_Z1f{}i{}", "1aI".repeat(40), "E".repeat(40));
        let small = std::thread::Builder::new().stack_size(1 << 20);
        let name = small.spawn(move || demangle(&symbol).into_owned()).unwrap().join().unwrap();
        assert!(name.starts_with(&format!("f({}int>", "a<".repeat(40))), "{name}");
    }

    #[test]
    fn a_symbol_nested_past_all_reason_is_kept() {
        let symbol = format!("_Z1f{}i", "P".repeat(100_000));
        assert_eq!(demangle(&symbol), symbol);
    }
}
