// SPDX-License-Identifier: MIT OR GPL-2.0-only

//! Decodes the rows of one SFrame function.

use super::super::bytes::Reader;
use super::super::rule::{Cfa, Rule, Value};
use super::super::{arch::Arch, Error};
use super::Header;

/// The rule for the code from `offset` up to the next row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Row {
    /// The distance from the start of the function, or of its repeating block.
    pub offset: u32,
    /// The rule, with the header's fixed offsets filled in.
    pub rule: Rule,
    /// The return address carries a pointer-authentication code.
    pub signed: bool,
}

/// An iterator over the rows of a function.
#[derive(Clone, Debug)]
pub struct Rows<'a> {
    bytes: Reader<'a>,
    left: u32,
    previous_offset: u32,
    /// The base-2 logarithm of the size of a row's start field.
    start_width: u8,
    flexible: bool,
    version: u8,
    arch: Arch,
    fixed_ra: i8,
    fixed_fp: i8,
}

/// Numbers of `1 << width` bytes each.
struct Words<'a> {
    bytes: Reader<'a>,
    width: u8,
}

fn unsigned(bytes: &mut Reader<'_>, width: u8) -> Option<u32> {
    match width {
        0 => bytes.u8().map(u32::from),
        1 => bytes.u16().map(u32::from),
        _ => bytes.u32(),
    }
}

impl Words<'_> {
    fn offset(&mut self) -> Option<i32> {
        match self.width {
            0 => self.bytes.i8().map(i32::from),
            1 => self.bytes.i16().map(i32::from),
            _ => self.bytes.i32(),
        }
    }

    /// Reads a rule of a flexible row. Padding and the end of the row give `None`.
    fn flexible_value(&mut self) -> Result<Option<Value>, Error> {
        let Some(control @ 1..) = unsigned(&mut self.bytes, self.width) else {
            return Ok(None);
        };
        let offset = self.offset().ok_or(Error::BadOffsetCount)?;
        let register = u8::try_from(control >> 3).map_err(|_| Error::BadControlWord)?;
        match control & 7 {
            0 => Ok(Some(Value::Cfa(offset))),
            1 => Ok(Some(Value::Register { register, offset })),
            2 => Ok(Some(Value::AtCfa(offset))),
            3 => Ok(Some(Value::AtRegister { register, offset })),
            _ => Err(Error::BadControlWord),
        }
    }
}

fn fixed(offset: i8) -> Value {
    match offset {
        0 => Value::Same,
        _ => Value::AtCfa(offset.into()),
    }
}

impl<'a> Rows<'a> {
    pub(super) fn new(
        header: &Header,
        bytes: Reader<'a>,
        count: u32,
        start_width: u8,
        flexible: bool,
    ) -> Self {
        Self {
            bytes,
            left: count,
            previous_offset: 0,
            start_width,
            flexible,
            version: header.version,
            arch: header.arch,
            fixed_ra: header.fixed_ra,
            fixed_fp: header.fixed_fp,
        }
    }

    fn read(&mut self) -> Result<Row, Error> {
        let offset = unsigned(&mut self.bytes, self.start_width).ok_or(Error::RowPastArea)?;
        let info = self.bytes.u8().ok_or(Error::RowPastArea)?;
        let (count, width) = ((info >> 1) & 0xf, (info >> 5) & 3);
        if width == 3 {
            return Err(Error::BadOffsetWidth);
        }
        let len = usize::from(count).wrapping_shl(width.into());
        let bytes = Reader::new(self.bytes.take(len).ok_or(Error::OffsetsPastArea)?);
        if offset < core::mem::replace(&mut self.previous_offset, offset) {
            return Err(Error::RowsDescend);
        }
        let mut words = Words { bytes, width };
        let rule = if count == 0 && self.version > 1 {
            Rule::OUTERMOST
        } else if self.flexible {
            self.flexible_rule(&mut words)?
        } else {
            let base = if info & 1 == 0 {
                self.arch.fp()
            } else {
                self.arch.sp()
            };
            let cfa = words.offset().ok_or(Error::BadOffsetCount)?;
            let ra = match self.fixed_ra {
                0 => words.offset().map_or(Value::Same, Value::AtCfa),
                offset => fixed(offset),
            };
            Rule::new(
                base,
                cfa,
                ra,
                words.offset().map_or(fixed(self.fixed_fp), Value::AtCfa),
            )
        };
        if !words.bytes.rest().is_empty() {
            return Err(Error::BadOffsetCount);
        }
        Ok(Row {
            offset,
            rule,
            signed: info & 0x80 != 0,
        })
    }

    fn flexible_rule(&self, words: &mut Words<'_>) -> Result<Rule, Error> {
        let cfa = match words.flexible_value()? {
            Some(Value::Register { register, offset }) => Cfa::Register { register, offset },
            Some(Value::AtRegister { register, offset }) => Cfa::Stored {
                register,
                offset,
                addend: 0,
            },
            _ => return Err(Error::BadControlWord),
        };
        Ok(Rule {
            cfa,
            ra: words.flexible_value()?.unwrap_or(fixed(self.fixed_ra)),
            fp: words.flexible_value()?.unwrap_or(fixed(self.fixed_fp)),
            sp: Value::Same,
        })
    }
}

impl Iterator for Rows<'_> {
    type Item = Result<Row, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        self.left = self.left.checked_sub(1)?;
        let row = self.read();
        if row.is_err() {
            self.left = 0;
        }
        Some(row)
    }
}
