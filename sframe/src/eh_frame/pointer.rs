// SPDX-License-Identifier: MIT OR GPL-2.0-only

//! The `DW_EH_PE` encodings: a number format in the low four bits, and a base above them.

use super::super::bytes::Reader;
use super::super::Error;

pub(super) const ABSOLUTE: u8 = 0;
const PC_RELATIVE: u8 = 0x10;

/// Reads a number in the format of `encoding`, ignoring its base.
#[inline]
pub(super) fn number(reader: &mut Reader<'_>, encoding: u8) -> Result<u64, Error> {
    let number = match encoding & 0xf {
        0x0 | 0x4 | 0xc => reader.u64(),
        0x1 => reader.uleb(),
        0x2 => reader.u16().map(u64::from),
        0x3 => reader.u32().map(u64::from),
        0x9 => reader.sleb().map(|number| number as u64),
        0xa => reader.i16().map(|number| number as u64),
        0xb => reader.i32().map(|number| number as u64),
        _ => return Err(Error::UnknownEncoding),
    };
    number.ok_or(Error::TruncatedEntry)
}

/// Reads an address from a field that is itself at the address `field`.
#[inline]
pub(super) fn address(reader: &mut Reader<'_>, encoding: u8, field: u64) -> Result<u64, Error> {
    let base = match encoding & 0xf0 {
        ABSOLUTE => 0,
        PC_RELATIVE => field,
        _ => return Err(Error::UnknownEncoding),
    };
    Ok(base.wrapping_add(number(reader, encoding)?))
}
