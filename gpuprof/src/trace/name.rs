//! The names of records. One can be thousands of bytes long and in every batch, so it is read once and then shared.

use std::collections::hash_map::Entry;
use std::hash::{BuildHasher, Hash, Hasher};
use std::sync::{Arc, OnceLock};

use foldhash::HashMap;

/// What a table of names may hold, for a program that compiles kernels without end. The tables share their texts.
pub const BUDGET: usize = 128 << 20;

#[derive(Clone, Debug)]
pub struct Name(Arc<Text>);

#[derive(Debug)]
struct Text {
    text: Box<str>,
    hash: u64,
    /// `None` inside where escaping changes nothing.
    escaped: OnceLock<Option<Box<str>>>,
}

impl Name {
    pub fn new(text: impl Into<Box<str>>) -> Self {
        let text = text.into();
        let hash = foldhash::fast::FixedState::default().hash_one(&text);
        Self(Arc::new(Text { text, hash, escaped: OnceLock::new() }))
    }

    pub fn text(&self) -> &str {
        &self.0.text
    }

    /// What goes between the quotes of a JSON string.
    #[inline]
    pub fn escaped(&self) -> &str {
        let escape = || {
            let json = serde_json::Value::from(self.text()).to_string();
            Some(&json[1..json.len() - 1]).filter(|&escaped| escaped != self.text()).map(Box::from)
        };
        self.0.escaped.get_or_init(escape).as_deref().unwrap_or(self.text())
    }

    /// With its place in a table.
    pub fn bytes(&self) -> usize {
        128 + self.text().len()
    }
}

impl PartialEq for Name {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0) || self.text() == other.text()
    }
}

impl Eq for Name {}

impl Hash for Name {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.hash.hash(state);
    }
}

/// A value for each name. Its owner decides what to do when it is full.
#[derive(Debug, Default)]
pub struct NameTable<T> {
    values: HashMap<Name, T>,
    bytes: usize,
}

impl<T: Copy> NameTable<T> {
    pub fn get(&self, name: &Name) -> Option<T> {
        self.values.get(name).copied()
    }

    pub fn get_or_insert_with(&mut self, name: &Name, new: impl FnOnce() -> T) -> T {
        self.get(name).unwrap_or_else(|| {
            self.bytes += name.bytes();
            *self.values.entry(name.clone()).or_insert(new())
        })
    }

    pub fn is_full(&self) -> bool {
        self.bytes > BUDGET
    }
}

/// Counts the holders of each name, so that its bytes count once.
#[derive(Debug, Default)]
pub struct Holders(HashMap<usize, usize>);

impl Holders {
    /// Returns the bytes that are newly kept alive. The caller keeps `name` until it calls [`release`](Self::release).
    pub fn hold(&mut self, name: &Name) -> usize {
        let count = self.0.entry(Arc::as_ptr(&name.0).addr()).or_default();
        *count += 1;
        if *count == 1 { name.bytes() } else { 0 }
    }

    /// Returns the bytes that are no longer kept alive.
    pub fn release(&mut self, name: &Name) -> usize {
        match self.0.entry(Arc::as_ptr(&name.0).addr()).and_modify(|count| *count -= 1) {
            Entry::Occupied(count) if *count.get() == 0 => {
                count.remove();
                name.bytes()
            }
            _ => 0,
        }
    }
}
