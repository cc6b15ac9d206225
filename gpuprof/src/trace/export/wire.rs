//! Protobuf's wire format, written straight into the output. Building a message first would cost more than all the rest.

/// A message being written.
pub struct Wire<'a>(pub &'a mut Vec<u8>);

impl Wire<'_> {
    #[inline(always)]
    fn raw(&mut self, mut value: u64) {
        if value < 0x80 {
            return self.0.push(value as u8);
        }
        // A copy of fixed size, cut back, is faster than a push for each byte.
        let (mut bytes, mut length) = ([0; 10], 0);
        while value >= 0x80 {
            bytes[length] = value as u8 | 0x80;
            (value, length) = (value >> 7, length + 1);
        }
        bytes[length] = value as u8;
        let end = self.0.len() + length + 1;
        self.0.extend_from_slice(&bytes);
        self.0.truncate(end);
    }

    #[inline(always)]
    pub fn varint(&mut self, field: u64, value: impl Into<u64>) -> &mut Self {
        self.raw(field << 3);
        self.raw(value.into());
        self
    }

    #[inline(always)]
    pub fn fixed64(&mut self, field: u64, value: u64) -> &mut Self {
        self.raw(field << 3 | 1);
        self.0.extend_from_slice(&value.to_le_bytes());
        self
    }

    pub fn text(&mut self, field: u64, text: &str) -> &mut Self {
        self.raw(field << 3 | 2);
        self.raw(text.len() as u64);
        self.0.extend_from_slice(text.as_bytes());
        self
    }

    #[inline(always)]
    pub fn message(&mut self, field: u64, body: impl FnOnce(&mut Self)) -> &mut Self {
        self.raw(field << 3 | 2);
        self.0.push(0);
        let start = self.0.len();
        body(self);
        match self.0.len() - start {
            length @ ..0x80 => self.0[start - 1] = length as u8,
            length => self.widen(start, length),
        }
        self
    }

    /// Makes room for a length of more than one byte.
    #[cold]
    fn widen(&mut self, start: usize, length: usize) {
        let mut prefix = Vec::new();
        Wire(&mut prefix).raw(length as u64);
        self.0.splice(start - 1..start, prefix);
    }
}
