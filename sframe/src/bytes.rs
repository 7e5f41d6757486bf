// SPDX-License-Identifier: MIT OR GPL-2.0-only

//! A cursor over untrusted little-endian bytes.

/// Reads forward through a slice. A read that does not fit returns `None`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Reader<'a> {
    rest: &'a [u8],
}

macro_rules! integers {
    ($($name:ident)*) => {$(
        #[inline]
        pub(super) fn $name(&mut self) -> Option<$name> {
            let (bytes, rest) = self.rest.split_first_chunk()?;
            self.rest = rest;
            Some($name::from_le_bytes(*bytes))
        }
    )*};
}

impl<'a> Reader<'a> {
    pub(super) const fn new(bytes: &'a [u8]) -> Self {
        Self { rest: bytes }
    }

    /// Starts at `offset`, or at the end if that comes first.
    #[inline]
    pub(super) fn at(bytes: &'a [u8], offset: usize) -> Self {
        Self::new(bytes.get(offset..).unwrap_or_default())
    }

    pub(super) const fn rest(&self) -> &'a [u8] {
        self.rest
    }

    #[inline]
    pub(super) fn take(&mut self, len: usize) -> Option<&'a [u8]> {
        let (bytes, rest) = self.rest.split_at_checked(len)?;
        self.rest = rest;
        Some(bytes)
    }

    integers!(u8 i8 u16 i16 u32 i32 u64 i64);

    #[inline]
    pub(super) fn uleb(&mut self) -> Option<u64> {
        self.leb().map(|(value, _)| value)
    }

    #[inline]
    pub(super) fn sleb(&mut self) -> Option<i64> {
        let (value, bits) = self.leb()?;
        let unused = u64::BITS.saturating_sub(bits);
        Some((value.wrapping_shl(unused) as i64).wrapping_shr(unused))
    }

    /// Returns the bits of a LEB128 number of at most ten bytes, and how many there are.
    #[inline]
    fn leb(&mut self) -> Option<(u64, u32)> {
        let (mut value, mut bits) = (0, 0);
        while bits < u64::BITS {
            let byte = self.u8()?;
            value |= u64::from(byte & 0x7f).wrapping_shl(bits);
            bits = bits.wrapping_add(7);
            if byte < 0x80 {
                return Some((value, bits));
            }
        }
        None
    }
}
