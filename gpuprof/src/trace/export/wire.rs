//! Protobuf's wire format, written straight into the output. Building a message first would cost more than all the rest.

/// A message being written.
pub struct Wire<'a>(pub &'a mut Vec<u8>);

impl Wire<'_> {
    #[inline(always)]
    fn raw(&mut self, value: u64) {
        if value < 0x80 {
            return self.0.push(value as u8);
        }
        // Seven bits to a byte, eight bytes at once: a timestamp has nine, and each slice has two timestamps.
        const MORE: u64 = 0x8080_8080_8080_8080;
        let bits = value & 0x0fff_ffff | (value & 0x00ff_ffff_f000_0000) << 4;
        let bits = bits & 0x0000_3fff_0000_3fff | (bits & 0x0fff_c000_0fff_c000) << 2;
        let bits = bits & 0x007f_007f_007f_007f | (bits & 0x3f80_3f80_3f80_3f80) << 1;
        match value >> 56 {
            0 => {
                let unused = bits.leading_zeros() / 8;
                self.0.extend_from_slice(&(bits | MORE >> 8 >> (8 * unused)).to_le_bytes());
                self.0.truncate(self.0.len() - unused as usize);
            }
            top => {
                self.0.extend_from_slice(&(bits | MORE).to_le_bytes());
                self.0.push(top as u8);
                self.0.extend((top >= 0x80).then_some(1));
            }
        }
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

#[cfg(test)]
mod tests {
    use super::Wire;

    #[test]
    fn numbers_of_every_length_are_varints() {
        let values =
            (0..64).flat_map(|shift| [1, u64::MAX, 0xd6e8_feb8_6659_fd93].map(|v| [v << shift, v >> shift]));
        for value in values.flatten() {
            let mut bytes = Vec::new();
            Wire(&mut bytes).raw(value);
            // Postcard's integers are the same varints.
            assert_eq!(bytes, postcard::to_vec(&value).unwrap(), "{value:#x}");
        }
    }
}
