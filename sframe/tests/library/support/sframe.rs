// SPDX-License-Identifier: MIT OR GPL-2.0-only

//! Writes SFrame sections.

use sframe_unwind::arch::Arch;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Version {
    V1,
    V2,
    V2PcRelative,
    V3,
}

pub const VERSIONS: [Version; 4] = [Version::V1, Version::V2, Version::V2PcRelative, Version::V3];

impl Version {
    pub fn descriptor_size(self) -> usize {
        match self {
            Self::V1 => 17,
            Self::V2 | Self::V2PcRelative => 20,
            Self::V3 => 16,
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Row {
    pub start: u32,
    pub from_sp: bool,
    pub signed: bool,
    pub words: Vec<i32>,
}

impl Row {
    pub fn sp(start: u32, words: &[i32]) -> Self {
        Self {
            from_sp: true,
            ..Self::fp(start, words)
        }
    }

    pub fn fp(start: u32, words: &[i32]) -> Self {
        Self {
            start,
            words: words.to_vec(),
            ..Self::default()
        }
    }

    /// The row for [`super::frame`].
    pub fn frame(arch: Arch, start: u32, size: i32) -> Self {
        match arch {
            Arch::X86_64 => Self::sp(start, &[size]),
            Arch::Aarch64 => Self::sp(start, &[size, -8]),
        }
    }

    fn write(&self, start_size: usize, out: &mut Vec<u8>) {
        let fits = |bits: u32| {
            self.words
                .iter()
                .all(|word| matches!(word >> (bits - 1), 0 | -1))
        };
        let width = [8, 16, 32].into_iter().position(fits).unwrap();
        out.extend(&self.start.to_le_bytes()[..start_size]);
        let shape = (width << 5 | self.words.len() << 1) as u8;
        out.push(u8::from(self.signed) << 7 | shape | u8::from(self.from_sp));
        for word in &self.words {
            out.extend(&word.to_le_bytes()[..1 << width]);
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Function {
    pub start: u64,
    pub size: u32,
    pub repeat: Option<u8>,
    pub flexible: bool,
    pub signal: bool,
    pub rows: Vec<Row>,
}

impl Function {
    pub fn new(start: u64, size: u32, rows: impl Into<Vec<Row>>) -> Self {
        Self {
            start,
            size,
            rows: rows.into(),
            ..Self::default()
        }
    }
}

/// Writes a merged section that will be at `address`.
pub fn encode(version: Version, arch: Arch, address: u64, functions: &[Function]) -> Vec<u8> {
    let pc_relative = matches!(version, Version::V2PcRelative | Version::V3);
    let (mut descriptors, mut rows) = (Vec::new(), Vec::new());
    for function in functions {
        let base = address
            + if pc_relative {
                28 + descriptors.len() as u64
            } else {
                0
            };
        let start = function.start.wrapping_sub(base).to_le_bytes();
        descriptors.extend(&start[..if version == Version::V3 { 8 } else { 4 }]);
        descriptors.extend(function.size.to_le_bytes());
        descriptors.extend((rows.len() as u32).to_le_bytes());
        let width = [1 << 8, 1 << 16]
            .iter()
            .filter(|&&limit| function.size >= limit)
            .count();
        let info =
            width as u8 | u8::from(function.repeat.is_some()) << 4 | u8::from(function.signal) << 7;
        let (count, repeat) = (
            (function.rows.len() as u32).to_le_bytes(),
            function.repeat.unwrap_or(0),
        );
        match version {
            Version::V1 => descriptors.extend(count.into_iter().chain([info])),
            Version::V3 => {
                rows.extend([count[0], count[1], info, function.flexible.into(), repeat])
            }
            _ => descriptors.extend(count.into_iter().chain([info, repeat, 0, 0])),
        }
        function
            .rows
            .iter()
            .for_each(|row| row.write(1 << width, &mut rows));
    }
    let number = match version {
        Version::V1 => 1,
        Version::V3 => 3,
        _ => 2,
    };
    let (abi, fixed_ra) = if arch == Arch::X86_64 {
        (3, 0xf8)
    } else {
        (2, 0)
    };
    let mut out = vec![
        0xe2,
        0xde,
        number,
        if pc_relative { 5 } else { 1 },
        abi,
        0,
        fixed_ra,
        0,
    ];
    let row_count = functions.iter().map(|function| function.rows.len()).sum();
    for word in [functions.len(), row_count, rows.len(), 0, descriptors.len()] {
        out.extend((word as u32).to_le_bytes());
    }
    [out, descriptors, rows].concat()
}
